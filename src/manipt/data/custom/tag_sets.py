"""The set of tags of an image, written as one name.

Deduplication, grouping and prediction tables treat that name as they treat a class name.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

NO_TAGS = "none"  # the name of the empty set
TAG_SEPARATOR = "; "


def join_tags(tags: Iterable[str]) -> str:
    """Return the name of the set of `tags`, which does not depend on their order."""
    return TAG_SEPARATOR.join(sorted(set(tags))) or NO_TAGS


def split_tags(name: str) -> tuple[str, ...]:
    """Return the sorted tags of the set `name`, which is a result of `join_tags`."""
    return () if name == NO_TAGS else tuple(name.split(TAG_SEPARATOR))


def select_rarest_tags(names: Mapping[int, str]) -> dict[int, str]:
    """Replace each image's set in `names` by its rarest tag, for a stratified split.

    Stratifying by whole sets would never hold out an image whose set is unique.
    """
    counts = Counter(tag for name in names.values() for tag in split_tags(name))
    return {
        index: min(split_tags(name), key=counts.__getitem__, default=NO_TAGS)
        for index, name in names.items()
    }
