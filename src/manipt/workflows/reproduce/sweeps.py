"""Hyperparameter sweeps. Each combination of values has its own output tree."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from urllib.parse import quote

from manipt.config.load import FlatConfig, parse_settings
from manipt.method import METHODS
from manipt.runs.settings import get_run_keys
from manipt.utils.errors import ManiptError, abbreviate_list
from manipt.utils.files import digest_json

SWEEP_DIRECTORY = "sweep"
MAX_VALUE_LENGTH, MAX_NAME_LENGTH = 40, 240


def list_combinations(sweeps: Sequence[Sequence[str]]) -> list[dict[str, str]]:
    """Return the Cartesian product of the swept values, or one empty combination.

    Args:
        sweeps: The arguments of each `--sweep`: a key, then its values.

    Raises:
        ManiptError: If a key is repeated or has no values.
    """
    axes: dict[str, list[str]] = {}
    for key, *values in sweeps:
        if not values:
            raise ManiptError(f"--sweep {key} has no values; write --sweep KEY VALUE VALUE ...")
        if key in axes:
            raise ManiptError(f"--sweep names {key} twice; give all its values at once")
        axes[key] = values
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def parse_combination(combination: FlatConfig, trainer: str) -> FlatConfig:
    """Convert the values to their keys' types, so that `1e-3` and `0.001` are equal.

    Raises:
        ManiptError: If `trainer` does not read a key of `combination`, or a value is invalid.
    """
    keys, prefix = get_run_keys(METHODS[trainer]), f"TRAINER.{METHODS[trainer].section}."
    for key in combination:
        if key.startswith("TRAINER.") and key not in keys:
            trainer_keys = abbreviate_list((name for name in keys if name.startswith(prefix)), 20)
            raise ManiptError(f"{trainer} does not read {key}; its keys are {trainer_keys}")
    values = parse_settings(keys, combination)
    return {key: values[key] for key in combination}


def format_directory_name(combination: FlatConfig) -> str:
    """Return `KEY=VALUE,...` for `combination`, with a digest in place of each long value."""

    def format_value(value: object) -> str:
        text = quote(str(value), safe="")
        return text if len(text) <= MAX_VALUE_LENGTH else digest_json(value)[:12]

    name = ",".join(f"{key}={format_value(combination[key])}" for key in sorted(combination))
    if len(name) > MAX_NAME_LENGTH:
        raise ManiptError(
            f"{len(combination)} swept keys need a directory name of {len(name)} characters, and "
            f"the limit is {MAX_NAME_LENGTH}; sweep fewer keys"
        )
    return name


def get_sweep_root(combination: FlatConfig, output_root: Path) -> Path:
    """Return the root of the tree of `combination`, which is `output_root` for an empty one."""
    if not combination:
        return output_root
    return output_root / SWEEP_DIRECTORY / format_directory_name(combination)
