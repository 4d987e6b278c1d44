# Tip-Adapter-F's EuroSAT recipe, on ViT-B/16.
MODEL:
  BACKBONE:
    NAME: ViT-B/16

INPUT:
  TRANSFORMS: [random_resized_crop, random_flip, normalize]
  RRCROP_SCALE: [0.5, 1.0]

DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 256
    DROP_LAST: False

OPTIM:
  NAME: adamw
  LR: 0.001
  EPS: 0.0001
  WEIGHT_DECAY: 0.01
  MAX_EPOCH: 100
  STEPS_PER_SHOT: 1000000  # The rate changes at every step, and MAX_EPOCH ends the training.
  LR_SCHEDULER: cosine
