"""A method and a dataset from a plugin work in every command."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from manipt import ManiptError
from manipt.cli import main
from manipt.data import DATASETS
from manipt.method import METHODS
from manipt.utils import plugins

from .processes import (
    ForkedProcess,
)
from .support import (
    read_run_results,
)

PLUGIN_SOURCE = """
import os

from manipt.config import Key
from manipt.data import Benchmark, SplitFile, register as register_data
from manipt.method import register
from manipt.trainers.coop import CoOp

with open(os.environ["IMPORTS"], "a") as file:
    print("imported", file=file)


@register
class Softer(CoOp):
    section = "SOFTER"
    keys = {**CoOp.keys, "SCALE": Key(1.0)}
    recipes = {"default": "short"}

    def logits(self, image_features, class_features):
        return self.settings.SCALE * super().logits(image_features, class_features)


read = SplitFile("eurosat/split_zhou_EuroSAT.json", "eurosat/2750")
register_data(Benchmark("Paints", "paints", read))
"""


@pytest.fixture
def plugin(tiny_model, root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IMPORTS", str(tmp_path / "imports.txt"))
    for registry in (METHODS, DATASETS):
        monkeypatch.setattr(registry, "_entries", registry.get_entries())
    monkeypatch.setattr(plugins, "_imported_plugins", set())
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/softer.py").write_text(PLUGIN_SOURCE)
    (tmp_path / "lab/short.yaml").write_text(
        f"{{MODEL: {{BACKBONE: {{NAME: {tiny_model[0]}}}}}, OPTIM: {{MAX_EPOCH: 1}}, "
        "TRAINER: {COOP: {N_CTX: 3}, SOFTER: {SCALE: 0.5}}}"
    )
    return tmp_path / "lab/softer.py"


def run_in_new_process(command_line):
    """Return the exit code and output of a process that has not imported the plugin yet."""
    return ForkedProcess(Path("cache").resolve(), main, command_line.split()).wait()


@pytest.mark.usefixtures("forked_python")
def test_every_command_loads_the_plugin_only_on_request(plugin, tmp_path, capsys, monkeypatch):
    flag, imports = "--plugin lab/softer.py", tmp_path / "imports.txt"
    grid = "reproduce base2new --trainers Softer --datasets paints --seeds 1 2"
    main(f"{grid} {flag}".split())
    assert len(imports.read_text().split()) == 2  # here, and once in the worker for all four jobs
    run = tmp_path / "output/base2new/train_base/paints/shots_16/Softer/short/seed1"
    assert read_run_results(run)["trainer"] == "Softer"
    assert "96 learned parameters" in (run / "log.txt").read_text()  # CoOp's section applies too.
    capsys.readouterr()
    main(f"report output --format markdown {flag}".split())
    assert "(n=2)" in capsys.readouterr().out
    main(f"export {run} --onnx model.onnx {flag}".split())

    image = "data/eurosat/2750/c0/0.jpg"
    exit_code, output = run_in_new_process(f"predict {run} {image}")
    assert exit_code == 1
    assert f"--plugin {plugin}" in output
    _, report = run_in_new_process("report output --format markdown --draw")
    assert "(n=2)" in report
    assert "unchecked without --plugin softer.py" in report
    assert len(imports.read_text().split()) == 2
    monkeypatch.setenv("MANIPT_PLUGINS", str(plugin))
    exit_code, output = run_in_new_process(f"predict {run} {image}")
    assert exit_code == 0
    assert image in output


@pytest.mark.usefixtures("forked_python")
def test_an_installed_package_is_found_by_its_entry_point(plugin):
    (info := plugin.with_name("softer-1.dist-info")).mkdir()
    (info / "METADATA").write_text("Name: softer\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[manipt.plugins]\nsofter = softer\n")
    path = os.pathsep.join([str(plugin.parent), *sys.path])
    arguments = [sys.executable, "-m", "manipt", "run", "few_shot", "Softer", "paints", "1"]
    output = subprocess.check_output(arguments, text=True, env=os.environ | {"PYTHONPATH": path})
    assert "Finish training" in output


def test_the_flag_may_follow_the_settings(plugin, tmp_path):
    main(f"run few_shot Softer eurosat 1 TRAINER.SOFTER.SCALE 2 --plugin {plugin}".split())
    assert "SCALE: 2.0" in next(tmp_path.glob("output/**/config.yaml")).read_text()
    assert not plugins.get_requested_plugins()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("import os", "import os, absent"), "line 2: ModuleNotFoundError"),
        (("class Softer", "class ManiPT"), "'ManiPT' is taken"),
        (("class Softer(", "class Softer(("), "SyntaxError"),
    ],
)
def test_broken_plugin_error_names_the_cause(plugin, monkeypatch, change, message):
    plugin.write_text(PLUGIN_SOURCE.replace(*change))
    monkeypatch.setenv("MANIPT_PLUGINS", str(plugin))
    with pytest.raises(ManiptError, match=message):
        METHODS.get_entries()


def test_missing_plugin_file_is_reported(assert_cli_error):
    assert_cli_error(
        lambda: main(["run", "few_shot", "X", "dtd", "1", "--plugin", "absent.py"]),
        "absent.py",
        "no such",
    )


def test_edited_plugin_invalidates_the_run(plugin, tmp_path, assert_cli_error, capsys):
    helper = plugin.with_name("softer_helper.py")
    helper.write_text("OFFSET = 0\n")
    plugin.write_text(f"{PLUGIN_SOURCE}\nimport softer_helper\n")

    def run_seed(seed, *flags):
        plugins._imported_plugins.clear()  # as in a new process
        main(["run", "few_shot", "Softer", "eurosat", str(seed), *flags, "--plugin", str(plugin)])

    run_seed(1)
    run_seed(1)
    assert "already finished" in capsys.readouterr().out
    for edited in (plugin, helper):
        edited.write_text(f"{edited.read_text()}WEIGHT = 2\n")
        assert_cli_error(lambda: run_seed(1), "other plugin source", "--overwrite")
        run_seed(1, "--overwrite")
    helper.write_text("OFFSET = 1\n")
    run_seed(2)
    capsys.readouterr()
    main(["report", "output", "--format", "markdown", "--plugin", str(plugin)])
    report = capsys.readouterr().out
    assert "(n=1)" in report
    assert "(n=2)" not in report
