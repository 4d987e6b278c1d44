# The head is solved from one pass over the unaugmented images.
MODEL:
  BACKBONE:
    NAME: ViT-B/16

INPUT:
  TRANSFORMS: [normalize]
