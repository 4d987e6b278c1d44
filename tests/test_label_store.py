"""The label table: `fit` reads what was confirmed, and no content is lost."""

import subprocess
import sys
from contextlib import closing

import pytest

from manipt.data.custom.sources import read_source
from manipt.utils.errors import ManiptError
from manipt.workflows.label.store import LabelState, LabelStore


@pytest.fixture
def store(tmp_path):
    with closing(LabelStore(tmp_path / "labels.csv")) as store:
        store.add_classes(["cat", "dog"])
        yield store


def read_state(store):
    store.close()
    with closing(LabelStore(store.path)) as reopened:
        return reopened.state


def test_fit_reads_names_and_paths_unchanged_and_formulas_are_escaped(store, tmp_path):
    labels = {
        "=cmd.png": "=1+1",
        "a,b.png": "<b>x</b>",
        'say "x".png': "Paris, Texas",
        "é.png": "0007",
        "@x.png": "train",
    }
    for path in [*labels, "skipped.png"]:
        (tmp_path / path).touch()
    store.add_classes(labels.values())
    store.set_labels(labels | {"skipped.png": None})

    assert {example.path: example.name for example in read_source(store.path).examples} == labels
    assert "\n'=cmd.png,'=1+1\n" in store.path.read_text()
    assert read_state(store) == LabelState(
        ("cat", "dog", *labels.values()), labels, {"skipped.png"}
    )


@pytest.mark.parametrize(
    "name",
    ["", "Cat", "N/A", "unsorted", "-", "cat dog", "cat;dog", "['a']", "a\0", "\ud800", "x" * 101],
)
def test_names_that_fit_would_misread_are_refused(store, name):
    with pytest.raises(ManiptError):
        store.add_classes([name])
    with pytest.raises(ManiptError):
        store.add_classes(["bird", name])
    assert read_state(store).classes == ("cat", "dog")


def test_undo_reverts_each_change_on_disk(store):
    store.set_labels({"a.png": "cat", "b.png": "dog"})
    expected = store.state
    store.set_labels({"a.png": None})
    store.rename_class("dog", "wolf")
    store.remove_class("cat")
    assert store.path.read_text() == "path,label\nb.png,wolf\n"
    with pytest.raises(ManiptError, match="has labelled photos"):
        store.remove_class("wolf")

    assert [store.undo() for _ in range(3)] == [[], [], ["a.png"]]
    assert read_state(store) == expected


def test_a_kill_loses_no_label_and_a_second_process_is_refused(tmp_path):
    table = tmp_path / "labels.csv"
    script = (
        "import pathlib, sys\n"
        "from manipt.workflows.label.store import LabelStore\n"
        "store = LabelStore(pathlib.Path(sys.argv[1]))\n"
        "store.add_classes(['cat'])\n"
        "for index in range(100_000):\n"
        "    store.set_labels({f'{index}.png': 'cat'})\n"
        "    print(index, flush=True)\n"
    )
    with subprocess.Popen([sys.executable, "-c", script, table], stdout=subprocess.PIPE) as process:
        try:
            acknowledged = [process.stdout.readline() for _ in range(20)]
            with pytest.raises(ManiptError, match="another `manipt label` is using"):
                LabelStore(table)
        finally:
            process.kill()
        acknowledged += process.stdout.readlines()

    with closing(LabelStore(table)) as store:
        assert store.state.labels.keys() >= {f"{int(line)}.png" for line in acknowledged}


def test_a_table_of_the_user_is_never_rewritten(tmp_path):
    table = tmp_path / "labels.csv"
    with closing(LabelStore(table)) as store:
        table.write_text("path,label\na.png,cat\n")
        with pytest.raises(ManiptError, match="--import-labels"):
            store.add_classes(["dog"])
    with pytest.raises(ManiptError, match="--import-labels"):
        LabelStore(table)
    assert table.read_text() == "path,label\na.png,cat\n"


def test_edits_from_a_spreadsheet_are_kept(store):
    store.path.write_bytes("\ufeffpath;label\r\nmissing.png;bird\r\nb.png;\r\n".encode())
    store.path.chmod(0o600)
    store.set_labels({"c.png": "dog"})

    assert store.path.read_text() == "path,label\nmissing.png,bird\nb.png,\nc.png,dog\n"
    assert store.state.classes == ("cat", "dog", "bird")
    assert store.path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "content",
    [
        "path,label,note\na.png,cat,blurred\n",
        "path,label\na.png,cat,blurred\n",
        "My title\npath,label\na.png,cat\n",
        "path,label\na.png,cat\na.png,dog\n",
    ],
)
def test_edits_that_a_rewrite_would_lose_block_changes(store, content):
    store.path.write_text(content)
    with pytest.raises(ManiptError):
        store.set_labels({"b.png": "dog"})
    assert store.path.read_text() == content


def test_a_class_can_be_respelled_in_a_spreadsheet(store):
    store.path.write_text("path,label\na.png,Cat\n")
    assert read_state(store).classes == ("Cat", "dog")


def test_a_corrected_label_is_the_newest(store):
    store.set_labels({"a.png": "cat", "b.png": "cat", "c.png": "cat"})
    store.set_labels({"a.png": "dog", "b.png": "cat"})
    assert list(read_state(store).labels) == ["b.png", "c.png", "a.png"]


def test_keeping_labels_does_not_revert_an_edit_of_the_table(store):
    store.set_labels({"a.png": "cat", "b.png": "cat"})
    store.path.write_text("path,label\na.png,dog\n")
    store.keep_labels(["a.png", "b.png"])
    assert read_state(store) == LabelState(("cat", "dog"), {"a.png": "dog"}, verified={"a.png"})
