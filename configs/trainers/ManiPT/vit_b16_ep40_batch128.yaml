# The text of ManiPT's paper (appendix A.2), not its released code:
# base-to-new and few-shot on ImageNet.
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
  WEIGHT_DECAY: 0.0005
  MAX_EPOCH: 40
  LR_SCHEDULER: cosine
  WARMUP_EPOCH: 1
  WARMUP_TYPE: constant
  WARMUP_CONS_LR: 0.00001

TRAINER:
  MANIPT:
    N_CTX: 16
    LAMBDA: 12.0
