# One of TAP's base-to-new recipes: ten rounds of five vision epochs and one text epoch.
MODEL:
  BACKBONE:
    NAME: ViT-B/16

INPUT:
  TRANSFORMS: [random_resized_crop, random_flip, normalize]

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 32

OPTIM:
  NAME: adamw
  LR: 0.006
  WEIGHT_DECAY: 0.0005
  MAX_EPOCH: 60
  LR_SCHEDULER: cosine
  WARMUP_EPOCH: 1
  WARMUP_TYPE: constant
  WARMUP_CONS_LR: 0.00001

TRAINER:
  TAP:
    TEXT_LR: 0.002
    U3: 3.0
    MAX_LEN_QUANTILE: 0.95
