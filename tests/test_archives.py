"""Users' zip files."""

import zipfile

import pytest

from manipt import ManiptError
from manipt.data import archives
from manipt.data.custom.sources import read_source


def write_zip(file, members):
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file


@pytest.mark.parametrize(
    "members",
    [
        {"photos/rosé/0.jpg": "rosé", "photos/red/0.jpg": "red", "__MACOSX/photos/._0.jpg": ""},
        {"rosé\\0.jpg": "rosé", "red\\0.jpg": "red"},
        {"x/0.jpg": "rosé", "x/1.jpg": "red", "labels.csv": "path,label\n0.jpg,rosé\n1.jpg,red"},
    ],
)
def test_zip_is_read_from_the_cache(tmp_path, members):
    (tmp_path / "source").mkdir()
    archive = write_zip(tmp_path / "source/photos.zip", members)
    listing = read_source(archive)
    contents = {e.name: (listing.root / e.path).read_text("utf-8") for e in listing.examples}
    assert contents == {"rosé": "rosé", "red": "red"}
    assert read_source(archive.parent) == listing
    assert list(archive.parent.iterdir()) == [archive]


@pytest.mark.parametrize("name", ["../0.jpg", "a\\..\\..\\0.jpg", "/a/0.jpg", "a/./0.jpg"])
def test_escaping_or_repeated_member_is_refused(tmp_path, name):
    with pytest.raises(ManiptError, match="is repeated, or is not a path inside"):
        archives.extract_zip(write_zip(tmp_path / "a.zip", {"a/0.jpg": "", name: ""}))


def test_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_EXTRACTED_BYTES", 10)
    with pytest.raises(ManiptError, match="the limit is"):
        archives.extract_zip(write_zip(tmp_path / "a.zip", {"a/0.jpg": "x" * 11}))


def test_corrupt_zip_leaves_no_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MANIPT_CACHE", str(tmp_path / "cache"))
    archive = write_zip(tmp_path / "a.zip", {"a/0.jpg": "first", "b/0.jpg": "second"})
    archive.write_bytes(archive.read_bytes().replace(b"second", b"broken"))
    with pytest.raises(ManiptError, match=r"cannot unpack a\.zip"):
        archives.extract_zip(archive)
    assert not list((tmp_path / "cache/extracted").iterdir())
