"""Run a whole protocol of the papers: every trainer, data set and seed."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from manipt.utils.errors import ManiptError
from manipt.workflows.reproduce.stages import SEEDS, SHOTS

MAX_SEED_COUNT = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `manipt reproduce` to `parser`."""
    add = parser.add_argument
    add("protocol", choices=["base2new", "generalised", "fewshot", "xd", "dg", "ablation"])
    add("--trainers", nargs="+", default=["ManiPT"], help="default: ManiPT")
    add(
        "--datasets", nargs="+", default=[], help="for xd and dg the targets (default: the paper's)"
    )
    add("--seeds", nargs="+", help="numbers, or ranges such as 1-20 (default: 1-3)")
    add("--shots", nargs="+", type=int, help="default: 16, or 1 2 4 8 16 for fewshot")
    add("--root", type=Path, default=Path("data"), help="the data root (default: data)")
    add("--output-dir", type=Path, default=Path("output"), help="the output root (default: output)")
    add("--set", nargs="+", action="extend", default=[], metavar="KEY VALUE", help="for every job")
    add(
        "--sweep",
        nargs="+",
        action="append",
        default=[],
        metavar=("KEY", "VALUE"),
        help="run every job with each value; repeat it for all combinations",
    )
    add("--overwrite", action="store_true", help="replace the runs of other settings or inputs")
    add("--gpus", nargs="+", help="local GPUs to use (default: all)")
    add("--jobs-per-gpu", type=int, default=1, metavar="N", help="concurrent jobs (default: 1)")
    add("--slurm", nargs="*", metavar="OPTION=VALUE", help="submit to Slurm, with sbatch options")
    add("--dry-run", action="store_true", help="list the jobs and downloads, and stop")


def parse_seeds(arguments: Sequence[str]) -> list[int]:
    """Return the distinct seeds in `arguments`, each of which is a number or an inclusive range.

    Raises:
        ManiptError: If an argument is neither, or a range has more than `MAX_SEED_COUNT` seeds.
    """
    seeds: list[int] = []
    for argument in arguments:
        match = re.fullmatch(r"(\d{1,10})(?:-(\d{1,10}))?", argument)
        seed_range = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 0 < len(seed_range) <= MAX_SEED_COUNT:
            raise ManiptError(
                "--seeds takes integers of 0 or more, and ascending ranges of up to "
                f"{MAX_SEED_COUNT:,} seeds such as 1-20, not {argument!r}"
            )
        seeds += seed_range
    return list(dict.fromkeys(seeds))


def _validate_flags(args: argparse.Namespace) -> None:
    if args.protocol == "ablation" and args.trainers != ["ManiPT"]:
        raise ManiptError("the ablations are ManiPT's; omit --trainers")
    if args.jobs_per_gpu < 1:
        raise ManiptError(f"--jobs-per-gpu must be at least 1, not {args.jobs_per_gpu}")
    if args.jobs_per_gpu > 1 and args.slurm is not None:
        raise ManiptError("--jobs-per-gpu applies to local GPUs; omit it with --slurm")


def execute(args: argparse.Namespace) -> None:
    """Run the protocol's unfinished jobs, and verify the inputs of its finished jobs."""
    _validate_flags(args)
    seeds = parse_seeds(args.seeds) if args.seeds else SEEDS

    from manipt.config.load import read_pairs
    from manipt.workflows.reproduce import downloads, grid, launch, plan, slurm, sweeps

    sbatch_options = slurm.parse_sbatch_options(args.slurm or [])
    combinations = sweeps.list_combinations(args.sweep)
    grid.validate_overrides(args.protocol, read_pairs(args.set), combinations[0])
    output_root = args.output_dir.expanduser().absolute()
    data_root = args.root.expanduser().absolute()
    datasets = list(dict.fromkeys(args.datasets))
    shots = list(dict.fromkeys(args.shots or (SHOTS if args.protocol == "fewshot" else [16])))
    unswept = grid.build_chains(
        args.protocol, args.trainers, datasets, seeds, shots, output_root, tuple(args.set)
    )
    job_chains = list(grid.expand_sweep(unswept, combinations))
    chains = [
        plan.plan_chain(chain, data_root, output_root, args.overwrite) for chain in job_chains
    ]
    commands = [command for chain in chains for command in chain]
    finished_count = sum(command.is_finished for command in commands)
    summary = f"{len(commands) - finished_count} jobs to run, {finished_count} to verify"

    if args.dry_run:
        for command in commands:
            action = "resume" if (output_root / command.name).exists() else "run"
            print(f"{'verify' if command.is_finished else action:6} {command.name}")
        jobs = [job for chain in job_chains for job in chain]
        missing = "".join(f"\n  {line}" for line in downloads.list_downloads(jobs, data_root))
        print(f"{summary}\nTo download:{missing or ' nothing'}")
        return

    gpus = launch.select_gpus(args.gpus) if args.slurm is None else []
    print(summary, flush=True)
    log_directory = output_root / "logs"
    log_directory.mkdir(parents=True, exist_ok=True)
    if args.slurm is None:
        failures = launch.run_locally(chains, log_directory, gpus * args.jobs_per_gpu)
    else:
        failures = slurm.run_on_slurm(chains, log_directory, sbatch_options)
    for name, reason in failures:
        print(f"failed: {name}: {reason}")
    if failures:
        raise ManiptError(
            f"{len(failures)} jobs failed (output in {log_directory}); rerun to retry only those"
        )
    print(f"All jobs are finished; see `manipt report {args.output_dir}`")
