"""Finds duplicates: files with equal pixels, or one image that was resized or re-encoded.

A duplicate differs from its original by no more than resampling and compression explain, and it has
the same thumbnail gradients. Both tests are needed. Two handwritten digits can have similar
gradients, but differ by many grey levels. Two tiles of open sea differ by less than one level, but
have uncorrelated gradients.

Frames from a fixed camera pass both tests too. But they have one size and one encoding, with which
a duplicate would have equal pixels. In such a series only equal pixels are duplicates.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from .neighbours import Indices, find_components
from .signatures import Signatures

LOSSLESS_FORMATS = (b"PNG", b"BMP", b"PPM", b"TIFF")
# Limits on the distance between two gradient vectors, relative to their mean norm.
MAX_GRADIENT_DISTANCE = 0.55
EQUAL_GRADIENT_DISTANCE = 0.1
# Limits in grey levels, of 255.
MAX_NOISE = 5.5
MAX_SHIFT = 2.0
MAX_COLOUR_SHIFT = 12.0
# Each image is compared with its neighbours in the sort order of each hash.
HASH_COUNT = 24
NEIGHBOUR_COUNT = 4
HASH_BITS = 48
# For each EXIF orientation: the quarter turns, and then the mirroring, that undo it.
INVERSE_ORIENTATIONS = {
    2: (0, True),
    3: (2, False),
    4: (2, True),
    5: (3, True),
    6: (1, False),
    7: (1, True),
    8: (3, False),
}


def find_duplicates(signatures: Signatures, merge_series: bool = False) -> list[int]:
    """Return for each image the index of the first image among its duplicates, or its own.

    Args:
        signatures: One per image.
        merge_series: Whether near-equal frames count as duplicates too, as in release 0.2.0.
    """
    _, distinct, inverse = np.unique(signatures["pixels"], return_index=True, return_inverse=True)
    edges = [np.stack([np.arange(len(signatures)), distinct[inverse]])]
    # Many programs drop the orientation when they resize, so a duplicate may be rotated.
    rotated = distinct[signatures["orientation"][distinct] != 1]
    image_indices = np.concatenate([distinct, rotated])
    views = np.concatenate([signatures[distinct], _undo_orientation(signatures[rotated])])
    gradients = _compute_gradients(views)
    norms = np.linalg.norm(gradients, axis=1)
    for first, second in _generate_candidate_pairs(gradients):
        distances = np.linalg.norm(gradients[first] - gradients[second], axis=1)
        mean_norms = (norms[first] + norms[second]) / 2
        is_near = distances < MAX_GRADIENT_DISTANCE * mean_norms
        first, second = first[is_near], second[is_near]
        is_duplicate = _is_reencoded(
            views[first], views[second], distances[is_near] / mean_norms[is_near]
        )
        edges.append(image_indices[np.stack([first[is_duplicate], second[is_duplicate]])])
    components = find_components(len(signatures), np.concatenate(edges, 1))
    originals = np.unique(components, return_index=True)[1][components]
    if merge_series:
        return originals.tolist()
    encodings = np.column_stack([originals, signatures["size"], signatures["encoding"]])
    # The rows of `variants` are distinct pixels, so a repeated encoding there marks a series.
    variants = np.unique(np.column_stack([encodings, inverse]), axis=0)[:, :-1]
    rows, counts = np.unique(variants, axis=0, return_counts=True)
    is_series = np.isin(originals, rows[counts > 1, 0])
    return np.where(is_series, distinct[inverse], originals).tolist()


def _undo_orientation(signatures: Signatures) -> Signatures:
    stored = signatures.copy()
    for signature in stored:
        quarter_turns, is_mirrored = INVERSE_ORIENTATIONS[signature["orientation"]]
        signature["size"] = signature["size"][:: -1 if quarter_turns % 2 else 1].copy()
        for name in ("brightness", "colour"):
            rotated = np.rot90(signature[name], quarter_turns)
            signature[name] = (np.fliplr(rotated) if is_mirrored else rotated).copy()
    return stored


def _compute_gradients(signatures: Signatures) -> NDArray[np.float32]:
    """Return the differences between adjacent thumbnail cells, [images, differences]."""
    vertical, horizontal = (np.diff(signatures["brightness"], axis=axis) for axis in (1, 2))
    stacked = np.concatenate([vertical, horizontal.transpose(0, 2, 1)], axis=1)
    gradients = stacked.reshape(len(stacked), stacked.shape[1] * stacked.shape[2])
    return np.where(
        np.abs(gradients) < 1e-3, 0, gradients
    )  # a uniform colour has only rounding errors


def _generate_candidate_pairs(gradients: NDArray[np.float32]) -> Iterator[tuple[Indices, Indices]]:
    """Yield a linear number of index pairs that are close in random-projection hash order."""
    generator = np.random.RandomState(0)  # the only generator whose stream NumPy never changes
    for _ in range(HASH_COUNT):
        planes = generator.standard_normal((gradients.shape[1], HASH_BITS)).astype(np.float32)
        order = np.argsort((gradients @ planes > 0) @ (1 << np.arange(HASH_BITS)), kind="stable")
        for step in range(1, NEIGHBOUR_COUNT + 1):
            yield order[:-step], order[step:]


def _is_reencoded(
    first: Signatures, second: Signatures, gradient_distances: NDArray[np.float32]
) -> NDArray[np.bool_]:
    """Return for each pair whether resampling and compression explain all that differs."""
    difference = first["brightness"] - second["brightness"]
    is_resized = (first["size"] != second["size"]).any(1)
    # Errors average out over the pixels of a cell, so a larger image has a lower tolerance.
    shorter_side = np.minimum(first["size"], second["size"]).min(1)
    tolerance = np.where(is_resized, 0.5 + 96 / shorter_side, 0.4 + 64 / shorter_side)
    tolerance[is_resized & (gradient_distances < EQUAL_GRADIENT_DISTANCE)] = (
        MAX_NOISE  # resizing without a filter
    )
    is_lossless = (first["format"] == second["format"]) & np.isin(first["format"], LOSSLESS_FORMATS)
    return (
        (is_resized | ~is_lossless)  # a lossless duplicate of that size has equal pixels
        & (difference.std((1, 2)) < np.minimum(tolerance, MAX_NOISE))
        & (np.abs(difference.mean((1, 2))) < MAX_SHIFT)
        & (np.abs(first["colour"] - second["colour"]).max((1, 2, 3)) < MAX_COLOUR_SHIFT)
    )
