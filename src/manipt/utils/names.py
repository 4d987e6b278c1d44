"""Compares class names as CLIP reads them."""

import unicodedata
from collections.abc import Sequence

UNKNOWN_LABEL = "unknown"  # the prediction for an image of none of the classes


def normalize_class_name(name: str) -> str:
    """Normalise the case, underscores, whitespace and Unicode form (macOS uses NFD) of `name`."""
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").casefold().split())


def match_class_names(names: Sequence[str], reference_names: Sequence[str]) -> list[int | None]:
    """Match classes by their normalised names.

    Args:
        names: The class names to look up.
        reference_names: The class names to search.

    Returns:
        For each of `names`, its index in `reference_names`, or None if it is absent.
    """
    if list(names) == list(reference_names):  # A few benchmarks have two classes with one name.
        return list(range(len(names)))
    indices = {normalize_class_name(name): index for index, name in enumerate(reference_names)}
    return [indices.get(normalize_class_name(name)) for name in names]
