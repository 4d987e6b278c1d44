"""Teachers, second encoders and the unlabelled stream, and PromptKD, which uses them."""

import json
import shutil

import open_clip
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import manipt
from manipt.config.load import get_config_path
from manipt.method import METHODS, Frozen, FrozenEncoder, Teacher, register
from manipt.models import Clip, Images, find_backbone
from manipt.training.metrics_log import read_metrics

from .reference import reference_for
from .support import (
    TINY_CLASS_NAMES,
    are_tensors_equal,
    interrupt_training,
    load_prompt_tensors,
    make_classes,
    make_method,
    read_run_results,
    write_tiny_clip,
)

ONE_EPOCH = {"OPTIM.MAX_EPOCH": 1}
DISTILLED = ["unlabelled_images", "teacher"]


@pytest.fixture(scope="module")
def wide_backbone(tmp_path_factory):
    """A tiny CLIP with 80 dimensions, another image size and other pixel statistics."""

    directory = tmp_path_factory.mktemp("wide")
    write_tiny_clip(directory)
    config = json.loads((directory / "open_clip_config.json").read_text())
    config["model_cfg"]["embed_dim"] = 80
    config["model_cfg"]["vision_cfg"]["image_size"] = 112
    config["preprocess_cfg"] = {"mean": [0.5] * 3, "std": [0.5] * 3}
    (directory / "open_clip_config.json").write_text(json.dumps(config))
    state = open_clip.CLIP(**config["model_cfg"]).state_dict()
    safetensors.torch.save_file(state, directory / "open_clip_model.safetensors")
    return directory


def test_student_is_scored_on_base_and_new_classes_without_its_teacher(
    train, evaluate, root, wide_backbone, monkeypatch
):
    teacher = train("ManiPT", "eurosat-1", ["--backbone", wide_backbone], ONE_EPOCH)
    settings = {
        "MODEL.TEACHER": teacher.with_name("{dataset}-{seed}"),
        "OPTIM.MAX_EPOCH": 2,
        "TRAIN.EVAL_FREQ": 2,
    }
    run = train("PromptKD", settings=settings)
    interrupt_training(monkeypatch, lambda: train("PromptKD", "resumed", (), settings), epoch=2)
    resumed = train("PromptKD", "resumed", (), settings)
    tensors = load_prompt_tensors(run)
    assert are_tensors_equal(load_prompt_tensors(resumed), tensors)
    assert tensors["class_vectors"].shape == (6, 80)
    assert tensors["projector.1.num_batches_tracked"] == 2 * 36 // 6  # all classes' images
    assert "* setting: with unlabelled images and a teacher" in (run / "log.txt").read_text()

    shutil.rmtree(teacher)
    new_results = read_run_results(evaluate(run, "PromptKD"))
    assert read_run_results(run)["extra_inputs"] == new_results["extra_inputs"] == DISTILLED
    assert new_results["accuracy"] == read_metrics(run / "metrics.csv")[-1]["new_accuracy"]
    image = root / "eurosat/2750/c0/0.jpg"
    logits = manipt.load(run, TINY_CLASS_NAMES).logits(image)
    assert torch.allclose(manipt.load(run).logits(image), logits[:, :3], atol=1e-5)
    reordered = manipt.load(run, [TINY_CLASS_NAMES[5], "Dark green"])
    assert torch.allclose(reordered.logits(image), logits[:, [5, 1]], atol=1e-5)
    with pytest.raises(manipt.ManiptError, match="lacks 'black'"):
        manipt.load(run, ["red", "black"])


def test_promptkd_matches_the_reference(clip, tiny_model):
    teacher = make_method(clip, "IVLP", make_classes(TINY_CLASS_NAMES))
    student = make_method(clip, "PromptKD", TEMPERATURE=2)
    student.set_teacher(Teacher(clip, teacher))
    reference, pixels = reference_for(student, tiny_model[1]), torch.randn(4, 3, 224, 224)
    expected = reference.distil(pixels, reference_for(teacher, tiny_model[1]))
    actual = student.unlabelled_loss(Images(clip.vision, pixels), student.class_features())
    (actual + expected).backward()
    assert actual.item() == pytest.approx(expected.item(), rel=1e-4)
    largest = max(reference.p[name].grad.abs().max() for name, _ in student.named_parameters())
    for name, parameter in student.named_parameters():
        assert (parameter.grad - reference.p[name].grad).abs().max() < 1e-4 * largest


def test_teacher_that_saw_new_classes_prevents_their_test(train, evaluate, assert_cli_error):
    all_classes = ONE_EPOCH | {"DATASET.SUBSAMPLE_CLASSES": "all"}
    for name in ("CoCoOp", "ZeroshotCLIP"):
        settings = {"MODEL.TEACHER": train(name, name, (), all_classes)}
        train("PromptKD", f"after-{name}", (), ONE_EPOCH | settings)
    students = settings["MODEL.TEACHER"].parent
    assert_cli_error(lambda: evaluate(students / "after-CoCoOp", "PromptKD"), "none is new")
    assert read_run_results(evaluate(students / "after-ZeroshotCLIP", "PromptKD"))["total"] == 9


def test_invalid_teacher_is_rejected(train, tmp_path, assert_cli_error):
    def train_with(teacher, trainer="PromptKD"):
        return lambda: train(trainer, settings={"MODEL.TEACHER": teacher})

    assert_cli_error(train_with(None), "needs MODEL.TEACHER")
    assert_cli_error(train_with(tmp_path / "absent"), "MODEL.TEACHER: ", "does not exist")
    assert_cli_error(train_with(tmp_path, "CoOp"), "CoOp has no teacher")
    assert_cli_error(train_with(train("StatA", "stata")), "cannot be MODEL.TEACHER")


def test_unlabelled_loss_is_added_whatever_the_micro_batch(train, monkeypatch):
    monkeypatch.setattr(METHODS, "_entries", METHODS.get_entries())
    batch_sizes = []

    @register
    class Confident(METHODS["CoOp"]):
        uses_unlabelled = True

        def unlabelled_loss(self, images, class_features):
            logits = self.scores(images, class_features)
            batch_sizes.append(len(logits))
            return F.cross_entropy(logits, logits.argmax(1))

    recipe = ["--config-file", get_config_path("trainers", "CoOp") / "vit_b16.yaml"]
    settings = ONE_EPOCH | {"DATALOADER.TRAIN_U.BATCH_SIZE": 20}  # Two steps exceed the 36 images.
    whole, divided = (
        train("Confident", f"run{size}", recipe, settings | {"DATALOADER.MICRO_BATCH": size})
        for size in (20, 7)
    )
    assert batch_sizes == [20, 20, 7, 7, 6, 7, 7, 6]
    assert read_run_results(whole)["extra_inputs"] == ["unlabelled_images"]
    contexts = [
        load_prompt_tensors(run)["ctx"]
        for run in (whole, divided, train("CoOp", "plain", recipe, ONE_EPOCH))
    ]
    assert torch.allclose(contexts[0], contexts[1], atol=1e-6)
    assert not torch.allclose(contexts[0], contexts[2], atol=1e-5)
    (row,) = read_metrics(whole / "metrics.csv")
    assert row["loss"] == pytest.approx(
        row["loss_cross_entropy"] + row["loss_unlabelled"], rel=1e-4
    )


def test_frozen_models_are_not_trained_counted_or_saved(clip, wide_backbone):
    method = make_method(clip, "CoOp", make_classes())
    assert not method.needs_pixels
    method.network = Frozen(clip, nn.Sequential(nn.Dropout(), nn.Linear(4, 4)))
    method.encoder = FrozenEncoder(clip, str(wide_backbone))
    method.train()
    assert list(method.state_dict()) == [name for name, _ in method.named_parameters()] == ["ctx"]
    assert method.needs_pixels
    assert torch.equal(method.network(torch.ones(4)), method.network(torch.ones(4)))
    assert not method.network(torch.ones(4)).requires_grad

    other = Clip(find_backbone(str(wide_backbone)))
    colour = torch.tensor([200, 30, 90], dtype=torch.uint8).view(1, 3, 1, 1)
    expected = Images(other.vision, other.normalize(colour.expand(1, 3, 112, 112))).frozen
    actual = method.encoder(Images(clip.vision, clip.normalize(colour.expand(1, 3, 224, 224))))
    assert torch.allclose(actual, expected, atol=1e-4)


@pytest.mark.cuda
def test_cuda_run_is_repeatable_without_graphs(train, wide_backbone, monkeypatch):
    cuda = {"USE_CUDA": True}
    teacher = train("PromptSRC", "teacher", ["--backbone", wide_backbone], cuda)
    replayed = train("PromptKD", "replayed", (), cuda | {"MODEL.TEACHER": teacher})
    monkeypatch.setenv("MANIPT_CUDA_GRAPHS", "0")
    eager = train("PromptKD", "eager", (), cuda | {"MODEL.TEACHER": teacher})
    assert are_tensors_equal(load_prompt_tensors(eager), load_prompt_tensors(replayed))


def test_overriding_set_teacher_keeps_the_mark(train, monkeypatch):
    monkeypatch.setattr(METHODS, "_entries", METHODS.get_entries())

    @register
    class Student(METHODS["CoOp"]):
        needs_teacher = True

        def set_teacher(self, teacher):
            self.target = teacher.compute_class_vectors()

    recipe = ["--config-file", get_config_path("trainers", "CoOp") / "vit_b16.yaml"]
    settings = ONE_EPOCH | {"MODEL.TEACHER": train("ZeroshotCLIP", "teacher")}
    assert read_run_results(train("Student", "run", recipe, settings))["extra_inputs"] == [
        "teacher"
    ]


def test_plugin_can_have_its_own_attribute_teacher(clip):
    method = make_method(clip, "CoOp")
    method.teacher = nn.Buffer(torch.ones(2))
    assert "teacher" in method.state_dict()
    assert not method.uses_cuda_graphs
