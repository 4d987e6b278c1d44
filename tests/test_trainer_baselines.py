"""What TAC, TAP, MMRL, 2SFS and CLIP-LoRA add: stages, steps, views, trees and trained classes."""

import copy
import json
import re

import numpy as np
import pytest
import torch
from PIL import Image

import manipt
from manipt import ManiptError
from manipt.cli import main
from manipt.config.load import override_config, read_yaml
from manipt.data.descriptions import validate_descriptions
from manipt.method import METHODS, Classes, Images, unit
from manipt.runs.settings import configure
from manipt.trainers.tac import compute_cluster_centres
from manipt.trainers.tap import build_description_bags
from manipt.training.learner import Learner
from manipt.training.optim import resolve_schedule
from manipt.workflows.describe.table import _read_existing

from . import reference
from .image_trees import write_tree
from .support import (
    TINY_CLASS_NAMES,
    are_tensors_equal,
    create_description_trees,
    create_onnx_session,
    get_tiny_depth_settings,
    interrupt_training,
    load_prompt_tensors,
    make_cfg,
    make_method,
)
from .test_towers import assert_equal, assert_matches_reference

BASELINES = ["TAC", "TAP", "MMRL", "TwoStageFewShot", "CLIPLoRA"]
PIXELS = torch.randn(2, 3, 224, 224, generator=torch.Generator())


def make_tree_classes(trees=None):
    trees = validate_descriptions(trees or create_description_trees(TINY_CLASS_NAMES), "trees")
    return Classes(list(trees), descriptions=list(trees.values()))


def take_step(learner):
    learner.step([(Images(learner.method.clip.vision, PIXELS), torch.arange(2))], 2)


@pytest.mark.parametrize(
    ("alias", "name"), [("2SFS", "TwoStageFewShot"), ("CLIP-LoRA", "CLIPLoRA")]
)
def test_an_alias_selects_its_trainer(alias, name):
    assert name == configure({"TRAINER.NAME": alias, "DATASET.NAME": "dtd"}).TRAINER.NAME


@pytest.mark.parametrize(
    ("trainer", "stage", "overrides"),
    [
        ("TAP", "vision", {}),
        ("TAP", "text", {}),
        ("TAP", "text", {"MAX_LEN_QUANTILE": 0.5}),
        ("TwoStageFewShot", "norms", {}),
        ("TwoStageFewShot", "classifier", {}),
    ],
)
def test_each_stage_equals_the_reference(clip, tiny_model, trainer, stage, overrides):
    method = make_method(clip, trainer, make_tree_classes(), **overrides)
    (selected_stage,) = {s.name: s for s in method.stages(6) if s.name == stage}.values()
    for parameter in method.parameters():
        parameter.requires_grad_(parameter in set(selected_stage.parameters))
    method.begin_stage(stage)
    assert_matches_reference(method, tiny_model[1])


def test_two_stages_match_torch_optimizers_and_cosine_schedules(clip, tiny_model):
    method = make_method(clip, "TwoStageFewShot")
    optim = override_config(
        make_cfg("TwoStageFewShot").OPTIM, {"MAX_EPOCH": 5, "LR": 0.01, "MIN_LR": 1e-3}
    )
    reference_model, learner = (
        reference.reference_for(method, tiny_model[1]),
        Learner(method, optim, 2),
    )
    for reference_model.stage, epochs in (("norms", 3), ("classifier", 2)):
        if reference_model.stage == "classifier":
            reference_model.p["classifier"].data = reference_model.features(PIXELS)[1].detach()
        parameters = [
            tensor
            for name, tensor in reference_model.p.items()
            if name.startswith(reference_model.stage)
        ]
        adam = torch.optim.AdamW(parameters, 0.01, weight_decay=0.01)
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(adam, 2 * epochs, 1e-3)
        for _ in range(epochs):
            for _ in range(2):
                take_step(learner)
                assert learner.learning_rate == pytest.approx(cosine.get_last_lr()[0])
                adam.zero_grad()
                reference_model.loss(PIXELS, torch.arange(2)).backward()
                adam.step()
                cosine.step()
            learner.end_epoch()
    learner.finish()
    logits = method.eval()(Images(clip.vision, PIXELS), method.class_features())
    assert_equal(logits, reference_model.logits(PIXELS), 1e-3)


def test_alternating_stages_have_separate_schedules_and_averages(clip):
    method = make_method(
        clip, "TAP", make_tree_classes(), VISION_EPOCHS=2, TEXT_LR=0.002, GPA_STD=1
    )
    learner = Learner(method, override_config(make_cfg("TAP").OPTIM, {"MAX_EPOCH": 6}))
    learning_rates, history = [], {"ctx": [], "experts": []}
    for name in ["experts", "experts", "ctx"] * 2:
        before = copy.deepcopy(method.state_dict())
        learning_rates.append(learner.learning_rate)
        take_step(learner)
        changed = {k for k, t in method.state_dict().items() if not torch.equal(t, before[k])}
        assert changed == ({"ctx"} if name == "ctx" else set(before) - {"ctx"})
        history[name].append(getattr(method, name).detach().clone())
        learner.end_epoch()
    assert learning_rates == pytest.approx(
        [1e-5, 0.004, 1e-5, 0.002 * (1 + 0.5**0.5), 0.002, 0.002]
    )
    for name, values in history.items():
        weights = torch.exp(-((torch.arange(1, len(values) + 1) / len(values) - 0.9) ** 2) / 2)
        average = torch.einsum("e,e...->...", weights / weights.sum(), torch.stack(values))
        assert_equal(getattr(method, name), average, 1e-6)


@pytest.mark.parametrize(
    ("trainer", "overrides"),
    [
        ("TAP", {"TRAINER.TAP.VISION_EPOCHS": 1}),
        ("TwoStageFewShot", {"TRAINER.TWO_STAGE.ALPHA": 0.3}),
        ("CLIPLoRA", {}),
        ("TAC", {}),
    ],
)
def test_stages_and_dropout_resume_exactly(train, monkeypatch, trainer, overrides):
    interrupt_training(monkeypatch, lambda: train(trainer, settings=overrides), epoch=3)
    resumed, uninterrupted = (
        load_prompt_tensors(train(trainer, name, settings=overrides)) for name in ("run", "whole")
    )
    assert are_tensors_equal(resumed, uninterrupted)


@pytest.mark.parametrize("trainer", ["CLIPLoRA", "TAC"])
def test_dropout_acts_in_training_only(clip, trainer):
    method = make_method(clip, trainer)
    for parameter in method.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)

    def compute_loss():
        return method.loss(Images(clip.vision, PIXELS), torch.arange(2), method.class_features())

    assert compute_loss() != compute_loss()
    method.eval()
    assert compute_loss() == compute_loss()


def test_steps_per_shot_determines_the_epoch_count(train):
    steps = {"OPTIM.MAX_EPOCH": None, "OPTIM.STEPS_PER_SHOT": 2}
    log = (train("CLIPLoRA", settings=steps) / "log.txt").read_text()
    assert re.findall(r"epoch \[(.*?)\] batch \[2/2\]", log) == ["1/4", "2/4", "3/4", "4/4"]
    for shots, limit, expected in ((16, 10**5, 1600), (-1, 10**5, 1600), (16, 7, 7)):
        changes = {"DATASET.NUM_SHOTS": shots, "OPTIM.MAX_EPOCH": limit}
        optim, steps_per_epoch = resolve_schedule(
            override_config(make_cfg("CLIPLoRA"), changes), 160, 10
        )
        assert (expected, 5) == (optim.MAX_EPOCH, steps_per_epoch)


def test_tac_compares_each_crop_with_its_full_image(clip, tiny_model):
    method, labels = make_method(clip, "TAC").eval(), torch.arange(2)
    crops = torch.randn(3, *PIXELS.shape)
    loss = method.loss(Images(clip.vision, *crops, PIXELS), labels, method.class_features())
    reference_model = reference.reference_for(method, tiny_model[1])
    assert_equal(loss, reference_model.loss(crops.flatten(0, 1), labels, PIXELS))


def test_the_last_view_is_the_whole_image_without_augmentation(train, root, monkeypatch):
    recorded_views, loss = [], METHODS["TAC"].loss
    monkeypatch.setattr(
        METHODS["TAC"], "loss", lambda m, x, *a: recorded_views.append(x.views) or loss(m, x, *a)
    )
    run = train("TAC", settings={"OPTIM.MAX_EPOCH": 1})
    files = [root / "eurosat/2750" / p for p in (run / "train_images.txt").read_text().split()]
    resized = np.stack([Image.open(f).resize((224, 224), Image.Resampling.BICUBIC) for f in files])
    full_images = manipt.load(run).method.clip.normalize(torch.tensor(resized).permute(0, 3, 1, 2))
    for views in recorded_views:
        is_full_image = [
            any(torch.equal(view[0], full_image) for full_image in full_images) for view in views
        ]
        assert is_full_image == [False] * 4 + [True]
    assert recorded_views


def test_k_means_ends_with_each_centre_at_the_mean_of_its_members():
    features = unit(torch.randn(40, 8, generator=torch.Generator()))
    centres = compute_cluster_centres(features, 5)
    nearest = (features @ centres.T).argmax(1)
    assert_equal(centres, torch.stack([unit(features[nearest == k].sum(0)) for k in range(5)]))
    cosines = compute_cluster_centres(features[:2], 5) @ features[:2].T
    assert_equal(torch.cat([cosines.amax(0), cosines.amax(1)]), torch.ones(7))


def test_mmrl_uses_its_representation_tokens_for_trained_classes_only(train, tiny_model):
    run = train("MMRL")
    for names, fused in (
        (TINY_CLASS_NAMES[:3], True),
        (["Dark green", "RED"], True),
        (TINY_CLASS_NAMES[2:5], False),
    ):
        method = manipt.load(run, names, precision="fp32").method
        reference_model = reference.reference_for(method, tiny_model[1])
        image, _, text = reference_model.features(PIXELS)
        expected = (
            reference_model.logits(PIXELS) if fused else reference_model.scale * image @ text.T
        )
        assert_equal(method(Images(method.clip.vision, PIXELS), method.class_features()), expected)
    method.set_trained_classes(Classes(names, dataset="ImageNet"))
    assert not method.is_base_task


def test_2sfs_takes_trained_classes_from_its_classifier_and_others_from_text(train):
    run = train("TwoStageFewShot")
    method = manipt.load(run, ["cyan", "Dark Green", "red"], precision="fp32").method
    features = method.class_features()
    assert torch.equal(features[1:], load_prompt_tensors(run)["classifier"][[1, 0]])
    assert torch.equal(features[0], method.encode_text()[0])
    continuation = {"MODEL.INIT_WEIGHTS": run, "DATASET.SUBSAMPLE_CLASSES": "all"}
    assert (
        len(
            load_prompt_tensors(train("TwoStageFewShot", "all", settings=continuation))[
                "classifier"
            ]
        )
        == 6
    )


def test_tap_keeps_its_attributes_and_refuses_others(train):
    run = train("TAP")
    assert manipt.load(run).method.attributes == ["hue", "size"]
    other_trees = {name: {"Hue": ["a."], "Shape": ["b."]} for name in TINY_CLASS_NAMES[3:]}
    with pytest.raises(ManiptError, match=r"trained with the attributes \['hue', 'size'\]"):
        manipt.load(run, TINY_CLASS_NAMES[3:], other_trees)


def test_tap_fills_a_missing_attribute_and_ignores_a_rare_one(clip):
    trees = {"a": {"x": ["1"], "y": ["2"]}, "b": {"x": ["3"]}, "c": {"z": ["4"]}}
    assert build_description_bags(make_tree_classes(trees), 1)[1:] == [[["1"], ["3"], ["c."]]]
    with pytest.raises(ManiptError, match="an attribute that most classes"):
        make_method(clip, "TAP", make_tree_classes({"a": {"x": ["1"]}, "b": {"y": ["2"]}}))


def test_manipt_accepts_attribute_trees_as_descriptions(train, evaluate):
    run = train("ManiPT", settings={"DATASET.DESCRIPTIONS": "TAP", "OPTIM.MAX_EPOCH": 1})
    tree = create_description_trees(TINY_CLASS_NAMES)["red"]
    assert manipt.load(run).method.classes.descriptions[0] == tree["Hue"] + tree["Size"]
    assert read_yaml(evaluate(run) / "config.yaml")["DATASET.DESCRIPTIONS"] == "TAP"


def test_describe_does_not_overwrite_an_attribute_tree(tmp_path):
    path = tmp_path / "trees.json"
    path.write_text(json.dumps(create_description_trees(TINY_CLASS_NAMES)))
    with pytest.raises(ManiptError, match="holds a tree of attributes"):
        _read_existing(path, TINY_CLASS_NAMES)


def test_empty_matrices_and_excess_prompt_layers_are_rejected(clip):
    with pytest.raises(ManiptError, match="MATRICES is empty"):
        make_cfg("CLIPLoRA", MATRICES=[])
    with pytest.raises(ManiptError, match="only 1 layers"):
        clip.text(
            make_method(clip, "MMRL").texts, None, torch.ones(1, 1, 32), None, torch.ones(2, 1, 32)
        )


@pytest.mark.parametrize("trainer", BASELINES)
def test_fit_and_onnx_export_on_custom_images(tiny_model, tmp_path, trainer):
    write_tree(tmp_path / "photos", {"red": 3, "green": 3})
    trees = tmp_path / "trees.json"
    trees.write_text(json.dumps(create_description_trees(["red", "green"])))
    options = {
        "descriptions": trees if trainer == "TAP" else None,
        "settings": get_tiny_depth_settings(trainer),
    }
    run = tmp_path / "run"
    manipt.fit(
        tmp_path / "photos", run, trainer=trainer, backbone=tiny_model[0], epochs=2, **options
    )
    main(["export", str(run), "--onnx", str(tmp_path / "model.onnx")])
    model, pixels = manipt.load(run, precision="fp32"), torch.randn(3, 3, 224, 224)
    (logits,) = create_onnx_session(tmp_path / "model.onnx").run(None, {"pixels": pixels.numpy()})
    assert_equal(torch.tensor(logits), model.scorer(Images(model.method.clip.vision, pixels)), 1e-4)
