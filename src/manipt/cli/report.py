"""Print the papers' tables from an output tree, and draw their figures."""

import argparse
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from manipt.utils.errors import ManiptError, escape_control_characters

if TYPE_CHECKING:
    from manipt.workflows.report.tables import Table

MAX_LISTED_SKIPS = 20
MAX_DEFAULT_CURVES = 4  # Each takes about a second to draw.
FIGURE_REQUIREMENTS = {
    "curves": "epochs in its metrics.csv",
    "reliability": "a predictions.csv",
    "tsne": "saved features; repeat its command with TEST.SAVE_FEATURES test",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `manipt report` to `parser`."""
    add = parser.add_argument
    add("output", type=Path, help="the root of the output tree")
    add(
        "--format",
        choices=["text", "markdown", "latex", "csv", "paper"],
        default="text",
        help="`paper` is a LaTeX document in the papers' layouts (default: text)",
    )
    add(
        "--table",
        nargs="+",
        default=[],
        metavar="NUMBER",
        help="ManiPT's 1-4 and 6-17, Sparse-KgCoOp's sparse2 and sparse3, or all",
    )
    add("--methods", nargs="+", default=[], help="the paper's lines: NAME or NAME:published")
    add("--deviations", action="store_true", help="add the deviations to the paper's tables")
    add("--published", type=Path, metavar="FILE.csv", help="columns: method, dataset, base, new")
    add("--compare", nargs=2, metavar="METHOD", help="print their paired difference instead")
    add("--best", action="store_true", help="use each method's best sweep row by validation")
    add("--draw", nargs="*", choices=FIGURE_REQUIREMENTS, help="(default: up to four curves)")
    add("--figures", type=Path, help="directory for the figures (default: OUTPUT/figures)")
    add("--figure-format", choices=["png", "pdf"], default="png", help="default: png")
    add("--save", type=Path, metavar="DIRECTORY", help="copy the runs' small result files there")


def _validate_flags(args: argparse.Namespace) -> None:
    is_paper = args.format == "paper"
    if args.methods and not is_paper:
        raise ManiptError("--methods chooses the lines of --format paper; add that")
    if args.compare and is_paper:
        raise ManiptError("--compare prints a table of its own; use --format latex with it")
    if args.best and not (is_paper or args.compare):
        raise ManiptError(
            "--best goes with --format paper or --compare; a sweep marks its best row"
        )


def _render_paper(args: argparse.Namespace, tables: list[Table], names: list[str]) -> str:
    from manipt.workflows.report.latex_document import render_document
    from manipt.workflows.report.paper_tables import build_paper_tables, create_missing_runs_error

    options = args.methods, args.best, args.deviations
    built = {name: build_paper_tables(name, tables, *options) for name in names}
    missing = [name for name, table in built.items() if not table]
    if missing and (missing == names or "all" not in args.table):
        raise create_missing_runs_error(missing[0])
    latex_tables = [table for blocks in built.values() for table in blocks]
    for warning in dict.fromkeys(text for table in latex_tables for text in table.warnings):
        print(f"warning: {warning}", file=sys.stderr)
    return render_document(latex_tables)


def _render(args: argparse.Namespace, tables: list[Table], names: list[str]) -> str:
    from manipt.workflows.report import comparison, formats, terminal

    if args.best and not any(row.best for table in tables for row in table.rows):
        raise ManiptError(f"{args.output} holds no validated sweep; omit --best")
    if args.format == "paper":
        return _render_paper(args, tables, names or ["1"])
    if args.compare:
        tables = comparison.compare_methods(tables, args.compare, args.best)
    if args.format == "text":
        return terminal.render_text(tables, shutil.get_terminal_size().columns)
    if args.format == "csv":
        return formats.render_csv(tables)
    return formats.render_markup(tables, is_latex=args.format == "latex")


def _draw(args: argparse.Namespace, tables: list[Table], skipped: dict[Path, str]) -> Iterator[str]:
    """Draw the figures, and yield the messages for the user."""
    from manipt.workflows.report import figures, run_figures

    directory = figures.FigureDirectory(args.figures or args.output / "figures", args.figure_format)
    yield from (f"drew {path}" for path in figures.draw_figures(tables, directory))
    groups, requested = run_figures.group_runs(tables), args.draw
    if requested is None:
        curve_count = sum(group.has_metrics() for group in groups)
        requested = ["curves"] if curve_count <= MAX_DEFAULT_CURVES else []
        if not requested:
            yield f"add --draw curves for {curve_count} figures of training curves"
    for name in dict.fromkeys(requested):
        draw = run_figures.DRAW_FUNCTIONS[name]
        paths = [path for group in groups for path in draw(group, directory, skipped)]
        yield from (f"drew {path}" for path in paths)
        if args.draw and not paths:
            yield f"drew no {name}: no finished run has {FIGURE_REQUIREMENTS[name]}"


def _print_skipped(skipped: dict[Path, str]) -> None:
    for path, reason in sorted(skipped.items())[:MAX_LISTED_SKIPS]:
        line = reason if str(path) in reason else f"{path}: {reason}"
        print(f"skipped: {escape_control_characters(line)}", file=sys.stderr)
    if len(skipped) > MAX_LISTED_SKIPS:
        print(f"skipped: {len(skipped) - MAX_LISTED_SKIPS:,} more", file=sys.stderr)


def execute(args: argparse.Namespace) -> None:
    """Print the tables, save the runs' results if requested, and draw the figures."""
    _validate_flags(args)

    from manipt.workflows.report import paper_tables
    from manipt.workflows.report.archive import archive_runs
    from manipt.workflows.report.protocols import build_tables
    from manipt.workflows.report.published_file import read_published_file

    names = list(paper_tables.PAPER_TABLES if "all" in args.table else dict.fromkeys(args.table))
    titles = {name: paper_tables.get_source_title(name) for name in names}
    skipped: dict[Path, str] = {}
    published = read_published_file(args.published.expanduser()) if args.published else []
    all_tables = build_tables(args.output, skipped, published, titles.values())
    _print_skipped(skipped)
    if not all_tables and skipped:
        raise ManiptError(f"no run in {args.output} can be reported; see those that were skipped")
    if not all_tables:
        raise ManiptError(
            f"{args.output} holds no runs of the scripts or of `manipt reproduce`; give the root "
            "of their output tree"
        )
    tables = all_tables
    if names and "all" not in args.table:
        tables = [t for t in all_tables if {t.title, t.protocol} & set(titles.values())]
        for name, title in titles.items():
            if not any(title in (table.title, table.protocol) for table in tables):
                raise paper_tables.create_missing_runs_error(name)
    sys.stdout.write(_render(args, tables, names))
    if args.save:
        run_count = archive_runs(all_tables, args.output, args.save.expanduser())
        print(f"saved the results of {run_count:,} runs in {args.save}", file=sys.stderr)
    damaged: dict[Path, str] = {}
    for message in _draw(args, tables, damaged):
        print(message, file=sys.stderr)
    _print_skipped(damaged)
