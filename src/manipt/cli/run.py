"""One job of a paper's protocol, in CoOp's output tree. The scripts call this."""

import argparse
from pathlib import Path

from manipt.utils.errors import ManiptError
from manipt.workflows.reproduce.stages import STAGES

from . import train
from .parser import Parser


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `manipt run` to `parser`."""
    add = parser.add_argument
    add("--root", default="data", help="data directory in CoOp's layout (default: data)")
    add("--output", type=Path, default=Path("output"), help="root of the tree (default: output)")
    add("--shots", type=int, default=16, help="training images per class (default: 16)")
    add("--recipe", default="", help="name in configs/trainers/TRAINER, or a YAML file")
    add("--overwrite", action="store_true", help="replace the job's earlier run")
    add("stage", choices=STAGES)
    add("trainer")
    add("dataset")
    add("seed", type=int)
    add("rest", nargs=argparse.REMAINDER, help="further arguments of `manipt train`")


def execute(args: argparse.Namespace) -> None:
    """Train or evaluate the job that `args` identifies.

    Raises:
        ManiptError: If an argument overrides a setting that the job determines.
    """
    from manipt.workflows.benchmark import create_job, resolve_job

    parser = Parser(prog="manipt train")
    train.add_arguments(parser)
    parser.set_defaults(root=args.root, overwrite=args.overwrite)
    train_args = parser.parse_args(args.rest)
    overrides = {"SEED": args.seed, "DATASET.NUM_SHOTS": args.shots}
    overrides |= train.read_overrides(train_args)
    if train_args.dataset_config_file:
        raise ManiptError("the script sets the data set; leave out --dataset-config-file")
    recipe = str(train_args.config_file or args.recipe)
    job = create_job(args.stage, args.trainer, args.dataset, args.output, recipe, overrides)
    train_args.eval_only |= bool(job.stage_spec.trained_by)
    train.check_flags(train_args)
    cfg, train_args.model_dir = resolve_job(job, overrides, train_args.model_dir)
    train.launch_run(train_args, cfg)
