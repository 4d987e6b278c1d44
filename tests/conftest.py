import shutil
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from manipt.cli import main
from manipt.models import Clip, find_backbone, precision

from .layouts import write_all
from .python_server import start_python_server
from .support import get_tiny_depth_settings, write_photos, write_split_dataset, write_tiny_clip


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MANIPT_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def hide_gpu(request, monkeypatch):
    """Only tests marked `cuda` see a GPU, since the other tolerances assume CPU rounding."""
    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    elif not torch.cuda.is_available():
        pytest.skip("there is no CUDA GPU")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The directory of a tiny random CLIP, and open_clip's model of it."""
    directory = tmp_path_factory.mktemp("tiny")
    return directory, write_tiny_clip(directory)


@pytest.fixture(scope="session")
def clip(tiny_model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MANIPT_CACHE_GB", "0")
        return Clip(find_backbone(str(tiny_model[0])))


@pytest.fixture(scope="session")
def shared_data_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    write_split_dataset(root)
    return root


@pytest.fixture(scope="session")
def all_benchmarks(tmp_path_factory):
    root = tmp_path_factory.mktemp("benchmarks")
    write_all(root)
    return root


@pytest.fixture
def server(tmp_path):
    """A directory, and the loopback URL that serves it."""
    directory = tmp_path / "served"
    directory.mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        yield directory, f"http://127.0.0.1:{http.server_port}"
        http.shutdown()


@pytest.fixture(scope="session")
def python_server_executable():
    with start_python_server() as executable:
        yield executable


@pytest.fixture
def forked_python(python_server_executable, monkeypatch):
    """Replace `sys.executable` with the interpreter of `python_server`, and return its path."""
    monkeypatch.setattr(sys, "executable", str(python_server_executable))
    return python_server_executable


@pytest.fixture
def root(shared_data_root, tmp_path):
    return shutil.copytree(shared_data_root, tmp_path / "data")


@pytest.fixture
def build_train_arguments(tiny_model, root, tmp_path):
    """Build the arguments of a short `manipt train` on the base classes. None drops a key."""

    def build_arguments(trainer="ManiPT", directory="run", flags=(), settings=None):
        pairs = {
            "DATASET.NAME": "EuroSAT",
            "DATASET.NUM_SHOTS": 4,
            "DATASET.SUBSAMPLE_CLASSES": "base",
            "DATALOADER.TRAIN_X.BATCH_SIZE": 6,
            "DATALOADER.NUM_WORKERS": 0,
            "OPTIM.MAX_EPOCH": 3,
            "USE_CUDA": False,
            "DATASET.DOWNLOAD": False,
            **get_tiny_depth_settings(trainer),
            **(settings or {}),
        }
        arguments = [
            "train",
            "--trainer",
            trainer,
            "--root",
            root,
            "--backbone",
            tiny_model[0],
            "--seed",
            1,
        ]
        arguments += ["--output-dir", tmp_path / directory, *flags]
        arguments += [item for pair in pairs.items() if pair[1] is not None for item in pair]
        return list(map(str, arguments))

    return build_arguments


@pytest.fixture
def train(build_train_arguments, tmp_path):
    def run(trainer="ManiPT", directory="run", flags=(), settings=None):
        main(build_train_arguments(trainer, directory, flags, settings))
        return tmp_path / directory

    return run


@pytest.fixture
def evaluate(train):
    """Evaluate a run, by default on the new classes."""

    def run(model_dir, trainer="ManiPT", directory="new", flags=(), settings=None):
        settings = {"DATASET.SUBSAMPLE_CLASSES": "new", **(settings or {})}
        return train(
            trainer, directory, ["--eval-only", "--model-dir", model_dir, *flags], settings
        )

    return run


@pytest.fixture
def run_report_command(tmp_path, capsys):
    """Run `manipt report` on `tmp_path`, and return its standard output."""

    def run_report(*arguments):
        capsys.readouterr()
        main(["report", str(tmp_path), *map(str, arguments)])
        return capsys.readouterr().out

    return run_report


@pytest.fixture
def run_cli(tiny_model, tmp_path, monkeypatch, capsys):
    """Run a command line in `tmp_path`, which holds `photos/`, and return its standard output."""
    monkeypatch.chdir(tmp_path)
    write_photos(tmp_path / "photos")

    def run(command_line):
        arguments = command_line.split()
        if arguments[0] == "fit" or "--zero-shot" in arguments:
            arguments += ["--backbone", str(tiny_model[0])]
        capsys.readouterr()
        main(arguments)
        return capsys.readouterr().out

    return run


@pytest.fixture
def assert_cli_error():
    """Assert that `call` exits with a one-line error message that contains all `fragments`."""

    def check(call, *fragments):
        with pytest.raises(SystemExit) as exit_info:
            call()
        message = exit_info.value.code
        assert message.startswith("error: ")
        assert "\n" not in message
        for fragment in fragments:
            assert fragment in message

    return check


@pytest.fixture
def emulate_cpu(monkeypatch):
    """Make half precision resolve to bf16 or fp32, as on CPUs with and without native bf16."""

    def set_native_bf16(native_bf16):
        dtypes = frozenset([torch.bfloat16] if native_bf16 else [])
        monkeypatch.setattr(precision, "get_onednn_dtypes", lambda: dtypes)

    return set_native_bf16
