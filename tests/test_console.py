"""Signal handling and logging of a command."""

import logging.config
import logging.handlers
import os
import signal
import subprocess
import sys

import pytest

DATALOADER_SCRIPT = """
import multiprocessing, os, time, torch
from manipt.data.decoding import START_METHOD
from manipt.utils.console import command_context
with command_context():
    options = {"persistent_workers": True, "multiprocessing_context": START_METHOD}
    batches = iter(torch.utils.data.DataLoader(range(9), num_workers=2, **options))
    next(batches), next(batches)
    workers = multiprocessing.active_children()
    try:
        print(*(worker.pid for worker in workers), flush=True)
        time.sleep(60)
    finally:  # like a run that is still closing its files when the workers end
        print("stopping", flush=True)
        for worker in workers:
            os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
        print("closed", flush=True)
"""


@pytest.mark.parametrize("first_recipient", ["the main process", "a worker"])
@pytest.mark.usefixtures("forked_python")
def test_sigterm_to_all_processes_prints_no_traceback(first_recipient):
    """Slurm signals every process of a job, in no fixed order."""
    with subprocess.Popen(
        [sys.executable, "-c", DATALOADER_SCRIPT],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        workers = list(map(int, process.stdout.readline().split()))
        assert len(workers) == 2
        os.kill(workers.pop() if first_recipient == "a worker" else process.pid, signal.SIGTERM)
        assert process.stdout.readline() == "stopping\n"
        for worker in workers:
            os.kill(worker, signal.SIGTERM)
        remaining_output, output = process.communicate()
    assert remaining_output == "closed\n"
    assert output.splitlines()[-1].startswith("interrupted; ")
    assert "Traceback" not in output
    assert process.returncode == 130


@pytest.fixture
def log_records():
    """The records that an application's handler receives. Teardown restores the logging setup."""
    logger, handler = logging.getLogger("manipt"), logging.handlers.BufferingHandler(10_000)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield handler.buffer
    logging.disable(logging.NOTSET)
    for name in list(logging.root.manager.loggerDict):
        logging.getLogger(name).disabled = False
    logger.setLevel(logging.NOTSET)
    logger.removeHandler(handler)


@pytest.mark.parametrize(
    "disable_logging",
    [
        lambda: logging.config.dictConfig({"version": 1}),
        lambda: logging.disable(logging.WARNING),
        lambda: logging.getLogger("manipt").setLevel(logging.ERROR),
    ],
    ids=["dictConfig", "disable", "setLevel"],
)
def test_application_logging_config_does_not_affect_the_log_file(
    train, log_records, disable_logging
):
    train("CoOp", "earlier")  # Creates the loggers of lazily imported modules.
    log_records.clear()
    disable_logging()
    assert "* accuracy" in (train("CoOp") / "log.txt").read_text()
    assert not log_records


def test_application_handler_receives_the_log_messages(train, log_records):
    log = (train("CoOp") / "log.txt").read_text()
    assert "* accuracy" in log
    assert log in "".join(f"{record.getMessage()}\n" for record in log_records)
