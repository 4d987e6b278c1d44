"""Tables with several tags per image."""

import pytest

from manipt import ManiptError
from manipt.data.custom.sources import Layout, read_source

EXPECTED = ["cat; red fox", "cat", "dog; red fox", "none"]


def read_names(directory, header, rows, file_name="labels.csv", **layout):
    """Each row is the text after its path, or a pair of an image index and that text."""
    pairs = [row if isinstance(row, tuple) else (i, row) for i, row in enumerate(rows)]
    for index, _ in pairs:
        (directory / f"{index}.jpg").touch()
    lines = [f"path,{header}", *(f"{index}.jpg,{text}" for index, text in pairs)]
    (directory / file_name).write_text("\n".join(lines))
    listing = read_source(directory / file_name, Layout(**layout), allow_tags=True)
    return [example.name for example in listing.examples], listing.has_tags


@pytest.mark.parametrize(
    ("header", "rows", "file_name"),
    [
        ("tags", ["red fox;cat", "cat;", "dog ; red fox", "none"], "labels.csv"),
        ("Keywords", ['"red fox, cat"', "cat", '"dog,red fox"', "None"], "labels.csv"),
        ("tags", ['"cat\nred fox"', "cat", '"dog\nred fox"', "none"], "labels.csv"),
        ("label", ["['cat' 'red fox']", "cat", '"[""dog"", ""red fox""]"', "[]"], "labels.csv"),
        ("cat, dog, red fox", ["1, 0, 1", "1, 0, 0", "0, 1, 1", "0, 0, 0"], "_classes.csv"),
    ],
)
def test_unambiguous_table_needs_no_flag(tmp_path, header, rows, file_name):
    assert read_names(tmp_path, header, rows, file_name) == (EXPECTED, True)
    with pytest.raises(ManiptError, match="several tags per image, which only"):
        read_source(tmp_path / file_name)


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("label", ["red fox|cat", "cat", "dog|red fox", "none"]),
        (
            "label",
            [(0, "cat"), (1, "cat"), (2, "dog"), (0, "red fox"), (2, "red fox"), (3, "none")],
        ),
        ("cat,dog,red fox", ["1,0,1", "1,0,0", "0,1,1", "0,0,0"]),
        ("cat,dog,red fox", ["1,-1,1", "1,-1,-1", "-1,1,1", "-1,-1,-1"]),
        ("cat,dog,red fox,is_valid", ["yes,no,yes,0", "yes,no,no,1", "no,yes,yes,0", "no,no,no,0"]),
        ("label,label_2", ["cat,red fox", "cat,", "red fox,dog", "none,"]),
    ],
)
def test_ambiguous_table_names_the_flag(tmp_path, header, rows):
    with pytest.raises(ManiptError, match="--tags"):
        read_names(tmp_path, header, rows)
    assert read_names(tmp_path, header, rows, tags=True) == (EXPECTED, True)


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("label", ['"Paris, Texas"', '"Austin, Texas"'] * 2),
        ("label", ["['cat']", "['dog']"] * 2),
        ("tags", ["cat", "dog"] * 2),
        ("cat,dog", ["1,0", "0,1"] * 2),
    ],
)
def test_table_of_classes_has_no_tags(tmp_path, header, rows):
    assert not read_names(tmp_path, header, rows)[1]


def test_keywords_beside_a_column_of_classes_are_ambiguous(tmp_path):
    header, rows = "species,keywords", ["cat,a;b", "dog,a;c", "cat,b;c", "dog,c;d"]
    with pytest.raises(ManiptError, match="may have classes in 'species'"):
        read_names(tmp_path, header, rows)
    assert read_names(tmp_path, header, rows, label_column="species") == (["cat", "dog"] * 2, False)
    assert read_names(tmp_path, header, rows, label_column="keywords")[1]
    assert read_names(tmp_path, "width,tags", ["64,a;b", "32,a;c", "64,b;c"])[1]


def test_a_few_lists_among_classes_are_reported(tmp_path):
    with pytest.raises(ManiptError, match="line 32 has several labels"):
        read_names(tmp_path, "tags", ["cat", "dog"] * 15 + ["cat;dog"] * 2)


@pytest.mark.filterwarnings("ignore::manipt.ManiptWarning")
@pytest.mark.parametrize(
    ("header", "rows", "layout", "expected"),
    [
        ("tags", ["clear water", "haze water", ""], {}, ["clear; water", "haze; water", None]),
        ("bus,train", ["x,", "x,x", "x,", ","], {}, ["bus", "bus; train", "bus", None]),
        ("a,b,c", ["u,v,1", "u,w,2"], {"label_column": "a,b"}, ["u; v", "u; w"]),
        ("tag", [(0, '"Paris, Texas"'), (0, "sky"), (1, "sky")], {}, ["Paris, Texas; sky", "sky"]),
    ],
)
def test_flag_reads_other_forms(tmp_path, header, rows, layout, expected):
    assert read_names(tmp_path, header, rows, tags=True, **layout)[0] == expected


@pytest.mark.parametrize(
    ("header", "rows", "message"),
    [
        ("tags", ["a;b", '"a, c"'], "line 3: 'a, c' is either one tag or"),
        ("tag", [(0, "a"), (0, "b"), (1, '"a,b"')], "line 4: 'a,b' is either"),
        ("a,b", ["1,0", "0,1", "1,"], "line 4: 'b' must be 1 or 0, not ''"),
        ("a,b", ["1,0", "0,1", "-1,1"], "line 4: 'a' must be 1 or 0, not '-1'"),
        ("a,b", ["1,0", "0,1", "1,1", "0,0", "1,2"], "line 6: 'b' must be 1 or 0"),
        ("a,b,c", ["1e0,0,1", "1e0,1,0", "0,1,1"], "line 2: 'a' must be 1 or 0"),
        ("tags", ["a;b", "A;c"], "spell each class one way"),
        ("tags,split", [(0, "a,train"), (0, "b,test")], "another split or group"),
        ("colour,size", ["red,small", "blue,big"], "no column of tags"),
    ],
)
def test_invalid_table_names_the_cause(tmp_path, header, rows, message):
    with pytest.raises(ManiptError, match=message):
        read_names(tmp_path, header, rows, tags=True)
