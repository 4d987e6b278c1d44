"""Writes miniature versions of the 15 benchmarks, in their real directory layouts."""

import json
import os
import shutil

from manipt.data import DATASETS

from .support import TINY_CLASS_NAMES, create_descriptions, write_image, write_split_dataset

LAYOUTS = {
    "Caltech101": "caltech-101/101_ObjectCategories",
    "DescribableTextures": "dtd/images",
    "EuroSAT": "eurosat/2750",
    "Food101": "food-101/images",
    "OxfordFlowers": "oxford_flowers/jpg",
    "OxfordPets": "oxford_pets/images",
    "StanfordCars": "stanford_cars",
    "SUN397": "sun397/SUN397",
    "UCF101": "ucf101/UCF-101-midframes",
}
VARIANTS = {
    "ImageNetV2": "imagenetv2/imagenetv2-matched-frequency-format-val",
    "ImageNetSketch": "imagenet-sketch/images",
    "ImageNetA": "imagenet-adversarial/imagenet-a",
    "ImageNetR": "imagenet-rendition/imagenet-r",
}


def write_imagenet_names(directory, count):
    directory.mkdir(parents=True, exist_ok=True)
    lines = [f"n{i:08} thing number {i}\n" for i in range(count)]
    (directory / "classnames.txt").write_text("".join(lines))


def write_imagenet(root):
    write_imagenet_names(root / "imagenet", 4)
    for label in range(4):
        for split_name, count in (("train", 6), ("val", 2)):
            for i in range(count):
                write_image(root / f"imagenet/images/{split_name}/n{label:08}/{i}.JPEG", label, i)


def write_variant(root, name):
    """Write the ImageNet variant `name`, and return its class numbers."""
    images = root / VARIANTS[name]
    numbers = range(1, 400, 2) if name in ("ImageNetA", "ImageNetR") else range(12)
    write_imagenet_names(images.parent, numbers.stop)
    for number in numbers:
        write_image(
            images / (str(number) if name == "ImageNetV2" else f"n{number:08}") / "0.jpg", 0
        )
    (images / "README.txt").write_text("not a class")
    return list(numbers)


def write_aircraft(root):
    directory = root / "fgvc_aircraft"
    for split_name, indices in {"train": range(3), "val": [3], "test": [4, 5]}.items():
        rows = [
            (f"{label}{i:06}", label, i) for label in range(len(TINY_CLASS_NAMES)) for i in indices
        ]
        for image, label, i in rows:
            write_image(directory / f"images/{image}.jpg", label, i)
        lines = [f"{image} {TINY_CLASS_NAMES[label]}\n" for image, label, _ in rows]
        (directory / f"images_variant_{split_name}.txt").write_text("".join(lines))
    (directory / "variants.txt").write_text("\n".join(TINY_CLASS_NAMES))


def write_cars(root):
    """Write Stanford Cars, whose paths start with one of two separately downloaded directories."""
    write_split_dataset(root, "StanfordCars")
    path = root / DATASETS["StanfordCars"].read.file
    split = json.loads(path.read_text())
    for split_name, rows in split.items():
        directory = "cars_test" if split_name == "test" else "cars_train"
        for row in rows:
            old_path, row[0] = row[0], f"{directory}/{row[0].replace('/', '_')}"
            os.renames(path.parent / old_path, path.parent / row[0])
    path.write_text(json.dumps(split))


def write_kaggle_imagenet(root, directory="ILSVRC/Data/CLS-LOC"):
    """The validation images are flat, and image number n has the label (n - 1) % 4."""
    write_imagenet(root)
    images = root / "imagenet" / directory
    shutil.rmtree(root / "imagenet/images/val")
    os.renames(root / "imagenet/images/train", images / "train")
    rows = ["ImageId,PredictionString"]
    for number in range(8, 0, -1):
        name, label = f"ILSVRC2012_val_{number:08}", (number - 1) % 4
        write_image(images / f"val/{name}.JPEG", label, number)
        rows.append(f"{name},n{label:08} 1 2 3 4 n{label:08} 5 6 7 8 ")
    (root / "imagenet/LOC_val_solution.csv").write_text("\n".join(rows))


def write_all(root):
    for name in LAYOUTS.keys() - {"StanfordCars"}:
        write_split_dataset(root, name)
    write_cars(root)
    for name in VARIANTS:
        write_variant(root, name)
    write_imagenet(root)
    write_aircraft(root)
    imagenet_names = [f"thing number {i}" for i in range(400)]
    for name, names in (("ImageNet", imagenet_names), ("FGVCAircraft", TINY_CLASS_NAMES)):
        (root / "descriptions" / DATASETS[name].descriptions).write_text(
            json.dumps(create_descriptions(names))
        )
