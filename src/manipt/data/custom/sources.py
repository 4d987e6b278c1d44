"""Lists a user's images, from a directory, a label table, a zip file or parquet files."""

from collections import Counter
from dataclasses import replace
from itertools import islice
from pathlib import Path, PurePosixPath

from manipt.data.archives import extract_zip
from manipt.data.exports import EXPORT_ADVICE, extract_parquet, find_image_column
from manipt.data.image_files import IMAGE_SUFFIXES, is_image_file, list_files
from manipt.data.tables import TABLE_SUFFIXES
from manipt.utils.console import get_logger, warn_python_caller
from manipt.utils.errors import ManiptError, abbreviate_list, format_one_line
from manipt.utils.names import normalize_class_name

from .class_directories import read_file_names, read_tree
from .columns import LABEL_NAMES
from .label_table import load_table, read_table
from .listing import Example, Layout, Listing, find_split_in_path, parse_label
from .tag_sets import join_tags, split_tags

logger = get_logger(__name__)

__all__ = ["Example", "Layout", "Listing", "list_class_names", "read_source"]

METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "_classes.csv")
UNSUPPORTED_FILES = {
    (".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar"): (
        "is an archive other than zip; unpack it, and give the directory or the table"
    ),
    (".numbers", ".feather", ".arrow"): "is not a supported table; save it as CSV",
    (".xml",): f"is an XML file, as CVAT and Pascal VOC write them; {EXPORT_ADVICE}",
    IMAGE_SUFFIXES: "is one image; give a directory of class directories, or a table",
}


def read_source(
    source: Path,
    layout: Layout | None = None,
    training: bool = True,
    *,
    allow_tags: bool = False,
    allow_one_class: bool = False,
    uses_unlabelled: bool = False,
) -> Listing:
    """List the images of a source, and log how it was read. No image is decoded.

    Args:
        source: A directory, a label table, a zip file or a parquet file.
        layout: The user's options for reading the source.
        training: Whether the source must have training images of two or more classes.
        allow_tags: Whether the caller accepts several tags per image.
        allow_one_class: Whether one class suffices, which a directory without subdirectories is.
        uses_unlabelled: Whether the caller handles the unlabelled images outside the test split.

    Returns:
        The images sorted by path, with one spelling of each class.

    Raises:
        ManiptError: The source is invalid, or can be read in more than one way.
    """
    layout, suffix = layout or Layout(), source.suffix.lower()
    if not source.exists():
        raise ManiptError(f"{source} does not exist; give a directory of images, or a table")
    if source.is_dir() or suffix == ".zip":
        listing = _read_directory(extract_if_zipped(source), layout, training, allow_one_class)
    elif training and (layout.class_level or layout.class_from_name):
        raise ManiptError(
            f"{source} is a table; --class-level and --class-from-name need a directory"
        )
    elif suffix == ".parquet" and (column := find_image_column(source, layout.path_column)):
        listing = _read_shards(source, [source], column, layout)
    else:
        reject_unsupported_file(source)
        listing = read_table(source, layout)
    if listing.has_tags and not allow_tags:
        raise ManiptError(
            f"{source} has several tags per image, which only `fit` with its default trainer, and "
            "`evaluate` on such a run, can use"
        )
    for note in listing.notes:
        logger.info(note)
    unlabelled = [
        example.path
        for example in listing.examples
        if example.name is None and (example.split == "test" or not uses_unlabelled)
    ]
    for description, paths in (("unlabelled images", unlabelled), ("other files", listing.skipped)):
        if paths:
            warn_python_caller(
                f"{source} has {description}, which are not used: {abbreviate_list(paths)}"
            )
    return replace(listing, examples=_normalize_classes(source, listing, training, allow_one_class))


def list_class_names(examples: list[Example], has_tags: bool = False) -> list[str]:
    """Return the sorted names of the classes of `examples`, or with `has_tags` of their tags."""
    names = {example.name for example in examples if example.name is not None}
    return sorted({tag for name in names for tag in split_tags(name)} if has_tags else names)


def reject_unsupported_file(source: Path) -> None:
    """Raise a ManiptError with advice if the suffix of `source` is in UNSUPPORTED_FILES."""
    for suffixes, problem in UNSUPPORTED_FILES.items():
        if source.suffix.lower() in suffixes:
            raise ManiptError(f"{source} {problem}")


def extract_if_zipped(source: Path) -> Path:
    """Return the extracted directory if `source` is a zip file or holds only one, else `source`."""
    files = (
        [source / path for path in islice(list_files(source), 2)] if source.is_dir() else [source]
    )
    return extract_zip(files[0]) if [file.suffix.lower() for file in files] == [".zip"] else source


def _read_directory(root: Path, layout: Layout, training: bool, allow_one_class: bool) -> Listing:
    images: list[str] = []
    others: list[str] = []
    for path in list_files(root):
        (images if is_image_file(root, path) else others).append(path)
    shards = [root / path for path in others if path.lower().endswith(".parquet")]
    if shards and not images and (column := find_image_column(shards[0], layout.path_column)):
        return _read_shards(root, shards, column, layout)

    has_table_flags = replace(layout, class_level=0, class_from_name=False) != Layout()
    has_tree_flags = bool(layout.class_level or layout.class_from_name)
    metadata = [path for path in others if path.rpartition("/")[2] in METADATA_FILES]
    # A metadata file beside class directories may have only captions.
    if metadata and not has_tree_flags:
        is_flat = {path.rpartition("/")[0] for path in images} <= {
            path.rpartition("/")[0] for path in metadata
        }
        if (
            is_flat
            or has_table_flags
            or load_table(root / metadata[0], layout).match_columns(LABEL_NAMES)
        ):
            return _read_tables(root, metadata, layout, images, others)
    tables = [path for path in others if path.lower().endswith((*TABLE_SUFFIXES, ".json", ".xml"))]
    try:
        # An evaluation inherits the layout of its run, whose source may be a table.
        if training and has_table_flags:
            raise ManiptError(f"{root} is a directory; the column flags and --images need a table")
        if layout.class_from_name:
            return Listing(read_file_names(images), root, skipped=others)
        if allow_one_class and not (tables or layout.class_level) and _is_one_class(images):
            name = parse_label(root.resolve().name)
            return Listing([Example(path, name, "train") for path in images], root, skipped=others)
        examples = read_tree(root, images, layout.class_level)
        if (
            tables
            and len(list_class_names(examples)) < 2
            and (training or not list_class_names(examples))
        ):
            raise ManiptError(f"{root} has fewer than two class directories")
        notes = [
            f"The classes are the directories; to use {abbreviate_list(tables)}, give that file"
        ]
        return Listing(examples, root, skipped=others, notes=notes if tables else [])
    except ManiptError as error:
        if has_tree_flags or not tables:
            raise
        advice = f"if the labels are in {abbreviate_list(tables)}, give that file"
        if any(path.lower().endswith((".xml", ".coco.json")) for path in tables):
            advice = f"COCO and XML annotations are not read, so {EXPORT_ADVICE}"
        elif len(tables) == 1:
            try:
                return _read_tables(root, tables, layout, images, others)
            except ManiptError as table_error:
                advice = f"nor can its table be used: {table_error}"
        raise ManiptError(f"{error}; {advice}") from None


def _is_one_class(images: list[str]) -> bool:
    """Return whether `images` are in one directory, and their names suggest no classes."""
    if not images or any("/" in path for path in images):
        return False
    return not 2 <= len(list_class_names(read_file_names(images))) <= len(images) / 2


def _read_shards(source: Path, shards: list[Path], column: str, layout: Layout) -> Listing:
    root = extract_parquet(source, shards, column)
    tables = [path for path in list_files(root) if path.endswith("metadata.jsonl")]
    return _read_tables(root, tables, replace(layout, path_column="file_name", images=""), [], [])


def _read_tables(
    root: Path, tables: list[str], layout: Layout, images: list[str], others: list[str]
) -> Listing:
    """Concatenate the tables of a directory. Those of `images` that have no row are unlabelled."""
    examples: dict[str, Example] = {}
    listings = [read_table(root / table, layout, find_split_in_path(table)) for table in tables]
    if len({listing.has_tags for listing in listings}) > 1:
        return _read_tables(root, tables, replace(layout, tags=True), images, others)
    for table, listing in zip(tables, listings, strict=True):
        for example in listing.examples:
            path = (PurePosixPath(table).parent / example.path).as_posix()
            if examples.setdefault(path, example._replace(path=path))[1:] != example[1:]:
                raise ManiptError(f"{root / table} gives {path} a second label; keep one row")
    for path in images:
        if path not in examples:
            examples[path] = Example(path, None, find_split_in_path(path))
    notes = [f"The labels are in {abbreviate_list(tables)}"]
    return Listing(
        list(examples.values()),
        root,
        missing=[row for listing in listings for row in listing.missing],
        skipped=sorted(set(others) - set(tables) - examples.keys()),
        predicted=any(listing.predicted for listing in listings),
        notes=notes + list(dict.fromkeys(note for listing in listings for note in listing.notes)),
        has_tags=any(listing.has_tags for listing in listings),
    )


def _normalize_classes(
    source: Path, listing: Listing, training: bool, allow_one_class: bool
) -> list[Example]:
    """Validate the classes, and spell each as the training images do."""
    examples, has_tags = listing.examples, listing.has_tags
    all_names = list_class_names(examples, has_tags)
    for name in all_names:
        if any("\ud800" <= letter <= "\udfff" for letter in name):
            raise ManiptError(f"the class name {name!a} in {source} is not UTF-8; rename it")
    names = list_class_names(
        [example for example in examples if example.split == "train"], has_tags
    )
    if training and all_names and not names:
        raise ManiptError(f"{source} has no training split; name one of its splits train")
    counts = Counter(map(normalize_class_name, names))
    similar = [
        format_one_line(repr(name)) for name in names if counts[normalize_class_name(name)] > 1
    ]
    if similar:
        raise ManiptError(
            f"CLIP cannot tell {abbreviate_list(similar)} apart; spell each class one way"
        )
    spellings = {normalize_class_name(name): name for name in all_names + names}
    untrained = [format_one_line(name) for key, name in spellings.items() if key not in counts]
    min_class_count = 1 if allow_one_class and not has_tags else 2
    if not spellings or (training and len(counts) < min_class_count):
        content = (
            f"only the class {format_one_line(repr(names[0]))}" if names else "no labelled images"
        )
        raise ManiptError(
            f"{source} has {content}; it needs two or more classes, from directories, a table, "
            "or file names with --class-from-name"
        )
    if training and untrained:
        advice = (
            ", or give `fit` only the training split and `evaluate` the rest"
            if len(names) == 1
            else ""
        )
        raise ManiptError(
            f"{source} has no training images of {abbreviate_list(untrained)}; add some{advice}"
        )
    renamed = {name: spellings[normalize_class_name(name)] for name in all_names}
    if has_tags:
        renamed = {
            name: join_tags(renamed[tag] for tag in split_tags(name))
            for name in list_class_names(examples)
        }
    examples = [
        example._replace(name=example.name and renamed[example.name]) for example in examples
    ]
    return sorted(examples, key=lambda example: example.path)
