"""The real trackers, offline, get a run's settings, each epoch once, and its results."""

import json
import sys

import pytest

from manipt.training.metrics_log import read_metrics
from manipt.training.trackers import MlflowTracker

from .processes import run_distributed
from .support import interrupt_training, read_run_results


@pytest.fixture(autouse=True)
def configure_offline_trackers(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    environment = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_SILENT": "true",
        **{f"WANDB{name}_DIR": tmp_path for name in ("", "_CACHE", "_CONFIG", "_DATA")},
        "MLFLOW_DISABLE_TELEMETRY": "true",
        # Creating a database takes seconds, so the tests share one.
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path_factory.getbasetemp() / 'mlflow.db'}",
        "MLFLOW_EXPERIMENT_NAME": tmp_path.name,
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))


@pytest.fixture
def list_mlflow_runs(tmp_path):
    mlflow = pytest.importorskip("mlflow")

    def list_runs():
        """Return each run, newest first, with the epochs and values of its loss curve."""
        client = mlflow.MlflowClient()
        runs = client.search_runs([client.get_experiment_by_name(tmp_path.name).experiment_id])
        histories = (client.get_metric_history(run.info.run_id, "epoch/loss") for run in runs)
        curves = [sorted((m.step, m.value) for m in history) for history in histories]
        return list(zip(runs, curves, strict=True))

    return list_runs


def read_loss_curve(run):
    return [(row["epoch"], row["loss"]) for row in read_metrics(run / "metrics.csv")]


def test_mlflow_continues_a_resumed_run_and_starts_anew_on_overwrite(
    train, list_mlflow_runs, monkeypatch
):
    settings = {"TRAIN.TRACKERS": "mlflow"}
    interrupt_training(monkeypatch, lambda: train("CoOp", settings=settings), epoch=2)
    assert [tracked.info.status for tracked, _ in list_mlflow_runs()] == ["KILLED"]
    for _ in range(2):
        run = train("CoOp", settings=settings)
        ((tracked, curve),) = list_mlflow_runs()
        assert curve == read_loss_curve(run)
    assert tracked.info.status == "FINISHED"
    assert tracked.info.run_name == "CoOp-EuroSAT-base-4shots-seed1"
    assert tracked.data.params["OPTIM.MAX_EPOCH"] == "3"
    assert tracked.data.metrics["final/accuracy"] == read_run_results(run)["accuracy"]

    train("CoOp", flags=["--overwrite"], settings=settings | {"OPTIM.MAX_EPOCH": 1})
    (tracked, curve), (_, old_curve) = list_mlflow_runs()
    assert (len(curve), len(old_curve), tracked.data.params["OUTPUT_DIR"]) == (1, 3, str(run))


def test_failing_tracker_loses_no_training_and_catches_up(
    train, list_mlflow_runs, monkeypatch, capsys
):
    def raise_error(*_):
        raise ConnectionError("the server is down")

    with monkeypatch.context() as patch:
        patch.setattr(MlflowTracker, "log_epochs", raise_error)
        run = train("CoOp", settings={"TRAIN.TRACKERS": "mlflow"})
    assert "mlflow failed (the server is down)" in capsys.readouterr().err
    train("CoOp", settings={"TRAIN.TRACKERS": "mlflow"})
    ((tracked, curve),) = list_mlflow_runs()
    assert (tracked.info.status, curve) == ("FINISHED", read_loss_curve(run))


def read_wandb_records(path):
    """Parse an offline run's log, whose 32 KiB blocks hold fragments with 7-byte headers."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, offset, message = path.read_bytes(), 7, b""
    while offset < len(content):
        if -offset % 32768 < 7:
            offset += -offset % 32768
        length, fragment_type = (
            int.from_bytes(content[offset + 4 : offset + 6], "little"),
            content[offset + 6],
        )
        message += content[offset + 7 : offset + 7 + length]
        offset += 7 + length
        if fragment_type in (1, 4):  # a whole record, or its last fragment
            yield Record.FromString(message)
            message = b""


def decode_wandb_items(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_wandb_gets_a_resumed_run_under_one_id(train, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    settings = {"TRAIN.TRACKERS": "wandb"}
    try:
        interrupt_training(monkeypatch, lambda: train("CoOp", settings=settings), epoch=2)
        run = train("CoOp", settings=settings)
    finally:
        wandb.teardown()
    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"), key=lambda f: f.stat().st_mtime)
    assert len({file.name for file in files}) == 1
    records = list(read_wandb_records(files[-1]))
    started = next(record.run for record in records if record.HasField("run"))
    assert (started.project, started.display_name) == ("manipt", "CoOp-EuroSAT-base-4shots-seed1")
    assert decode_wandb_items(started.config.update)["OPTIM.MAX_EPOCH"] == 3
    rows = [decode_wandb_items(r.history.item) for r in records if r.HasField("history")]
    assert [(row["_step"], row["epoch/loss"]) for row in rows] == read_loss_curve(run)
    summary = decode_wandb_items(item for record in records for item in record.summary.update)
    assert summary["final/accuracy"] == read_run_results(run)["accuracy"]


def test_tensorboard_gets_the_settings_and_results_also_of_a_test(train, evaluate):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    training = train("CoOp")
    for run in (training, evaluate(training, "CoOp", settings={"TRAIN.TRACKERS": "tensorboard"})):
        events = reader.EventAccumulator(str(run / "tensorboard")).Reload()
        (event,) = events.Scalars("final/accuracy")
        assert event.value == pytest.approx(read_run_results(run)["accuracy"])
        (text,) = events.Tensors("settings/text_summary")
        assert b"TRAINER.NAME: CoOp" in text.tensor_proto.string_val[0]
        assert b"OPTIM.LR" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]


def test_missing_library_is_an_error_before_training(
    train, tmp_path, monkeypatch, assert_cli_error
):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert_cli_error(lambda: train("CoOp", settings={"TRAIN.TRACKERS": "wandb"}), "'.[wandb]'")
    assert not (tmp_path / "run/metrics.csv").exists()


def test_only_the_first_process_reports(build_train_arguments, list_mlflow_runs, tmp_path):
    run_distributed(build_train_arguments("CoOp", settings={"TRAIN.TRACKERS": "mlflow"}), tmp_path)
    ((tracked, curve),) = list_mlflow_runs()
    assert (tracked.info.status, curve) == ("FINISHED", read_loss_curve(tmp_path / "run"))


def test_run_with_extra_inputs_has_its_own_group(train, list_mlflow_runs):
    train("ZeroshotCLIP", settings={"TRAIN.TRACKERS": "mlflow", "TEST.TRANSDUCTIVE": True})
    ((tracked, _),) = list_mlflow_runs()
    assert tracked.data.tags["group"] == "ZeroshotCLIP-EuroSAT-base-4shots-test_images"
    assert tracked.data.params["extra_inputs"] == "test_images"
