# PromptSRC's few-shot recipe on Cars, Flowers, Aircraft, DTD and EuroSAT.
MODEL:
  BACKBONE:
    NAME: ViT-B/16

INPUT:
  TRANSFORMS: [random_resized_crop, random_flip, normalize]

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 4

OPTIM:
  NAME: sgd
  LR: 0.0025
  WEIGHT_DECAY: 0.0005
  MAX_EPOCH: 50
  LR_SCHEDULER: cosine
  WARMUP_EPOCH: 1
  WARMUP_TYPE: constant
  WARMUP_CONS_LR: 0.00001

TRAINER:
  PROMPTSRC:
    N_CTX_TEXT: 4
    N_CTX_VISION: 4
    CTX_INIT: a photo of a
    PROMPT_DEPTH_TEXT: 9
    PROMPT_DEPTH_VISION: 9
    TEXT_LOSS_WEIGHT: 25
    IMAGE_LOSS_WEIGHT: 10
    GPA_MEAN: 45
    GPA_STD: 5
