"""Finds mirrored and quarter-turned copies, which the features of a texture do not reveal."""

import numpy as np

from .duplicates import find_duplicates
from .neighbours import Floats, Indices
from .signatures import BRIGHTNESS_SIZE, Signatures

# A copy has another orientation if standardizing that divides its distance by at least this.
MIN_DISTANCE_RATIO = 2


def link_reoriented_copies(signatures: Signatures, max_group_size: int) -> Indices:
    """Find the images that are duplicates after a reflection or a rotation by quarter turns.

    Args:
        signatures: One per image.
        max_group_size: A larger set of such images is a fixed camera's series, and is ignored.

    Returns:
        The edges [2, edges].
    """
    standardized = _standardize_orientation(signatures)
    originals = np.array(find_duplicates(standardized, merge_series=True), np.intp)
    is_copy = originals != np.arange(len(originals))
    (copies,) = np.nonzero(is_copy & (np.bincount(originals)[originals] <= max_group_size))
    pairs = np.stack([originals[copies], copies])

    def compute_distances(thumbnails: Floats) -> Floats:
        return (thumbnails[pairs[0]] - thumbnails[pairs[1]]).std((1, 2))

    distances = compute_distances(signatures["brightness"])
    return pairs[:, distances > MIN_DISTANCE_RATIO * compute_distances(standardized["brightness"])]


def _standardize_orientation(signatures: Signatures) -> Signatures:
    """Reflect each thumbnail until its centre of brightness is in one fixed octant."""
    result = signatures.copy()
    offsets = np.arange(BRIGHTNESS_SIZE) - (BRIGHTNESS_SIZE - 1) / 2
    vertical, horizontal = (signatures["brightness"].sum(axis) @ offsets for axis in (2, 1))
    is_transposed = np.abs(vertical) < np.abs(horizontal)
    for name in ("brightness", "colour"):
        thumbnails = result[name]
        thumbnails[vertical < 0] = thumbnails[vertical < 0, ::-1]
        thumbnails[horizontal < 0] = thumbnails[horizontal < 0, :, ::-1]
        thumbnails[is_transposed] = thumbnails[is_transposed].swapaxes(1, 2)
    result["size"][is_transposed] = result["size"][is_transposed, ::-1]
    # Reoriented pixels have another digest, also in a lossless format.
    result["format"], result["orientation"] = b"", 1
    return result
