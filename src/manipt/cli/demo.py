"""Compare zero-shot CLIP, ManiPT and the kernel head on scikit-learn's handwritten digits."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from manipt.utils.errors import ManiptError

NAMES = {"ZeroshotCLIP": "zero-shot CLIP", "ManiPT": "tuned by ManiPT", "KernelHead": "kernel head"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `manipt demo` to `parser`."""
    parser.add_argument(
        "--output-dir", type=Path, help="keep the runs here (default: discard them)"
    )
    parser.add_argument("opts", nargs="*", metavar="KEY VALUE", help="settings of the ManiPT run")


def execute(args: argparse.Namespace) -> None:
    """Run the three methods on the digits, and print their accuracies and training times."""
    from manipt.config.load import get_config_path, read_pairs
    from manipt.runs.run import prepare_run
    from manipt.runs.settings import configure
    from manipt.training.engine import BuiltinEngine
    from manipt.training.execute import execute

    overrides = read_pairs(args.opts)
    reserved = sorted(overrides.keys() & {"TRAINER.NAME", "OUTPUT_DIR", "TEST.NO_TEST"})
    if reserved:
        raise ManiptError(f"the demo sets {reserved[0]}; to choose it freely, use `manipt train`")
    shared = {key: value for key, value in overrides.items() if not key.startswith("TRAINER.")}
    rows = {}
    with TemporaryDirectory() as temporary_directory:
        output = args.output_dir or Path(temporary_directory)
        for trainer, settings in (
            ("KernelHead", shared),  # Its pass caches the frozen features for the other two.
            ("ZeroshotCLIP", shared),
            ("ManiPT", overrides),
        ):
            base_settings = {
                "TRAINER.NAME": trainer,
                "DATASET.ROOT": temporary_directory,
                "DATASET.DESCRIPTIONS": str(get_config_path("descriptions", "digits.json")),
                "OUTPUT_DIR": str(output / trainer),
            }
            cfg = configure(
                base_settings | settings, get_config_path("trainers", "ManiPT", "demo.yaml")
            )
            run = prepare_run(cfg)
            results = execute(run, BuiltinEngine(run))
            assert results is not None
            rows[trainer] = results
    print(f"\nAccuracy on {rows['ManiPT']['total']} held-out digits, and the time to train")
    for trainer, name in NAMES.items():
        accuracy, seconds = rows[trainer]["accuracy"], rows[trainer]["timing"]["train_seconds"]
        print(f"  {name:16}{accuracy:5.1f}%  {seconds:4.0f} s")
