# `manipt demo`: small enough for two CPU cores. A cropped or mirrored digit is another digit.
SEED: 1

MODEL:
  BACKBONE:
    NAME: ViT-B/32

INPUT:
  TRANSFORMS: [normalize]

DATASET:
  NAME: Digits
  NUM_SHOTS: 8

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 4

OPTIM:
  NAME: adam
  LR: 0.0025
  MAX_EPOCH: 8
  LR_SCHEDULER: cosine
  WARMUP_EPOCH: 1
  WARMUP_TYPE: constant
