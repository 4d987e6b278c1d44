DATASET:
  NAME: ImageNet
