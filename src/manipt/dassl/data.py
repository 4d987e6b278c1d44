"""Presents one of Dassl's data sets as the data of a run."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from manipt.data import Item, Splits
from manipt.data.image_set import ImageSet
from manipt.runs.data import RunData
from manipt.utils.errors import ManiptError


def get_data_source(dataset: Any, split: str) -> list[Any]:
    """Return the `Datum` objects of `split` in Dassl's `dataset`."""
    return getattr(dataset, "train_x" if split == "train" else split) or []


@dataclass(frozen=True)
class DasslData(RunData):
    """Run data whose splits come from a Dassl data set."""

    @classmethod
    def from_dataset(cls, dataset: Any) -> DasslData:
        """Return the splits of Dassl's `dataset`, with paths relative to its image directory."""
        image_directory = Path(
            getattr(dataset, "image_dir", None) or dataset.dataset_dir
        ).absolute()

        def list_items(split: str) -> list[Item]:
            data = get_data_source(dataset, split)
            return [
                Item(Path(os.path.relpath(datum.impath, image_directory)).as_posix(), datum.label)
                for datum in data
            ]

        split_items = list_items("train"), list_items("val"), list_items("test")
        return cls(
            Splits(
                image_directory,
                list(dataset.classnames),
                *split_items,
                getattr(dataset, "official", None),
            )
        )

    def get_images(self, split: str) -> ImageSet:
        """Return the images of `split`, unless it is a validation split with test images."""
        if split == "val" and set(self.splits.val) & set(self.splits.test):
            raise ManiptError(
                "this data set validates on its test images; use TEST.FINAL_MODEL last_step, "
                "or the built-in engine"
            )
        return super().get_images(split)
