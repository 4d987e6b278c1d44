"""The stand-in data roots hold no test image and no new class."""

import sys

import pytest

from manipt.data import DATASETS
from tools import stand_in_splits

from .support import TINY_CLASS_NAMES


@pytest.mark.parametrize(
    ("fold", "expected_names"), [(1, TINY_CLASS_NAMES[:3]), (2, TINY_CLASS_NAMES[2::-1])]
)
def test_a_fold_has_only_base_classes_and_no_test_image(
    root, tmp_path, monkeypatch, fold, expected_names
):
    arguments = ["eurosat", "--root", str(root), "--output", str(tmp_path / "stand_ins")]
    monkeypatch.setattr(sys, "argv", ["stand_in_splits.py", *arguments])
    monkeypatch.setattr(stand_in_splits, "SHOT_COUNT", 4)
    stand_in_splits.main()
    original = DATASETS["EuroSAT"].read(root)
    actual = DATASETS["EuroSAT"].read(tmp_path / f"stand_ins/fold{fold}")
    assert actual.classnames == expected_names
    assert (len(actual.train), len(actual.test)) == (12, 12)
    names = {path: original.classnames[label] for path, label in original.train + original.val}
    for path, label in actual.train + actual.test:
        assert names[path] == actual.classnames[label]
        assert (actual.images / path).is_file()
