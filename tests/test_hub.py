"""Weights from the Hugging Face hub, served from a cache and a server that the tests set up."""

import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub.constants
import pytest
import torch

import manipt
from manipt.models import Clip, find_backbone

from .support import read_run_results, write_tiny_clip

BACKBONE = "hf-hub:lab/tiny"
FIRST_COMMIT, SECOND_COMMIT = "a" * 40, "b" * 40


@pytest.fixture
def repository(tiny_model, tmp_path, monkeypatch):
    """The offline cache of `BACKBONE`, at its first commit."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    directory = tmp_path / "hub/models--lab--tiny"
    shutil.copytree(tiny_model[0], directory / "snapshots" / FIRST_COMMIT)
    (directory / "refs").mkdir()
    (directory / "refs/main").write_text(FIRST_COMMIT)
    return directory


def test_a_cached_model_with_only_pickled_weights_loads_offline(repository, tiny_model):
    snapshot = repository / "snapshots" / FIRST_COMMIT
    (snapshot / "open_clip_model.safetensors").unlink()
    torch.save(tiny_model[1].state_dict(), snapshot / "open_clip_pytorch_model.bin")
    (repository / ".no_exist" / FIRST_COMMIT).mkdir(parents=True)
    (repository / ".no_exist" / FIRST_COMMIT / "open_clip_model.safetensors").touch()
    assert find_backbone(BACKBONE).fetch() == snapshot / "open_clip_pytorch_model.bin"


def test_a_run_keeps_its_revision_after_the_repository_changes(repository, train, evaluate, root):
    run, image = train("CoOp", flags=["--backbone", BACKBONE]), root / "eurosat/2750/c0/8.jpg"
    expected = manipt.load(run).logits(image)
    write_tiny_clip(repository / "snapshots" / SECOND_COMMIT, seed=1)
    (repository / "refs/main").write_text(SECOND_COMMIT)

    assert torch.equal(manipt.load(run).logits(image), expected)
    test = evaluate(run, "CoOp", flags=["--backbone", BACKBONE])
    assert (
        read_run_results(run)["backbone_revision"]
        == read_run_results(test)["backbone_revision"]
        == FIRST_COMMIT
    )


@pytest.mark.parametrize(
    ("error_code", "remedy"), [("GatedRepo", "is gated"), ("RepoNotFound", "check the repository")]
)
@pytest.mark.usefixtures("forked_python")
def test_repository_access_error_has_specific_advice(tmp_path, monkeypatch, error_code, remedy):
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", error_code)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        environment = {"HF_ENDPOINT": endpoint, "no_proxy": "127.0.0.1", "HF_HOME": str(tmp_path)}
        code = f"from manipt.models import find_backbone; find_backbone({BACKBONE!r})"
        process = subprocess.run(
            [sys.executable, "-c", code],
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )
        server.shutdown()
    assert remedy in process.stderr.splitlines()[-1]


def test_loaded_model_keeps_its_revision_after_the_repository_changes(repository):
    clip = Clip(find_backbone(BACKBONE))
    write_tiny_clip(repository / "snapshots" / SECOND_COMMIT, seed=1)
    (repository / "refs/main").write_text(SECOND_COMMIT)
    assert find_backbone(BACKBONE).fetch().parent.name == SECOND_COMMIT
    assert clip.backbone.fetch().parent.name == FIRST_COMMIT


@pytest.mark.usefixtures("forked_python")
def test_missing_weights_offline_give_a_one_line_error(build_train_arguments, tmp_path):
    with socket.socket() as closed_socket:  # bound and not listening, so it refuses
        closed_socket.bind(("127.0.0.1", 0))
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed_socket.getsockname()[1]}",
            "no_proxy": "127.0.0.1",
        }
        # huggingface_hub sleeps between its retries.
        code = "import time, manipt.cli; time.sleep = lambda _: None; manipt.cli.main()"
        process = subprocess.run(
            [sys.executable, "-c", code, *build_train_arguments(flags=["--backbone", "ViT-B/32"])],
            env=os.environ | hub | {"HF_HUB_CACHE": str(tmp_path / "hub")},
            capture_output=True,
            text=True,
        )
    assert process.stderr.splitlines()[-1].startswith("error: no weights for ViT-B/32: connect to")
    assert "Traceback" not in process.stderr
    assert not (tmp_path / "run").exists()
