# Tip-Adapter's ImageNet recipe, on ViT-B/16.
MODEL:
  BACKBONE:
    NAME: ViT-B/16

INPUT:
  TRANSFORMS: [random_resized_crop, random_flip, normalize]
  RRCROP_SCALE: [0.5, 1.0]

TRAINER:
  TIP_ADAPTER:
    TEXT: ensemble
