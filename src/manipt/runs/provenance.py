"""Records which images a stored run was trained on, including through its ancestor runs."""

import io
import json
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from manipt.config.load import FlatConfig, read_yaml
from manipt.data import DATASETS
from manipt.data.benchmark import CUSTOM_DATASET, Item
from manipt.data.custom.duplicates import find_duplicates
from manipt.data.custom.groups import find_groups
from manipt.data.custom.images import SourceImages
from manipt.data.custom.listing import Example
from manipt.data.custom.manifest import Manifest
from manipt.data.custom.migrations import create_release_0_1_manifest
from manipt.data.custom.signatures import SIGNATURE, Signatures, read_signatures
from manipt.data.image_set import compute_fingerprint
from manipt.data.sampling import subsample_classes
from manipt.utils.errors import ManiptError
from manipt.utils.files import read_lines, write_atomically
from manipt.utils.names import normalize_class_name

from .directory import RunDirectory
from .prompts import MethodCheckpoint

PROVENANCE_FILE = "seen_images.npz"
UNKNOWN_EXAMPLE = Example("", None, "train")


@dataclass(frozen=True)
class Provenance:
    """What is known about a model's training images.

    Attributes:
        seen: The signatures of training images.
        examples: The path, class and group of each signature, as far as they are known.
        digests: The SHA-256 of training files that have no signature.
        related: The SHA-256 of other files that share a group with a training image.
        validated: The SHA-256 of the files on which an epoch or a hyperparameter was selected.
        paths: Relative paths of a benchmark's training images of which nothing else is known.
        unchecked: One message for each run whose training images cannot be identified.
    """

    seen: Signatures = field(default_factory=lambda: np.zeros(0, SIGNATURE))
    examples: Sequence[Example] = ()
    digests: Sequence[str] = ()
    related: Sequence[str] = ()
    validated: Sequence[str] = ()
    paths: Sequence[str] = ()
    unchecked: Sequence[str] = ()

    def __add__(self, other: Provenance) -> Provenance:
        lists = {name: [*getattr(self, name), *getattr(other, name)] for name in self._get_lists()}
        return Provenance(np.concatenate([self.seen, other.seen]), **lists)

    def _get_lists(self) -> dict[str, Sequence[object]]:
        return {name: value for name, value in vars(self).items() if name != "seen"}

    def save(self, directory: Path) -> None:
        """Write PROVENANCE_FILE into `directory`."""
        file = io.BytesIO()
        details = json.dumps(self._get_lists()).encode()
        np.savez_compressed(file, seen=self.seen, details=np.frombuffer(details, np.uint8))
        write_atomically(directory / PROVENANCE_FILE, file.getvalue())

    @classmethod
    def read(cls, path: Path) -> Provenance:
        """Read the file at `path`. One from release 0.2.0 has only signatures.

        Raises:
            ManiptError: If the file is damaged.
        """
        try:
            with np.load(path) as arrays:
                stored = arrays["seen"]
                details = json.loads(arrays["details"].tobytes()) if "details" in arrays else {}
            seen = np.zeros(len(stored), SIGNATURE)
            seen[list(stored.dtype.names)] = stored
            rows = details.pop("examples", [UNKNOWN_EXAMPLE] * len(seen))
            return cls(seen, [Example(*row) for row in rows], **details)
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise ManiptError(f"{path} is damaged; restore it, or train again") from error

    def match(self, images: SourceImages, find_related: bool = True) -> dict[int, str]:
        """Find the images that must not be scored.

        Args:
            images: The images of a source.
            find_related: Whether file names and similarity relate images, besides the group column.

        Returns:
            "trained", "related" or "validated" for each such index in `images.distinct`.
        """
        count = len(images.examples)
        digests = set(self.digests)
        paths = set(self.paths)
        # A stored signature may have other pixels, as from before ICC profiles were applied.
        digests.update(self.seen["file"].astype(str).tolist())
        trained = {index for index in range(count) if images.digests[index] in digests}
        if len(self.seen):
            duplicate_sets = find_duplicates(np.concatenate([self.seen, images.signatures]))
            offset = len(self.seen)
            trained |= {index for index in range(count) if duplicate_sets[offset + index] < offset}
        for index, example in enumerate(images.examples if paths else ()):
            parts = (images.root.absolute() / example.path).parts
            if any("/".join(parts[start:]) in paths for start in range(len(parts))):
                trained.add(index)
        trained = {images.originals[index] for index in trained}
        matches = {index: "trained" for index in images.distinct if index in trained}
        # The source may have a group column that the training source lacked.
        trained_examples = [*self.examples, *(images.examples[index] for index in trained)]
        trained_groups = {example.group for example in trained_examples} - {""}
        indices = [index for index in images.distinct if index not in trained]
        matches |= {i: "related" for i in indices if images.examples[i].group in trained_groups}
        if find_related:
            matches |= dict.fromkeys(self._find_related(images, indices), "related")
        validated = set(self.validated)
        originals = {images.originals[i] for i in range(count) if images.digests[i] in validated}
        return {index: "validated" for index in images.distinct if index in originals} | matches

    def _find_related(self, images: SourceImages, indices: list[int]) -> list[int]:
        rows = [row for row, example in enumerate(self.examples) if example.name is not None]
        if not rows:
            return []
        examples = [self.examples[row] for row in rows] + [images.examples[i] for i in indices]
        groups = find_groups(
            [
                example._replace(name=normalize_class_name(str(example.name)))
                for example in examples
            ],
            np.concatenate([self.seen[rows], images.signatures[indices]]),
        )
        trained_groups = set(groups[: len(rows)])
        digests = set(self.related)
        return [
            index
            for index, group in zip(indices, groups[len(rows) :], strict=True)
            if group in trained_groups or images.digests[index] in digests
        ]


def read_stored_settings(directory: RunDirectory) -> FlatConfig:
    """Return the content of the run's config.yaml, without defaults. It is empty without one."""
    return read_yaml(directory.config) if directory.config.is_file() else {}


def get_legacy_release(directory: RunDirectory) -> str | None:
    """Return "0.1.0" or "0.2.0" if that release made this run on a user's images, or else None."""
    settings = read_stored_settings(directory)
    if settings.get("DATASET.NAME") != CUSTOM_DATASET or "DATASET.REFIT_SHOTS" in settings:
        return None
    return "0.2.0" if "DATASET.CLASS_LEVEL" in settings else "0.1.0"


def read_provenance(
    prompts: Path, source: Path, strict: bool = False, visited: tuple[Path, ...] = ()
) -> Provenance:
    """Return the provenance of the run that saved `prompts`.

    Args:
        prompts: A prompts file, or a checkpoint of another code base.
        source: Where the images of a run that stored no provenance may be now.
        strict: Whether a user's training images must be identified, as for further training.
        visited: The prompts files of later runs in the chain, which guard against a cycle.

    Raises:
        ManiptError: If `strict` is set, and those images cannot be identified.
    """
    directory = RunDirectory(prompts.parent)
    if (directory.path / PROVENANCE_FILE).is_file():
        return Provenance.read(directory.path / PROVENANCE_FILE)
    settings = read_stored_settings(directory)
    provenance = Provenance()
    if directory.train_images.is_file() and settings:
        provenance = _recover_provenance(directory, settings, source, strict)
    elif prompts.suffix == ".safetensors":
        saved = MethodCheckpoint.read(prompts)
        if saved.tensors:
            cause = f"{prompts} has no list of its training images beside it"
            provenance = _create_unchecked(
                cause, strict and saved.get_training_stage()[0] == CUSTOM_DATASET
            )
    init_weights = settings.get("MODEL.INIT_WEIGHTS")
    if init_weights and prompts.resolve() not in visited:
        location = next(_find_locations(init_weights, directory), None)
        if location is None:
            cause = f"{directory.path} started from {init_weights}, which no longer exists"
            return provenance + _create_unchecked(cause, strict)
        ancestor = RunDirectory(location).prompts if location.is_dir() else location
        if ancestor.is_file():  # The directory of another code base has no list of its images.
            provenance += read_provenance(ancestor, source, strict, (*visited, prompts.resolve()))
    return provenance


def verify_release_0_1_source(directory: RunDirectory, source: Path) -> Manifest | None:
    """Return the manifest of a run of release 0.1.0, or None if its test images have changed.

    Args:
        directory: The run's directory.
        source: The current location of its images.
    """
    with suppress(ManiptError):
        manifest = create_release_0_1_manifest(source)
        classes = read_stored_settings(directory)["DATASET.SUBSAMPLE_CLASSES"]
        test = subsample_classes(manifest.to_splits(source), classes).test
        if matches_fingerprint(directory, "test", manifest, test):
            return manifest
    return None


def _create_unchecked(cause: str, strict: bool = False) -> Provenance:
    if strict:
        raise ManiptError(
            f"{cause}, so training images could be scored; give the whole directory of the run, "
            "and restore what it names"
        )
    return Provenance(
        unchecked=[f"Not checked whether the model was trained on these images: {cause}"]
    )


def _find_locations(stored: str, directory: RunDirectory) -> Iterator[Path]:
    """Resolve `stored` against the run's working directory, a likely parent of `directory`."""
    bases = [Path(), *directory.path.resolve().parents]
    candidates = (base / Path(stored).expanduser() for base in bases)
    return iter(dict.fromkeys(path.resolve() for path in candidates if path.exists()))


def _recover_provenance(
    directory: RunDirectory, settings: FlatConfig, source: Path, strict: bool
) -> Provenance:
    """Identify the images in `train_images.txt`, from a location that still has them."""
    paths = read_lines(directory.train_images)
    name = settings["DATASET.NAME"]
    roots = list(_find_locations(settings["DATASET.ROOT"], directory))
    manifest = Manifest.read(directory.path)
    if name != CUSTOM_DATASET:
        digests, validated = (
            [entry.digest for entry in manifest.select(split)] if manifest else []
            for split in ("train", "val")
        )
        stored = Provenance(digests=digests, validated=validated)
        for root in roots if name in DATASETS.get_entries() else ():
            with suppress(ManiptError):
                return stored + _read_images(DATASETS[name].read(root).images, paths)
        cause = f"{name} is no longer in {settings['DATASET.ROOT']}, so duplicates may be missed"
        return stored + replace(_create_unchecked(cause), paths=() if manifest else paths)
    for root in [*roots, source]:
        images_root = root if root.is_dir() else root.parent
        with suppress(ManiptError):
            is_verified = _verify_training_images(directory, settings, root, paths)
            if is_verified or (is_verified is None and root in roots):
                return _read_images(images_root, paths)
    if manifest:
        training_paths = set(paths)
        return Provenance(digests=[e.digest for e in manifest.entries if e.path in training_paths])
    cause = f"the training images of {directory.path} are no longer in {settings['DATASET.ROOT']}"
    return _create_unchecked(cause, strict)


def _verify_training_images(
    directory: RunDirectory, settings: FlatConfig, source: Path, paths: list[str]
) -> bool | None:
    """Return whether `paths` in `source` are the training images, or None if that is unknown."""
    if get_legacy_release(directory) == "0.1.0":
        with suppress(ManiptError, KeyError):
            manifest = create_release_0_1_manifest(source)
            splits = subsample_classes(
                manifest.to_splits(source), settings["DATASET.SUBSAMPLE_CLASSES"]
            )
            # Images that were added since may have moved these to another split.
            labels = dict([*splits.train, *splits.val, *splits.test])
            items = [Item(path, labels[path]) for path in paths]
            return matches_fingerprint(directory, "train", manifest, items)
    return None


def _read_images(root: Path, paths: list[str]) -> Provenance:
    signatures, errors = read_signatures([root / path for path in paths])
    if errors:
        raise ManiptError(errors[min(errors)])
    return Provenance(signatures, [UNKNOWN_EXAMPLE] * len(paths))


def matches_fingerprint(
    directory: RunDirectory, split: str, manifest: Manifest, items: list[Item]
) -> bool:
    """Return whether `items` are the images that the run recorded for `split`.

    Args:
        directory: The run's directory.
        split: "train" or "test".
        manifest: Supplies the digest of each item.
        items: The images to compare, in order.
    """
    digests = {entry.path: entry.digest for entry in manifest.entries}
    actual = compute_fingerprint([digests[item.path] for item in items], items)
    return actual == directory.read_fingerprints().get(f"{split}_images")
