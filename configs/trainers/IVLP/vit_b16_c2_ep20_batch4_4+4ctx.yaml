# IVLP's base-to-new recipe in the PromptSRC paper.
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
  MAX_EPOCH: 20
  LR_SCHEDULER: cosine
  WARMUP_EPOCH: 1
  WARMUP_TYPE: constant
  WARMUP_CONS_LR: 0.00001

TRAINER:
  IVLP:
    N_CTX_TEXT: 4
    N_CTX_VISION: 4
    CTX_INIT: a photo of a
    PROMPT_DEPTH_TEXT: 9
    PROMPT_DEPTH_VISION: 9
