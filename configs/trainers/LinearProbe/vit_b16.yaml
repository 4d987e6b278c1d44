# Fitted on features of the unaugmented images.
MODEL:
  BACKBONE:
    NAME: ViT-B/16

INPUT:
  TRANSFORMS: [normalize]
