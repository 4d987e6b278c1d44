"""Tests of the batch loader and its cache of frozen features."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import manipt
from manipt import ManiptError
from manipt.data import DATASETS
from manipt.data.decoding import PillowDecoder
from manipt.data.image_set import ImageSet
from manipt.data.transforms import EvalTransform, create_train_transform
from manipt.inference.batches import BatchLoader, Epoch
from manipt.inference.scoring import map_images
from manipt.models import Clip, find_backbone
from manipt.utils.cache import FeatureCache, digest_source_directory

from .support import are_tensors_equal, load_prompt_tensors, make_cfg, write_image, write_tiny_clip

AUGMENT = create_train_transform(224, make_cfg("CoOp").INPUT)


def create_loader(clip, root, transform=AUGMENT, workers=0, rows=slice(4)):
    splits = DATASETS["EuroSAT"].read(root)
    images = ImageSet(splits.images, splits.train[rows], "train")
    return BatchLoader(clip, PillowDecoder(images, transform, workers=workers), pixels=False)


def count_encoded_images(clip, function):
    """Return the result of `function` and the number of images that it encoded."""
    stem, counts = clip.vision.stem, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clip.vision, "stem", lambda x: counts.append(len(x)) or stem(x))
        return function(), sum(counts)


def encode_images(clip, root, transform=AUGMENT, seed=0, workers=0):
    """Return the frozen features of four images, and whether all came from the cache."""
    with create_loader(clip, root, transform, workers).open(
        [Epoch([[0, 1], [2, 3]], seed)]
    ) as batches:
        batch_features, encoded_count = count_encoded_images(
            clip, lambda: [images.frozen for images, _ in batches]
        )
    return torch.cat(batch_features), not encoded_count


@pytest.fixture(params=["fork", "spawn"])  # as on Linux, and on macOS and Windows
def start_method(request, monkeypatch):
    monkeypatch.setattr("manipt.data.decoding.START_METHOD", request.param)


def test_workers_do_not_change_the_augmentation(clip, root, start_method, monkeypatch):
    monkeypatch.setenv("MANIPT_CACHE_GB", "0")  # Otherwise the workers would decode nothing.
    all_augmentations = create_train_transform(224, make_cfg("CoPrompt").INPUT)
    expected = encode_images(clip, root, all_augmentations)[0]
    assert torch.equal(expected, encode_images(clip, root, all_augmentations, workers=2)[0])
    assert not torch.equal(expected, encode_images(clip, root, all_augmentations, seed=1)[0])


SCRIPT = """
from pathlib import Path
from manipt.data import DATASETS
from manipt.data.decoding import PillowDecoder, Request
from manipt.data.image_set import ImageSet
from manipt.data.transforms import EvalTransform
print("started", flush=True)
splits = DATASETS["EuroSAT"].read(Path("data"))
images = ImageSet(splits.images, splits.test, "test")
(batch,) = PillowDecoder(images, EvalTransform(32, "bicubic"), workers=1).prefetch([Request([0])])
print(*batch.shape)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems need the guard")
def test_workers_do_not_run_a_script_without_a_main_guard_again(root):
    (script := root.parent / "script.py").write_text(SCRIPT)
    printed = subprocess.check_output([sys.executable, script], cwd=root.parent, text=True)
    assert printed == "started\n1 1 3 32 32\n"


def test_worker_error_names_the_truncated_image(clip, root):
    path = root / "eurosat/2750/c0/1.jpg"
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ManiptError, match=r"^cannot read the image .*1\.jpg"):
        encode_images(clip, root, workers=1)


def test_the_cache_hits_only_when_nothing_changed(tiny_model, root, tmp_path):
    clip = Clip(find_backbone(str(tiny_model[0])))
    (first, hit), (second, hit_again) = encode_images(clip, root), encode_images(clip, root)
    assert (hit, hit_again) == (False, True)
    assert torch.equal(first, second)

    assert not encode_images(clip, root, seed=1)[1]
    assert not encode_images(clip, root, EvalTransform(224, "bicubic"))[1]
    assert not encode_images(clip, root, EvalTransform(224, "bilinear"))[1]
    assert not encode_images(Clip(clip.backbone, dtype=torch.bfloat16), root)[1]
    write_tiny_clip(tmp_path / "other", seed=1)
    assert not encode_images(Clip(find_backbone(str(tmp_path / "other"))), root)[1]
    write_image(root / "eurosat/2750/c0/3.jpg", 1)
    assert not encode_images(clip, root)[1]


def test_a_longer_epoch_shares_the_crops_of_its_first_micro_batches(clip, root):
    def encode(*micro_batches):
        with create_loader(clip, root).open([Epoch(list(micro_batches), 0)]) as batches:
            return count_encoded_images(clip, lambda: torch.cat([x.frozen for x, _ in batches]))

    (short, first_count), (longer, second_count) = encode([2, 0]), encode([2, 0], [3, 1])
    assert (first_count, second_count) == (2, 2)
    assert torch.equal(longer[:2], short)
    assert encode([2], [0])[1] == 2  # A micro-batch of another size may round differently.


def test_only_uncached_images_are_encoded_in_any_order(clip, root):
    def encode(rows):
        loader = create_loader(clip, root, EvalTransform(224), rows=rows)
        return map_images(lambda images: [images.frozen], loader, range(len(loader)), 4)[0]

    subset, first_count = count_encoded_images(clip, lambda: encode(slice(0, 12, 2)))
    full_set, second_count = count_encoded_images(clip, lambda: encode(slice(12)))
    assert (first_count, second_count) == (6, 6)
    assert torch.equal(full_set[::2], subset)


@pytest.mark.parametrize("corrupt", [lambda b: b[:-5], lambda b: b[:-64] + bytes(64)])
def test_corrupt_cache_entry_is_recomputed(clip, root, tmp_path, corrupt):
    first, _ = encode_images(clip, root)
    (entry,) = (tmp_path / "cache/features").glob("*/*")
    entry.write_bytes(corrupt(entry.read_bytes()))
    second, hit = encode_images(clip, root)
    assert not hit
    assert torch.equal(first, second)


def test_source_change_invalidates_the_cache(tiny_model, tmp_path):
    package = shutil.copytree(Path(manipt.__file__).parent, tmp_path / "copy/manipt")
    code = (
        "from manipt.models import *\n"
        f"print(Clip(find_backbone({str(tiny_model[0])!r})).frozen_text(['a dog']).sum().item())"
    )

    def run():
        return subprocess.check_output([sys.executable, "-c", code], cwd=package.parent)

    before, kernels = run(), package / "models/kernels.py"
    kernels.write_text(kernels.read_text().replace("1.702", "1.0"))
    assert run() != before


def test_source_digest_covers_subdirectories(tmp_path):
    for name in ("before", "after"):
        (tmp_path / name / "kernels").mkdir(parents=True)
        (tmp_path / name / "kernels/attention.py").write_text(f"VERSION = {name!r}")
    assert digest_source_directory(tmp_path / "before") != digest_source_directory(
        tmp_path / "after"
    )


def test_the_cache_stays_under_its_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("MANIPT_CACHE_GB", "0.0001")
    cache = FeatureCache("scope")
    for key in range(100):
        (table := cache.get_table(key)).put(["row"], torch.zeros(1, 1000))
        table.flush()
        assert sum(path.stat().st_size for path in tmp_path.glob("cache/features/*/*")) <= 1e5
    assert cache.get_table(99).get(["row"]) is not None
    assert cache.get_table(0).get(["row"]) is None


def test_crops_cached_by_another_method_change_no_result(train, monkeypatch):
    train("CoOp", "warms")
    warm = train("ManiPT", "warm")
    monkeypatch.setenv("MANIPT_CACHE_GB", "0")
    assert are_tensors_equal(
        load_prompt_tensors(warm), load_prompt_tensors(train("ManiPT", "cold"))
    )
