"""The feature cache recovers from truncated and partial files."""

import os

import torch

import manipt
from manipt.utils import cache
from manipt.utils.cache import FeatureCache
from manipt.utils.files import digest_file

from .support import are_tensors_equal, load_prompt_tensors, truncate_file


def test_truncated_prototypes_and_cache_entries_are_recomputed(train, root, tmp_path):
    run, image = train(), root / "eurosat/2750/c0/8.jpg"
    logits = manipt.load(run).logits(image)
    for path in (run / "prototypes.safetensors", *tmp_path.glob("cache/features/*/*")):
        truncate_file(path)
    assert are_tensors_equal(
        load_prompt_tensors(train(directory="again")), load_prompt_tensors(run)
    )
    assert torch.allclose(manipt.load(run).logits(image), logits, atol=1e-5)


def test_eviction_deletes_partial_files_and_no_user_file(tmp_path, monkeypatch):
    monkeypatch.setenv("MANIPT_CACHE_GB", "0.0001")
    (directory := tmp_path / "cache/features").mkdir(parents=True)
    partial_file, user_file = (
        directory / f".{'a' * 64}.safetensors.0.partial",
        directory / "user.safetensors",
    )
    for path in (partial_file, user_file):
        path.write_bytes(bytes(100_000))
        os.utime(path, (0, 0))
    (table := FeatureCache("scope").get_table("key")).put(["row"], torch.zeros(1, 9))
    table.flush()
    assert (partial_file.exists(), user_file.exists()) == (False, True)


def test_large_file_is_hashed_again_only_after_a_change(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MIN_MEMOIZED_FILE_BYTES", 0)
    hashed_paths = []
    monkeypatch.setattr(cache, "digest_file", lambda p: hashed_paths.append(p) or digest_file(p))
    path = tmp_path / "weights"
    for count, content in enumerate([b"first", b"second"], 1):
        path.write_bytes(content)
        assert [cache.digest_large_file(path) for _ in range(2)] == [digest_file(path)] * 2
        assert len(hashed_paths) == count
