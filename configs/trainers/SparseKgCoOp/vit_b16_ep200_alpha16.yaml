# Sparse-KgCoOp, section 4.1, with the choices of docs/methods.md.
MODEL:
  BACKBONE:
    NAME: ViT-B/16

INPUT:
  TRANSFORMS: [random_resized_crop, random_flip, normalize]

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 32

OPTIM:
  NAME: sgd
  LR: 0.002
  WEIGHT_DECAY: 0.0005
  MAX_EPOCH: 200
  LR_SCHEDULER: cosine
  WARMUP_EPOCH: 1
  WARMUP_TYPE: constant
  WARMUP_CONS_LR: 0.00001

TRAINER:
  SPARSE_KGCOOP:
    CTX_INIT: a photo of a
    ALPHA: 16.0
    KEEP: 0.75
    LAMBDA: 8.0
