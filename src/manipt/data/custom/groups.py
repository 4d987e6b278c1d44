"""Finds related images: bursts, video frames, augmented copies, and those with one group value.

They are distinct images, so all are used, but an accuracy is true only if each group is within one
split.
"""

import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import PurePosixPath

import numpy as np
from scipy.ndimage import gaussian_filter

from .listing import Example
from .neighbours import (
    Floats,
    Indices,
    compute_median_distances,
    find_components,
    find_neighbours,
    normalize,
)
from .orientations import link_reoriented_copies
from .signatures import Signatures

# The first match that captures something names the origin of the file.
ORIGIN_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(.+[_.](?:mp4|mov|avi|mkv|webm))[-_]+\d+",  # clip_mp4-0012
        r"(.*[^-_ ])[-_ ]+frame[-_ ]?\d+",  # clip3_frame0012
        r".*_(BURST\d{14,})",  # 00001IMG_00001_BURST20190101120000
        r"(.+)_BURST\d+",  # IMG_0042_BURST003
        r"(.+)\.rf\.[0-9a-f]{16,}$",  # Roboflow's IMG_0042_jpg.rf.<hash>
    )
]
# This counts only beside the original file: "cat_aug2" may also be a date.
AUGMENTATION_SUFFIX = re.compile(
    r"([-_ ]+(aug(mented)?|[hv]?flip(ped)?(lr|tb|h|v)?|mirror(ed)?|rot(ated?)?|crop(ped)?|edited)"
    r"[-_ ]?\d*)+$",
    re.IGNORECASE,
)

# Two images are related if their distance is below this fraction of the reference distance, which
# neighbours.py defines.
MAX_THUMBNAIL_RATIO = 0.55
MAX_FEATURE_RATIO = 0.7
MAX_THUMBNAIL_DISTANCE = 0.6
# A class may be a single burst, so its median counts as at least this fraction of the distance to
# another class.
MIN_MEDIAN_RATIO = 0.7
# With a fixed camera, all classes show one scene and unrelated photos are close by chance. That is
# recognised from the correlation of thumbnails across classes, and the ratios must then be smaller.
SHARED_SCENE_MEAN_CORRELATION = 0.4
SHARED_SCENE_DISTANCE = 0.4
SHARED_SCENE_FACTOR = 5
# A larger component is more likely a dense region of the class than one subject, so it is split by
# ever stricter thresholds. Consecutive files pass the strictest one, which keeps a video whole.
MAX_GROUP_SIZE = 32
THRESHOLDS = (1.0, 0.8, 0.6, 0.4)


def find_groups(examples: Sequence[Example], signatures: Signatures) -> list[int]:
    """Return a number for each of the distinct `examples`, which is equal for related images."""
    pairs = [link_similar_images(examples, signatures), link_equal_keys(generate_keys(examples))]
    return find_components(len(examples), np.concatenate(pairs, 1)).tolist()


def link_similar_images(
    examples: Sequence[Example], signatures: Signatures, features: Floats | None = None
) -> Indices:
    """Find the pairs of images that are related by their content.

    Args:
        examples: Labelled images without duplicates, in the order of their paths.
        signatures: The signature of each example.
        features: Unit vectors from an image encoder, one per example. Unlike thumbnails, they
            also relate cropped and slightly rotated versions of a photo.

    Returns:
        The edges [2, edges].
    """
    if not examples:
        return np.zeros((2, 0), np.intp)
    labels = np.unique([str(example.name) for example in examples], return_inverse=True)[1]
    pairs, weights = _find_similar_pairs(signatures, labels, features)
    for threshold in THRESHOLDS[1:]:
        components = find_components(len(examples), pairs)
        is_kept = (np.bincount(components) <= MAX_GROUP_SIZE)[components[pairs[0]]]
        is_kept |= weights < threshold
        pairs, weights = pairs[:, is_kept], weights[is_kept]
    return np.concatenate([pairs, link_reoriented_copies(signatures, MAX_GROUP_SIZE)], 1)


def link_equal_keys(keys: Iterable[tuple[int, Hashable]]) -> Indices:
    """Return edges [2, edges] that connect the indices with equal keys in (index, key) pairs."""
    first_index: dict[Hashable, int] = {}
    edges = [(first_index.setdefault(key, index), index) for index, key in keys]
    return np.array(edges, np.intp).reshape(-1, 2).T


def generate_keys(
    examples: Sequence[Example], use_names: bool = True
) -> Iterator[tuple[int, Hashable]]:
    """Yield (index, key) pairs in which related images share a key.

    Args:
        examples: The images.
        use_names: Whether file names relate images, besides the group column.
    """
    paths = [PurePosixPath(example.path) for example in examples]
    indices = {(str(path.parent), path.stem): index for index, path in enumerate(paths)}
    for index, (example, path) in enumerate(zip(examples, paths, strict=True)):
        if example.group:
            yield index, example.group
        if not use_names:
            continue
        match = next(filter(None, (pattern.match(path.stem) for pattern in ORIGIN_PATTERNS)), None)
        if match:  # Numbering often restarts in each class.
            yield index, (example.name, match[1])
        stem = AUGMENTATION_SUFFIX.sub("", path.stem)
        original = indices.get((str(path.parent), stem))
        if stem != path.stem and original is not None:
            yield from ((original, original), (index, original))


def _find_similar_pairs(
    signatures: Signatures, labels: Indices, features: Floats | None
) -> tuple[Indices, Floats]:
    """Return the edges [2, edges] between similar images, and their weights, which are below 1."""
    brightness, colour = (
        signatures[name] - signatures[name].mean((1, 2), keepdims=True)
        for name in ("brightness", "colour")
    )
    has_shared_scene = _detect_shared_scene(normalize(brightness), labels)
    factors = np.where(has_shared_scene, np.float32(1 / SHARED_SCENE_FACTOR), np.float32(1))
    # The blur makes the descriptor tolerate a small shift or rotation.
    blurred = gaussian_filter(brightness, (0, 1, 1))
    vectors = normalize(np.concatenate([normalize(blurred), normalize(colour)], 1))
    pairs, distances, other_class_distances = find_neighbours(vectors, labels)
    medians = compute_median_distances(vectors, labels)
    medians = np.maximum(medians, MIN_MEDIAN_RATIO * other_class_distances * ~has_shared_scene)
    limits = MAX_THUMBNAIL_RATIO * factors * np.minimum(other_class_distances, medians)
    limits = np.minimum(limits, MAX_THUMBNAIL_DISTANCE) * vectors.any(1)
    edges = [_filter_close_pairs(pairs, distances, limits)]

    pairs = np.array(list(pairwise(labels.argsort(stable=True))), np.intp).reshape(-1, 2).T
    pairs = pairs[:, labels[pairs[0]] == labels[pairs[1]]]
    distances = np.linalg.norm(vectors[pairs[0]] - vectors[pairs[1]], axis=1)
    pairs, weights = _filter_close_pairs(pairs, distances, limits)
    edges.append((pairs, weights * THRESHOLDS[-1]))

    if features is not None:
        pairs, distances, other_class_distances = find_neighbours(features, labels)
        reference_distances = np.minimum(
            other_class_distances, compute_median_distances(features, labels)
        )
        edges.append(
            _filter_close_pairs(pairs, distances, MAX_FEATURE_RATIO * factors * reference_distances)
        )
    return np.concatenate([p for p, _ in edges], 1), np.concatenate([w for _, w in edges])


def _filter_close_pairs(
    pairs: Indices, distances: Floats, limits: Floats
) -> tuple[Indices, Floats]:
    """Keep the pairs that are within both images' limits, with distance / limit as the weight."""
    pair_limits = limits[pairs].min(0)
    is_close = distances < pair_limits
    return pairs[:, is_close], distances[is_close] / pair_limits[is_close]


def _detect_shared_scene(thumbnails: Floats, labels: Indices) -> np.typing.NDArray[np.bool_]:
    """Return the mask of the images whose scene also occurs in another class."""
    counts = np.bincount(labels)
    if len(counts) == 1:  # No other class shows how close unrelated images are.
        return np.ones(len(labels), bool)
    sums = np.zeros((len(counts), thumbnails.shape[1]))
    np.add.at(sums, labels, thumbnails)
    correlation_sum = np.square(sums.sum(0)).sum() - np.square(sums).sum()
    pair_count = len(labels) ** 2 - np.square(counts).sum()
    if correlation_sum > SHARED_SCENE_MEAN_CORRELATION * pair_count > 0:
        return np.ones(len(labels), bool)
    return find_neighbours(thumbnails, labels).other_class_distances < SHARED_SCENE_DISTANCE
