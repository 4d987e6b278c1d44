"""Adds the unlabelled images that a run's kernel head learns from to the run's data."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from manipt.config import CfgNode
from manipt.data import Item, Splits
from manipt.data.custom.images import read_images
from manipt.data.custom.signatures import ResizedImageCache
from manipt.data.custom.splitting import FeatureExtractor
from manipt.data.custom.unlabelled import read_unlabelled_source, select_unlabelled_images
from manipt.method.head import validate_head_size
from manipt.method.unlabelled_head import get_min_unlabelled_count
from manipt.utils.console import get_logger, warn_python_caller
from manipt.utils.errors import ManiptError, abbreviate_list
from manipt.utils.names import match_class_names

from .build import validate_candidate_names
from .data import RunData, get_layout
from .provenance import Provenance
from .settings import get_method_and_settings

logger = get_logger(__name__)

NO_UNLABELLED = "none"  # The value of DATASET.UNLABELLED that turns unlabelled images off.


def load_unlabelled_data(
    cfg: CfgNode, classnames: Sequence[str], resized: ResizedImageCache | None
) -> RunData:
    """Read DATASET.ROOT as unlabelled, for a run that has only the names of its classes.

    Args:
        cfg: The run's settings.
        classnames: The classes.
        resized: Receives the decoded images at the model's size.

    Raises:
        ManiptError: If the names or the source are invalid, or it has a directory per class.
    """
    names = validate_candidate_names(classnames)
    source = Path(cfg.DATASET.ROOT).expanduser()
    listing = read_unlabelled_source(source, get_layout(cfg))
    directories = sorted({PurePosixPath(e.path).parent.name for e in listing.examples})
    indices = match_class_names(directories, names)
    class_directories = [d for d, i in zip(directories, indices, strict=True) if i is not None]
    if len(class_directories) > 1:
        raise ManiptError(
            f"{source} has the class directories {abbreviate_list(class_directories)}, whose "
            "labels --classes would ignore; leave out --classes"
        )
    images = read_images(listing, resized, cfg.DATASET.SKIP_INVALID)
    manifest = replace(images.create_manifest({}, {}), no_test_reason="no image has a label")
    for line in manifest.describe():
        logger.info(line)
    splits = Splits(images.root, names, [], [], [], is_custom=True, digests={})
    return RunData(splits, False, manifest, Provenance(), resized, source_images=images)


def validate_unlabelled_settings(cfg: CfgNode) -> None:
    """Check, before any image is read, that the method can use what `cfg` asks for.

    Raises:
        ManiptError: If unlabelled images need another method, or their source does not exist.
    """
    source = cfg.DATASET.UNLABELLED
    if cfg.DATASET.NUM_SHOTS == 0 and (
        get_method_and_settings(cfg)[0].__name__ != "KernelHead" or source == NO_UNLABELLED
    ):
        raise ManiptError(
            "without labelled images, only the default trainer can learn, and it needs unlabelled "
            "ones; leave out --trainer, --epochs and --unlabelled none"
        )
    if cfg.DATASET.NUM_SHOTS == 0 and cfg.MODEL.INIT_WEIGHTS:
        raise ManiptError("without labelled images, MODEL.INIT_WEIGHTS has no effect; drop it")
    if source in ("", NO_UNLABELLED):
        return
    if not cfg.MODEL.KERNEL_HEAD:
        raise ManiptError("only the kernel head learns from --unlabelled images; add --head")
    if not Path(source).expanduser().exists():
        raise ManiptError(f"--unlabelled {source} does not exist; give a directory of images")


def add_unlabelled_images(
    cfg: CfgNode, data: RunData, extract_features: FeatureExtractor | None = None
) -> RunData:
    """Return `data` with the unlabelled images of its source and of DATASET.UNLABELLED.

    With DATASET.NUM_SHOTS 0, the training images are removed, so labels serve only for scoring.

    Args:
        cfg: The run's settings.
        data: The data of a run on a user's images.
        extract_features: Supplies encoder features for finding related images.

    Raises:
        ManiptError: If an image is invalid, or images that were asked for cannot be used.
    """
    images, manifest, splits = data.source_images, data.manifest, data.splits
    source = cfg.DATASET.UNLABELLED
    if manifest is None or source == NO_UNLABELLED:
        return data
    uses_labels = cfg.DATASET.NUM_SHOTS != 0
    is_required = bool(source) or not uses_labels
    if images is None and is_required:
        raise ManiptError("a run of an earlier release has no unlabelled images; add --overwrite")
    if images is None or not (
        is_required or any(e.name is None and e.split != "test" for e in images.examples)
    ):
        return data
    if splits.tag_sets or splits.is_one_class or not cfg.MODEL.KERNEL_HEAD:
        _report_unused("only a kernel head for two or more classes learns from them", is_required)
        return data
    if not uses_labels:
        splits = replace(splits, train=[])
        data = replace(data, splits=splits, refit=(), provenance=Provenance())

    sources = [images]
    if source:
        layout = replace(get_layout(cfg), images="")  # DATASET.IMAGES belongs to DATASET.ROOT.
        listing = read_unlabelled_source(Path(source).expanduser(), layout)
        sources.append(read_images(listing, data.resized, cfg.DATASET.SKIP_INVALID))
        for message in sources[-1].invalid:
            logger.info(f"Skipped as invalid: {message}")
        manifest = replace(manifest, invalid=[*manifest.invalid, *sources[-1].invalid])
    scored_groups = {entry.group for entry in manifest.select("test", "val")}
    held_out = {entry.path for entry in manifest.entries if entry.group in scored_groups}
    trained = {item.path for item in data.refit or splits.train}
    selected = select_unlabelled_images(
        sources, trained, held_out, cfg.DATASET.FIND_GROUPS, extract_features
    )
    paths = [example.path for example in selected.examples]
    min_count = get_min_unlabelled_count(len(trained), len(splits.classnames))
    if len(paths) < min_count:
        _report_unused(
            f"{len(splits.classnames):,} classes and {len(trained):,} labelled images need at "
            f"least {min_count:,} distinct unlabelled ones that are unrelated to the held-out "
            f"images, but there are {len(paths):,}",
            not uses_labels,
        )
        return replace(data, manifest=manifest)
    validate_head_size(len(trained) + len(paths), len(splits.classnames))
    logger.info(f"Learning from {len(paths):,} unlabelled images")
    digests = {**(splits.digests or {}), **dict(zip(paths, selected.digests, strict=True))}
    provenance = data.provenance or Provenance()
    return replace(
        data,
        splits=replace(splits, digests=digests),
        manifest=replace(manifest, unlabelled=paths),
        provenance=provenance + Provenance(selected.signatures, selected.examples),
        unlabelled=[Item(path, -1) for path in paths],
    )


def _report_unused(reason: str, is_error: bool) -> None:
    if is_error:
        raise ManiptError(f"cannot learn from unlabelled images: {reason}")
    message = f"The unlabelled images are not used: {reason}"
    logger.info(message)
    warn_python_caller(message)
