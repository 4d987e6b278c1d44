"""The live model, the selection of photos and the accuracy estimate, on synthetic features."""

import torch
import torch.nn.functional as F

from manipt.workflows.label import model as model_module
from manipt.workflows.label.estimate import review_labels
from manipt.workflows.label.model import FeatureSet, LiveModel
from manipt.workflows.label.selection import PAGE_SIZE, RANDOM_COUNT, compose_page, rank_photos

CLASS_COUNT = 4


def create_clusters(photo_count, noise):
    """Return the photos, the classes' text features and the true labels."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(CLASS_COUNT, [photo_count], generator=generator)
    text = torch.eye(CLASS_COUNT, 16)
    features = F.normalize(text[labels] + noise * torch.randn(photo_count, 16, generator=generator))
    return FeatureSet(features, {"final": 16}, 10.0, torch.arange(photo_count)), text, labels


def test_the_estimate_ignores_the_hard_photos_that_were_selected():
    photos, text, truth = create_clusters(1500, 0.4)
    labels = dict(enumerate(truth[:100].tolist()))
    for _ in range(5):
        unlabelled = [row for row in range(1000) if row not in labels]
        ranking = rank_photos(LiveModel(photos, text, labels), unlabelled)
        labels |= {row: int(truth[row]) for row in ranking}
    model = LiveModel(photos, text, labels)

    def compute_accuracy(rows):
        return 100 * (model.predict_proba(rows).argmax(1) == truth[rows]).float().mean()

    estimate = review_labels(model, labels).estimate
    assert estimate.sample_size == 100
    assert estimate.lower_bound < compute_accuracy(list(range(1000, 1500))) < estimate.upper_bound
    assert compute_accuracy(list(labels)) < estimate.lower_bound


def test_only_an_unlabelled_photo_ends_the_uniform_sample():
    photos, text, truth = create_clusters(60, 0.1)
    labels = {row: int(truth[row]) for row in range(60) if row not in (5, 30)}
    model = LiveModel(photos, text, labels)

    assert review_labels(model, labels).estimate is None
    assert review_labels(model, labels, {5}).estimate.sample_size == 29


def test_wrong_labels_are_doubtful_also_beyond_the_training_limit(monkeypatch):
    monkeypatch.setattr(model_module, "MAX_TRAINING_PHOTOS", 60)
    photos, text, truth = create_clusters(200, 0.1)
    labels = dict(enumerate(truth.tolist()))
    for row in (3, 190):
        labels[row] = (labels[row] + 1) % CLASS_COUNT
    model = LiveModel(photos, text, labels)

    assert len(model.rows) == 60
    assert sorted(review_labels(model, labels).doubtful_rows) == [3, 190]


def test_a_class_without_labels_is_still_suggested():
    photos, text, truth = create_clusters(100, 0.1)
    labels = {row: int(truth[row]) for row in range(30) if truth[row] != 1}
    predicted = LiveModel(photos, text, labels).predict_proba(list(range(30, 100))).argmax(1)

    assert predicted.tolist() == truth[30:].tolist()


def test_the_ranking_prefers_uncertain_photos_without_repeating_duplicates():
    photos, text, _ = create_clusters(200, 0.05)
    photos.features[100:120] = F.normalize(text[0] + text[1], dim=0)
    photos.features[120:140] = F.normalize(text[2] + text[3], dim=0)
    ranking = rank_photos(LiveModel(photos, text, {}), list(range(200)))

    assert sorted(row // 20 for row in ranking[:2]) == [5, 6]


def test_a_page_has_random_photos_and_omits_those_labelled_since_the_ranking():
    page = compose_page(list(range(10, 100)), [4, 50, 11, 60])

    assert page[: RANDOM_COUNT + 2] == [10, 11, 12, 50, 60]
    assert len(set(page)) == PAGE_SIZE
    assert compose_page([7], [4]) == [7]
