# CoPrompt's base-to-new recipe on Caltech101 and StanfordCars.
MODEL:
  BACKBONE:
    NAME: ViT-B/16

INPUT:
  TRANSFORMS: [randaugment, normalize]

DATALOADER:
  K_TRANSFORMS: 2
  TRAIN_X:
    BATCH_SIZE: 4

OPTIM:
  NAME: sgd
  LR: 0.0035
  WEIGHT_DECAY: 0.0005
  MAX_EPOCH: 8
  LR_SCHEDULER: cosine
  WARMUP_EPOCH: 1
  WARMUP_TYPE: constant
  WARMUP_CONS_LR: 0.00001

TRAINER:
  CoPrompt:
    N_CTX: 4
    CTX_INIT: a photo of a
    PROMPT_DEPTH: 12
    W: 4.0
