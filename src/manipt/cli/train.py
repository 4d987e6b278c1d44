"""Train or evaluate one run, with the flags of CoOp's train.py."""

import argparse
from pathlib import Path
from typing import Any

from manipt.utils.errors import ManiptError

FLAG_KEYS = {
    "root": "DATASET.ROOT",
    "output_dir": "OUTPUT_DIR",
    "resume": "RESUME",
    "seed": "SEED",
    "device": "DEVICE",
    "transforms": "INPUT.TRANSFORMS",
    "trainer": "TRAINER.NAME",
    "backbone": "MODEL.BACKBONE.NAME",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `manipt train` to `parser`."""
    add = parser.add_argument
    add("--root", help="data directory in CoOp's layout (default: data)")
    add("--output-dir", help="the run's directory; an unfinished run there is resumed")
    add("--trainer", help="ManiPT, SparseKgCoOp, CoOp, ZeroshotCLIP, ...")
    add("--dataset-config-file", type=Path, help="YAML that names the data set")
    add("--config-file", type=Path, help="trainer YAML (default: the method's published recipe)")
    add(
        "--backbone",
        help="ViT-B/16, ViT-B/32, ViT-L/14, RN50, an open_clip name or hf-hub:ORG/NAME",
    )
    add("--seed", type=int, help="0 or more (default: a random one, which is recorded)")
    add("--device", help="cpu, cuda, cuda:N or mps (default: a CUDA GPU if there is one)")
    add("--transforms", nargs="+", help="training augmentations")
    add("--resume", help="continue the unfinished run of another directory")
    add("--overwrite", action="store_true", help="replace the run in --output-dir")
    add("--eval-only", action="store_true", help="evaluate the prompts in --model-dir")
    add("--model-dir", type=Path, help="directory of a training run, whose settings are inherited")
    add("--load-epoch", type=int, help="epoch of the prompts to evaluate (default: the final ones)")
    add("--no-train", action="store_true", help="check all inputs and stop")
    add(
        "--engine",
        choices=["builtin", "dassl"],
        default="builtin",
        help="training engine (default: builtin)",
    )
    add("opts", nargs=argparse.REMAINDER, metavar="KEY VALUE", help="settings, after all flags")


def read_overrides(args: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that the flags and KEY VALUE pairs in `args` set, by key.

    Raises:
        ManiptError: If a flag follows the pairs.
    """
    from manipt.config.load import read_pairs

    if misplaced_flags := [argument for argument in args.opts if argument.startswith("--")]:
        raise ManiptError(f"put {misplaced_flags[0]} before the KEY VALUE pairs")
    flags = {key: getattr(args, flag) for flag, key in FLAG_KEYS.items()}
    return {k: v for k, v in flags.items() if v not in (None, "")} | read_pairs(args.opts)


def check_flags(args: argparse.Namespace) -> None:
    """Raise `ManiptError` if `args` has --model-dir or --load-epoch without --eval-only."""
    if (args.model_dir or args.load_epoch) and not args.eval_only:
        raise ManiptError(
            "--model-dir and --load-epoch require --eval-only; to continue training from "
            "saved prompts, set MODEL.INIT_WEIGHTS"
        )


def execute(args: argparse.Namespace) -> None:
    """Resolve the configuration from `args`, and train or evaluate the run.

    Raises:
        ManiptError: If the flags, settings or inputs are invalid.
    """
    overrides = read_overrides(args)
    check_flags(args)

    from manipt.config.load import override_config
    from manipt.runs.inheritance import configure_test
    from manipt.runs.settings import configure

    config_files = args.config_file, args.dataset_config_file
    if args.model_dir and args.overwrite and "OUTPUT_DIR" in overrides:
        # The test inherits nothing from the one that it replaces.
        cfg = configure_test(overrides | {"OUTPUT_DIR": ""}, args.model_dir, *config_files)
        launch_run(args, override_config(cfg, {"OUTPUT_DIR": overrides["OUTPUT_DIR"]}))
    elif args.model_dir:
        launch_run(args, configure_test(overrides, args.model_dir, *config_files))
    else:
        launch_run(args, configure(overrides, *config_files))


def launch_run(args: argparse.Namespace, cfg: Any) -> None:
    """Execute a run, replacing an existing one under --overwrite.

    Args:
        args: The arguments of `manipt train`.
        cfg: The resolved configuration.

    Raises:
        ManiptError: If an evaluation would overwrite trained prompts.
    """
    from manipt.workflows.benchmark import open_output

    is_dry_run = args.no_train and not args.eval_only
    with open_output(cfg, not args.eval_only, args.overwrite and not is_dry_run) as run_cfg:
        _execute_run(args, run_cfg)


def _execute_run(args: argparse.Namespace, cfg: Any) -> None:
    from manipt.runs.run import prepare_run
    from manipt.training.engine import BuiltinEngine, Engine
    from manipt.training.execute import execute

    training = not args.eval_only
    engine: Engine
    if args.engine == "dassl":
        from manipt.dassl.launch import create_trainer

        engine = trainer = create_trainer(cfg, training)
        run = trainer.prepare(training, args.model_dir, args.load_epoch)
    else:
        run = prepare_run(cfg, training, args.model_dir, args.load_epoch)
        engine = BuiltinEngine(run)
    if args.no_train and training:
        run.compute_fingerprints()
        print("All inputs are in order")
    else:
        execute(run, engine)
