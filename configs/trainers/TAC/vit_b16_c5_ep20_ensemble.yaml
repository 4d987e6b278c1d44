# TAC's base-to-new recipe for DTD and EuroSAT, whose classes it describes by 60 templates.
MODEL:
  BACKBONE:
    NAME: ViT-B/16

INPUT:
  TRANSFORMS: [random_resized_crop, random_flip, normalize]
  RRCROP_SCALE: [0.4, 1.0]

DATALOADER:
  K_TRANSFORMS: 4
  RETURN_IMG0: True
  TRAIN_X:
    BATCH_SIZE: 8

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
  TAC:
    N_CTX_TEXT: 5
    N_CTX_VISION: 5
    PROMPT_DEPTH_TEXT: 12
    PROMPT_DEPTH_VISION: 12
    TEXT_LOSS_WEIGHT: 20.0
    IMAGE_LOSS_WEIGHT: 25.0
    ANCHOR: ensemble
