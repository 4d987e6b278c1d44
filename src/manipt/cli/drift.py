"""Measure how far image features left CLIP's manifold (ManiPT's Algorithm 2)."""

import argparse
import sys
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING

from manipt.utils.errors import ManiptError, escape_control_characters

if TYPE_CHECKING:
    from manipt.runs.directory import RunDirectory
    from manipt.workflows.drift import Summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `manipt drift` to `parser`."""
    add = parser.add_argument
    add("run", type=Path, help="a training run, or an output tree for all its base-class runs")
    add("--root", help="the data root (default: the run's)")
    add("--ranks", nargs="+", type=int, default=[32, 64, 128, 256], help="default: 32 64 128 256")
    add("--limit", type=int, help="use this many evenly spaced test images (default: all)")
    add("--save", type=Path, metavar="FILE.npz", help="also save features and predictions")
    add("--figure-format", choices=["png", "pdf"], default="png", help="default: png")


def _read_stored_summary(directory: RunDirectory) -> Summary | None:
    """Return the content of `drift.json`, or None if it is absent, damaged or stale."""
    from manipt.workflows.drift import read_drift

    with suppress(ManiptError):
        return read_drift(directory)
    return None


def _print_summary(summary: Summary) -> None:
    from manipt.workflows.drift import describe_sample

    print(f"Measured on {describe_sample(summary)}")
    is_sample = summary["images"] < summary["of"]
    suffix = f" (on {summary['images']:,} images)" if is_sample else ""
    for rank, value in summary["drift"].items():
        print(f"drift at rank {rank}: {value:.4f}{suffix}")
    for name, statistics in summary["cosine"].items():
        text = ", ".join(f"{key} {value:.4f}" for key, value in statistics.items())
        print(f"cosine of {name} to frozen: {text}")
    for name, value in summary.items():
        if isinstance(value, float):  # The method's own statistics.
            print(f"{name}: {value:.4f}")
    if is_sample:
        print("PCA fits a sample more closely than all images, which inflates the drift.")
        print("Compare this drift only with that of samples of the same size.")


def _measure_run(directory: RunDirectory, args: argparse.Namespace) -> None:
    import numpy as np

    from manipt.utils.ownership import is_writable, write_owned_file
    from manipt.workflows import drift

    stored = _read_stored_summary(directory)
    if not (stored or is_writable(directory.drift)):  # Release 0.2.0 did not record its files.
        raise ManiptError(f"manipt did not make {directory.drift}; move it out of the run")
    archive = args.save and Path(f"{str(args.save).removesuffix('.npz')}.npz")
    if archive and not is_writable(archive):
        raise ManiptError(f"manipt did not make {archive}; give --save another name")
    measurement = drift.measure_drift(directory, args.ranks, args.limit, args.root)
    summary = measurement.summary
    if stored and summary["images"] < min(summary["of"], stored["images"]):
        print(f"kept {directory.drift}, which is of {stored['images']:,} images", file=sys.stderr)
    else:
        figure = drift.save_drift(directory, measurement, args.figure_format)
        print(f"drew {figure}", file=sys.stderr)
    if archive:
        arrays = {name: tensor.numpy() for name, tensor in measurement.features._asdict().items()}
        content = BytesIO()
        np.savez(content, paths=measurement.paths, classnames=measurement.classnames, **arrays)
        archive.parent.mkdir(parents=True, exist_ok=True)
        write_owned_file(archive, content.getvalue())
    _print_summary(summary)


def _is_measured(directory: RunDirectory, args: argparse.Namespace) -> bool:
    """Return whether the run has a drift at all `args.ranks`, on `args.limit` images or more."""
    stored = _read_stored_summary(directory)
    return (
        stored is not None
        and stored["images"] >= min(args.limit or stored["of"], stored["of"])
        and all(str(rank) in stored["drift"] for rank in args.ranks)
    )


def execute(args: argparse.Namespace) -> None:
    """Measure one run, or each base-class run of a tree that is not measured yet."""
    if args.limit is not None and args.limit < 1:
        raise ManiptError(f"--limit must be at least 1, not {args.limit}")

    from manipt.runs.directory import RunDirectory
    from manipt.workflows.drift import find_base_class_runs

    target = RunDirectory(args.run)
    if target.is_run():
        _measure_run(target, args)
        return
    directories = find_base_class_runs(target.path)
    if not directories:
        raise ManiptError(
            f"{args.run} has no run's config.yaml, and no finished base-class run with prompts "
            "below it; give the directory of a training run or an output tree"
        )
    if args.save:
        raise ManiptError(f"--save takes the features of one run, but {args.run} is a tree")
    failure_count = 0
    for directory in directories:
        is_measured = _is_measured(directory, args)
        status = "measured already" if is_measured else "measuring"
        print(f"{status}: {escape_control_characters(directory.path)}", flush=True)
        try:
            if not is_measured:
                _measure_run(directory, args)
        except ManiptError as error:
            failure_count += 1
            print(f"failed: {error}")
    if failure_count:
        raise ManiptError(f"{failure_count} of {len(directories)} runs failed; see the lines above")
    print("All runs are measured; see `manipt report` with `--table 6 17`")
