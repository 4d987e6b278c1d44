"""Reads ManiPT's ablation studies from `configs/ablations.yaml`."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import yaml

from manipt.config.load import get_config_path
from manipt.utils.files import read_text


class Variant(NamedTuple):
    """A row of an ablation study.

    Attributes:
        name: The row's name in the report.
        settings: Values of keys under `TRAINER.MANIPT`.
        published: The paper's base, new and harmonic-mean accuracy over all data sets, if any.
        labels: The row's leading cells in the paper. A boolean is a check mark or a cross.
    """

    name: str
    settings: dict[str, object]
    published: list[float]
    labels: list[str | bool]

    @property
    def pairs(self) -> tuple[str, ...]:
        """The settings as `KEY VALUE` arguments."""
        pairs = ((f"TRAINER.MANIPT.{key}", str(value)) for key, value in self.settings.items())
        return sum(pairs, ())

    def get_root(self, output_root: Path) -> Path:
        """Return the root of the variant's tree. Variants with equal settings share one."""
        name = ",".join(f"{key}={value}" for key, value in sorted(self.settings.items()))
        return output_root / "ablation" / name if name else output_root


class Study(NamedTuple):
    """A table or figure of the paper, with the header of its label columns."""

    title: str
    header: list[str]
    variants: list[Variant]


@cache
def load_studies() -> list[Study]:
    """Return the studies in the paper's order."""
    return [
        Study(
            title,
            study.get("header", []),
            [
                Variant(
                    str(name), row.get("set", {}), row.get("published", []), row.get("labels", [])
                )
                for name, row in study["rows"].items()
            ],
        )
        for title, study in yaml.safe_load(read_text(get_config_path("ablations.yaml"))).items()
    ]


def list_ablation_trees(output_root: Path) -> dict[Path, tuple[str, ...]]:
    """Map the root of each variant's tree under `output_root` to its `KEY VALUE` arguments."""
    variants = (variant for study in load_studies() for variant in study.variants)
    return {variant.get_root(output_root): variant.pairs for variant in variants}
