"""The demo's data: the 8x8 UCI handwritten digits (Alpaydin and Kaynak) in scikit-learn."""

import io
from pathlib import Path

from PIL import Image

from manipt.data.benchmark import Benchmark, Item, Splits, register
from manipt.utils.files import write_atomically

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
TRAIN, VAL, TEST = slice(0, 400), slice(400, 500), slice(-200, None)


def read_digits(root: Path) -> Splits:
    """Return the splits, after writing any missing images to `root`/digits."""
    from sklearn.datasets import load_digits  # imported lazily, as it takes a second

    digits = load_digits()
    directory = root / "digits"
    directory.mkdir(parents=True, exist_ok=True)

    def write_split(split: slice) -> list[Item]:
        indices = range(len(digits.target))[split]
        for index in indices:
            path = directory / f"{index}.png"
            if not path.exists():
                pixels = (255 - digits.images[index] * 255 / 16).astype("uint8")
                png = io.BytesIO()
                Image.fromarray(pixels).save(png, "PNG")
                write_atomically(path, png.getvalue())
        return [Item(f"{index}.png", int(digits.target[index])) for index in indices]

    return Splits(directory, NAMES, write_split(TRAIN), write_split(VAL), write_split(TEST))


register(Benchmark("Digits", "digits", read_digits, "a photo of the handwritten digit {}."))
