"""The report as rows for a data frame: `manipt.read_report`."""

import warnings
from pathlib import Path
from typing import Any

from manipt.runs.build import PathArgument
from manipt.utils.errors import ManiptError, ManiptWarning, abbreviate_list

from .formats import list_records
from .protocols import build_tables
from .run_records import Skipped


def read_report(output_root: PathArgument = "output") -> list[dict[str, Any]]:
    """Return the rows of `manipt report --format csv`, for `pandas` or `polars.DataFrame(rows)`.

    Each row is one cell of a table, with its "table", "dataset", "method", "source", "column",
    "mean", "deviation", "seeds", "notes" and "extra_inputs", and a key "seed_N" for each seed.
    The "source" of local runs is "ours". All rows have the same keys, with None for no value.

    Args:
        output_root: The root of the output tree.

    Raises:
        ManiptError: If the tree holds no run that can be reported. If only some cannot, a
            ManiptWarning names them.
    """
    skipped: Skipped = {}
    tables = build_tables(Path(output_root).expanduser(), skipped)
    reasons = abbreviate_list(f"{path}: {reason}" for path, reason in sorted(skipped.items()))
    if not tables:
        detail = f"skipped {reasons}" if skipped else "give the root of an output tree"
        raise ManiptError(f"output_root {output_root} holds no run to report; {detail}")
    if skipped:
        warnings.warn(f"The report leaves out {reasons}", ManiptWarning, stacklevel=2)
    return list_records(tables)
