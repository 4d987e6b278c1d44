# MaPLe's cross-dataset recipe.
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
  LR: 0.0026
  WEIGHT_DECAY: 0.0005
  MAX_EPOCH: 2
  LR_SCHEDULER: cosine
  WARMUP_EPOCH: 1
  WARMUP_TYPE: constant
  WARMUP_CONS_LR: 0.00001

TRAINER:
  MAPLE:
    N_CTX: 2
    CTX_INIT: a photo of a
    PROMPT_DEPTH: 3
