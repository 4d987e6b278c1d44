"""Stores a run's per-epoch metrics: in its checkpoint and in metrics.csv."""

import csv
import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from manipt.utils.console import get_logger
from manipt.utils.errors import ManiptError
from manipt.utils.files import format_csv, read_text, write_atomically
from manipt.utils.ownership import find_available_path, write_owned_file

logger = get_logger(__name__)

Metrics = dict[str, float]  # of one epoch
LEADING_COLUMNS = ("epoch", "lr", "seconds", "loss")
STATE_PREFIX = "metrics/"  # of the metrics' tensor names in a checkpoint


def _get_columns(history: Sequence[Metrics]) -> list[str]:
    return [
        *LEADING_COLUMNS,
        *sorted({name for row in history for name in row} - set(LEADING_COLUMNS)),
    ]


def encode_history(history: Sequence[Metrics]) -> dict[str, Tensor]:
    """Return `history` as checkpoint tensors, so that a resume neither loses nor repeats a row."""
    return {
        STATE_PREFIX + name: torch.tensor(
            [row.get(name, math.nan) for row in history], dtype=torch.double
        )
        for name in _get_columns(history)
    }


def decode_history(state: Mapping[str, Tensor]) -> list[Metrics]:
    """Return the rows of metrics in the checkpoint `state`. An older checkpoint has none."""
    columns = {
        k.removeprefix(STATE_PREFIX): t.tolist()
        for k, t in state.items()
        if k.startswith(STATE_PREFIX)
    }
    return [
        {name: value for name, value in zip(columns, row, strict=True) if not math.isnan(value)}
        for row in zip(*columns.values(), strict=True)
    ]


def write_metrics(path: Path, history: Sequence[Metrics], is_final: bool = True) -> None:
    """Write the metrics as CSV.

    On Windows, a file that another program has open cannot be replaced. A write is then skipped,
    and the final one goes to the next available name.

    Args:
        path: The file to write.
        history: One row per epoch.
        is_final: Whether no later write follows.
    """
    columns = _get_columns(history)
    rows = [[int(row["epoch"]), *map(row.get, columns[1:])] for row in history]
    try:
        write_atomically(path, format_csv([columns, *rows]))
    except PermissionError:
        if is_final:
            fallback_path = find_available_path(path)
            write_owned_file(fallback_path, format_csv([columns, *rows]))
            logger.info(f"{path} is open in another program; all rows are in {fallback_path}")


def read_metrics(path: Path) -> list[Metrics]:
    """Return one row of metrics per epoch from the CSV file `path`.

    Raises:
        ManiptError: If the file is malformed.
    """
    try:
        header, *rows = csv.reader(io.StringIO(read_text(path)))
        history = [{k: float(v) for k, v in zip(header, row, strict=True) if v} for row in rows]
        if all("epoch" in row for row in history):
            return history
    except ValueError, csv.Error:
        pass
    raise ManiptError(f"{path} is not a CSV table of numbers with an epoch column; restore it")
