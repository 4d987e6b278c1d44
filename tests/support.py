"""Builders of tiny models, data roots and runs."""

import csv
import io
import json
from types import SimpleNamespace

import numpy as np
import open_clip
import pytest
import safetensors.torch
import torch
from PIL import Image

from manipt.data import DATASETS
from manipt.data.descriptions import get_tree_name
from manipt.method import METHODS, Classes
from manipt.method.test_time import uses_test_images
from manipt.runs.build import create_method
from manipt.runs.directory import RunDirectory
from manipt.runs.settings import configure, get_method_and_settings

ALL_TRAINERS = sorted(METHODS.get_entries())
# The methods without extra inputs. test_test_time.py and test_teacher.py have the others.
TRAINERS = [
    name
    for name in ALL_TRAINERS
    if not (uses_test_images(METHODS[name]) or METHODS[name].needs_teacher)
]
TINY_LAYER_COUNT = 3
TINY_CLASS_NAMES = ["red", "dark_green", "a very pale blue", "yellow", "St. Patrick's pink", "cyan"]
CLASS_CODES = ["SKU-1043", "=1+1", "0007"]
COLOURS = [
    (220, 20, 20),
    (10, 90, 10),
    (170, 190, 255),
    (240, 230, 30),
    (230, 90, 200),
    (0, 220, 220),
]


def write_tiny_clip(directory, seed=0, resnet=False, quick_gelu=True):
    """Write and return a random CLIP in open_clip's hub layout. Its three widths all differ."""
    vision = {"layers": TINY_LAYER_COUNT, "width": 48, "head_width": 16, "patch_size": 56}
    if resnet:
        vision = {"layers": [1, 1, 1, 1], "width": 4, "head_width": 32, "patch_size": None}
    architecture = {
        "embed_dim": 64,
        "quick_gelu": quick_gelu,
        "vision_cfg": {"image_size": 224, **vision},
        "text_cfg": {"context_length": 77, "width": 32, "heads": 2, "layers": TINY_LAYER_COUNT},
    }
    torch.manual_seed(seed)
    model = open_clip.CLIP(**architecture, init_logit_scale=3.0).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if "bias" in name or "ln_" in name:  # zeros and ones would hide a mistake
            parameter += 0.1 * torch.randn_like(parameter)
    directory.mkdir(exist_ok=True)
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": architecture}))
    safetensors.torch.save_file(model.state_dict(), directory / "open_clip_model.safetensors")
    return model


def create_descriptions(names):
    """Return two descriptions per class name."""
    return {
        name.replace("_", " "): [f"{name} paint.", f"Something {name}, seen from very close by."]
        for name in names
    }


def create_description_trees(names):
    """Return an attribute tree per class name, with varying description counts as in TAP."""
    return {
        name: {
            "Hue": [paint, f"{name} light.", f"{name} ink."][: 1 + len(name) % 3],
            "Size": [near],
        }
        for name, (paint, near) in create_descriptions(names).items()
    }


def make_classes(names=TINY_CLASS_NAMES[:4]):
    return Classes(
        list(names), "a picture of {}.", list(create_descriptions(names).values()), "EuroSAT"
    )


def get_tiny_depth_settings(trainer):
    """Return settings that reduce the prompt depths of `trainer` to fit the tiny model."""
    method = METHODS[trainer]
    return {
        f"TRAINER.{method.section}.{name}": TINY_LAYER_COUNT - 1
        for name, key in method.keys.items()
        if "DEPTH" in name and key.default > TINY_LAYER_COUNT
    }


def make_cfg(trainer, tiny=True, **settings):
    """Return the config of `trainer`, with `settings` applied to its TRAINER section."""
    overrides = {f"TRAINER.{METHODS[trainer].section}.{k}": value for k, value in settings.items()}
    base = {"TRAINER.NAME": trainer, "DATASET.NAME": "EuroSAT", "SEED": 1}
    return configure(base | (get_tiny_depth_settings(trainer) if tiny else {}) | overrides)


class RandomTrainingImages:
    """Two random features per class, for `Method.before_steps`."""

    def __init__(self, method):
        self.labels = torch.arange(len(method.classes)).repeat(2)
        self.dim = method.clip.dim

    def map(self, function, epoch=None):
        generator = torch.Generator().manual_seed(epoch or 0)
        return function(
            SimpleNamespace(frozen=torch.randn(len(self.labels), self.dim, generator=generator))
        )


def make_method(clip, trainer, classes=None, **settings):
    cfg = make_cfg(trainer, clip.text.depth == TINY_LAYER_COUNT, **settings)
    method_class, method_settings = get_method_and_settings(cfg)
    method = create_method(method_class, clip, classes or make_classes(), method_settings, cfg.SEED)
    method.before_steps(RandomTrainingImages(method))
    return method


def write_image(path, label, seed=0):
    noise = np.random.default_rng([label, seed]).integers(-20, 20, (20, 26, 3))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((noise + COLOURS[label % len(COLOURS)]).clip(0, 255).astype("uint8")).save(path)


def write_split_dataset(root, dataset="EuroSAT"):
    """Write six colour classes and their descriptions in the layout of the benchmark `dataset`."""
    benchmark = DATASETS[dataset]
    splits = {}
    for name, indices in {"train": range(6), "val": range(6, 8), "test": range(8, 11)}.items():
        splits[name] = [
            [f"c{c}/{i}.jpg", c, text] for c, text in enumerate(TINY_CLASS_NAMES) for i in indices
        ]
        for seed, (path, label, _) in enumerate(splits[name]):
            write_image(root / benchmark.read.images / path, label, seed + 100 * len(name))
    (root / benchmark.read.file).write_text(json.dumps(splits))
    (root / "descriptions").mkdir(exist_ok=True)
    (root / "descriptions" / benchmark.descriptions).write_text(
        json.dumps(create_descriptions(TINY_CLASS_NAMES))
    )
    trees = root / "descriptions" / get_tree_name(benchmark.descriptions)
    trees.write_text(json.dumps(create_description_trees(TINY_CLASS_NAMES)))


def load_prompt_tensors(run):
    return safetensors.torch.load_file(run / "prompts.safetensors")


def are_tensors_equal(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def read_run_results(run):
    return json.loads((run / "results.json").read_text())


def create_onnx_session(file):
    return pytest.importorskip("onnxruntime").InferenceSession(file)


def snapshot_directory(directory):
    """Return the bytes of every file under `directory`, by path."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def interrupt_training(monkeypatch, call, epoch):
    """Run `call`, and raise KeyboardInterrupt in it just before it saves the state of `epoch`."""
    save = RunDirectory.save_state

    def save_or_stop(directory, state):
        if state["epoch"] == epoch:
            raise KeyboardInterrupt
        save(directory, state)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(RunDirectory, "save_state", save_or_stop)
        call()


def write_photos(directory, names=CLASS_CODES, count=25, start_index=0):
    """Write `count` images per class into subdirectories of `directory`, and return it."""
    for label, name in enumerate(names):
        for index in range(start_index, start_index + count):
            write_image(directory / name / f"{index}.png", label, index)
    return directory


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-20])


def create_fp32_settings(trainer):
    return {f"TRAINER.{METHODS[trainer].section}.PREC": "fp32"}


def assert_same_run(actual, expected):
    """Assert that two run directories hold the same prompts, up to fp32 rounding, and scores."""
    for name, tensor in load_prompt_tensors(expected).items():
        assert torch.allclose(load_prompt_tensors(actual)[name], tensor, atol=1e-5)
    assert read_run_results(actual)["per_class"] == read_run_results(expected)["per_class"]
