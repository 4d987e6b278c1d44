"""Importing checkpoints in the formats of the official code bases."""

import open_clip
import pytest
import torch
from safetensors import safe_open

import manipt
from manipt import ManiptError
from manipt.cli import main
from manipt.config.load import as_node
from manipt.inference.classifier import Classifier
from manipt.method import METHODS
from manipt.models import find_backbone
from manipt.runs.coop_checkpoints import find_prompts
from manipt.runs.importing import open_prompts

from .support import (
    TINY_CLASS_NAMES,
    are_tensors_equal,
    create_descriptions,
    make_classes,
    make_method,
    read_run_results,
    write_tiny_clip,
)

MODEL_DIRECTORIES = {
    "MaPLe": "MultiModalPromptLearner",
    "IVLP": "VLPromptLearner",
    "PromptSRC": "VLPromptLearner",
    "ManiPT": "VLPromptLearner",
}


def build_official_state(method, model):
    """Return the tensors of `method` under the keys that its official code saves."""
    name, tensors = type(method).__name__, method.state_dict()
    text = tensors.get("text_prompts")
    ctx = tensors["ctx"] if text is None else text[0]
    words = method.settings.CTX_INIT or " ".join(["X"] * ctx.shape[-2])
    embedded = model.token_embedding(
        open_clip.tokenize(method.classes.format_sentences(words + " {}."))
    )
    state = {
        "ctx": ctx,
        "token_prefix": embedded[:, :1],
        "token_suffix": embedded[:, 1 + ctx.shape[-2] :],
    }
    if text is None:
        return state | tensors | ({"bias_vectors": torch.zeros(1, 32)} if name == "KgCoOp" else {})
    if name == "MaPLe":
        for layer in range(len(text)):
            coupling = f"compound_prompt_projections.{layer - 1}" if layer else "proj"
            state |= {
                f"{coupling}.{p}": tensors[f"couplings.{layer}.{p}"] for p in ("weight", "bias")
            }
        state |= {f"compound_prompts_text.{i}": prompt for i, prompt in enumerate(text[1:])}
    if name == "ManiPT":
        for modality, prompts in (("text", text), ("visual", tensors["vision_prompts"])):
            state |= {f"cross_prompts_{modality}.{i}": prompt for i, prompt in enumerate(prompts)}
    if name == "PromptSRC":
        state["ZS_image_encoder.proj"] = model.visual.proj.data
    state = {f"prompt_learner.{key}": value for key, value in state.items()}
    if name == "ManiPT" and method.settings.FUSION_VISION != "none":
        state["semantic_visual_reference_encoder.proj"] = model.visual.proj.data
    if name in ("IVLP", "PromptSRC"):
        state["image_encoder.VPT"] = tensors["vision_prompts"][0]
        for modality, prompts in (("text", text), ("image", tensors["vision_prompts"])):
            for layer in range(1, len(prompts)):
                state[f"{modality}_encoder.transformer.resblocks.{layer}.VPT_shallow"] = prompts[
                    layer
                ]
    return state | {"image_encoder.proj": model.visual.proj.data}


@pytest.fixture
def save_checkpoint(clip, tiny_model, tmp_path):
    def write(trainer, model=tiny_model[1], epoch=5, extra=None, **overrides):
        method = make_method(clip, trainer, make_classes(TINY_CLASS_NAMES[:3]), **overrides)
        for parameter in method.parameters():
            parameter.data += torch.randn_like(parameter)
        optimizer = torch.optim.SGD(method.parameters(), lr=0.1)
        scheduler = {"successor": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)}
        directory = tmp_path / "official" / MODEL_DIRECTORIES.get(trainer, "prompt_learner")
        directory.mkdir(parents=True, exist_ok=True)
        content = {
            "state_dict": build_official_state(method, model),
            "scheduler": scheduler,
            "extra": extra,
        }
        torch.save(content, directory / f"model.pth.tar-{epoch}")
        return method, directory.parent

    return write


@pytest.mark.parametrize("trainer", ["CoOp", "KgCoOp", "CoCoOp", "IVLP", "MaPLe", "PromptSRC"])
def test_each_format_is_imported_onto_new_classes(
    save_checkpoint, clip, evaluate, assert_cli_error, trainer
):
    expected_method, directory = save_checkpoint(trainer)
    actual = make_method(clip, trainer, make_classes(TINY_CLASS_NAMES[3:]))
    find_prompts(directory, 5).load_into(actual)
    assert are_tensors_equal(actual.state_dict(), expected_method.state_dict())
    assert_cli_error(lambda: evaluate(directory, "ManiPT"), f"holds {trainer} prompts")
    assert read_run_results(evaluate(directory, trainer))["total"] == 9


def test_a_released_manipt_checkpoint_is_evaluated_and_predicts(
    save_checkpoint, tiny_model, root, evaluate
):
    expected, directory = save_checkpoint("ManiPT")
    assert read_run_results(evaluate(directory, "ManiPT"))["total"] == 9
    image = root / "eurosat/2750/c0/8.jpg"
    actual = manipt.load(
        directory,
        TINY_CLASS_NAMES[:3],
        create_descriptions(TINY_CLASS_NAMES),
        weights=tiny_model[0],
        precision="fp32",
    )
    assert are_tensors_equal(actual.method.state_dict(), expected.state_dict())
    assert torch.allclose(
        actual.logits(image), Classifier(expected, "bicubic").logits(image), atol=1e-5
    )


def test_manipt_without_its_reference_branch_is_not_fused(
    save_checkpoint, tiny_model, evaluate, assert_cli_error
):
    _, directory = save_checkpoint("ManiPT", SEMANTIC_REFERENCE_ENABLED=False)
    assert_cli_error(lambda: evaluate(directory, "ManiPT"), "SEMANTIC_REFERENCE_ENABLED False")
    settings = manipt.load(directory, TINY_CLASS_NAMES[:3], weights=tiny_model[0]).method.settings
    assert (settings.FUSION_TEXT, settings.FUSION_VISION) == ("none", "none")


def write_log(directory, backbone, method):
    """Write the configuration section of Dassl's log."""
    cfg = {
        "DATASET.NAME": "EuroSAT",
        "DATASET.SUBSAMPLE_CLASSES": "all",
        "INPUT.INTERPOLATION": "bilinear",
        "MODEL.BACKBONE.NAME": str(backbone),
        "MODEL.HEAD.NAME": "",
        "TRAINER.AAA.CTX_INIT": "another trainer's",
        **{f"TRAINER.{method.section}.{key}": value for key, value in method.settings.items()},
    }
    (directory / "log.txt").write_text(f"** Config **\n************\n{as_node(cfg)}\n")


@pytest.mark.parametrize("has_log", [True, False])
@pytest.mark.parametrize(
    ("trainer", "overrides"),
    [
        ("CoOp", {"CTX_INIT": "", "N_CTX": 7}),
        ("CoOp", {"CTX_INIT": "", "CSC": True}),
        ("KgCoOp", {}),
        ("CoCoOp", {}),
        ("IVLP", {"PROMPT_DEPTH_TEXT": 3, "N_CTX_VISION": 5}),
        ("MaPLe", {}),
        ("MaPLe", {"CTX_INIT": "", "N_CTX": 3}),
        ("PromptSRC", {}),
    ],
)
def test_a_checkpoint_opens_with_the_settings_that_it_was_trained_with(
    save_checkpoint, clip, tiny_model, trainer, overrides, has_log
):
    save_checkpoint(trainer, epoch=2, **overrides)
    expected_method, directory = save_checkpoint(trainer, epoch=10, **overrides)
    if has_log:
        write_log(directory, tiny_model[0], expected_method)
    prompts = open_prompts(directory, None if has_log else tiny_model[0])
    assert prompts.metadata["backbone"] == str(tiny_model[0])
    assert prompts.metadata["interpolation"] == ("bilinear" if has_log else "bicubic")
    method_class, settings = (
        METHODS[prompts.metadata["method"]],
        as_node(prompts.get_field("settings")),
    )
    actual = method_class(clip, expected_method.classes, settings)
    prompts.load_into(actual)
    assert are_tensors_equal(actual.state_dict(), expected_method.state_dict())
    assert torch.equal(actual.class_features(), expected_method.class_features())


def test_predict_accepts_a_checkpoint_directory_or_file(
    save_checkpoint, tiny_model, root, capsys, assert_cli_error
):
    expected_method, directory = save_checkpoint("MaPLe")
    write_log(directory, tiny_model[0], expected_method)
    image = root / "eurosat/2750/c0/8.jpg"
    expected = Classifier(expected_method, "bilinear")
    assert torch.allclose(
        manipt.load(directory, TINY_CLASS_NAMES[:3], precision="fp32").logits(image),
        expected.logits(image),
    )
    for location in (directory, *directory.glob("*/model.pth.tar-5")):
        main(["predict", str(location), str(image), "--classes", *TINY_CLASS_NAMES[:3]])
        assert f"  {expected.predict(image)[0][0].label} " in capsys.readouterr().out
    assert_cli_error(lambda: main(["predict", str(directory), str(image)]), "--classes")


def test_missing_backbone_and_class_names_raise_errors(save_checkpoint, tiny_model):
    expected_method, directory = save_checkpoint("CoOp", CLASS_TOKEN_POSITION="middle")
    with pytest.raises(ManiptError, match="does not name its backbone"):
        open_prompts(directory)
    write_log(directory, tiny_model[0], expected_method)
    prompts = open_prompts(directory / "prompt_learner/model.pth.tar-5")
    assert prompts.get_field("settings")["CLASS_TOKEN_POSITION"] == "middle"
    with pytest.raises(ManiptError, match="--classes"):
        prompts.get_field("classnames")


@pytest.mark.real_weights
@pytest.mark.parametrize("name", ["ViT-B/16", "ViT-B/32"])
def test_without_a_log_the_start_token_identifies_the_backbone(tmp_path, name):
    with safe_open(find_backbone(name).fetch(), "pt") as weights:
        start = weights.get_slice("token_embedding.weight")[49406].half().expand(2, 1, -1)
    state = {"ctx": torch.ones(4, 512), "token_prefix": start, "token_suffix": start}
    torch.save({"state_dict": state}, tmp_path / "model.pth.tar-5")
    assert open_prompts(tmp_path).metadata["backbone"] == name


def test_an_evaluated_import_predicts_and_records_its_training_classes(
    save_checkpoint, tiny_model, evaluate, assert_cli_error
):
    expected_method, directory = save_checkpoint("MaPLe")
    write_log(directory, tiny_model[0], expected_method)
    imported = evaluate(directory, "MaPLe", settings={"DATASET.SUBSAMPLE_CLASSES": "base"})
    model = manipt.load(imported)
    assert model.classnames == TINY_CLASS_NAMES[:3]
    assert are_tensors_equal(model.method.state_dict(), expected_method.state_dict())
    assert_cli_error(lambda: evaluate(imported, "MaPLe", "again"), "trained on all classes")


def test_another_depth_is_refused(save_checkpoint, evaluate, assert_cli_error):
    _, directory = save_checkpoint("IVLP", PROMPT_DEPTH_TEXT=3)
    assert_cli_error(
        lambda: evaluate(directory, "IVLP"), "text_prompts is [3, 4, 32] there and [2, 4, 32] here"
    )


def test_another_backbone_of_the_same_width_is_refused(
    save_checkpoint, evaluate, assert_cli_error, tmp_path
):
    _, directory = save_checkpoint("CoOp", write_tiny_clip(tmp_path / "other", seed=1))
    assert_cli_error(lambda: evaluate(directory, "CoOp"), "another backbone")


def test_class_specific_context_requires_the_training_classes(
    save_checkpoint, evaluate, assert_cli_error
):
    _, directory = save_checkpoint("CoOp", CSC=True, CTX_INIT="")
    overrides = {"TRAINER.COOP.CSC": True, "TRAINER.COOP.CTX_INIT": ""}
    assert_cli_error(lambda: evaluate(directory, "CoOp", settings=overrides), "for other classes")
    base = evaluate(directory, "CoOp", settings=overrides | {"DATASET.SUBSAMPLE_CLASSES": "base"})
    assert read_run_results(base)["total"] == 9


def test_the_class_position_and_class_subset_are_read_from_the_log(
    save_checkpoint, evaluate, assert_cli_error
):
    _, directory = save_checkpoint("CoOp")
    (directory / "log.txt").write_text("TRAINER:\n  COOP:\n    CLASS_TOKEN_POSITION: middle\n")
    assert_cli_error(lambda: evaluate(directory, "CoOp"), "CLASS_TOKEN_POSITION middle")
    (directory / "log.txt").write_text(
        "DATASET:\n  A: 1\n  NAME: EuroSAT\n  SUBSAMPLE_CLASSES: all\n"
    )
    assert_cli_error(lambda: evaluate(directory, "CoOp"), "trained on all classes")


def test_several_epochs_require_load_epoch(save_checkpoint, evaluate, assert_cli_error):
    save_checkpoint("CoOp", epoch=5)
    _, directory = save_checkpoint("CoOp", epoch=10)
    assert_cli_error(lambda: evaluate(directory, "CoOp"), "--load-epoch")
    assert find_prompts(directory, 10).path.name == "model.pth.tar-10"


def test_pickled_code_is_not_run_and_a_truncated_file_is_rejected(save_checkpoint, tmp_path):
    class FileWriter:
        def __reduce__(self):
            return open, (str(tmp_path / "written"), "w")

    _, directory = save_checkpoint("CoOp", extra=FileWriter())
    path = find_prompts(directory, None).path
    assert not (tmp_path / "written").exists()
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ManiptError, match="not a readable Dassl checkpoint"):
        find_prompts(directory, None)
