"""The manifest: every image of a source, with its digest, labels, split and group."""

import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from manipt.data.benchmark import Item, Splits
from manipt.utils.errors import ManiptError, abbreviate_list, format_one_line
from manipt.utils.files import read_json, write_atomically
from manipt.utils.names import UNKNOWN_LABEL

from .tag_sets import join_tags

MANIFEST_FILE = "manifest.json"
FORMAT_VERSION = 1
# The splits of the images that are neither trained on nor scored, and how the log names them.
EXCLUDED_SPLITS = {
    "duplicate": "Duplicates, which count once",
    "unlabelled": "Unlabelled images",
    "trained": "Images that the model was trained on, which are not scored",
    "related": "Images related to its training images, which are not scored",
    "validated": "Validation images that selected the model, which are not scored",
}


class Entry(NamedTuple):
    """One image file."""

    path: str  # relative to the source's root directory
    digest: str  # the SHA-256 of the file
    labels: tuple[str, ...]  # the class or the tags; empty for an unlabelled image
    split: str  # "train", "val", "test", "reserve" (only for the refit), or in EXCLUDED_SPLITS
    group: int  # equal for related images
    source_split: str = "train"  # the split that the source declares


@dataclass(frozen=True)
class Manifest:
    """The images of a run or of an evaluation.

    Attributes:
        entries: One per readable image file.
        source_digest: The digest of the source's content, whatever its files are called.
        invalid: One message per missing, undecodable or conflicting file that was skipped.
        skipped: The paths of the files that are not images.
        no_test_reason: Why no image is in the test split, or "".
        unchecked: Messages about training images that could not be compared with these.
        has_tags: Whether an image has any number of tags instead of one class.
        unlabelled: The absolute paths of the unlabelled images that the head learns from, of this
            source or another.
    """

    entries: list[Entry]
    source_digest: str = ""
    invalid: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    no_test_reason: str = ""
    unchecked: list[str] = field(default_factory=list)
    has_tags: bool = False
    unlabelled: list[str] = field(default_factory=list)

    def select(self, *splits: str) -> list[Entry]:
        """Return the entries that are in one of `splits`."""
        return [entry for entry in self.entries if entry.split in splits]

    def get_label_name(self, entry: Entry) -> str:
        """Return the class of a labelled `entry`, or the name of its set of tags."""
        return join_tags(entry.labels) if self.has_tags else entry.labels[0]

    def to_splits(self, root: Path) -> Splits:
        """Return the train, val and test items, whose paths are relative to `root`."""
        classnames = sorted({label for entry in self.entries for label in entry.labels})
        tag_sets = sorted(set(map(self.get_label_name, self.entries))) if self.has_tags else []
        indices = {name: index for index, name in enumerate(tag_sets or classnames)}
        is_one_class = len(classnames) == 1 and not self.has_tags
        if is_one_class:
            classnames.append(UNKNOWN_LABEL)
        train, val, test = (
            [Item(entry.path, indices[self.get_label_name(entry)]) for entry in self.select(split)]
            for split in ("train", "val", "test")
        )
        digests = {entry.path: entry.digest for entry in self.entries}
        return Splits(
            root,
            classnames,
            train,
            val,
            test,
            is_custom=True,
            digests=digests,
            tag_sets=tag_sets,
            is_one_class=is_one_class,
        )

    def describe(self) -> list[str]:
        """Return one line for each category of files that are grouped or not used."""
        lines = [f"Skipped as invalid: {message}" for message in self.invalid]
        paths = {"Files that are not images, which are skipped": self.skipped}
        for split, description in EXCLUDED_SPLITS.items():
            paths[description] = [entry.path for entry in self.select(split)]
        lines += [f"{title}: {len(p):,} ({abbreviate_list(p)})" for title, p in paths.items() if p]
        group_sizes = Counter(e.group for e in self.entries if e.split not in EXCLUDED_SPLITS)
        sizes = [size for size in group_sizes.values() if size > 1]
        if sizes:
            lines.append(
                f"Related images: {sum(sizes):,} in {len(sizes):,} groups, "
                f"the largest of {max(sizes):,}"
            )
        return lines + self.unchecked

    def save(self, directory: Path) -> None:
        """Write MANIFEST_FILE into `directory`, with one line per image."""
        header = {"format_version": FORMAT_VERSION, **vars(self)}
        del header["entries"]
        rows = ",\n".join(json.dumps(entry._asdict()) for entry in self.entries)
        text = f'{json.dumps(header).removesuffix("}")}, "entries": [\n{rows}\n]}}\n'
        write_atomically(directory / MANIFEST_FILE, text)

    @classmethod
    def read(cls, directory: Path) -> Manifest | None:
        """Return the manifest that is stored in `directory`, or None if there is none.

        Raises:
            ManiptError: If the file is damaged or has a newer format.
        """
        path = directory / MANIFEST_FILE
        if not path.is_file():
            return None
        fields = read_json(path)
        try:
            version = fields.pop("format_version")
            if version != FORMAT_VERSION:
                raise ManiptError(
                    f"{path} has format version {version} and this release reads "
                    f"{FORMAT_VERSION}; upgrade manipt"
                )
            rows = fields.pop("entries")
            return cls([Entry(**row | {"labels": tuple(row["labels"])}) for row in rows], **fields)
        except (AttributeError, KeyError, TypeError) as error:
            raise ManiptError(
                f"{path} is damaged ({format_one_line(error)}); restore it"
            ) from error
