"""Score a trained run on a labelled directory or CSV file, and show its mistakes."""

import argparse
import json
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

from manipt.utils.errors import escape_control_characters

from . import classes, flags, summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add = parser.add_argument
    add("run", type=Path, help="directory of a training run")
    add("source", type=Path, help="a directory per class, or a CSV of paths and labels")
    add("--output-dir", type=Path, help="for the files (default: RUN/evaluations/<source's name>)")
    add("--format", choices=["table", "csv", "json"], default="table")
    classes.add_arguments(parser)
    flags.add_reject_unknown(parser)
    flags.add_image_checks(parser)
    flags.add_hardware(parser)
    flags.add_layout(parser)


def execute(args: argparse.Namespace) -> None:
    """Evaluate a run as `args` specifies, and print the result in `args.format`."""
    from manipt.data.custom.manifest import EXCLUDED_SPLITS
    from manipt.workflows.evaluate import evaluate

    options = flags.get_overrides(
        args, "descriptions", "weights", *flags.IMAGE_CHECKS, *flags.HARDWARE, *flags.LAYOUT
    )
    # Standard output holds only the CSV or the JSON, so that it can be piped.
    with nullcontext() if args.format == "table" else redirect_stdout(sys.stderr):
        evaluation = evaluate(
            args.run,
            args.source,
            args.output_dir,
            classnames=classes.parse_class_names(args.classes),
            reject_unknown=args.reject_unknown,
            **options,
        )
    if args.format == "csv":
        table = evaluation.to_csv()
        print(escape_control_characters(table, keep="\n") if sys.stdout.isatty() else table, end="")
    elif args.format == "json":
        tables = {"mistakes": evaluation.mistakes, "suspects": evaluation.suspects}
        records = {name: [row._asdict() for row in rows] for name, rows in tables.items()}
        manifest = evaluation.manifest
        not_scored = {split: [e.path for e in manifest.select(split)] for split in EXCLUDED_SPLITS}
        not_scored |= {"invalid": manifest.invalid, "skipped": manifest.skipped}
        details = {"not_scored": not_scored, "unchecked": manifest.unchecked}
        print(json.dumps(evaluation.results | records | details, indent=2))
    elif evaluation.manifest.has_tags:
        print(f"\nMean average precision on {evaluation.results['total']:,} images")
        print(f"  {evaluation.results['mean_average_precision']:5.1f}%")
        summary.print_tag_metrics(evaluation)
        summary.print_details(evaluation, [])
    else:
        print(f"\nAccuracy on {evaluation.results['total']:,} images")
        print(f"  {summary.format_accuracy(evaluation)}")
        if "auroc" in evaluation.results:
            print(f"AUROC {evaluation.results['auroc']:.1f}%")
        summary.print_details(evaluation, [])
