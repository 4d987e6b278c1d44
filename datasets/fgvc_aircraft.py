"""FGVC-Aircraft, which is published with train, val and test lists."""

from pathlib import Path

from manipt import ManiptError
from manipt.data.benchmark import Benchmark, Item, Splits, register
from manipt.data.sources import (
    create_archive_source,
    create_promptkd_source,
    find_image_directory,
    require_path,
)
from manipt.utils.files import read_lines

URL = "https://www.robots.ox.ac.uk/~vgg/data/fgvc-aircraft/archives/fgvc-aircraft-2013b.tar.gz"
CHECKSUM = "sha256:e4e323d410e29f0370c81eabdcbb0e2b813acea1de22891b70b58ff41bfc9834"
MEMBERS = ("images", "variants.txt", *(f"images_variant_{p}.txt" for p in ("train", "val", "test")))


def read_aircraft(root: Path) -> Splits:
    """Return the splits under the data root `root`, with labels in the order of variants.txt."""
    directory = root / "fgvc_aircraft"
    names = read_lines(require_path(directory / "variants.txt", "the list of variants"))
    labels = {name: label for label, name in enumerate(names)}

    def read_split(split: str) -> list[Item]:
        path = require_path(directory / f"images_variant_{split}.txt", f"the {split} list")
        rows = [line.split(maxsplit=1) for line in read_lines(path)]
        invalid_rows = [row for row in rows if len(row) != 2 or row[1] not in labels]
        if invalid_rows:
            raise ManiptError(
                f"the line {' '.join(invalid_rows[0])!r:.100} of {path} names no variant of "
                "variants.txt; unpack the data set again"
            )
        return [Item(f"{image}.jpg", labels[name]) for image, name in rows]

    images = find_image_directory(directory / "images")
    return Splits(images, names, read_split("train"), read_split("val"), read_split("test"))


register(
    Benchmark(
        "FGVCAircraft",
        "fgvc_aircraft",
        read_aircraft,
        "a photo of a {}, a type of aircraft.",
        "fgvc_prompt.json",
        counts=(100, 3334, 3333),
        sources=(
            *(
                create_archive_source(f"fgvc_aircraft/{member}", URL, CHECKSUM)
                for member in MEMBERS
            ),
            *(
                create_promptkd_source(f"fgvc_aircraft/{member}", "fgvc_aircraft.zip")
                for member in MEMBERS
            ),
        ),
    )
)
