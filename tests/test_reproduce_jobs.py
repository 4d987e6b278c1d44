"""An interrupted job does not count as finished."""

import pytest

from manipt.cli import main
from manipt.workflows.report.protocols import build_tables
from manipt.workflows.reproduce.jobs import Job

from .support import interrupt_training


@pytest.fixture
def create_job(tiny_model, root, tmp_path):
    """A factory that returns a two-epoch `Job` for a seed, and a function that runs it."""

    def build(seed):
        extra = "MODEL.BACKBONE.NAME", str(tiny_model[0]), "OPTIM.MAX_EPOCH", "2"
        job = Job(
            "base2new_train", "CoOp", "eurosat", seed, tmp_path / "output", extra_arguments=extra
        )
        return job, lambda: main(job.build_arguments(root))

    return build


def test_existing_directory_is_not_a_finished_job(create_job, monkeypatch):
    job, run = create_job(1)
    overrides = dict(zip(job.extra_arguments[::2], job.extra_arguments[1::2], strict=True))
    interrupt_training(monkeypatch, run, epoch=2)
    assert job.directory.exists()
    assert not job.is_finished(overrides)
    run()
    assert job.is_finished(overrides)


def test_resumed_job_has_one_log_and_missing_seeds_are_reported(create_job, monkeypatch):
    (job, first), (_, second) = create_job(1), create_job(2)
    for run in (first, second):
        interrupt_training(monkeypatch, run, epoch=2)
    first()
    (log,) = job.directory.glob("log*")
    assert log.read_text().count("* accuracy") == 1
    row = build_tables(job.output_root)[0].rows[0]
    assert row.cells["Base"].seeds == 1
    assert "no seed 2, 3 for Base" in row.notes
