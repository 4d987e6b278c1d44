"""The stages of the papers' protocols, and the data sets that they run on."""

from typing import NamedTuple

DATASETS = [
    *("imagenet", "caltech101", "oxford_pets", "stanford_cars", "oxford_flowers", "food101"),
    *("fgvc_aircraft", "sun397", "dtd", "eurosat", "ucf101"),
]
IMAGENET_VARIANTS = ["imagenetv2", "imagenet_sketch", "imagenet_a", "imagenet_r"]
TARGETS = {"xd": DATASETS[1:], "dg": IMAGENET_VARIANTS}
SEEDS = [1, 2, 3]
SHOTS = [1, 2, 4, 8, 16]


class Stage(NamedTuple):
    """A training or test step of a protocol.

    Attributes:
        protocol: Selects the method's recipe.
        classes: The value of `DATASET.SUBSAMPLE_CLASSES`.
        directory_template: The run's directory, relative to the output root.
        trained_by: For a test stage, the name of its training stage.
        source_dataset: The training data set, if it is not the tested one.
    """

    protocol: str
    classes: str
    directory_template: str
    trained_by: str = ""
    source_dataset: str = ""

    @property
    def is_generalised(self) -> bool:
        """Whether the stage tests base and new classes in one label space."""
        return (self.protocol, self.classes) == ("base2new", "all")


_BASE2NEW = "{dataset}/shots_{shots}/{trainer}/{recipe}/seed{seed}"
_ALL_CLASSES = "{dataset}/{trainer}/{recipe}_{shots}shots/seed{seed}"
_TRANSFER = "evaluation/{trainer}/{recipe}_{shots}shots/{dataset}/seed{seed}"

STAGES = {
    "base2new_train": Stage("base2new", "base", f"base2new/train_base/{_BASE2NEW}"),
    "base2new_test": Stage("base2new", "new", f"base2new/test_new/{_BASE2NEW}", "base2new_train"),
    "base2new_all": Stage("base2new", "all", f"base2new/test_all/{_BASE2NEW}", "base2new_train"),
    "few_shot": Stage("fewshot", "all", _ALL_CLASSES),
    "xd_train": Stage("xd", "all", _ALL_CLASSES),
    "xd_test": Stage("xd", "all", _TRANSFER, "xd_train", "imagenet"),
}
