# ManiPTPlus's recipe: base-to-new on every data set.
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
  NAME: adam
  LR: 0.0025
  EPS: 0.001
  WEIGHT_DECAY: 0.0005
  MAX_EPOCH: 20
  LR_SCHEDULER: cosine
  WARMUP_EPOCH: 1
  WARMUP_TYPE: constant
  WARMUP_CONS_LR: 0.00001

TRAINER:
  MANIPT_PLUS:
    N_CTX: 16
    CTX_INIT: a photo of a
    LAMBDA: 12.0
    LORA_RANK: 4
    LORA_LR: 0.002
    NEW_CLASSES: frozen
