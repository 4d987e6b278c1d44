"""Implements `report --save`, which copies the small files that the report needs.

An archived run has no prompts, image lists or logs.
"""

from collections.abc import Sequence
from pathlib import Path

from manipt.config.defaults import ENGINE_KEYS
from manipt.config.load import as_node, read_yaml, to_yaml
from manipt.runs.directory import RunDirectory
from manipt.utils.errors import ManiptError
from manipt.utils.files import write_atomically, write_json

from .tables import Table


def archive_runs(tables: Sequence[Table], output_root: Path, archive_root: Path) -> int:
    """Copy each finished run of `tables` to the same relative path under `archive_root`.

    Returns:
        The number of runs.

    Raises:
        ManiptError: If a destination holds another run or other files. Nothing is written then.
    """
    runs = (score.run for table in tables for row in table.rows for score in row.scores)
    paths = sorted({run.directory.path.relative_to(output_root) for run in runs if run.results})
    for path in paths:
        _validate_destination(RunDirectory(output_root / path), RunDirectory(archive_root / path))
    for path in paths:
        _copy_run(RunDirectory(output_root / path), RunDirectory(archive_root / path), path)
    return len(paths)


def _validate_destination(run: RunDirectory, copy: RunDirectory) -> None:
    """The same run may be saved again, because it may have gained drift or validation results."""
    if not copy.record.exists():
        if copy.path.exists() and any(copy.path.iterdir()):
            raise ManiptError(f"{copy.path} holds files that --save did not write; save elsewhere")
    elif copy.results.exists() and not _is_same_run(run, copy):
        raise ManiptError(
            f"{copy.path} holds the results of another run; move it aside, or save elsewhere"
        )


def _is_same_run(run: RunDirectory, copy: RunDirectory) -> bool:
    results, saved_results = run.read_results() or {}, copy.read_results() or {}
    return (
        saved_results.items() <= results.items()
        and run.read_fingerprints() == copy.read_fingerprints()
        and run.get_prompts_digest() == copy.get_prompts_digest()
    )


def _copy_run(run: RunDirectory, copy: RunDirectory, relative_path: Path) -> None:
    """`results.json` is written last, so that an interrupted copy counts as unfinished."""
    local_paths = {key: ENGINE_KEYS[key].default for key in ("DATASET.ROOT", "RESUME")}
    settings = read_yaml(run.config) | local_paths | {"OUTPUT_DIR": relative_path.as_posix()}
    prompts_digest = run.get_prompts_digest()
    copy.path.mkdir(parents=True, exist_ok=True)
    write_json(copy.record, {"prompts": prompts_digest})
    write_atomically(copy.config, to_yaml(as_node(settings)))
    for path in filter(Path.exists, (run.inputs, run.metrics, run.drift, run.results)):
        write_atomically(copy.path / path.name, path.read_bytes())
