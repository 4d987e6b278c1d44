"""The images of one run: a benchmark's few-shot sample, or a custom source."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

from manipt.config import CfgNode
from manipt.data import DATASETS, Item, Splits
from manipt.data.benchmark import CUSTOM_DATASET
from manipt.data.custom.images import SourceImages, read_images
from manipt.data.custom.listing import Layout, Listing
from manipt.data.custom.manifest import Entry, Manifest
from manipt.data.custom.migrations import create_release_0_1_manifest
from manipt.data.custom.signatures import ResizedImageCache
from manipt.data.custom.sources import list_class_names, read_source
from manipt.data.custom.splitting import FeatureExtractor, group_images, split_images
from manipt.data.download import read_or_download
from manipt.data.image_set import ImageSet
from manipt.data.sampling import sample_few_shot, subsample_classes
from manipt.method import Probe
from manipt.method.head import validate_head_size
from manipt.utils.console import get_logger
from manipt.utils.errors import ManiptError
from manipt.utils.names import UNKNOWN_LABEL, normalize_class_name

from .directory import RunDirectory
from .provenance import (
    Provenance,
    get_legacy_release,
    matches_fingerprint,
    read_provenance,
    verify_release_0_1_source,
)
from .settings import get_method_and_settings

logger = get_logger(__name__)

UNLABELLED_TRAIN = "unlabelled_train"  # the name of the split in `RunData.unlabelled_train`


@dataclass(frozen=True)
class RunData:
    """The data of a run.

    Attributes:
        splits: The images to train on, to validate on and to score.
        has_validation_split: False if a user's images have too few validation images for a search.
        manifest: All images of a user's source. A benchmark has None.
        provenance: What a run on a user's images will have been trained on.
        resized: The images that were decoded when they were checked.
        refit: The images on which the saved kernel head is solved, if not on `splits.train`.
        unlabelled_train: A benchmark's training images of all classes, each with the label -1, for
            a method that `uses_unlabelled`.
        other_classnames: The classes of those images that `splits` lacks.
        source_images: The files of a user's source, unless an earlier release made the run.
        unlabelled: A user's images that the kernel head learns from, each with the label -1.
    """

    splits: Splits
    has_validation_split: bool = True
    manifest: Manifest | None = None
    provenance: Provenance | None = None
    resized: ResizedImageCache | None = None
    refit: Sequence[Item] = ()
    unlabelled_train: Sequence[Item] = ()
    other_classnames: Sequence[str] = ()
    source_images: SourceImages | None = None
    unlabelled: Sequence[Item] = ()
    _image_sets: dict[str, ImageSet] = field(default_factory=dict, init=False, repr=False)

    def get_images(self, split: str) -> ImageSet:
        """Return the images of `split`, which are validated on first use.

        Args:
            split: "train", "val", "test", "refit", "unlabelled" or UNLABELLED_TRAIN.

        Raises:
            ManiptError: If a custom source has no test image.
        """
        if split not in self._image_sets:
            splits = self.splits
            if self.manifest and split == "test" and not splits.test:
                reason = self.manifest.no_test_reason or "no class has enough images"
                raise ManiptError(f"no image of {splits.images} can be held out: {reason}")
            items = getattr(splits if split in ("train", "val", "test") else self, split)
            self._image_sets[split] = ImageSet(
                splits.images, items, split, splits.is_custom, splits.digests
            )
        return self._image_sets[split]

    def get_groups(self, items: Sequence[Item]) -> list[int] | None:
        """Return the group of each item, or None for a benchmark, whose images are unrelated."""
        if self.manifest is None:
            return None
        groups = {entry.path: entry.group for entry in self.manifest.entries}
        return [groups[item.path] for item in items]

    def save(self, directory: Path, is_trained: bool, is_validated: bool = False) -> None:
        """Store the manifest and the provenance. A benchmark's manifest is its training sample.

        Args:
            directory: The run's directory.
            is_trained: Whether the method uses training images.
            is_validated: Whether the validation images select an epoch or a hyperparameter.
        """
        if self.manifest:
            self.manifest.save(directory)
        elif is_trained:
            entries: list[Entry] = []
            for split in ("train", "val") if is_validated else ("train",):
                images = self.get_images(split)
                for (path, label), digest in zip(images.items, images.digests, strict=True):
                    labels = (self.splits.classnames[label],)
                    entries.append(Entry(path, digest, labels, split, len(entries)))
            Manifest(entries).save(directory)
        if self.provenance:
            validated = self.get_images("val").digests if is_validated else ()
            (self.provenance + Provenance(validated=validated)).save(directory)


def get_layout(cfg: CfgNode) -> Layout:
    """Return the layout options of a custom source from `cfg`."""
    return Layout(**{field.name: cfg.DATASET[field.name.upper()] for field in fields(Layout)})


def load_data(
    cfg: CfgNode,
    training: bool,
    starts: Sequence[Path] = (),
    resized: ResizedImageCache | None = None,
    extract_features: FeatureExtractor | None = None,
) -> RunData:
    """Read the data that `cfg` names.

    Args:
        cfg: The run's settings.
        training: False for a run that only evaluates.
        starts: The prompts files that the run starts from or evaluates.
        resized: Receives a user's images at the model's size.
        extract_features: Supplies encoder features for finding related images among a user's.

    Returns:
        The run's images.

    Raises:
        ManiptError: If the data is missing or invalid, or a setting does not apply to it.
    """
    dataset = cfg.DATASET
    root = Path(cfg.DATASET.ROOT).expanduser()
    if dataset.NAME == CUSTOM_DATASET:
        return _load_source(cfg, root, training, starts, resized, extract_features)
    custom_keys = [name.upper() for name, value in vars(get_layout(cfg)).items() if value]
    if training:
        custom_keys += [name for name in ("REFIT_SHOTS", "UNLABELLED") if dataset[name]]
    if custom_keys:
        raise ManiptError(f"DATASET.{custom_keys[0]} is for your own images; drop it")
    benchmark = DATASETS[dataset.NAME]
    splits = read_or_download(benchmark, root) if dataset.DOWNLOAD else benchmark.read(root)
    # A variant that has only a test set is always scored whole.
    data = RunData(_sample_splits(splits, cfg) if splits.train else splits)
    if not (training and splits.train and get_method_and_settings(cfg)[0].uses_unlabelled):
        return data
    unlabelled = sample_few_shot(splits, dataset.UNLABELLED_SHOTS, cfg.SEED).train
    return replace(
        data,
        unlabelled_train=[Item(item.path, -1) for item in unlabelled],
        other_classnames=[name for name in splits.classnames if name not in data.splits.classnames],
    )


def _sample_splits(splits: Splits, cfg: CfgNode) -> Splits:
    if splits.tag_sets:  # `_check_listing` has refused a sample.
        return splits
    sample = sample_few_shot(splits, cfg.DATASET.NUM_SHOTS, cfg.SEED)
    return subsample_classes(sample, cfg.DATASET.SUBSAMPLE_CLASSES)


def _load_source(
    cfg: CfgNode,
    source: Path,
    training: bool,
    starts: Sequence[Path],
    resized: ResizedImageCache | None,
    extract_features: FeatureExtractor | None,
) -> RunData:
    """A stored run keeps its split, and no training image of an initial checkpoint is scored."""
    stored = RunDirectory(cfg.RESUME or cfg.OUTPUT_DIR)
    if starts and not training:
        stored = RunDirectory(starts[-1].parent)
    release = get_legacy_release(stored)
    if release == "0.1.0":
        is_test = bool(starts) and not training
        manifest = (
            verify_release_0_1_source(stored, source)
            if is_test
            else create_release_0_1_manifest(source)
        )
        if manifest:
            splits = _sample_splits(
                manifest.to_splits(source if source.is_dir() else source.parent), cfg
            )
            return RunData(splits, bool(splits.val), manifest)

    is_head_only = training and cfg.TRAINER.NAME == "KernelHead"
    listing = read_source(
        source,
        get_layout(cfg),
        training,
        allow_tags=is_head_only,
        allow_one_class=is_head_only,
        uses_unlabelled=training and not release,
    )
    _check_listing(cfg, source, listing, training)
    images = read_images(listing, resized, cfg.DATASET.SKIP_INVALID, release == "0.2.0")
    provenance = sum(
        (read_provenance(prompts, source, training) for prompts in starts), Provenance()
    )
    seen = provenance.match(images, cfg.DATASET.FIND_GROUPS and not release)
    manifest = _restore_manifest(stored, images)
    if (
        training
        and manifest
        and stored.read_settings()["DATASET.FIND_GROUPS"] != cfg.DATASET.FIND_GROUPS
    ):
        manifest = None
    if manifest is None and starts and not training:
        manifest = _select_scored_images(images, cfg, stored if release == "0.2.0" else None)
    elif manifest is None:
        groups = _group_images(images, cfg, bool(release), extract_features)
        manifest = split_images(images, groups, seen.keys())
    if listing.predicted:
        manifest = _withhold_accuracy(manifest, "its labels are a model's predictions")
    seen_paths = {images.examples[index].path: split for index, split in seen.items()}
    manifest = _exclude_seen(manifest, seen_paths, source)
    manifest = replace(manifest, unchecked=list(provenance.unchecked))
    for line in manifest.describe():
        logger.info(line)
    data = _create_run_data(cfg, training, images, manifest, provenance, resized)
    return data if release else replace(data, source_images=images)


def _check_listing(cfg: CfgNode, source: Path, listing: Listing, training: bool) -> None:
    """Refuse what cannot work before any image is decoded."""
    names = list_class_names(listing.examples, listing.has_tags)
    if len(names) < 2 and not training:
        raise ManiptError(f"{source} has only one class, which would score 100%; add another")
    if list(map(normalize_class_name, names)) == [UNKNOWN_LABEL]:
        raise ManiptError(f"the only class of {source} is called {UNKNOWN_LABEL}; rename it")
    if listing.has_tags or len(names) == 1:
        _check_head_settings(cfg, source, listing.has_tags)
    if listing.predicted and not training:
        raise ManiptError(f"the labels in {source} are a model's predictions; give true labels")
    if training and cfg.MODEL.KERNEL_HEAD:
        counts = Counter(e.name for e in listing.examples if e.name and e.split == "train")
        shots = cfg.DATASET.REFIT_SHOTS or cfg.DATASET.NUM_SHOTS
        validate_head_size(
            sum(min(n, shots) if shots > 0 else n for n in counts.values()), len(names)
        )


def _check_head_settings(cfg: CfgNode, source: Path, has_tags: bool) -> None:
    """Refuse the settings that a run with tags, or with one class, cannot follow."""
    conflicts = {
        "DATASET.SUBSAMPLE_CLASSES": cfg.DATASET.SUBSAMPLE_CLASSES != "all",
        "TEST.TRANSDUCTIVE": cfg.TEST.TRANSDUCTIVE,
        "--shots": has_tags and max(cfg.DATASET.NUM_SHOTS, cfg.DATASET.REFIT_SHOTS) > 0,
        "TEST.VALIDATE": has_tags and cfg.TEST.VALIDATE,
        "TEST.SAVE_FEATURES": has_tags and cfg.TEST.SAVE_FEATURES,
    }
    for name, is_set in conflicts.items():
        if is_set:
            content = "several tags per image" if has_tags else "one class"
            raise ManiptError(f"{name} does not apply to {source}, which has {content}; drop it")


def _restore_manifest(stored: RunDirectory, images: SourceImages) -> Manifest | None:
    """Return the run's manifest with the current paths, if the source has the same content."""
    manifest = Manifest.read(stored.path) if stored.is_run() else None
    if manifest is None or manifest.source_digest != images.source_digest:
        return None
    entries = list(manifest.entries)
    current = images.create_manifest({}, {}).entries

    def get_sort_key(entry: Entry) -> tuple[object, ...]:
        return entry.digest, entry.labels, entry.source_split, entry.path

    order = sorted(range(len(entries)), key=lambda index: get_sort_key(entries[index]))
    for index, entry in zip(order, sorted(current, key=get_sort_key), strict=True):
        entries[index] = entries[index]._replace(path=entry.path)
    return replace(
        manifest, entries=entries, invalid=images.invalid, skipped=images.skipped, unlabelled=[]
    )


def _group_images(
    images: SourceImages,
    cfg: CfgNode,
    is_legacy: bool,
    extract_features: FeatureExtractor | None = None,
) -> dict[int, int]:
    """Earlier releases split without groups, even if the table has a group column."""
    if is_legacy:
        return {index: index for index in images.distinct}
    return group_images(images, cfg.DATASET.FIND_GROUPS, extract_features)


def _select_scored_images(
    images: SourceImages, cfg: CfgNode, legacy: RunDirectory | None
) -> Manifest:
    """Score the source's test split, else its validation split, else all images.

    A `legacy` run of release 0.2.0 is scored on its held-out images if this is its own source.
    """
    groups = _group_images(images, cfg, bool(legacy))
    source_splits = {index: images.examples[index].split for index in images.distinct}
    if legacy:
        with suppress(ManiptError):
            manifest = split_images(images, groups)
            test = subsample_classes(
                manifest.to_splits(images.root), cfg.DATASET.SUBSAMPLE_CLASSES
            ).test
            if matches_fingerprint(legacy, "test", manifest, test):
                return manifest
    scored_split = next(
        split for split in ("test", "val", "train") if split in source_splits.values()
    )
    splits = {"train": "reserve", "val": "val", scored_split: "test"}
    return images.create_manifest({i: splits[split] for i, split in source_splits.items()}, groups)


def _withhold_accuracy(manifest: Manifest, reason: str) -> Manifest:
    """Move the scored images into training, unless the source declares them as its test split."""
    entries = [
        entry._replace(split="reserve" if entry.source_split == "test" else "train")
        if entry.split in ("val", "test", "reserve")
        else entry
        for entry in manifest.entries
    ]
    return replace(manifest, entries=entries, no_test_reason=reason)


def _exclude_seen(manifest: Manifest, seen: dict[str, str], source: Path) -> Manifest:
    entries = [
        entry._replace(split=seen.get(entry.path, entry.split))
        if entry.split == "test" or (entry.split == "val" and seen.get(entry.path) != "validated")
        else entry
        for entry in manifest.entries
    ]
    manifest = replace(manifest, entries=entries)
    if seen and not manifest.select("test") and not manifest.no_test_reason:
        raise ManiptError(
            f"the model was trained on every image in {source} that could be scored, or on a "
            "related one; add new images"
        )
    return manifest


def _create_run_data(
    cfg: CfgNode,
    training: bool,
    images: SourceImages,
    manifest: Manifest,
    inherited: Provenance,
    resized: ResizedImageCache | None,
) -> RunData:
    method_class = get_method_and_settings(cfg)[0]
    all_splits = manifest.to_splits(images.root)
    splits = _sample_splits(all_splits, cfg)
    groups = {entry.path: entry.group for entry in manifest.entries}
    # A sample's validation images come from the rest of the training split.
    sampled_groups = {groups[item.path] for item in splits.train}
    splits = replace(splits, val=[i for i in splits.val if groups[i.path] not in sampled_groups])
    refit = _select_refit_items(cfg, manifest, splits) if training else []

    trained = {item.path for item in refit or splits.train} if method_class.learns else set()
    trained_groups = {groups[path] for path in trained}
    rows = [row for row, example in enumerate(images.examples) if example.path in trained]
    provenance = inherited + Provenance(
        images.signatures[rows],
        [images.examples[row] for row in rows],
        related=[
            e.digest
            for e in manifest.entries
            if e.group in trained_groups and e.path not in trained
        ],
    )
    if method_class.takes_steps or issubclass(method_class, Probe):  # The head has class weights.
        splits = replace(splits, train=_balance_classes(splits.train))
    # A search on only some of the classes would favour the common ones.
    validates = len({item.label for item in splits.val}) == len(splits.classnames)
    return RunData(splits, validates, manifest, provenance, resized, refit)


def _select_refit_items(cfg: CfgNode, manifest: Manifest, splits: Splits) -> list[Item]:
    """Return the training images and others outside the source's test split, if that adds any."""
    shots = cfg.DATASET.REFIT_SHOTS
    if not (shots and cfg.MODEL.KERNEL_HEAD):
        return []
    labels = {name: label for label, name in enumerate(splits.tag_sets or splits.classnames)}
    items = set(splits.train)
    counts = Counter(item.label for item in splits.train)
    unscored_splits = "reserve", "trained", "related", "validated"
    for entry in manifest.select("train", "val", "test", *unscored_splits):
        name = manifest.get_label_name(entry)
        if entry.source_split != "test" and name in labels:
            item = Item(entry.path, labels[name])
            if item not in items and (shots < 0 or counts[item.label] < shots):
                items.add(item)
                counts[item.label] += 1
    return sorted(items) if len(items) > len(splits.train) else []


def _balance_classes(items: list[Item]) -> list[Item]:
    """Repeat the images of rare classes, so that each class has about as many as the largest."""
    counts = Counter(item.label for item in items)
    largest = max(counts.values(), default=0)
    return [item for item in items for _ in range(round(largest / counts[item.label]))]
