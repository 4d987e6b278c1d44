"""The contract of every registered trainer."""

from contextlib import nullcontext

import pytest
import torch

import manipt
from manipt.config.load import get_config_path
from manipt.inference.batches import Epoch
from manipt.inference.scoring import Scorer
from manipt.method import METHODS
from manipt.runs.run import prepare_run
from manipt.runs.settings import configure, get_method_and_settings
from manipt.training.engine import BuiltinEngine
from manipt.training.execute import execute

from .support import (
    ALL_TRAINERS,
    TINY_CLASS_NAMES,
    TRAINERS,
    are_tensors_equal,
    create_description_trees,
    load_prompt_tensors,
    make_cfg,
    make_method,
    read_run_results,
)


def load_batch(run, split):
    loader = BuiltinEngine(run).create_loader(split)
    with loader.open([Epoch([list(range(len(loader)))])]) as batches:
        return next(batches)[0]


@torch.no_grad()
def compute_training_loss(run, label_shift=0):
    method, images, labels = (
        run.method.eval(),
        load_batch(run, "train"),
        run.data.get_images("train").labels,
    )
    labels = (labels + label_shift) % len(method.classes)
    if method.head:
        return torch.nn.functional.cross_entropy(Scorer(method)(images), labels).item()
    return method.loss(images, labels, method.class_features()).item()


def compute_test_logits(run):
    return Scorer(run.method)(load_batch(run, "test"))


def load_learned_tensors(run):
    return {
        name: t
        for name, t in load_prompt_tensors(run).items()
        if not name.startswith("kernel_head/")
    }


def clone_weights(clip):
    towers = {"text": clip.text, "vision": clip.vision}
    return {f"{t}.{k}": v.clone() for t in towers for k, v in towers[t].state_dict().items()}


@pytest.mark.parametrize("trainer", TRAINERS)
def test_trains_saves_and_loads_for_new_classes_without_modifying_clip(
    trainer, tiny_model, root, tmp_path, evaluate, assert_cli_error
):
    # ProGrad pads its context with zeros, at which the tiny model's gradient is too steep.
    settings = {"N_CTX": 5} if trainer == "ProGrad" else {}
    run, cfg = tmp_path / "run", make_cfg(trainer, PREC="fp32", **settings)
    cfg.merge_from_list(
        [
            *("OUTPUT_DIR", str(run), "MODEL.BACKBONE.NAME", str(tiny_model[0]), "USE_CUDA", False),
            *(
                "DATASET.ROOT",
                str(root),
                "DATASET.NUM_SHOTS",
                4,
                "DATASET.SUBSAMPLE_CLASSES",
                "base",
            ),
            *("OPTIM.MAX_EPOCH", 6, "OPTIM.LR", 0.001, "DATALOADER.TRAIN_X.BATCH_SIZE", 12),
        ]
    )
    prepared = prepare_run(cfg)
    method, clip = prepared.method, prepared.method.clip
    frozen = clone_weights(clip)
    losses_before = [compute_training_loss(prepared, shift) for shift in range(3)]

    execute(prepared, BuiltinEngine(prepared))

    true_gain, *wrong_gains = (
        losses_before[i] - compute_training_loss(prepared, i) for i in range(3)
    )
    if method.learns:  # Weight decay or a regulariser alone would help wrong labels as much.
        assert true_gain > max(0, sum(wrong_gains) / 2) + 1e-4
    else:
        assert [true_gain, *wrong_gains] == [0, 0, 0]
    assert are_tensors_equal(clone_weights(clip), frozen)
    assert not any(p.requires_grad for p in [*clip.text.parameters(), *clip.vision.parameters()])
    assert are_tensors_equal(load_learned_tensors(run), method.state_dict())

    test = prepared.data.get_images("test")
    paths = [test.directory / item.path for item in test.items]
    logits = manipt.load(run).logits(paths)
    assert torch.allclose(logits, compute_test_logits(prepared), atol=1e-4)
    assert (logits.argmax(1) == test.labels).sum() == read_run_results(run)["correct"]

    if method.tied_to_classes(method.settings):
        assert_cli_error(lambda: evaluate(run, trainer), "class-specific")
        return
    new_results = read_run_results(evaluate(run, trainer))
    assert [row["name"] for row in new_results["per_class"]] == TINY_CLASS_NAMES[3:]
    with pytest.warns(manipt.ManiptWarning) if method.head else nullcontext():
        two_class_model = manipt.load(
            run, TINY_CLASS_NAMES[3:5], create_description_trees(TINY_CLASS_NAMES)
        )
    assert two_class_model.logits(paths).shape == (9, 2)
    assert are_tensors_equal(two_class_model.method.state_dict(), load_learned_tensors(run))


@pytest.mark.parametrize("trainer", ALL_TRAINERS)
def test_has_valid_recipes(trainer):
    files = {path.stem: path for path in get_config_path("trainers", trainer).glob("*.yaml")}
    assert set(METHODS[trainer].recipes.values()) <= set(files)
    for path in files.values():
        cfg = configure({"TRAINER.NAME": trainer, "DATASET.NAME": "dtd"}, path)
        assert get_method_and_settings(cfg)[0] is METHODS[trainer]
        assert path.stem == "demo" or cfg.MODEL.BACKBONE.NAME == "ViT-B/16"


def test_manipt_plus_without_lora_equals_manipt_with_joined_anchors_and_kernel_head(train):
    component_settings = {"TRAINER.MANIPT.ANCHOR": "joined", "MODEL.KERNEL_HEAD": True}
    released_recipe = {
        "TRAINER.MANIPT_PLUS.LORA_RANK": 0,
        "OPTIM.FP16_STATE": True,
        "INPUT.RRCROP_SCALE": [0.08, 1],
    }
    plus = load_prompt_tensors(train("ManiPTPlus", "plus", settings=released_recipe))
    assert are_tensors_equal(
        plus, load_prompt_tensors(train("ManiPT", "parts", settings=component_settings))
    )
    assert not are_tensors_equal(
        plus, load_prompt_tensors(train("ManiPT", settings={"MODEL.KERNEL_HEAD": True}))
    )


def test_manipt_plus_trains_its_low_rank_updates_at_their_own_rate(train):
    trained, fixed = (
        load_prompt_tensors(train("ManiPTPlus", name, settings=settings))
        for name, settings in (("trained", {}), ("fixed", {"TRAINER.MANIPT_PLUS.LORA_LR": 0}))
    )
    names = [name for name in trained if name.endswith(".up.weight")]
    assert {name.split(".")[1][-1] for name in names} == {"q", "v"}
    assert all(trained[name].any() and not fixed[name].any() for name in names)


@pytest.mark.filterwarnings("ignore::manipt.ManiptWarning")
def test_manipt_plus_scores_new_classes_as_the_kernel_head_does(train, root):
    images, names = root / "eurosat/2750/c0", TINY_CLASS_NAMES
    plus, frozen = train("ManiPTPlus", "plus"), train("KernelHead", "frozen")
    descriptions = next((root / "descriptions").glob("*.json"))

    def predict(run, classnames):
        model = manipt.load(run, classnames=classnames, descriptions=descriptions)
        return model.predict_proba(images)

    assert torch.allclose(predict(plus, names[3:]), predict(frozen, names[3:]), atol=1e-5)
    mixed = predict(plus, names)
    assert torch.allclose(mixed[:, 3:], predict(frozen, names)[:, 3:], atol=1e-5)
    trained = mixed[:, :3] / mixed[:, :3].sum(1, keepdim=True)
    assert torch.allclose(trained, predict(plus, names[:3]), atol=1e-4)
    assert not torch.allclose(trained, predict(frozen, names[:3]), atol=1e-4)


def test_kgcoop_applies_class_token_position_and_ctx_init(clip):
    overrides = {"CTX_INIT": "the colour of", "CLASS_TOKEN_POSITION": "front"}
    method = make_method(clip, "KgCoOp", **overrides)
    sentences = method.classes.format_sentences("{} the colour of.")
    assert torch.allclose(method.class_features(), clip.frozen_text(sentences), atol=1e-5)
