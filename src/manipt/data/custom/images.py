"""Reads the image files of a source: checks each one, and finds duplicates and label conflicts."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from manipt.utils.console import get_logger
from manipt.utils.errors import InvalidImageError, abbreviate_list
from manipt.utils.files import digest_json

from .duplicates import find_duplicates
from .listing import Example, Listing
from .manifest import Entry, Manifest
from .signatures import ResizedImageCache, Signatures, read_signatures
from .tag_sets import split_tags

logger = get_logger(__name__)

MAX_PROBLEMS_IN_MESSAGE = 30
SPLIT_PRIORITY = {"test": 0, "val": 1, "train": 2}


class InvalidSourceImagesError(InvalidImageError):
    """Some files are missing, undecodable or in two classes. `problems` names each of them."""

    def __init__(self, problems: list[str]) -> None:
        super().__init__(problems)
        self.problems = problems

    def __str__(self) -> str:
        summary = " | ".join(self.problems[:MAX_PROBLEMS_IN_MESSAGE])
        if len(self.problems) > MAX_PROBLEMS_IN_MESSAGE:
            summary += " | ... (the log lists all)"
        return (
            f"invalid images ({len(self.problems):,}): {summary}. Correct them, or add "
            "--skip-invalid (skip_invalid=True) to continue without them"
        )


@dataclass(frozen=True)
class SourceImages:
    """The valid images of a source.

    Attributes:
        root: The directory that the paths are relative to.
        examples: The images, labelled or not, sorted by path.
        signatures: The signature of each example.
        originals: For each example, the index of the example that represents its duplicates.
        invalid: One message per file that was skipped as invalid.
        skipped: The paths of the files that are not images.
        has_tags: Whether each example's name is a set of tags.
    """

    root: Path
    examples: list[Example]
    signatures: Signatures
    originals: list[int]
    invalid: list[str]
    skipped: list[str]
    has_tags: bool = False

    @cached_property
    def digests(self) -> list[str]:
        """The SHA-256 of each file."""
        return self.signatures["file"].astype(str).tolist()

    @cached_property
    def distinct(self) -> list[int]:
        """The indices of the labelled images that are not duplicates."""
        return [
            index
            for index, example in enumerate(self.examples)
            if self.originals[index] == index and example.name is not None
        ]

    @cached_property
    def source_digest(self) -> str:
        """The digest of all contents, labels, splits and groups, but of no file name."""
        pairs = zip(self.digests, self.examples, strict=True)
        return digest_json(sorted((file, e.name or "", e.split, e.group) for file, e in pairs))

    def get_labels(self, index: int) -> tuple[str, ...]:
        """Return the class or the tags of the example `index`, or () if it is unlabelled."""
        return _split_labels(self.examples[index].name, self.has_tags)

    def create_manifest(self, splits: dict[int, str], groups: dict[int, int]) -> Manifest:
        """Return the manifest of these images.

        Args:
            splits: The split of each index in `distinct`. Other labelled images get "duplicate".
            groups: The group of each index in `distinct`.
        """
        entries = []
        for index, (path, name, source_split, _) in enumerate(self.examples):
            split = "unlabelled" if name is None else splits.get(index, "duplicate")
            labels = self.get_labels(index)
            group = groups.get(self.originals[index], len(self.examples) + self.originals[index])
            entries.append(Entry(path, self.digests[index], labels, split, group, source_split))
        return Manifest(
            entries, self.source_digest, self.invalid, self.skipped, has_tags=self.has_tags
        )


def _split_labels(name: str | None, has_tags: bool) -> tuple[str, ...]:
    if name is None:
        return ()
    return split_tags(name) if has_tags else (name,)


def read_images(
    listing: Listing,
    resized: ResizedImageCache | None = None,
    skip_invalid: bool = False,
    merge_series: bool = False,
) -> SourceImages:
    """Decode each listed file once.

    Args:
        listing: The files of a source.
        resized: Receives the decoded images at the model's size.
        skip_invalid: Whether to continue without the invalid files.
        merge_series: As for `find_duplicates`.

    Returns:
        The valid images.

    Raises:
        InvalidSourceImagesError: If there are invalid files and `skip_invalid` is False.
    """
    examples = listing.examples
    counts = Counter(label for e in examples for label in _split_labels(e.name, listing.has_tags))
    summary = abbreviate_list((f"{name[:60]} ({counts[name]:,})" for name in sorted(counts)), 20)
    image_count = sum(example.name is not None for example in examples)
    labels = f"with {len(counts):,} tags" if listing.has_tags else f"in {len(counts):,} classes"
    if image_count:
        logger.info(f"{image_count:,} images {labels}: {summary}")
    signatures, errors = read_signatures([listing.root / e.path for e in examples], resized)
    examples, signatures = _drop_indices(examples, signatures, set(errors))
    problems = [*listing.missing, *(errors[index] for index in sorted(errors))]

    duplicate_sets = find_duplicates(signatures, merge_series)
    conflicts = _find_conflicts(examples, signatures, duplicate_sets)
    for indices in conflicts:
        files = (f"{listing.root / examples[i].path} ({examples[i].name})" for i in indices)
        problems.append(f"{' and '.join(files)} are the same image in different classes")
    if problems and not skip_invalid:
        if len(problems) > MAX_PROBLEMS_IN_MESSAGE:
            for problem in problems:
                logger.info(problem)
        raise InvalidSourceImagesError(problems)
    conflicting = {index for indices in conflicts for index in indices}
    examples, signatures = _drop_indices(examples, signatures, conflicting)
    duplicate_sets = [
        duplicate_set
        for index, duplicate_set in enumerate(duplicate_sets)
        if index not in conflicting
    ]
    originals = _choose_originals(examples, signatures, duplicate_sets)
    return SourceImages(
        listing.root, examples, signatures, originals, problems, listing.skipped, listing.has_tags
    )


def _drop_indices(
    examples: list[Example], signatures: Signatures, indices: set[int]
) -> tuple[list[Example], Signatures]:
    if not indices:
        return examples, signatures
    remaining = [example for index, example in enumerate(examples) if index not in indices]
    return remaining, np.delete(signatures, sorted(indices))


def _find_conflicts(
    examples: Sequence[Example], signatures: Signatures, duplicate_sets: Sequence[int]
) -> list[list[int]]:
    """Return the indices of each set of duplicates that has two labels.

    Two shots of one scene may differ only in a small defect. They share their size and format, so
    such a pair is a conflict only if its pixels are equal.
    """
    members = defaultdict(list)
    for index, example in enumerate(examples):
        if example.name is not None:
            members[duplicate_sets[index]].append(index)
    conflicts = []
    for indices in members.values():
        if len({examples[index].name for index in indices}) == 1:
            continue
        duplicates = signatures[indices]
        encodings = {(*duplicate["size"].tolist(), duplicate["format"]) for duplicate in duplicates}
        if len(encodings) > 1 or len(set(duplicates["pixels"])) < len(duplicates):
            conflicts.append(indices)
    return conflicts


def _choose_originals(
    examples: Sequence[Example], signatures: Signatures, duplicate_sets: Sequence[int]
) -> list[int]:
    """Prefer a test image, so that no duplicate of one is trained on, and then the largest file."""
    areas, pixels = signatures["size"].prod(1).tolist(), signatures["pixels"].tolist()
    keys = list(zip(duplicate_sets, (example.name for example in examples), strict=True))
    order = sorted(
        range(len(examples)),
        key=lambda i: (SPLIT_PRIORITY[examples[i].split], -areas[i], pixels[i]),
    )
    originals: dict[tuple[int, str | None], int] = {}
    for index in order:
        originals.setdefault(keys[index], index)
    return [originals[key] for key in keys]
