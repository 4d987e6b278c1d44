# ManiPT's released recipe: cross-dataset transfer and domain generalisation.
MODEL:
  BACKBONE:
    NAME: ViT-B/16

INPUT:
  TRANSFORMS: [random_resized_crop, random_flip, normalize]

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 32

OPTIM:
  NAME: adam
  LR: 0.0025
  EPS: 0.001
  FP16_STATE: true
  WEIGHT_DECAY: 0.0005
  MAX_EPOCH: 5
  LR_SCHEDULER: cosine
  WARMUP_EPOCH: 1
  WARMUP_TYPE: constant
  WARMUP_CONS_LR: 0.00001

TRAINER:
  MANIPT_PLUS:
    N_CTX: 2
    CTX_INIT: a photo of a
    PROMPT_DEPTH_TEXT: 6
    PROMPT_DEPTH_VISION: 6
    LAMBDA: 12.0
