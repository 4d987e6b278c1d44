"""Writes the small files of finished runs, and reads the report's output."""

import csv
import io
import json
import shutil
import subprocess
from dataclasses import replace

import pytest

from manipt.config.load import to_yaml
from manipt.workflows.reproduce.jobs import Job
from manipt.workflows.reproduce.sweeps import get_sweep_root

LAMBDA = "TRAINER.MANIPT.LAMBDA"


def write_run(job, results, settings=None, fingerprints=None):
    """Write the run of `job` and return its directory. Without `results` it is unfinished."""
    job.directory.mkdir(parents=True)
    (job.directory / "config.yaml").write_text(to_yaml(job.configure(settings or {})))
    (job.directory / "inputs.json").write_text(json.dumps(fingerprints or {}))
    if results:
        (job.directory / "results.json").write_text(json.dumps(results))
    return job.directory


def write_swept_run(job, results, swept):
    return write_run(
        replace(job, output_root=get_sweep_root(swept, job.output_root)), results, swept
    )


def write_base2new(root, trainer, seed, base, new, val=None, dataset="dtd", **swept):
    """Write a training run and its test with these accuracies, and return the former's path."""
    training = Job("base2new_train", trainer, dataset, seed, root)
    write_swept_run(replace(training, stage="base2new_test"), {"accuracy": new}, swept)
    validation = {"val_accuracy": val} if val else {}
    return write_swept_run(training, {"accuracy": base, **validation}, swept)


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def compile_latex(source, directory):
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")
    (directory / "table.tex").write_text(source)
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "table.tex"]
    process = subprocess.run(command, cwd=directory, capture_output=True)
    assert process.returncode == 0, process.stdout[-1000:]
    assert b"Overfull" not in process.stdout
    assert b"too large" not in process.stdout
