# ManiPT's released recipe: base-to-new and few-shot on ImageNet.
MODEL:
  BACKBONE:
    NAME: ViT-B/16

INPUT:
  TRANSFORMS: [random_resized_crop, random_flip, normalize]

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 128

OPTIM:
  NAME: adam
  LR: 0.0025
  EPS: 0.001
  FP16_STATE: true
  WEIGHT_DECAY: 0.0005
  MAX_EPOCH: 40
  LR_SCHEDULER: cosine
  WARMUP_EPOCH: 1
  WARMUP_TYPE: constant
  WARMUP_CONS_LR: 0.00001

TRAINER:
  MANIPT:
    N_CTX: 16
    CTX_INIT: a photo of a
    LAMBDA: 12.0
