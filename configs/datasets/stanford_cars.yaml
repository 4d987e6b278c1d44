DATASET:
  NAME: StanfordCars
