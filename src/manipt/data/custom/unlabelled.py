"""Lists unlabelled images, and selects those that reveal nothing about the held-out images."""

from collections.abc import Sequence, Set
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from manipt.data.exports import extract_parquet, find_image_column
from manipt.data.image_files import is_image_file, list_files
from manipt.utils.console import get_logger
from manipt.utils.errors import ManiptError, abbreviate_list

from .duplicates import find_duplicates
from .groups import generate_keys, link_equal_keys
from .images import SourceImages
from .label_table import read_path_table
from .listing import Example, Layout, Listing
from .neighbours import find_components, normalize
from .sources import extract_if_zipped, reject_unsupported_file
from .splitting import FeatureExtractor, group_images

logger = get_logger(__name__)

UNLABELLED_SPLIT = "unlabelled"
CHUNK_SIZE = 1024


def read_unlabelled_source(source: Path, layout: Layout) -> Listing:
    """List every image of a source as unlabelled, whatever classes and splits it may have.

    Args:
        source: A directory, a table of paths, a zip file or a parquet file.
        layout: The path and group columns of a table.

    Raises:
        ManiptError: If the source is invalid or has no image.
    """
    if not source.exists():
        raise ManiptError(f"{source} does not exist; give a directory of images, or a table")
    suffix = source.suffix.lower()
    if source.is_dir() or suffix == ".zip":
        root = extract_if_zipped(source)
        shards = [root / path for path in list_files(root) if path.lower().endswith(".parquet")]
    else:
        root, shards = source, [source] if suffix == ".parquet" else []
    column = find_image_column(shards[0], "") if shards else None
    if column:
        root = extract_parquet(source, shards, column)
    if root.is_dir():
        paths = [path for path in list_files(root) if is_image_file(root, path)]
        listing = Listing([Example(path, None, "train") for path in paths], root)
    else:
        reject_unsupported_file(source)
        listing = read_path_table(source, layout)
    if not listing.examples:
        raise ManiptError(f"{source} has no image to use as unlabelled")
    return listing


def select_unlabelled_images(
    sources: Sequence[SourceImages],
    trained: Set[str],
    held_out: Set[str],
    find_related: bool = True,
    extract_features: FeatureExtractor | None = None,
) -> SourceImages:
    """Select the distinct unlabelled images that are unrelated to every held-out image.

    Args:
        sources: The labelled source, and then any others. Only the first may have labels.
        trained: The paths of its labelled training images, whose duplicates add nothing.
        held_out: The paths of its scored images, with those of their groups.
        find_related: Whether names and similarity relate images, besides the group column.
        extract_features: Supplies the features that are compared in addition to the thumbnails.

    Returns:
        The selected images, with absolute paths. If similarity was checked, each has the class of
        its nearest labelled image as its name.
    """
    first = sources[0]
    rows = [
        (first, index)
        for paths in (held_out, trained - held_out)
        for index, example in enumerate(first.examples)
        if example.path in paths
    ]
    labelled_count = len(rows)
    rows += [
        (source, index)
        for source in sources
        for index, example in enumerate(source.examples)
        if example.name is None and example.split != "test"
    ]
    examples = [
        source.examples[i]._replace(
            path=(source.root / source.examples[i].path).absolute().as_posix()
        )
        for source, i in rows
    ]
    signatures = np.array([source.signatures[i] for source, i in rows], first.signatures.dtype)
    images = SourceImages(Path(), examples, signatures, find_duplicates(signatures), [], [])
    candidates = range(labelled_count, len(rows))
    indices = [index for index in candidates if images.originals[index] == index]
    excluded = {"duplicates": sorted(set(candidates) - set(indices))}
    if held_out and indices:
        images, groups = _group_with_labelled(images, find_related, extract_features)
        held_out_groups = set(groups[: len(held_out)])
        excluded["related to a held-out image"] = [
            i for i in indices if groups[i] in held_out_groups
        ]
        indices = [index for index in indices if groups[index] not in held_out_groups]
    for reason, excluded_indices in excluded.items():
        if excluded_indices:
            paths = abbreviate_list([examples[index].path for index in excluded_indices])
            logger.info(
                f"Unlabelled images left out as {reason}: {len(excluded_indices):,} ({paths})"
            )
    # In the order of their content, so that file names change no result.
    indices.sort(key=images.digests.__getitem__)
    selected = [images.examples[index] for index in indices]
    return SourceImages(Path(), selected, signatures[indices], list(range(len(indices))), [], [])


def _group_with_labelled(
    images: SourceImages, find_related: bool, extract_features: FeatureExtractor | None
) -> tuple[SourceImages, list[int]]:
    """Return the images with a class each, and their groups.

    Similarity relates only images of one class, so each unlabelled image takes that of its nearest
    labelled image.
    """
    examples = [
        example if example.name else example._replace(name="", split=UNLABELLED_SPLIT)
        for example in images.examples
    ]
    named = replace(images, examples=examples)
    indices = named.distinct
    features = extract_features(named) if extract_features and find_related else None
    if find_related:
        thumbnails = images.signatures["brightness"][indices]
        vectors = features
        if vectors is None:
            vectors = normalize(thumbnails - thumbnails.mean((1, 2), keepdims=True))
        names = [examples[index].name for index in indices if examples[index].name]
        for start in range(len(names), len(indices), CHUNK_SIZE):
            nearest = (vectors[start : start + CHUNK_SIZE] @ vectors[: len(names)].T).argmax(1)
            for index, row in zip(indices[start : start + CHUNK_SIZE], nearest, strict=True):
                examples[index] = examples[index]._replace(name=names[row])
    groups = group_images(named, find_related, lambda _: features)
    keys = [(index, ("group", groups[original])) for index, original in enumerate(images.originals)]
    # A file name relates images across directories and classes here.
    flattened = [e._replace(path=PurePosixPath(e.path).name, name=None) for e in examples]
    all_keys = [*keys, *generate_keys(flattened, find_related)]
    components = find_components(len(examples), link_equal_keys(all_keys)).tolist()
    return replace(images, examples=[e._replace(name=e.name or None) for e in examples]), components
