"""`manipt.train`, with shipped methods and with methods of a notebook."""

import sys
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

import manipt
from manipt.cli import main
from manipt.config.load import read_yaml
from manipt.method import METHODS

from .support import TINY_CLASS_NAMES, are_tensors_equal, load_prompt_tensors, read_run_results
from .test_docs import read_examples

HELPER_CELL = """
WEIGHT = 1.0

def compute_penalty(features):
    return WEIGHT * features.square().mean()
"""
METHOD_CELL = """
from manipt.trainers.coop import CoOp

class Penalised(CoOp):
    section = "PENALISED"

    def loss(self, images, labels, class_features):
        return super().loss(images, labels, class_features) + compute_penalty(class_features)
"""


@pytest.fixture
def settings(tiny_model):
    return {"MODEL.BACKBONE.NAME": tiny_model[0], "OPTIM.MAX_EPOCH": 2, "DATALOADER.NUM_WORKERS": 0}


@pytest.fixture
def train_job(settings, shared_data_root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return partial(
        manipt.train, dataset="eurosat", shots=2, root=shared_data_root, settings=settings
    )


@pytest.fixture
def run_cell(monkeypatch):
    """Execute source code in a `__main__` module without a file, as IPython does."""
    module = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", module)
    for name in ("_entries", "_modules", "_source_digests"):
        METHODS.get_entries()
        monkeypatch.setattr(METHODS, name, dict(getattr(METHODS, name)))

    def execute_cell(source):
        exec(source, vars(module))
        return module

    return execute_cell


def test_train_equals_the_script(train_job, settings, shared_data_root, capsys):
    results = train_job("CoOp", stage="base2new_train", seed=np.int64(2))
    assert capsys.readouterr().out == ""
    pairs = [str(item) for pair in settings.items() for item in pair]
    flags = f"run --root {shared_data_root} --output scripts --shots 2"
    main([*flags.split(), "base2new_train", "CoOp", "eurosat", "2", *pairs])

    directory = Path(results.pop("output_dir"))
    reference = Path("scripts", directory.relative_to("output"))
    assert results == read_run_results(directory)
    assert results["per_class"] == read_run_results(reference)["per_class"]
    assert are_tensors_equal(load_prompt_tensors(directory), load_prompt_tensors(reference))
    new = train_job("CoOp", stage="base2new_test", seed=2, settings=None)
    assert [row["name"] for row in new["per_class"]] == TINY_CLASS_NAMES[3:]


def test_output_dir_is_the_run_and_overwrite_replaces_it(train_job, settings):
    settings["DATASET.SUBSAMPLE_CLASSES"] = "base"
    first = train_job("CoOp", output_dir="run")
    assert manipt.load(first["output_dir"]).classnames == TINY_CLASS_NAMES[:3]
    assert train_job("CoOp", output_dir="run") == first
    settings["OPTIM.LR"] = np.float64(0.5)
    with pytest.raises(manipt.RunMismatchError, match=r"OPTIM\.LR.*overwrite=True"):
        train_job("CoOp", output_dir="run")
    assert train_job("CoOp", output_dir="run", overwrite=True)["output_dir"] == "run"
    assert read_yaml(Path("run/config.yaml"))["OPTIM.LR"] == 0.5
    new = train_job("CoOp", stage="base2new_test", model_dir="run", settings=None)
    assert new["total"] == 9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"stage": "fewshot"}, "did you mean 'few_shot'"),
        ({"seed": -1}, "seed must be 0 or more"),
        ({"shots": "all"}, "NUM_SHOTS must be a whole number"),
        ({"trainer": dict}, "subclass of Method"),
        ({"model_dir": "run"}, "requires a test stage"),
        ({"stage": "base2new_test"}, "run base2new_train first"),
        ({"settings": {"DATASET.SUBSAMPLE_CLASSES": "new"}}, "select the classes with `stage`"),
    ],
)
def test_invalid_arguments_write_nothing(train_job, arguments, message):
    with pytest.raises(manipt.ManiptError, match=message):
        train_job(**{"trainer": "CoOp"} | arguments)
    assert not Path("output").exists()


def test_notebook_method_inherits_its_recipe_and_is_never_stale(train_job, run_cell):
    notebook = run_cell(HELPER_CELL + METHOD_CELL)
    first, parent = train_job(notebook.Penalised), train_job("CoOp")
    directory = Path(first["output_dir"])
    actual, expected = (read_yaml(Path(r["output_dir"], "config.yaml")) for r in (first, parent))
    assert actual["OPTIM.LR"] == expected["OPTIM.LR"]
    assert actual["TRAINER.PENALISED.N_CTX"] == expected["TRAINER.COOP.N_CTX"]
    first_prompts = load_prompt_tensors(directory)

    run_cell("# A comment changes nothing.\n" + METHOD_CELL)
    assert train_job(notebook.Penalised) == first
    edits = [
        METHOD_CELL.replace("+ compute", "- compute"),
        HELPER_CELL.replace("square", "abs"),
        "WEIGHT = 5.0",
    ]
    for edit in edits:
        run_cell(HELPER_CELL + METHOD_CELL + edit)
        with pytest.raises(manipt.RunMismatchError, match="plugin source"):
            train_job(notebook.Penalised)
    train_job("Penalised", overwrite=True)
    assert not are_tensors_equal(load_prompt_tensors(directory), first_prompts)
    assert type(manipt.load(directory).method) is notebook.Penalised

    del METHODS._entries["Penalised"]
    with pytest.raises(manipt.ManiptError, match="defined in a notebook"):
        manipt.load(directory)


def test_student_is_stale_after_an_edit_to_its_teacher(train_job, run_cell, settings):
    notebook = run_cell(HELPER_CELL + METHOD_CELL)
    teacher = train_job(notebook.Penalised)["output_dir"]
    settings |= {"MODEL.TEACHER": teacher, "TRAINER.PROMPTKD.PROMPT_DEPTH_VISION": 1}
    train_job("PromptKD")
    run_cell("WEIGHT = 2.0")
    with pytest.raises(manipt.ManiptError, match="other teacher"):
        train_job("PromptKD")


@pytest.mark.usefixtures("run_cell")
def test_class_that_is_reloaded_in_place_is_never_stale(train_job, tmp_path, monkeypatch):
    module = ModuleType("reloaded_method")
    module.__file__ = str(tmp_path / "reloaded_method.py")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    Path(module.__file__).write_text(HELPER_CELL + METHOD_CELL)
    exec(HELPER_CELL + METHOD_CELL, vars(module))
    assert train_job(module.Penalised) == train_job(module.Penalised)
    Path(module.__file__).write_text(HELPER_CELL.replace("1.0", "2.0") + METHOD_CELL)
    module.WEIGHT = 2.0
    with pytest.raises(manipt.ManiptError, match="other plugin source"):
        train_job(module.Penalised)


def test_documented_examples_run(run_cell, tiny_model, root, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)  # The default data root is `root`.
    tiny_settings = f'1, "MODEL.BACKBONE.NAME": {str(tiny_model[0])!r}}}'
    for example in read_examples("python.md"):
        notebook = run_cell(example.replace("5}", tiny_settings))
    assert notebook.report.filter(source="ours", column="New")["seeds"].to_list() == [2]
    assert "loss_overlap" in Path(notebook.results["output_dir"], "metrics.csv").read_text()
