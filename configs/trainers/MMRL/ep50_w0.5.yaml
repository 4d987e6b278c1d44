# One of MMRL's few-shot recipes.
MODEL:
  BACKBONE:
    NAME: ViT-B/16

INPUT:
  TRANSFORMS: [random_resized_crop, random_flip, normalize]
  RRCROP_SCALE: [0.5, 1.0]

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 32

OPTIM:
  NAME: adamw
  LR: 0.001
  WEIGHT_DECAY: 0.0005
  MAX_EPOCH: 50
  LR_SCHEDULER: cosine
  WARMUP_EPOCH: 1
  WARMUP_TYPE: constant
  WARMUP_CONS_LR: 0.00001

TRAINER:
  MMRL:
    REP_DIM: 512
    REG_WEIGHT: 0.5
