"""Whole `manipt train` commands on JPEGs of 500x375, first with an empty cache, then a warm one."""

import json
import os
import subprocess
import sys
import time

from manipt.method import METHODS

from .bench import Bench, get_peak_memory_gb, print_row

FORMAT = "TRAINER:CLASSES:SHOTS:TESTS_PER_CLASS:BATCH:EPOCHS"
RUNS = ["ManiPT:24:16:36:32:50", "SparseKgCoOp:24:16:36:32:100", "ManiPT:500:16:10:128:3"]


def run(bench: Bench) -> None:
    """Run each command of --runs twice, and print its times and memory."""
    columns = "Cache", "Command (s)", "Start-up (s)", "An epoch (s)", "Test (s)", "Host memory (GB)"
    print_row("Trainer", "Classes", "Train", "Test", "Epochs", *columns, header=True)
    for run_index, spec in enumerate(bench.args.runs):
        trainer, *numbers = spec.split(":")
        classes, shots, test_count, batch, epochs = map(int, numbers)
        settings = {
            "DATASET.ROOT": bench.write_data_root(classes, shots, test_count),
            "DATASET.NAME": "dtd",
            "DATASET.NUM_SHOTS": shots,
            "DATALOADER.TRAIN_X.BATCH_SIZE": batch,
            "MODEL.BACKBONE.NAME": bench.args.backbone,
            "MODEL.BACKBONE.WEIGHTS": bench.weights,
            "MODEL.COMPILE": bench.args.compile,
            "OPTIM.MAX_EPOCH": epochs,
            f"TRAINER.{METHODS[trainer].section}.PREC": bench.args.precision,
        }
        environment = os.environ | {"MANIPT_CACHE": str(bench.scratch / f"cache{run_index}")}
        # The second run has another seed, so only its test images are cached.
        for seed, cache in enumerate(("empty", "warm"), 1):
            output = bench.scratch / f"run{run_index}-{seed}"
            arguments = ["--trainer", trainer, "--seed", seed, "--output-dir", output]
            arguments += [argument for pair in settings.items() for argument in pair]
            start_time = time.perf_counter()
            process = subprocess.Popen(
                [sys.executable, "-m", "manipt", "train", *map(str, arguments)],
                stdout=subprocess.DEVNULL,
                env=environment,
            )
            _, status, usage = os.wait4(process.pid, 0)
            total = time.perf_counter() - start_time
            if status:
                sys.exit(f"error: the run {spec} failed")
            timing = json.loads((output / "results.json").read_text())["timing"]
            train, test = timing["train_seconds"], timing["test_seconds"]
            memory = get_peak_memory_gb(usage)
            sizes = classes, classes * shots, classes * test_count, epochs
            print_row(
                trainer, *sizes, cache, total, total - train - test, train / epochs, test, memory
            )
