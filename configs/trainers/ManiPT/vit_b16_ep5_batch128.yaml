# ManiPT, appendix A.2: cross-dataset transfer and domain generalisation.
MODEL:
  BACKBONE:
    NAME: ViT-B/16

INPUT:
  SIZE: (224, 224)
  INTERPOLATION: bicubic
  PIXEL_MEAN: [0.48145466, 0.4578275, 0.40821073]
  PIXEL_STD: [0.26862954, 0.26130258, 0.27577711]
  TRANSFORMS: [random_resized_crop, random_flip, normalize]

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 128

OPTIM:
  NAME: adam
  LR: 0.0025
  WEIGHT_DECAY: 0.0005
  MAX_EPOCH: 5
  LR_SCHEDULER: cosine
  WARMUP_EPOCH: 1
  WARMUP_TYPE: constant
  WARMUP_CONS_LR: 0.00001

TRAINER:
  MANIPT:
    N_CTX: 16
    LAMBDA: 12.0
