"""Column detection, label parsing and path resolution in label tables."""

import csv
import io

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from manipt import ManiptError, ManiptWarning
from manipt.data.custom.label_table import read_table
from manipt.data.custom.listing import parse_label
from manipt.data.custom.sources import Example, Layout, read_source
from manipt.utils.files import format_csv

from .image_trees import read_custom_dataset, write_tree
from .strategies import (
    class_name_lists,
    deterministic,
    encodings,
    fuzz_reader,
    newlines,
)

LABELS = ["red", "green"] * 3


def read_examples(directory, header, row, files="{i}.jpg", **layout):
    """Write and read a table of six rows from the template `row`. The last two are test rows."""
    lines = [header]
    for index, name in enumerate(LABELS):
        fields = {
            "i": index,
            "name": name,
            "id": index % 2,
            "is_test": index > 3,
            "is_train": int(index < 4),
            "split": "test" if index > 3 else "train",
        }
        for pattern in files.split():
            path = directory / pattern.format(**fields)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        lines.append(row[index] if isinstance(row, list) else row.format(**fields))
    (directory / "labels.csv").write_text("\n".join(lines), encoding="utf-8")
    return read_source(directory / "labels.csv", Layout(**layout)).examples


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("image_id,labels", "{i},{name}"),
        ("id,breed", "{i},{name}"),
        ("Bild;Farbe", "{i}.jpg;{name}"),
        (",filepaths,Class Name,note", '{i},{i}.JPG,{name},"two, or\nthree, lines"'),
        ("path,label,class_name", "{i}.jpg,{id},{name}"),
        ("path,target,species", "{i}.jpg,{id},{name}"),
        ("image_id,file_name,class_id,class", "{i},{i}.jpg,{id},{name}"),
        ("path,label,category,invalid", "{i}.jpg,{name},colour,{is_test}"),
        ("path,label", "C:\\Users\\me\\{i}.jpg,{name}"),
    ],
)
def test_paths_and_labels_are_found(tmp_path, header, row):
    expected = [Example(f"{i}.jpg", name, "train") for i, name in enumerate(LABELS)]
    if "JPG" in row and (tmp_path.parent / tmp_path.name.upper()).exists():
        row = row.replace("JPG", "jpg")  # this file system ignores case itself
    assert read_examples(tmp_path, header, row) == expected


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        *((name, "{split}") for name in ("set", "subset", "partition", "data set", "anything")),
        ("Usage", "Public_{split}"),
        ("is_valid", "{is_test}"),
        ("isTest", "{is_test}"),
        ("is_training_image", "{is_train}"),
    ],
)
def test_split_column_is_detected_by_its_values(tmp_path, column, cell):
    table = (tmp_path, f"path,label,{column}", "{i}.jpg,{name}," + cell)
    assert [example.split == "train" for example in read_examples(*table)] == [True] * 4 + [
        False
    ] * 2
    assert {example.split for example in read_examples(*table, split_column="none")} == {"train"}


@pytest.mark.parametrize("files", ["images/{i}.jpg", "data/{name}/{i}.png", "{split}/{i}.jpg"])
def test_files_are_found_in_subdirectories(tmp_path, files):
    examples = read_examples(tmp_path, "image,label", "{i},{name}", files)
    last = max(examples, key=lambda example: example.path[-5])
    assert last.path == files.format(i=5, name="green", split="test")
    assert last.split == ("test" if "split" in files else "train")


def test_data_row_is_not_used_as_the_header(tmp_path):
    with pytest.raises(ManiptError, match="needs a header row"):
        read_examples(tmp_path, "0,red", "{i},{name}")


def test_nfc_paths_match_nfd_file_names(tmp_path):
    examples = read_examples(tmp_path, "path,label", "caf\xe9{i}.jpg,{name}", "cafe\u0301{i}.jpg")
    assert [(tmp_path / example.path).is_file() for example in examples] == [True] * 6


@pytest.mark.parametrize(
    ("header", "row", "files", "flag", "value"),
    [
        ("file,label", "{i}.jpg,{name}", "a/{i}.jpg b/{i}.jpg", "images", "a"),
        ("file,image,label", "a/{i}.jpg,b/{i}.jpg,{name}", "a/{i}.jpg b/{i}.jpg", "path", "file"),
        ("path,class,category", "a/{i}.jpg,{name},x{is_test}", "a/{i}.jpg", "label", "class"),
        ("path,label,colour", "a/{i}.jpg,{id},{name}", "a/{i}.jpg", "label", "colour"),
        ("path,label,partition", "a/{i}.jpg,{name},{is_train}", "a/{i}.jpg", "split", "none"),
    ],
)
def test_ambiguous_table_is_rejected_unless_a_flag_resolves_it(
    tmp_path, header, row, files, flag, value
):
    key = flag if flag == "images" else f"{flag}_column"
    with pytest.raises(ManiptError, match=f"--{key.replace('_', '-')}"):
        read_examples(tmp_path, header, row, files)
    assert read_examples(tmp_path, header, row, files, **{key: value})[0][:3] == (
        "a/0.jpg",
        "red",
        "train",
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({2: '2.jpg,red,0,"train'}, "line 4: .*quote"),
        ({2: '2.jpg,red,0,"train', 4: '4.jpg,red,0,train"'}, "line 4: a quoted cell contains"),
        ({3: "3.jpg,red;blue,2,train"}, "line 5 has several labels"),
        ({3: "3.jpg,red green,2,train"}, "line 5 has several labels"),
        ({3: "3.jpg,\"['red', 'green']\",2,train"}, "line 5 has several labels"),
        ({3: "3.jpg,green,7,train"}, "line 5: the class 'green' has"),
        ({3: "3.jpg,green,1,tset"}, "line 5: set must be train, val or test"),
    ],
)
def test_invalid_row_is_reported(tmp_path, changes, message):
    rows = [changes.get(i, f"{i}.jpg,{name},{i % 2},train") for i, name in enumerate(LABELS)]
    with pytest.raises(ManiptError, match=message):
        read_examples(tmp_path, "path,class_name,class_id,set", rows)


def read_listing(directory, header, rows, **layout):
    """Read a table whose row `i` has the path `i.jpg`, followed by `rows[i]`."""
    for index in range(len(rows)):
        (directory / f"{index}.jpg").touch()
    lines = [header, *(f"{index}.jpg,{row}" for index, row in enumerate(rows))]
    (directory / "labels.csv").write_text("\n".join(lines), encoding="utf-8")
    return read_source(directory / "labels.csv", Layout(**layout))


def get_field(listing, name):
    return [getattr(example, name) for example in listing.examples]


def test_all_missing_files_are_listed(tmp_path):
    rows = ["red", "green\ngone.jpg,red", "red\n,green", "red\n" + "x" * 9000 + ",red"]
    listing = read_listing(tmp_path, "path,label", rows)
    assert len(listing.examples) == 4
    assert [row.split(", line ")[1][:14] for row in listing.missing] == [
        "4: 'gone.jpg' ",
        "6: '' does not",
        "8: 'xxxxxxxxxx",
    ]


@pytest.mark.parametrize(
    "cell",
    [
        "",
        "NA",
        "#N/A",
        "nan",
        "NULL",
        "<NA>",
        "#REF!",
        "?",
        "-",
        "Unlabeled 2",
        "no label",
        "[]",
        "n.a.",
        "Null",
        "NAN",
        "<null>",
        "(blank)",
        "undefined",
        "TBD",
    ],
)
def test_missing_label_is_not_a_class(tmp_path, cell):
    listing = read_listing(tmp_path, "path,label,split", ["none,train", "Na,train", f"{cell},"])
    assert get_field(listing, "name") == ["none", "Na", None]


@pytest.mark.parametrize(
    ("column", "false", "true"),
    [
        ("holdout", "", "x"),
        ("is_test", "FALSCH", "WAHR"),
        ("test_flag", "0", "1"),
        ("used_for_testing", "non", "oui"),
        ("is_train", "yes", ""),
    ],
)
def test_boolean_split_column(tmp_path, column, false, true):
    rows = [f"red,{false}", f"green,{false}", f"red,{true}"]
    listing = read_listing(tmp_path, f"path,label,{column}", rows)
    assert [example.split for example in listing.examples] == ["train", "train", "test"]


@pytest.mark.parametrize(
    ("column", "false", "true"),
    [
        ("is_test", "EPÄTOSI", "TOSI"),
        ("test_passed", "no", "yes"),
        ("holdout", "", "later"),
        ("phase", "fit", "eval"),
    ],
)
def test_ambiguous_split_column_is_reported(tmp_path, column, false, true):
    rows = [f"red,{false}", f"green,{false}", f"red,{true}"]
    with pytest.raises(ManiptError, match=f"{column} must be.*--split-column"):
        read_listing(tmp_path, f"path,label,{column}", rows)


@pytest.mark.parametrize("column", ["name", "type", "species", "target"])
def test_label_column_is_not_guessed(tmp_path, column):
    rows = ["red,1", "green,1", "red,2", "green,2"]
    with pytest.raises(ManiptError, match=f"'colour', '{column}'.*--label-column"):
        read_listing(tmp_path, f"image,colour,{column}", rows)


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        *(("label", ["a", "b", cell]) for cell in ("a b", "a|b", "a+b", "a and b", '"a, b"')),
        *(("label", ["a", "b", cell]) for cell in ("['c' 'd']", '"[3, 4]"', "[a b]", '"c\nd"')),
        ("label", ["a", "b", '"{""choices"": [""c"", ""d""]}"']),
        ("label", ["a", "b", "\"('c', 'd')\""]),
        ("label", ["a;b", "b;c", "c;d"]),
        ("tags", ["clear primary", "haze primary", "clear water", "clear water"]),
        ("labels", ['"a,b"', '"b,c"', '"a,c"']),
        ("label,label_2", ["a,b", "b,"]),
        ("a,b", ["1,0", "0,1", "1,1"]),
    ],
)
def test_multiple_tags_are_rejected(tmp_path, column, cells):
    with pytest.raises(ManiptError, match="has several labels"):
        read_listing(tmp_path, f"path,{column}", cells)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (['"Paris, Texas"', '"Austin, Texas"'], ["Paris, Texas", "Austin, Texas"]),
        (["red apple", "green apple"], ["red apple", "green apple"]),
        (["a", "b", "a_b"], ["a", "b", "a_b"]),
        (["['red']", "['green']"], ["red", "green"]),
        (["-1", "+1"], ["-1", "+1"]),
        (["-", "+"], ["-", "+"]),
    ],
)
def test_single_labels_are_kept(tmp_path, cells, expected):
    assert get_field(read_listing(tmp_path, "path,label", cells), "name") == expected


@pytest.mark.parametrize(
    "column",
    ["patient_id", "Subject No", "video", "product", "SKU", "MRN", "leaf_id", "source_video"],
)
def test_group_column_is_used_by_default(tmp_path, column):
    rows = ["red,A", "red,a", "green,B", "green,C", "green,NA"]
    with pytest.warns(ManiptWarning, match=column):
        listing = read_listing(tmp_path, f"path,label,{column}", rows)
    assert get_field(listing, "group") == ["a", "a", "b", "c", ""]
    assert any(column in note and "--group-column none" in note for note in listing.notes)
    listing = read_listing(tmp_path, f"path,label,{column}", rows, group_column="none")
    assert set(get_field(listing, "group")) == {""}


@pytest.mark.parametrize(
    ("false", "true"), [("0", "1"), ("0.0", "1.0"), ("False", "True"), ("", "x")]
)
def test_one_hot_table(tmp_path, false, true):
    rows = [f"{true},{false}", f"{false},{true}", f"{false},{false}"]
    assert get_field(read_listing(tmp_path, "path,cat,dog", rows), "name") == ["cat", "dog", None]


def test_outer_group_is_preferred_and_overlapping_groups_are_rejected(tmp_path):
    header = "path,label,lesion_id,patient_id"
    listing = read_listing(tmp_path, header, ["red,1,a", "green,2,a", "red,3,b"])
    assert get_field(listing, "group") == ["a", "a", "b"]
    with pytest.raises(ManiptError, match="--group-column"):
        read_listing(tmp_path, header, ["red,1,a", "green,2,a", "red,1,b"])


def test_category_is_a_group_only_on_request(tmp_path):
    table = tmp_path, "path,label,group", ["cat,pet", "dog,pet", "fox,wild"]
    assert get_field(read_listing(*table), "group") == ["", "", ""]
    assert get_field(read_listing(*table, group_column="group"), "group") == ["pet", "pet", "wild"]


def test_output_of_predict_is_read_and_marked_as_predicted(tmp_path):
    rows = [["path", "rank", "label", "probability"]]
    for name, label in (("-0.jpg", "-1"), ("'=1.jpg", "=a"), ("2.jpg", "unknown")):
        (tmp_path / name).touch()
        rows += [[name, 1, label, 0.7], [name, 2, "other", 0.3]]
    (tmp_path / "labels.csv").write_text(format_csv(rows))
    assert "'-0.jpg,1,-1,0.7" in format_csv(rows).split()
    listing = read_source(tmp_path / "labels.csv")
    expected = [("'=1.jpg", "=a"), ("-0.jpg", "-1"), ("2.jpg", None)]
    assert [example[:2] for example in listing.examples] == expected
    assert listing.predicted


@pytest.mark.parametrize(
    ("columns", "suffix"),
    [
        ("label,conf", ",0.9"),
        ("label,confidence_score", ",0.9"),
        ("pseudo_label", ""),
        ("y_pred", ""),
    ],
)
def test_predictions_of_other_tools_are_marked_as_predicted(tmp_path, columns, suffix):
    assert read_listing(tmp_path, f"path,{columns}", [label + suffix for label in LABELS]).predicted


def test_true_label_is_preferred_to_the_prediction(tmp_path):
    rows = ["red,green,0.6", "green,green,0.9"]
    listing = read_listing(tmp_path, "path,true_label,label,probability", rows)
    assert (get_field(listing, "name"), listing.predicted) == (["red", "green"], False)


@pytest.mark.parametrize(
    ("name", "advice"), [("a.tar.gz", "unpack"), ("a.XLSX", "cannot read the table")]
)
def test_unreadable_file_error_has_advice(tmp_path, name, advice):
    (tmp_path / name).write_bytes(b"PK\xff")
    with pytest.raises(ManiptError, match=advice):
        read_custom_dataset(tmp_path / name)


CLEAN_TABLE = "path,label\nx/0.png,Na\nx/1.png,Na\nx/2.png,007\nx/3.png,007\n"


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN_TABLE.replace("\n", "\r\n"),
        "My photos, 2026;\n;\n"
        + CLEAN_TABLE.replace(",", ";").replace("path;label", "File Name;CLASS"),
        CLEAN_TABLE.replace(",", "\t").replace("/", "\\") + "\n\t\n",
        CLEAN_TABLE.replace(",", ", ") + "./x/0.png,Na\n",
    ],
)
def test_spreadsheet_exports_equal_the_clean_table(tmp_path, content):
    write_tree(tmp_path, {"x": 4})
    (tmp_path / "clean.csv").write_text(CLEAN_TABLE)
    (tmp_path / "saved.csv").write_bytes(content.encode())
    assert read_custom_dataset(tmp_path / "saved.csv") == read_custom_dataset(
        tmp_path / "clean.csv"
    )
    assert read_custom_dataset(tmp_path / "saved.csv").classnames == ["007", "Na"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n", "needs a header row"),
        (CLEAN_TABLE + "x/0.png,007\n", "line 6 lists x/0.png again"),
        (CLEAN_TABLE + "x/9.png,007\n", "line 6.*does not exist"),
        (CLEAN_TABLE + "x/4.png,cat,dog\n", "line 6 has more cells"),
    ],
)
def test_invalid_table_error_has_the_line_number(tmp_path, content, message):
    write_tree(tmp_path, {"x": 5})
    (tmp_path / "a.csv").write_bytes(content.encode("latin-1"))
    with pytest.raises(ManiptError, match=message):
        read_custom_dataset(tmp_path / "a.csv")


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    """A directory for all Hypothesis examples, which cannot use a function-scoped fixture."""
    directory = tmp_path_factory.mktemp("examples")
    for index in range(5):
        (directory / f"{index}.jpg").touch()
    return directory


@deterministic
@given(
    names=class_name_lists,
    order=st.permutations(range(3)),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=encodings,
    newline=newlines,
)
def test_table_round_trip(example_directory, names, order, delimiter, quoting, encoding, newline):
    assume(not any(name.lstrip().startswith(tuple("[({")) for name in names))  # lists or regions
    rows = [["Path", "Label", "note"], *([f"{i}.jpg", n, n] for i, n in enumerate(names))]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=newline)
    writer.writerows([row[column] for column in order] for row in rows)
    (example_directory / "table").write_bytes(text.getvalue().encode(encoding))
    assert read_table(example_directory / "table").examples == [
        Example(f"{i}.jpg", parse_label(name), "train") for i, name in enumerate(names)
    ]


def test_arbitrary_bytes_raise_only_user_errors(example_directory):
    fuzz_reader(read_table, example_directory)
