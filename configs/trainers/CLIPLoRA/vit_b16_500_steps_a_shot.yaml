# CLIP-LoRA's recipe for every data set and number of shots.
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
  LR: 0.0002
  MIN_LR: 0.000001
  WEIGHT_DECAY: 0.01
  STEPS_PER_SHOT: 500
  MAX_EPOCH: 100000  # only a limit: the steps decide
  LR_SCHEDULER: cosine

TRAINER:
  CLIP_LORA:
    RANK: 2
    ALPHA: 1.0
    MATRICES: [q, k, v]
    DROPOUT: 0.25
