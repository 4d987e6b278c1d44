DATASET:
  NAME: ImageNetSketch
