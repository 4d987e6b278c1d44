"""Download benchmarks into CoOp's layout, or check a copy against the paper's counts."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from manipt.utils.errors import ManiptError, abbreviate_list

if TYPE_CHECKING:
    from manipt.data import Benchmark


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `manipt data` to `parser`."""
    add = parser.add_argument
    add("action", choices=["download", "check"])
    add("names", nargs="*", default=["all"], metavar="NAME", help="such as dtd (default: all)")
    add("--root", type=Path, default=Path("data"), help="the data directory (default: data)")
    add("--archive", type=Path, nargs="+", default=[], help="files to use instead of downloading")
    add("--trees", action="store_true", help="include the attribute trees that TAP needs")


def execute(args: argparse.Namespace) -> None:
    """Download or check each benchmark in `args.names`, and print its status."""
    from manipt.data.benchmark import DATASETS, find_benchmark
    from manipt.data.descriptions import find_descriptions
    from manipt.data.download import download_benchmark

    root = args.root.expanduser()
    benchmarks = [benchmark for benchmark in DATASETS.get_entries().values() if benchmark.sources]
    selected = benchmarks if args.names == ["all"] else list(map(find_benchmark, args.names))
    if unsupported := [benchmark.short_name for benchmark in selected if not benchmark.sources]:
        raise ManiptError(
            f"{unsupported[0]} is not a benchmark, so it has nothing to {args.action}"
        )
    known_files = [source.file for benchmark in selected for source in benchmark.sources]
    known_files += [
        name for benchmark in selected for name in _list_description_files(benchmark, args.trees)
    ]
    archives = [archive.expanduser() for archive in args.archive]
    for archive in archives:
        if not archive.is_file() or archive.name not in known_files:
            raise ManiptError(
                f"{archive} must be an existing file named one of "
                f"{abbreviate_list(dict.fromkeys(known_files), 8)}"
            )
    failed = []
    for benchmark in selected:
        description_files = _list_description_files(benchmark, args.trees)
        try:
            if args.action == "download":
                download_benchmark(benchmark, root, archives)
                for name in description_files:
                    find_descriptions(root, name, archives=archives)
            print(
                f"{benchmark.short_name}: {_check_benchmark(benchmark, root, description_files)}",
                flush=True,
            )
        except ManiptError as error:
            if len(selected) == 1:
                raise
            print(f"{benchmark.short_name}: {error}", flush=True)
            failed.append(benchmark.short_name)
    if failed:
        raise ManiptError(
            f"not ready: {abbreviate_list(failed, 15)}; the lines above say what each needs"
        )


def _list_description_files(benchmark: Benchmark, trees: bool) -> list[str]:
    from manipt.data.descriptions import get_tree_name

    name = benchmark.descriptions
    return [name, get_tree_name(name)] if trees else [name]


def _check_benchmark(benchmark: Benchmark, root: Path, description_files: list[str]) -> str:
    from manipt.data.descriptions import find_descriptions, read_descriptions
    from manipt.data.image_set import require_files
    from manipt.data.split_file import SplitFile

    splits = benchmark.read(root)
    # A download never replaces what is there, and what is there may be the user's own work.
    advice = "give another --root, or move that aside and run `manipt data download`"
    try:
        require_files(splits.images, [*splits.train, *splits.val, *splits.test])
    except ManiptError as error:
        raise ManiptError(f"{error}, or {advice}") from error
    if splits.official is False and isinstance(benchmark.read, SplitFile):
        difference = f"{root / benchmark.read.file} is not CoOp's split"
    else:
        difference = f"the copy in {splits.images} is not the published one"
    counts = len(splits.classnames), len(splits.train), len(splits.test)
    summary = "{:,} classes, {:,} train and {:,} test images"
    if benchmark.counts and counts != benchmark.counts:
        raise ManiptError(
            f"found {summary.format(*counts)} instead of {summary.format(*benchmark.counts)}, so "
            f"{difference}; {advice}"
        )
    if splits.official is False:
        raise ManiptError(f"{difference}; {advice}")
    for name in description_files:
        read_descriptions(find_descriptions(root, name, fetch=False), splits.classnames)
    return f"ok, {summary.format(*counts)}"
