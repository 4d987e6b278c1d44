"""Downloading, validation and class matching of description files."""

import hashlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from manipt import ManiptError
from manipt.data import DATASETS, descriptions
from manipt.data.descriptions import (
    find_descriptions,
    get_attributes,
    get_tree_name,
    read_descriptions,
)

from .strategies import (
    class_name_lists,
    deterministic,
    encodings,
    fuzz_reader,
    words,
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_case_underscores_and_blank_sentences_are_ignored(tmp_path, encoding):
    path = tmp_path / "d.json"
    table = {"Crème Brûlée": ["sweet", " ", "sweet"], "sea_lake": ["wet"]}
    path.write_text(json.dumps(table, ensure_ascii=False), encoding=encoding)
    assert read_descriptions(path, ["sea lake", "crème_brûlée"]) == [["wet"], ["sweet", "sweet"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"cat": [""]}', "no description for 'cat'"),
        ('{"cat": "furry"}', "must have the form"),
        ('{"cat": {"fur": [1]}}', "must have the form"),
        ('{"cat": {"fur": {"short": ["a"]}}}', "must have the form"),
        ('{"cat": {}}', "no description for 'cat'"),
        ('{"cat": ["a"], "cat": ["b"]}', "two different entries"),
        ('{"Cat": ["a"], "CAT": ["b"]}', "keep one"),
        ("<html>", "not valid JSON"),
        ("{", "not valid JSON"),
    ],
)
def test_invalid_file_is_rejected(tmp_path, content, message):
    (tmp_path / "d.json").write_text(content)
    with pytest.raises(ManiptError, match=message):
        read_descriptions(tmp_path / "d.json", ["cat"])


def test_a_missing_file_is_downloaded_and_verified(tmp_path, monkeypatch, server):
    server_root, url = server
    content = b'{"cat": ["furry"]}'
    root = tmp_path / "data"
    root.mkdir()
    for name in ("good.json", "bad.json"):
        (server_root / name).write_bytes(content)
    blob = hashlib.sha1(b"blob 18\0" + content).hexdigest()
    monkeypatch.setattr(descriptions, "SENTENCE_BLOBS", {"good.json": blob, "bad.json": "0"})
    monkeypatch.setattr(descriptions, "SENTENCE_BASE_URL", f"{url}/")
    assert find_descriptions(root, "good.json").read_bytes() == content
    with pytest.raises(ManiptError, match="checksum"):
        find_descriptions(root, "bad.json")
    with pytest.raises(ManiptError, match=r"404.*save http"):
        find_descriptions(root, "missing.json")
    assert [path.name for path in (root / "descriptions").iterdir()] == ["good.json"]
    local_file = tmp_path / "missing.json"
    local_file.write_bytes(content)
    descriptions.SENTENCE_BLOBS["missing.json"] = blob
    assert find_descriptions(root, "missing.json", archives=[local_file]).read_bytes() == content
    cached_file = find_descriptions(tmp_path / "absent", "good.json")
    assert cached_file == tmp_path / "cache/descriptions/good.json"


def test_a_tree_is_downloaded_verified_and_read_as_sentences(tmp_path, monkeypatch, server):
    server_root, url = server
    content = b'{"Cat": {"Fur": ["soft", " ", "short"], "Eyes": "green"}}'
    (server_root / "Pets").mkdir()
    (server_root / "Pets/descriptions_bag.json").write_bytes(content)
    blob = hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
    tree_blobs = {"good_tree.json": ("Pets", blob), "bad_tree.json": ("Pets", "0")}
    monkeypatch.setattr(descriptions, "TREE_BLOBS", tree_blobs)
    monkeypatch.setattr(descriptions, "TREE_BASE_URL", f"{url}/")
    with pytest.raises(ManiptError, match=r"save http.*Pets/descriptions_bag\.json as"):
        find_descriptions(tmp_path, "good_tree.json", fetch=False)
    texts = read_descriptions(find_descriptions(tmp_path, "good_tree.json"), ["cat"])
    assert texts == [["soft", "short", "green"]]
    assert get_attributes(texts) == [["fur", "fur", "eyes"]]
    with pytest.raises(ManiptError, match="checksum"):
        find_descriptions(tmp_path, "bad_tree.json")


def test_every_benchmark_with_sentences_has_a_pinned_tree():
    names = {benchmark.descriptions for benchmark in DATASETS.get_entries().values()} - {""}
    assert set(map(get_tree_name, names)) == set(descriptions.TREE_BLOBS)


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    """A directory for all Hypothesis examples, which cannot use a function-scoped fixture."""
    return tmp_path_factory.mktemp("examples")


@deterministic
@given(names=class_name_lists, data=st.data(), encoding=encodings, ascii_only=st.booleans())
def test_round_trip_in_any_key_order(example_directory, names, data, encoding, ascii_only):
    texts = [data.draw(st.lists(words, min_size=1, max_size=3)) for _ in names]
    entries = [
        (name.replace("_", " "), ["", *sentences])
        for name, sentences in zip(names, texts, strict=True)
    ]
    table = dict(data.draw(st.permutations(entries)))
    (example_directory / "texts").write_text(json.dumps(table, ensure_ascii=ascii_only), encoding)
    assert read_descriptions(example_directory / "texts", names) == texts


def test_arbitrary_bytes_raise_only_user_errors(example_directory):
    fuzz_reader(lambda path: read_descriptions(path, ["cat"]), example_directory)
