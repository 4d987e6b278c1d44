"""The offset between a head's trained classes and new ones."""

import pytest
import torch
import torch.nn.functional as F

from manipt.method import class_offset
from manipt.method.class_offset import compute_class_offset, fit_class_offset
from manipt.method.head import Head, fit_head
from manipt.models.precision import CPU

from .test_head import BLOCK_SIZES, create_clusters

NAMES = list("abcdef")


def fit_first_classes(shots=8):
    """Return the tensors of a head for the first three of the six clusters."""
    features, cosines, labels = (x[: 3 * shots] for x in create_clusters([shots] * 6))
    return fit_head(features, BLOCK_SIZES, 100 * cosines[:, :3], cosines[:, :3], labels)[0]


def test_offset_is_the_weighted_log_likelihood_ratio(monkeypatch):
    monkeypatch.setattr(class_offset, "MAX_OFFSET", 1e3)
    features, _, labels = create_clusters([6, 6, 6], noise=2)
    reference, groups = F.normalize(features), torch.arange(18) // 2
    samples = torch.tensor(
        [
            [(reference[mask] @ x).topk(3).values.mean() for mask in (groups != g, labels != y)]
            for x, y, g in zip(reference, labels, groups, strict=True)
        ]
    )
    queries = create_clusters([2] * 5, noise=2, seed=1)[0]
    similarity = (F.normalize(queries) @ reference.T).topk(3).values.mean(1, keepdim=True)
    normals = torch.distributions.Normal(samples.mean(0), samples.var(0).mean().sqrt())
    trained, new = normals.log_prob(similarity).T
    actual = compute_class_offset(queries, reference, fit_class_offset(reference, labels, groups))
    assert torch.allclose(actual[:, 0], class_offset.RATIO_WEIGHT * (trained - new), atol=1e-3)


def test_offset_improves_accuracy_beside_new_classes():
    tensors = fit_first_classes()
    stored_earlier = {name: t for name, t in tensors.items() if name != "class_offset"}
    features, cosines, labels = create_clusters([50] * 6, seed=1)
    with_offset, without_offset = (
        Head(t, NAMES[:3], NAMES, CPU)(features, 100 * cosines) for t in (tensors, stored_earlier)
    )
    gain = (with_offset.argmax(1) == labels).sum() - (without_offset.argmax(1) == labels).sum()
    assert gain > 0.05 * len(labels)
    offsets = with_offset - without_offset
    assert not offsets[:, 3:].any()
    assert torch.allclose(offsets[:, :3], offsets[:, :1], atol=1e-4)
    assert offsets.abs().max() == pytest.approx(class_offset.MAX_OFFSET, abs=1e-4)


def test_one_image_per_class_gives_no_offset():
    assert "class_offset" not in fit_first_classes(shots=1)
