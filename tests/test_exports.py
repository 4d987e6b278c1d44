"""Exports of Hugging Face, Roboflow, Label Studio, COCO and CVAT."""

import json

import polars
import pytest

from manipt import ManiptError
from manipt.data import archives
from manipt.data.custom.sources import Layout, read_source


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)
    return directory


def list_examples(source, **layout):
    return [example[:3] for example in read_source(source, Layout(**layout)).examples]


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("metadata.jsonl", "", '{{"file_name": "{0}", "label": "{1}"}}'),
        ("metadata.csv", "file_name,label", "{0},{1}"),
        ("_classes.csv", "filename, cat, train, Unlabeled", "{0}, {2:d}, {3:d}, 0"),
    ],
)
def test_table_in_each_split(tmp_path, name, header, row):
    expected = [
        ("train/0.jpg", "cat", "train"),
        ("train/1.jpg", "train", "train"),
        ("train/2.jpg", None, "train"),
        ("valid/0.jpg", "cat", "val"),
    ]
    files = {f"train/{name}": header, f"valid/{name}": header}
    for path, label, _ in expected:
        files[path] = ""
        if label:
            cells = path[6:], label, label == "cat", label == "train"
            files[f"{path[:6]}{name}"] += "\n" + row.format(*cells)
    assert list_examples(write_files(tmp_path, files)) == expected


def test_metadata_with_only_captions_leaves_the_class_directories(tmp_path):
    files = {"a/0.jpg": "", "b/0.jpg": "", "metadata.csv": "file_name,text\na/0.jpg,A photo."}
    expected = [("a/0.jpg", "a", "train"), ("b/0.jpg", "b", "train")]
    assert list_examples(write_files(tmp_path, files)) == expected


def write_shard(file, images, labels):
    features = {"label": {"_type": "ClassLabel", "names": ["red", "green"]}}
    frame = polars.DataFrame({"image": images, "label": labels})
    frame.write_parquet(
        file, metadata={"huggingface": json.dumps({"info": {"features": features}})}
    )


def test_parquet_shards(tmp_path, monkeypatch):
    source = tmp_path / "[data]"
    source.mkdir()
    images = [{"bytes": name, "path": "../x.png"} for name in (b"red", b"green")]
    write_shard(source / "train-00000-of-00001.parquet", images, [0, 1])
    write_shard(source / "test-00000-of-00001.parquet", [b"unlabelled"], [-1])
    listing = read_source(source)
    assert {(listing.root / e.path).read_bytes(): e[1:3] for e in listing.examples} == {
        b"red": ("red", "train"),
        b"green": ("green", "train"),
        b"unlabelled": (None, "test"),
    }
    monkeypatch.setattr(archives, "MAX_EXTRACTED_BYTES", 5)
    with pytest.raises(ManiptError, match="the limit is"):
        read_source(source / "train-00000-of-00001.parquet")


FILES = {"images/a b.jpg": "", "images/c.jpg": "", "images/d.jpg": ""}
EXPECTED = [(path, name, "train") for path, name in zip(FILES, ["red", "green", None], strict=True)]


@pytest.mark.parametrize(
    ("prefix", "space"),
    [
        ("/data/upload/1/0123abcd-", "_"),
        ("/data/local-files/?d=project/images/", "%20"),
        ("s3://bucket/", " "),
    ],
)
def test_label_studio_csv(tmp_path, prefix, space):
    rows = [f"1,{e[1] or ''},{prefix}{e[0][7:].replace(' ', space)}" for e in EXPECTED]
    write_files(tmp_path, FILES | {"export.csv": "\n".join(["annotator,choice,image", *rows])})
    assert list_examples(tmp_path / "export.csv") == EXPECTED
    assert list_examples(tmp_path / "export.csv", images="images") == EXPECTED


def test_label_studio_csv_with_boxes_is_refused(tmp_path):
    table = 'image,label\nc.jpg,"[{""x"": 1, ""rectanglelabels"": [""red""]}]"'
    with pytest.raises(ManiptError, match="line 2 labels regions"):
        read_source(write_files(tmp_path, FILES | {"export.csv": table}) / "export.csv")


def create_annotation(*choices, **fields):
    return {"result": [{"type": "choices", "value": {"choices": choices}}], **fields}


def test_label_studio_json(tmp_path):
    annotations = [
        [create_annotation("red"), create_annotation("blue", was_cancelled=True)],
        [create_annotation("green"), create_annotation("green")],
        [],
    ]
    tasks = [
        {"data": {"image": path}, "annotations": own, "predictions": [create_annotation("blue")]}
        for path, own in zip(FILES, annotations, strict=True)
    ]
    write_files(tmp_path, FILES | {"export.json": json.dumps(tasks)})
    assert list_examples(tmp_path / "export.json") == EXPECTED
    for invalid, message in (
        ([create_annotation("red", "green")], "several labels"),
        ([create_annotation("red"), create_annotation("green")], "several labels"),
        ([{"result": [{"type": "rectanglelabels"}]}], "only those of type 'choices'"),
    ):
        tasks[2]["annotations"] = invalid
        write_files(tmp_path, {"export.json": json.dumps(tasks)})
        with pytest.raises(ManiptError, match=message):
            read_source(tmp_path / "export.json")


@pytest.mark.parametrize(
    ("name", "content"),
    [("_annotations.coco.json", '{"images": [], "annotations": []}'), ("annotations.xml", "<a/>")],
)
def test_coco_and_cvat_name_another_export(tmp_path, name, content):
    write_files(tmp_path, {name: content, "images/0.jpg": ""})
    for source in (tmp_path, tmp_path / name):
        with pytest.raises(ManiptError, match=r"ImageNet 1\.0"):
            read_source(source)
