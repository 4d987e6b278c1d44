# TPT's recipe. Nothing is trained before the test.
MODEL:
  BACKBONE:
    NAME: ViT-B/16

INPUT:
  TRANSFORMS: [random_resized_crop, random_flip, normalize]

TRAINER:
  TPT:
    CTX_INIT: a photo of a
