"""The familiarity score and its threshold."""

import pytest
import torch
import torch.nn.functional as F

from manipt import ManiptError
from manipt.method.familiarity import assign_folds, fit_familiarity
from manipt.method.head import Head, fit_head, fit_one_class_head
from manipt.models.precision import CPU

from .test_head import BLOCK_SIZES, create_clusters, create_head


def test_folds_are_consecutive_and_keep_groups_whole():
    labels = torch.tensor([0] * 8 + [1] * 3)
    assert assign_folds(labels).tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 4, 5, 6]
    groups = torch.tensor([9, 8, 9, 7, 7, 6, 6, 9, 5, 9, 4])
    assert assign_folds(labels, groups).tolist() == [0, 1, 0, 2, 2, 3, 3, 0, 4, 0, 6]


@pytest.mark.parametrize("shots", [2, 4, 16])
def test_threshold_accepts_known_images_at_few_shots(shots):
    features, cosines, _ = create_clusters([100] * 2, 1.5, seed=100)
    rates = []
    for seed in range(8):
        head = create_head(*create_clusters([shots] * 2, 1.5, seed))[0]
        rates.append((head(features, 100 * cosines).amax(1) >= head.threshold).float().mean())
    assert torch.stack(rates).mean() > 0.94


def test_consecutive_near_copies_without_groups_do_not_raise_the_threshold():
    new_features, new_cosines, _ = create_clusters([100] * 3, 2.5, seed=100)
    rates = []
    for seed in range(6):
        clusters = create_clusters([16] * 3, 2.5, seed)
        head = create_head(*(x.repeat_interleave(2, 0) for x in clusters))[0]
        top_logits = head(new_features, 100 * new_cosines).amax(1)
        rates.append((top_logits >= head.threshold).float().mean())
    assert torch.stack(rates).mean() > 0.92


def test_near_copies_in_a_group_count_as_one_sample():
    features, _, labels = create_clusters([6])
    copies = features.repeat_interleave(10, 0), BLOCK_SIZES, labels.repeat_interleave(10)
    tensors = fit_familiarity(*copies, torch.arange(60) // 10)
    scores = tensors["familiarity"]
    bound = scores.mean() - 2.015 * (1 + 1 / 6) ** 0.5 * scores.std()  # 5 degrees of freedom
    assert tensors["threshold"].item() == pytest.approx(bound.item(), abs=0.01)


def test_top_logit_adds_the_similarities_to_the_top_class():
    features, cosines, labels = create_clusters([6] * 3)
    tensors, _ = fit_head(features, BLOCK_SIZES, 100 * cosines, cosines, labels)
    new_features, new_cosines, _ = create_clusters([2] * 3, seed=1)
    plain_tensors = {name: t for name, t in tensors.items() if name != "reference_labels"}
    plain = Head(plain_tensors, list("abc"), list("abc"), CPU)(new_features, 100 * new_cosines)
    expected, classes = plain.max(1)
    similarities = F.normalize(new_features[:, 16:40]) @ F.normalize(features[:, 16:40]).T
    nearest = similarities.view(6, 3, 6)[range(6), classes].topk(3).values.mean(1)
    terms = torch.stack([100 * new_cosines[range(6), classes], nearest], 1)
    assert (tensors["similarity_weights"] > 0).all()
    expected = expected + (terms - tensors["similarity_means"]) @ tensors["similarity_weights"]
    logits = Head(tensors, list("abc"), list("cab"), CPU)(
        new_features, 100 * new_cosines[:, [2, 0, 1]]
    )
    torch.testing.assert_close(logits.amax(1), expected, atol=0.01, rtol=0)
    torch.testing.assert_close(logits.softmax(1), plain.softmax(1)[:, [2, 0, 1]])


def test_head_of_release_0_2_keeps_its_threshold():
    tensors = create_head(*create_clusters([4] * 3))[0].tensors
    names = "centre scale sizes shares support coefficients line"
    stored = {name: tensors[name] for name in names.split()} | {"familiarity": torch.arange(59.0)}
    head = Head(stored, list("abc"), list("abc"), CPU)
    assert (head.threshold, head.compute_outlier_score(1.5)) == (2, 57 / 60)


def test_one_class_head_flags_other_classes():
    features = create_clusters([300, 0], 0.7)[0]
    names = ["good", "unknown"]
    tensors = fit_one_class_head(features, BLOCK_SIZES)
    features, cosines, labels = create_clusters([200, 200], 0.7, seed=1)
    logits = Head(tensors, names, names, CPU)(features, cosines)
    assert (logits.argmax(1) == labels).float().view(2, -1).mean(1).min() > 0.9
    assert torch.equal(Head(tensors, names, names[::-1], CPU)(features, cosines), logits.flip(1))
    with pytest.raises(ManiptError, match="one class scores only"):
        Head(tensors, names, ["good", "bad"], CPU)
    with pytest.raises(ManiptError, match="unrelated training images, not 1"):
        fit_one_class_head(features, BLOCK_SIZES, torch.zeros(400, dtype=torch.long))
