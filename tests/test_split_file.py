"""Property-based tests of CoOp's split files."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from manipt import ManiptError
from manipt.data import Item
from manipt.data.split_file import SPLIT_NAMES, SplitFile

from .strategies import (
    class_name_lists,
    deterministic,
    encodings,
    fuzz_reader,
    json_values,
)


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    """A directory for all Hypothesis examples, which cannot use a function-scoped fixture."""
    return tmp_path_factory.mktemp("examples")


def read_split_file(path):
    return SplitFile(path.name, ".")(path.parent)


@deterministic
@given(names=class_name_lists, data=st.data(), encoding=encodings, text_labels=st.booleans())
def test_split_file_round_trip(example_directory, names, data, encoding, text_labels):
    labels = st.lists(st.integers(0, len(names) - 1), max_size=6)
    labels_by_split = {split: data.draw(labels) for split in SPLIT_NAMES}
    labels_by_split["train"] = data.draw(
        st.permutations([*labels_by_split["train"], *range(len(names))])
    )
    items = {
        p: [Item(f"{p}/{i}", label) for i, label in enumerate(labels_by_split[p])]
        for p in SPLIT_NAMES
    }
    content = {
        split: [[path, str(label) if text_labels else label, names[label]] for path, label in rows]
        for split, rows in items.items()
    }
    (example_directory / "split").write_text(json.dumps(content, ensure_ascii=False), encoding)
    splits = read_split_file(example_directory / "split")
    assert splits.classnames == names
    assert {split: getattr(splits, split) for split in SPLIT_NAMES} == items


@deterministic
@given(split=st.sampled_from(SPLIT_NAMES), column=st.integers(0, 2), value=json_values)
def test_corrupt_cell_never_changes_the_class_of_an_image(example_directory, split, column, value):
    content = {
        p: [[f"{p}{i}{n}", i, n] for i, n in enumerate("ab") for _ in "12"] for p in SPLIT_NAMES
    }
    content[split][0][column] = value
    (example_directory / "split").write_text(json.dumps(content))
    with suppress(ManiptError):
        splits = read_split_file(example_directory / "split")
        assert [splits.classnames[label] for _, label in getattr(splits, split)] == list("aabb")


def test_arbitrary_bytes_raise_only_user_errors(example_directory):
    fuzz_reader(read_split_file, example_directory)
