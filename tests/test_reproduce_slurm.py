"""submitit's real batch script and signal handling, against a mock scheduler."""

import os
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pytest

from manipt import ManiptError
from manipt.workflows.reproduce import slurm
from manipt.workflows.reproduce.launch import Command

from .support import read_run_results

# Takes `PYTHON -u -m MODULE ARGUMENT...`, and runs MODULE with PYTHON as `sys.executable`.
RUN_MODULE = (
    "import runpy, sys; _, sys.executable, _, _, *sys.argv = sys.argv; "
    "runpy.run_module(sys.argv[0], run_name='__main__')"
)
# Each mock keeps its state in $CLUSTER.
MOCK_COMMANDS = {
    "sbatch": 'cp "$1" "$CLUSTER/batch.sh"; echo "Submitted batch job 7"',
    # The task runs in the real interpreter, so that it gets a signal no later than its worker.
    "srun": "while [[ $1 == --* ]]; do [[ $1 == --unbuffered ]] || shift; shift; done; "
    f'exec {shlex.join([sys.executable, "-c", RUN_MODULE])} "$@"',
    "sacct": 'echo "JobID|State|NodeList"; echo "7|RUNNING|node"',
    "scontrol": 'cd "$CLUSTER"; if [[ $1 == show ]]; then cat job; else echo "$@" >requests; '
    "! grep -q COMPLETING job; fi",
}


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """The directory of the mock commands, which is first on PATH."""
    directory = tmp_path / "cluster"
    directory.mkdir()
    for name, script in MOCK_COMMANDS.items():
        write_script(directory / name, script)
    monkeypatch.setenv("CLUSTER", str(directory))
    monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")
    return directory


def write_script(path, script):
    path.write_text(f"#!/usr/bin/env bash\n{script}\n")
    path.chmod(0o755)


@contextmanager
def start_process(arguments, environment):
    with subprocess.Popen(
        arguments, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("signal_number", "state", "requeued"),
    [
        (signal.SIGTERM, "JobState=RUNNING PreemptTime=2030-01-01T00:00:00", True),
        (signal.SIGTERM, "JobState=COMPLETING PreemptTime=2030-01-01T00:00:00", True),
        (signal.SIGUSR2, "JobState=RUNNING PreemptTime=None", True),
        (signal.SIGTERM, "JobState=COMPLETING PreemptTime=None", False),
    ],
    ids=["pre-empted", "requeued by Slurm", "out of time", "cancelled"],
)
@pytest.mark.usefixtures("forked_python")
def test_interrupted_job_is_requeued_unless_cancelled(
    tiny_model, root, tmp_path, cluster, signal_number, state, requeued
):
    (cluster / "job").write_text(f"JobId=7 {state}\n")
    node = os.environ | {"SLURM_JOB_ID": "7"}
    batch = ["bash", "-c", 'trap : TERM USR2; source "$CLUSTER/batch.sh"']
    arguments = [sys.executable, "-m", "manipt", "reproduce", "base2new", "--trainers", "CoOp"]
    arguments += ["--datasets", "eurosat", "--seeds", "1", "--shots", "1", "--root", root]
    arguments += [
        "--output-dir",
        tmp_path,
        "--slurm",
        "--set",
        "MODEL.BACKBONE.NAME",
        tiny_model[0],
    ]
    run = tmp_path / "base2new/train_base/eurosat/shots_1/CoOp/vit_b16_ctxv1/seed1"

    with start_process([*arguments, "OPTIM.MAX_EPOCH", "100"], os.environ) as reproduce:
        assert any(line.startswith("Submitted as 7") for line in reproduce.stdout)
        assert "#SBATCH --requeue\n" in (cluster / "batch.sh").read_text()
        with start_process(batch, node) as job:
            while job.poll() is None and not (run / "resume.safetensors").exists():
                time.sleep(0.005)
            os.killpg(job.pid, signal_number)
            job.communicate()
        assert not (run / "results.json").exists()
        assert not list(tmp_path.glob("logs/slurm/*result.pkl"))  # so the task has not failed
        assert (cluster / "requests").exists() == requeued
        if requeued:
            assert (cluster / "requests").read_text() == "requeue 7\n"
            subprocess.run(batch, env=node, check=True)
            assert "All jobs are finished" in reproduce.stdout.read()
            assert "Resuming after epoch" in (run / "log.txt").read_text()
            assert read_run_results(next(tmp_path.glob("base2new/test_new/**/seed1")))["total"] == 9


@pytest.mark.parametrize(
    ("arguments", "added", "removed"),
    [
        (["gres=gpu:a100:1"], {"gres": "gpu:a100:1"}, ["gpus-per-node"]),
        (["gres=tmp:10G"], {"gres": "tmp:10G"}, []),
        (
            ["gpus=1", "cpus_per_gpu=4"],
            {"gpus": "1", "cpus-per-gpu": "4"},
            ["gpus-per-node", "cpus-per-task"],
        ),
        (["exclusive", "gpus-per-node="], {"exclusive": True}, ["gpus-per-node"]),
    ],
)
def test_options_replace_conflicting_defaults(arguments, added, removed):
    defaults = {"time": "720", "requeue": True, "cpus-per-task": "8", "gpus-per-node": "1"}
    expected = {name: value for name, value in defaults.items() if name not in removed} | added
    assert slurm.parse_sbatch_options(arguments) == expected


@pytest.mark.parametrize("argument", ["time", "time=", "=gpu"])
def test_malformed_option_is_rejected(argument):
    with pytest.raises(ManiptError, match=r"needs a value|long options"):
        slurm.parse_sbatch_options([argument])


def test_suspended_job_is_not_done(cluster):
    write_script(cluster / "sacct", 'printf "JobID|State\\n7|SUSPENDED\\n8|FAILED\\n"')
    watcher = slurm._create_watcher()
    assert [watcher.is_done(job_id, "force") for job_id in "78"] == [False, True]


def test_large_grid_is_split_into_arrays_without_the_parent_jobs_variables(
    cluster, tmp_path, monkeypatch
):
    # The second submission is rejected, so that the test does not wait for results.
    script = 'cd "$CLUSTER"; grep -e --array "$1" >>arrays; env >environment; [[ ! -e seen ]]'
    write_script(cluster / "sbatch", f'{script} && touch seen && echo "Submitted batch job 7"')
    for name in ("SLURM_JOB_ID", "SLURM_MEM_PER_CPU", "SLURM_CONF"):
        monkeypatch.setenv(name, "1")
    chains = [[Command(str(index), [], is_finished=index < 50)] for index in range(1060)]
    with pytest.raises(ManiptError, match="Slurm rejected"):
        slurm.run_on_slurm(chains, tmp_path / "logs", slurm.parse_sbatch_options([]))
    assert re.findall(r"array=0-(\d+)", (cluster / "arrays").read_text()) == ["999", "10"]
    variables = re.findall(r"^SLURM\w+", (cluster / "environment").read_text(), re.MULTILINE)
    assert variables == ["SLURM_CONF"]
    assert os.environ["SLURM_JOB_ID"] == "1"
