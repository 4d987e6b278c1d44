"""Checksums of downloads."""

from manipt.data import checksums


def test_checksums_match_md5sum_and_git(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"hello\n")
    assert checksums.has_checksum(path, "md5:b1946ac92492d2347c6235b4d2611184")
    assert checksums.has_checksum(path, "git:ce013625030ba8dba906f756967f9e9ca394464a")
    assert not checksums.has_checksum(path, "json:0")
