"""Times whole `fit` and `predict` commands against plain_fit.py, each with an empty cache."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from manipt.models.backbone import DEFAULT_BACKBONE, OPENAI_MODELS

PYTHON_FIT = "import manipt, sys; manipt.fit(*sys.argv[1:3], backbone=sys.argv[3])"
PYTHON_PREDICT = "import manipt, sys; manipt.load(sys.argv[1]).predict(sys.argv[2])"
COMMANDS = ("script", "fit", "predict", "python-fit", "python-predict")


def time_command(arguments: list[str]) -> str:
    """Run Python with `arguments`, and return its wall time, CPU time and peak memory as cells.

    Raises:
        subprocess.CalledProcessError: If the command fails.
    """
    with TemporaryDirectory() as cache_directory:
        environment = os.environ | {"MANIPT_CACHE": cache_directory}
        start_time = time.monotonic()
        process = subprocess.Popen(
            [sys.executable, *arguments], env=environment, stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - start_time
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, arguments)
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{seconds:.1f} | {usage.ru_utime + usage.ru_stime:.1f} | {peak_bytes / 1e9:.1f}"


def main() -> None:
    """Print one row of a Markdown table for each source and command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+", help="directories of class directories")
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    parser.add_argument(
        "--commands", nargs="+", choices=COMMANDS, default=COMMANDS, help="predict needs a fit"
    )
    args = parser.parse_args()
    backbone = args.backbone
    open_clip_name = OPENAI_MODELS[backbone][0] if backbone in OPENAI_MODELS else backbone
    print("| Source | Command | Wall (s) | CPU (s) | Peak (GB) |\n|---|---|---|---|---|")
    for source in args.sources:
        with TemporaryDirectory() as directory:
            run = ""
            for name in args.commands:
                run = str(Path(directory, name)) if name.endswith("fit") else run
                commands = {
                    "script": [
                        str(Path(__file__).with_name("plain_fit.py")),
                        source,
                        open_clip_name,
                    ],
                    "fit": [
                        "-m",
                        "manipt",
                        "fit",
                        source,
                        "--output-dir",
                        run,
                        "--backbone",
                        backbone,
                    ],
                    "predict": ["-m", "manipt", "predict", run, source],
                    "python-fit": ["-c", PYTHON_FIT, source, run, backbone],
                    "python-predict": ["-c", PYTHON_PREDICT, run, source],
                }
                print(f"| {source} | {name} | {time_command(commands[name])} |", flush=True)


if __name__ == "__main__":
    main()
