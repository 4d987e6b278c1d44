"""Tables and text files give the same result in every format and encoding."""

import subprocess
import sys

import openpyxl
import polars
import pytest

from manipt import ManiptError
from manipt.cli.classes import parse_class_names
from manipt.data.tables import read_rows
from manipt.utils.files import read_json, read_text

KEY_COLUMNS = {"path": "path", "label": "label"}
ROWS = [["path", "label"], ["0.jpg", "rosé"], ["1.jpg", "007"], ["2.jpg", ""]]


def read_cells(file):
    table = read_rows(file, KEY_COLUMNS)
    return [table.header, *(row.cells for row in table.rows)]


def write_workbook(file, **sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(file)
    return file


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_encodings(tmp_path, encoding):
    file = tmp_path / "file.txt"
    file.write_text("".join("\t".join(row) + "\n" for row in ROWS), encoding, newline="\r\n")
    assert read_cells(file) == ROWS
    for text in ("é", "ÄÖ\nß\n", "\xd7a", "20° ±µ"):
        file.write_text(text, encoding)
        assert read_text(file) == text
    file.write_text('{"café": ["20°"]}', encoding)
    assert read_json(file) == {"café": ["20°"]}


def test_binary_file_is_rejected(tmp_path):
    (tmp_path / "file").write_bytes(b"PK\x03\x04\0\0")
    with pytest.raises(ManiptError, match="is not UTF-8, UTF-16 or Windows-1252"):
        read_text(tmp_path / "file")


@pytest.mark.parametrize("writer", ["ndjson", "parquet"])
def test_record_formats(tmp_path, writer):
    frame = polars.DataFrame(ROWS[1:], ROWS[0], orient="row")
    getattr(frame, f"write_{writer}")(tmp_path / f"labels.{writer}")
    assert read_cells(tmp_path / f"labels.{writer}") == ROWS


@pytest.mark.parametrize("suffix", ["xlsx", "jsonl", "parquet"])
@pytest.mark.parametrize("content", [b"", b"{broken", b"[1]"])
def test_corrupt_table_error_has_the_file_name(tmp_path, suffix, content):
    (tmp_path / f"labels.{suffix}").write_bytes(content)
    with pytest.raises(ManiptError, match=f"labels.{suffix}"):
        read_cells(tmp_path / f"labels.{suffix}")


def test_workbook_with_title_and_notes(tmp_path):
    rows = [[], ["My photos"], *ROWS, ["3.jpg", 3]]
    file = write_workbook(tmp_path / "a.xlsx", notes=[["a", "b"], ["c", "d"]], photos=rows)
    assert read_cells(file) == [*ROWS, ["3.jpg", "3"]]
    assert read_rows(file, KEY_COLUMNS).rows[0].line == 4
    with pytest.raises(ManiptError, match="sheets 'train', 'test'"):
        read_cells(write_workbook(file, train=ROWS, test=ROWS))


def test_classes_from_a_table(tmp_path):
    file = write_workbook(tmp_path / "a.xlsx", names=[["Class"], ["red"], ["rosé"]])
    assert parse_class_names([str(file)]) == ["red", "rosé"]
    with pytest.raises(ManiptError, match="one column"):
        parse_class_names([str(write_workbook(file, names=ROWS))])


def test_listing_imports_no_heavy_library():
    code = (
        "import sys, manipt.data.custom.sources; assert not {'polars', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("encoding", "names"), [("gbk", "苹果 香蕉"), ("cp1251", "кошка собака")])
def test_unsupported_encoding_is_rejected(tmp_path, encoding, names):
    file = tmp_path / "classes.txt"
    file.write_text(names.replace(" ", "\n"), encoding)
    with pytest.raises(ManiptError, match="save it as UTF-8"):
        read_text(file)


@pytest.mark.parametrize("names", ["Größe Maß", "maçã pêssego", "blåbär ägg", "20° ±µ"])
def test_cp1252_is_not_mistaken_for_an_unsupported_encoding(tmp_path, names):
    file = tmp_path / "labels.csv"
    text = "".join(f"{index}.jpg,{name}\n" for index, name in enumerate(names.split() * 20))
    file.write_text(text, "cp1252")
    assert read_text(file) == text


def test_json_lines_error_names_the_line(tmp_path):
    file = tmp_path / "labels.jsonl"
    file.write_text('{"path": "0.jpg", "label": "a"}\n\n{"path": "1.jpg",\n')
    with pytest.raises(ManiptError, match="line 3 is not valid JSON"):
        read_cells(file)
