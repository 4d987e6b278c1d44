"""`FewShotClassifier` follows scikit-learn's conventions."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.model_selection import cross_val_predict

import manipt
from manipt.models import Clip

from .support import write_image

CLASSNAMES = ["green", "red"]  # sorted, as scikit-learn encodes them


@pytest.fixture
def samples(tmp_path):
    labels = ["red"] * 4 + ["green"] * 4
    paths = [tmp_path / f"{index}.png" for index in range(8)]
    for index, path in enumerate(paths):
        write_image(path, index // 4, index)
    return paths, labels


@pytest.fixture
def estimator(tiny_model):
    return manipt.FewShotClassifier(str(tiny_model[0]))


def test_one_array_gets_one_label(estimator, samples):
    estimator.fit(*samples)
    array = np.array(Image.open(samples[0][0]))
    for image in (array, torch.from_numpy(array).permute(2, 0, 1), [array], array[None]):
        assert estimator.predict(image).tolist() == ["red"]
    assert len(estimator.predict(array[..., 0])) == 1


def test_three_grayscale_images_are_not_one_colour_image(estimator, samples):
    stack = np.stack([Image.open(path).convert("L") for path in samples[0]])
    assert estimator.fit(stack, samples[1]).predict(stack[:3]).tolist() == ["red"] * 3


def test_classnames_reach_the_text_tower_when_labels_are_encoded(estimator, samples, monkeypatch):
    paths, labels = samples
    sentences, frozen_text = set(), Clip.frozen_text
    monkeypatch.setattr(
        Clip, "frozen_text", lambda clip, texts: sentences.update(texts) or frozen_text(clip, texts)
    )
    estimator.set_params(classnames=CLASSNAMES)
    probabilities = cross_val_predict(estimator, paths, labels, cv=2, method="predict_proba")
    assert sentences == {"a photo of a green.", "a photo of a red."}
    assert [CLASSNAMES[index] for index in probabilities.argmax(1)] == labels
    with pytest.raises(manipt.ManiptError, match="3 names, but y has 2 classes"):
        estimator.set_params(classnames=[*CLASSNAMES, "blue"]).fit(paths, labels)


@pytest.mark.parametrize(
    "labels", [[0.0, 1.0, np.nan, 1.0] * 2, ["a", "b", np.nan, "b"] * 2, np.linspace(0, 1, 8)]
)
def test_missing_and_continuous_labels_are_rejected(estimator, samples, labels):
    with pytest.raises(ValueError, match=r"NaN|continuous"):
        estimator.fit(samples[0], labels)


@pytest.mark.parametrize("label", [None, "", "NA", "unlabeled"])
def test_unlabelled_images_are_not_a_class(estimator, samples, label):
    with pytest.raises(ValueError, match=f"y contains {label!r}"):
        estimator.fit(samples[0], ["a", "b", label, "b"] * 2)


def test_minus_one_marks_unlabelled_images(estimator, samples):
    images = samples[0]
    estimator.fit(images, ["a", "b"] + [-1] * 6)
    assert estimator.classes_.tolist() == ["a", "b"]
    assert len(estimator.head_["support"]) == 2
    assert len(estimator.head_["unlabelled/support"]) == 8
    estimator.set_params(classnames=["red", "green"]).fit(images, [-1] * 8)
    assert set(estimator.predict(images)) <= {"red", "green"}
    assert estimator.fit(images, [-1, 1] * 4).classes_.tolist() == [-1, 1]
    estimator.set_params(classnames=None)
    assert estimator.fit(images, [-2, -1, 0, 1] * 2).classes_.tolist() == [-2, -1, 0, 1]
    with pytest.raises(ValueError, match="may be a class or mark unlabelled images"):
        estimator.fit(images, [-1, 0, 1, 1] * 2)
    with pytest.raises(ValueError, match="a labelled image of each"):
        estimator.set_params(classnames=list("abc")).fit(images, [-1, 0, 1, 1] * 2)


@pytest.mark.parametrize("classes", [["a", "b"], [0, 2]])
def test_score_skips_unlabelled_images(estimator, samples, classes):
    labels = [classes[0], -1, -1, -1, classes[1], -1, -1, -1]
    estimator.set_params(classnames=["red", "green"])
    assert estimator.fit(samples[0], labels).score(samples[0], labels) == 1
    labels[0] = classes[1]
    assert estimator.score(samples[0], labels, sample_weight=[3] + [1] * 7) == 0.25


@pytest.mark.parametrize("classes", [["-1", "1"], [-1.0, 1.0]])
def test_minus_one_beside_one_is_a_class_in_any_type(estimator, samples, classes):
    estimator.fit(samples[0], np.repeat(classes, 4))
    assert estimator.classes_.tolist() == classes
    assert estimator.score(samples[0], [classes[0]] * 8) == 0.5


def test_predict_adds_no_cache_files(estimator, samples, tmp_path):
    estimator.fit(*samples)
    files = set(tmp_path.glob("cache/**/*"))
    assert files
    for seed in range(3):
        estimator.predict(np.random.default_rng(seed).integers(0, 256, (9, 9, 3), dtype="uint8"))
    assert set(tmp_path.glob("cache/**/*")) == files


def test_a_pickle_without_the_newer_attributes_predicts(estimator, samples):
    estimator.fit(*samples)
    del estimator.classnames, estimator._is_fitted_on_grayscale_stack
    assert pickle.loads(pickle.dumps(estimator)).predict(samples[0]).tolist() == samples[1]
