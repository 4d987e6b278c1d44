"""The kernel head's equations against plain solves, and its behaviour on small and odd data."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import manipt
from manipt.inference.metrics import compute_calibration_error, compute_wilson_interval
from manipt.method import class_offset, kernel_ridge
from manipt.method.head import Head, fit_head, validate_head_size
from manipt.models.precision import CPU

from .support import load_prompt_tensors as read_run_tensors

BLOCK_SIZES = {"final": 16, "mean": 24, "grid": 40}
SIZES = list(BLOCK_SIZES.values())


def create_clusters(counts, noise=1.0, seed=0):
    """Return features around one centre per class, and noisy cosines to the class texts."""
    centres = torch.randn(len(counts), sum(SIZES), generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(seed + 1)
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    features = centres[labels] + noise * torch.randn(len(labels), sum(SIZES), generator=generator)
    cosines = 0.02 * torch.randn(len(labels), len(counts), generator=generator)
    return features, 0.25 + cosines + 0.03 * F.one_hot(labels, len(counts)), labels


def create_head(features, cosines, labels, classnames=None, is_tuned=False):
    tensors, held_out = fit_head(features, BLOCK_SIZES, 100 * cosines, cosines, labels, is_tuned)
    names = [f"c{i}" for i in range(cosines.shape[1])]
    return Head(tensors, names, classnames or names, CPU), held_out


def compute_accuracy(head, features, cosines, labels):
    return (head(features, 100 * cosines).argmax(1) == labels).float().mean()


def test_leave_one_out_equals_solving_without_each_image():
    support, targets = F.normalize(torch.randn(9, 5)), torch.randn(9, 3)
    solution = kernel_ridge.solve_ridge(support, 0.03, targets, torch.arange(9) % 3)
    matrix = ((support @ support.T - 1) / 2).exp().double()
    for i in range(9):
        rest = torch.arange(9) != i
        weights = torch.linalg.solve(
            matrix[rest][:, rest] + 0.03 * torch.eye(8), targets[rest].double()
        )
        assert torch.allclose(solution.held_out[i].double(), matrix[i, rest] @ weights, atol=1e-4)


@pytest.mark.parametrize(("is_tuned", "w"), [(False, 2), (True, 6)])
def test_the_logits_follow_the_equation(monkeypatch, is_tuned, w):
    settings = kernel_ridge.Hyperparameters((0.2, 0.3, 0.5), 0.03, 2.0, 0.0)
    monkeypatch.setattr(kernel_ridge, "select_hyperparameters", lambda *_: settings)
    monkeypatch.setattr(kernel_ridge, "calibrate_temperature", lambda *_: (0, 10.0))
    (x, train_z, labels), (new, z, _) = create_clusters([4] * 8), create_clusters([2] * 8, seed=1)

    def compute_kernel(a):
        total = 0
        for block_index, (weight, p, q) in enumerate(
            zip(settings.block_weights, a.split(SIZES, 1), x.split(SIZES, 1), strict=True)
        ):
            scale = q.std(0) if block_index else 1
            total += (
                weight
                * F.normalize((p - q.mean(0)) / scale)
                @ F.normalize((q - q.mean(0)) / scale).T
            )
        return ((total - 1) / 2).exp()

    residual = F.one_hot(labels) - w * (train_z - train_z.mean())
    expected = 10 * (
        w * (z - train_z.mean())
        + compute_kernel(new)
        @ torch.linalg.solve(compute_kernel(x) + 0.03 * torch.eye(32), residual)
    )
    head, _ = create_head(x, train_z, labels, is_tuned=is_tuned)
    assert torch.allclose(head(new, 100 * z).log_softmax(1), expected.log_softmax(1), atol=0.03)


@pytest.mark.parametrize("shots", [1, 2, 16])
@pytest.mark.parametrize("has_informative_names", [True, False])
def test_head_beats_zero_shot_from_one_shot_and_with_uninformative_names(
    shots, has_informative_names
):
    train, test = create_clusters([shots] * 20, 1.5), create_clusters([20] * 20, 1.5, seed=1)
    if not has_informative_names:
        train, test = ((x, z.roll(1, 1), y) for x, z, y in (train, test))
    head, zero_shot = create_head(*train)[0], (test[1].argmax(1) == test[2]).float().mean()
    assert compute_accuracy(head, *test) > max(zero_shot, 0.6)
    assert (head.tensors["line"][0] > 0) == has_informative_names


def test_a_rare_class_keeps_at_least_its_zero_shot_accuracy():
    head = create_head(*create_clusters([1, 60], 2.0))[0]
    features, cosines, labels = create_clusters([100, 100], 2.0, seed=1)
    for label in (0, 1):
        rows = labels == label
        zero_shot = (cosines[rows].argmax(1) == label).float().mean()
        assert compute_accuracy(head, features[rows], cosines[rows], label) >= zero_shot


def test_a_large_set_is_solved_in_shards_and_searched_on_a_sample(monkeypatch):
    train, test = create_clusters([40] * 6, 2.5), create_clusters([50] * 6, 2.5, seed=1)
    unsharded_accuracy = compute_accuracy(create_head(*train)[0], *test)
    monkeypatch.setattr(kernel_ridge, "MAX_SOLVE_IMAGES", 100)
    monkeypatch.setattr(kernel_ridge, "MAX_SEARCH_IMAGES", 100)
    assert compute_accuracy(create_head(*train)[0], *test) > unsharded_accuracy - 0.03
    with pytest.raises(manipt.ManiptError, match="limit"):
        validate_head_size(10**6, 1000)


def test_head_redistributes_only_the_probability_of_the_trained_classes(monkeypatch):
    monkeypatch.setattr(class_offset, "RATIO_WEIGHT", 0)
    features, cosines, labels = create_clusters([4, 4, 4])
    full = create_head(features, cosines, labels)[0](features, 100 * cosines)
    scores = 100 * torch.cat([cosines[:, [2]], torch.full((12, 1), 0.26), cosines[:, [0]]], 1)
    mixed = create_head(features, cosines, labels, ["C2", "new", "c0"])[0]
    probabilities = mixed(features, scores).softmax(1)
    assert torch.allclose(probabilities[:, 1], scores.softmax(1)[:, 1], atol=1e-5)
    assert torch.allclose(
        F.normalize(probabilities[:, [0, 2]], p=1), full[:, [2, 0]].softmax(1), atol=1e-4
    )
    assert mixed.threshold is None


def test_the_threshold_keeps_known_images_and_probabilities_are_calibrated():
    features, cosines, labels = create_clusters([30] * 5 + [0] * 5, 1.5)
    head = create_head(features, cosines[:, :5], labels)[0]
    features, cosines, labels = create_clusters([100] * 10, 1.5, seed=1)
    logits, known = head(features, 100 * cosines[:, :5]), labels < 5
    is_accepted = logits.amax(1) >= head.threshold
    assert is_accepted[known].float().mean() > 0.92
    assert is_accepted[~known].float().mean() < 0.5
    assert (
        compute_calibration_error(
            logits[known].softmax(1).amax(1), logits[known].argmax(1) == labels[known]
        )
        < 0.05
    )


def test_the_interval_and_the_calibration_error():
    assert compute_wilson_interval(8, 10) == pytest.approx([49.02, 94.33], abs=0.01)
    assert compute_wilson_interval(10, 10) == pytest.approx([72.25, 100], abs=0.01)
    confidence, is_correct = (
        torch.tensor([0.9, 0.9, 0.5, 1.0]),
        torch.tensor([True, False, True, True]),
    )
    assert compute_calibration_error(confidence, is_correct) == pytest.approx((0.8 + 0.5) / 4)


@pytest.mark.real_weights
def test_head_classifies_real_digits_with_codes_as_class_names():
    from sklearn.datasets import load_digits

    digits = load_digits()
    images, codes = 1 - digits.images / 16, np.char.add("SKU-", (1040 + digits.target).astype(str))
    model = manipt.FewShotClassifier("ViT-B/32").fit(images[:40], codes[:40])
    assert model.score(images[40:80], codes[40:80]) > 0.7


@pytest.mark.parametrize(("trainer", "is_tuned"), [("ManiPTPlus", True), ("KernelHead", False)])
def test_only_tuned_scores_get_the_added_weight(train, monkeypatch, trainer, is_tuned):
    def get_slope(directory):
        return manipt.load(train(trainer, directory)).method.head.tensors["line"][0]

    monkeypatch.setattr(kernel_ridge, "are_texts_informative", lambda *_: True)  # of a random CLIP
    default_slope = get_slope("usual")
    monkeypatch.setattr("manipt.method.head.TUNED_WEIGHT_BONUS", 0.0)
    assert (default_slope > get_slope("without")) == is_tuned


@pytest.mark.parametrize("shots", [1, 4])
def test_scores_that_were_tuned_from_uninformative_names_get_no_added_weight(shots):
    features, cosines, labels = create_clusters([shots] * 8)
    shuffled = cosines.roll(1, 1)
    tuned, plain = (
        create_head(features, shuffled, labels, is_tuned=flag)[0] for flag in (True, False)
    )
    torch.testing.assert_close(*(h(features, 100 * shuffled).softmax(1) for h in (tuned, plain)))


def test_grouped_leave_one_out_equals_solving_without_each_group():
    support, targets = F.normalize(torch.randn(9, 5)), torch.randn(9, 3)
    groups = torch.tensor([7, 2, 7, 0, 2, 7, 5, 9, 9])
    solution = kernel_ridge.solve_ridge(support, 0.03, targets, torch.arange(9) % 3, groups)
    matrix = ((support @ support.T - 1) / 2).exp().double()
    for index in range(9):
        rest = groups != groups[index]
        system = matrix[rest][:, rest] + 0.03 * torch.eye(int(rest.sum()))
        expected = matrix[index, rest] @ torch.linalg.solve(system, targets[rest].double())
        assert torch.allclose(solution.held_out[index].double(), expected, atol=1e-4)


def test_groups_keep_the_threshold_from_rejecting_new_images():
    features, cosines, labels = (x.repeat_interleave(4, 0) for x in create_clusters([20] * 3, 2.5))
    features += 0.1 * torch.randn(features.shape, generator=torch.Generator().manual_seed(0))
    new_features, new_cosines, _ = create_clusters([100] * 3, 2.5, seed=1)

    order = torch.randperm(240, generator=torch.Generator().manual_seed(0))
    features, cosines, labels = features[order], cosines[order], labels[order]
    tensors, _ = fit_head(features, BLOCK_SIZES, 100 * cosines, cosines, labels, groups=order // 4)
    head = Head(tensors, list("abc"), list("abc"), CPU)
    assert (head(new_features, 100 * new_cosines).amax(1) >= head.threshold).float().mean() > 0.85


def test_one_group_per_class_gives_no_threshold_and_no_held_out_logits():
    features, cosines, labels = create_clusters([4] * 3)
    tensors, held_out = fit_head(
        features, BLOCK_SIZES, 100 * cosines, cosines, labels, groups=labels
    )
    assert len(tensors["familiarity"]) == 0
    assert not held_out.any()


@pytest.mark.parametrize("class_count", [2, 3])
def test_tuned_scores_get_weight_with_few_classes(class_count):
    features, cosines, labels = create_clusters([8] * class_count)
    assert create_head(features, cosines, labels, is_tuned=True)[0].uses_scores
    assert not kernel_ridge.are_texts_informative(cosines.roll(1, 1), labels)


@pytest.mark.parametrize("shots", [1, 8])
@pytest.mark.parametrize(
    "block_sizes",
    [{"grid": 80}, {"a": 30, "b": 50}, {"final": 4, "mean": 4, "grid": 4, "a": 30, "b": 38}],
)
def test_head_accepts_any_number_of_named_blocks(block_sizes, shots):
    features, cosines, labels = create_clusters([shots] * 3)
    cosines = cosines.roll(1, 1)
    tensors, _ = fit_head(features, block_sizes, 100 * cosines, cosines, labels)
    assert tensors["sizes"].tolist() == list(block_sizes.values())
    assert tensors["shares"].square().sum() == pytest.approx(1)
    head = Head(tensors, list("abc"), list("abc"), CPU)
    assert compute_accuracy(head, *create_clusters([30] * 3, seed=1)) > 0.8


def test_head_is_a_submodule_outside_the_state_dict(train):
    run = train("KernelHead")
    method = manipt.load(run).method
    assert method.head in method.children()
    assert not list(method.head.parameters())
    assert not any(name.startswith("head.") for name in method.state_dict())
    names = "centre scale sizes shares support coefficients line familiarity threshold"
    names += " reference/1 reference_labels similarity_weights similarity_means class_offset"
    assert set(read_run_tensors(run)) == {f"kernel_head/{name}" for name in names.split()}
    assert method.head.to("meta").support.is_meta
