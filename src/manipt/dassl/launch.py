"""`--engine dassl`: Dassl's engine over manipt's data sets, without a CoOp checkout."""

from pathlib import Path

from dassl.config import get_cfg_default
from dassl.data.datasets import DATASET_REGISTRY, DatasetBase, Datum
from dassl.engine import build_trainer

from manipt.config import CfgNode
from manipt.config.load import flatten_config, get_parent_node
from manipt.data import Item, Splits
from manipt.data.benchmark import CUSTOM_DATASET
from manipt.data.image_set import require_files
from manipt.runs.data import load_data
from manipt.runs.run import resolve_seed
from manipt.runs.settings import resolve_backbone
from manipt.utils.errors import ManiptError

from .registration import extend_cfg
from .trainer import DasslTrainer


class SplitsDataset(DatasetBase):  # type: ignore[misc]
    """A Dassl data set with the images of `splits`."""

    def __init__(self, splits: Splits) -> None:
        def to_datums(items: list[Item]) -> list[Datum]:
            require_files(splits.images, items)
            return [
                Datum(str(splits.images / path), label, classname=splits.classnames[label])
                for path, label in items
            ]

        self.image_dir: Path = splits.images
        self.official = splits.official
        test = to_datums(splits.test)
        super().__init__(
            train_x=to_datums(splits.train) or test, val=to_datums(splits.val), test=test
        )


def create_trainer(cfg: CfgNode, training: bool) -> DasslTrainer:
    """Create a Dassl trainer for a manipt configuration.

    Args:
        cfg: The resolved configuration.
        training: Whether the run trains, and so needs the training images.

    Raises:
        ManiptError: If the data set is a custom one, or images are missing.
    """
    cfg = resolve_seed(cfg)
    backbone = resolve_backbone(cfg)
    if cfg.DATASET.NAME == CUSTOM_DATASET or (splits := load_data(cfg, training).splits).is_custom:
        raise ManiptError(
            "Dassl ignores photos' rotation and transparency; use the built-in engine"
        )
    if training:
        require_files(splits.images, splits.train, "train")
    DATASET_REGISTRY._do_register(cfg.DATASET.NAME, lambda _: SplitsDataset(splits), force=True)
    host_cfg = get_cfg_default()
    extend_cfg(host_cfg)
    settings = flatten_config(cfg) | {
        "INPUT.SIZE": (backbone.image_size,) * 2,
        "INPUT.PIXEL_MEAN": backbone.mean,
        "INPUT.PIXEL_STD": backbone.std,
        "INPUT.TRANSFORMS": tuple(dict.fromkeys([*cfg.INPUT.TRANSFORMS, "normalize"])),
    }
    for name, value in settings.items():
        section, leaf = get_parent_node(host_cfg, name)
        section[leaf] = value
    return build_trainer(host_cfg)
