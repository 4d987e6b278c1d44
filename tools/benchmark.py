"""Checks and times manipt against the reference implementation, on the GPU if there is one.

By default it runs all suites. docs/performance.md explains the tables.
"""

import argparse
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.append(str(Path(__file__).resolve().parent.parent))  # for the reference, in tests/

from manipt.utils.console import command_context
from tools.benchmarks import checks, commands, evaluation, head, profile, steps
from tools.benchmarks.bench import Bench

SUITES = {
    "checks": checks,
    "steps": steps,
    "profile": profile,
    "evaluation": evaluation,
    "commands": commands,
    "head": head,
}


def main() -> None:
    """Run the suites that the command line selects, and print their tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    add("--backbone", default="ViT-B/16")
    add("--random-weights", action="store_true", help="of the same shape; needs no network")
    add("--precision", choices=["fp16", "bf16", "fp32"], default="fp16", help="as PREC")
    add("--compile", action="store_true", help="as MODEL.COMPILE")
    add("--repeats", type=int, default=3, help="timed runs, of which the median is shown")
    add(
        "--rows",
        nargs="+",
        default=steps.ROWS,
        metavar="TRAINER:BATCH:CLASSES",
        help="of steps and profile",
    )
    add("--no-plain", action="store_true", help="in steps, time manipt alone")
    add("--images", type=int, default=2000, help="for checks and evaluation")
    add("--runs", nargs="+", default=commands.RUNS, metavar=commands.FORMAT, help="of commands")
    add("--heads", nargs="+", default=head.HEADS, metavar="CLASSES:SHOTS", help="of head")
    args = parser.parse_args()
    unknown = set(args.suites) - set(SUITES)
    if unknown:
        parser.error(f"unknown suite {min(unknown)!r}")

    with command_context(), TemporaryDirectory() as temporary_directory:
        os.environ["MANIPT_CACHE"] = str(Path(temporary_directory, "cache"))
        bench = Bench.create(args, Path(temporary_directory))
        print(bench.describe_environment())
        for suite in args.suites or SUITES:
            print(f"\n{SUITES[suite].__doc__}\n", flush=True)
            SUITES[suite].run(bench)


if __name__ == "__main__":
    main()
