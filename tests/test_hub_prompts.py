"""`manipt.load("hf-hub:ORG/NAME")`, against a hub on the loopback interface."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants

import manipt
from manipt.cli import main
from manipt.runs.prompts import PROMPTS_FILE, MethodCheckpoint, write_tensors
from manipt.workflows.export import export_model

from .support import snapshot_directory

LOCATION = "hf-hub:lab/prompts"


class HubHandler(BaseHTTPRequestHandler):
    """Serves /ORG/NAME/resolve/REVISION/FILE from the directory ORG/NAME."""

    def do_HEAD(self):
        repository, _, _, name = self.path[1:].rsplit("/", 3)
        self.server.requested_files.add(name)
        directory = self.server.directory / repository
        file = directory / name
        content = file.read_bytes() if file.is_file() else b""
        commit = hashlib.sha1(b"".join(snapshot_directory(directory).values())).hexdigest()
        self.send_response(200 if content else 404)
        if not content:
            error_code = "EntryNotFound" if directory.is_dir() else "RepoNotFound"
            self.send_header("X-Error-Code", error_code)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.directory, server.requested_files = tmp_path / "hub", set()
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub_cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield SimpleNamespace(
            directory=server.directory / "lab/prompts", requested_files=server.requested_files
        )
        server.shutdown()


def edit_metadata(directory, **fields):
    checkpoint = MethodCheckpoint.find(directory)
    write_tensors(checkpoint.path, checkpoint.tensors, checkpoint.metadata | fields)


def test_shared_run_predicts_follows_updates_and_opens_offline(
    hub, run_cli, tiny_model, monkeypatch
):
    run_cli("fit photos --output-dir run")
    main(["export", "run", "--output-dir", str(hub.directory)])
    hub.directory.with_name("clip").symlink_to(tiny_model[0])
    edit_metadata(hub.directory, backbone="hf-hub:lab/clip")
    (hub.directory / "model.py").write_text("raise SystemExit")
    expected = manipt.load("run").logits("photos/0007/1.png")

    assert torch.equal(manipt.load(LOCATION).logits("photos/0007/1.png"), expected)
    assert run_cli(f"predict {LOCATION}@v1 photos/0007") == run_cli("predict run photos/0007")
    assert manipt.evaluate(LOCATION, "photos").results["accuracy"] == 100
    assert Path("evaluations/photos/predictions.csv").is_file()
    assert {PROMPTS_FILE, "prototypes.safetensors"} < hub.requested_files
    assert "model.py" not in hub.requested_files
    edit_metadata(hub.directory, template="a sketch of {}.")
    assert manipt.load(LOCATION).method.classes.template == "a sketch of {}."
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert manipt.load(LOCATION).method.classes.template == "a sketch of {}."


def test_repository_cannot_select_code_or_a_pickle(hub, train, tiny_model, tmp_path):
    export_model(train("CoOp"), hub.directory)
    pickled = hub.directory.with_name("pickled")
    pickled.mkdir()
    (tiny_model[0] / "open_clip_config.json").copy_into(pickled)
    torch.save(tiny_model[1].state_dict(), pickled / "open_clip_pytorch_model.bin")
    edit_metadata(hub.directory, backbone="hf-hub:lab/pickled")
    with pytest.raises(manipt.ManiptError, match="not a safetensors file"):
        manipt.load(LOCATION)
    assert len(manipt.load(LOCATION, weights=tiny_model[0]).classnames) == 3

    plugin = tmp_path / "plugin.py"
    plugin.write_text("raise SystemExit")
    edit_metadata(hub.directory, method="Custom", plugin=str(plugin))
    with pytest.raises(manipt.ManiptError, match="if you trust it"):
        manipt.load(LOCATION, weights=tiny_model[0])
    edit_metadata(hub.directory, classnames="[")
    with pytest.raises(manipt.ManiptError, match="field 'classnames'"):
        manipt.load(LOCATION)
    torch.save({}, hub.directory / PROMPTS_FILE)
    with pytest.raises(manipt.ManiptError, match="cannot be read as prompts"):
        manipt.load(LOCATION)


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("hf-hub:prompts", "must have the form"),
        ("hf-hub:lab/absent", "check the repository's name"),
        (LOCATION, "has no prompts.safetensors"),
    ],
)
def test_invalid_location_names_its_cause(hub, location, message):
    hub.directory.mkdir(parents=True)
    with pytest.raises(manipt.ManiptError, match=message):
        manipt.load(location)
