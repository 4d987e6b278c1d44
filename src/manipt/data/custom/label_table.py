"""Lists the images of a label table."""

import re
from pathlib import Path

from manipt.data.exports import read_json_table
from manipt.data.tables import Row, Table, normalize_column_name, quote_cell, read_rows
from manipt.utils.console import warn_python_caller
from manipt.utils.errors import ManiptError
from manipt.utils.names import normalize_class_name

from . import columns, tag_table
from .listing import Example, Layout, Listing, parse_label, parse_split_name
from .table_images import ImageFinder

PATH_NAMES = re.compile(
    r"(rel|relative|full)?((image|img|photo|picture|file|f)+(path|name|id|url)?|path)s?"
)
PROBABILITY_NAMES = re.compile(
    "(label|class|model|top|max)?(proba?|probability|conf|confidence)(score)?"
)
PREDICTION_NAMES = re.compile("pred(ict|label|class|s?$)|pseudo(label|class)|y(pred|hat)")
SAMPLE_ROWS = 20  # the rows that show whether a column names files


def load_table(file: Path, layout: Layout, needs_labels: bool = True) -> Table:
    """Read the header and the rows of a table in any supported format.

    Args:
        file: The table.
        layout: The columns that the user has named.
        needs_labels: Whether the table must have a label column besides that of the paths.
    """
    if file.suffix.lower() == ".json":
        return read_json_table(file)
    key_columns = {
        layout.path_column or "path": normalize_column_name(layout.path_column)
        or PATH_NAMES.pattern
    }
    if needs_labels:
        key_columns[layout.label_column or "label"] = (
            normalize_column_name(layout.label_column)
            or f"{columns.LABEL_NAMES.pattern}|{tag_table.TAG_NAMES.pattern}"
        )
    return read_rows(file, key_columns)


def read_table(file: Path, layout: Layout | None = None, split: str = "train") -> Listing:
    """List the images of a label table, with paths relative to its directory.

    Args:
        file: The table.
        layout: The columns and the image directory that the user has named.
        split: The split of all rows if neither a column nor the paths give one.

    Raises:
        ManiptError: A column is ambiguous, a row is invalid, or none of the files exists.
    """
    layout = layout or Layout()
    table = load_table(file, layout)
    finder = ImageFinder(table, layout.images)
    path_column = _find_path_column(table, finder, layout.path_column)
    header = table.header[path_column]
    if not PATH_NAMES.fullmatch(normalize_column_name(header)) and finder.exists(header):
        raise ManiptError(
            f"{file} needs a header row above {quote_cell(header)}, such as path,label"
        )
    flags = {
        "label": layout.label_column,
        "split": layout.split_column,
        "group": layout.group_column,
    }
    explicit = {
        role: table.find_column(name, f"--{role}-column")
        for role, name in flags.items()
        if name and (not layout.tags if role == "label" else name.lower() != "none")
    }
    free_columns = [
        c for c in range(len(table.header)) if c not in (path_column, *explicit.values())
    ]
    has_tags = layout.tags or tag_table.declares_tags(table, free_columns, explicit.get("label"))
    if has_tags and flags["label"]:
        label_columns = tag_table.find_explicit_columns(table, flags["label"])
    elif has_tags:
        label_columns = tag_table.find_tag_columns(table, free_columns, not flags["split"])
    elif flags["label"]:
        label_columns = [explicit["label"]]
    else:
        label_columns = columns.find_label_columns(table, free_columns)
    free_columns = [column for column in free_columns if column not in label_columns]
    predicted = _has_predicted_labels(table, label_columns[0])
    if predicted and not has_tags and "rank" in table.header:  # as `predict --top-k` writes it
        rank = table.header.index("rank")
        table.rows[:] = [row for row in table.rows if row.cells[rank] in ("1", "")]
    if has_tags:
        labels = tag_table.read_tag_sets(table, label_columns, path_column)
    else:
        labels = columns.read_labels(table, label_columns)
    if predicted and not has_tags:  # `predict --reject-unknown` writes this label
        labels = [None if label == "unknown" else label for label in labels]
    split_column, group_column = explicit.get("split"), explicit.get("group")
    if not flags["split"]:
        split_column = columns.find_split_column(table, free_columns, labels)
    if not flags["group"]:
        group_column = columns.find_group_column(table, free_columns, labels)

    blank = [""] * len(labels)
    hints = blank if split_column is None else table.get_values(split_column)
    paths = finder.find_paths(path_column, labels, hints)
    if has_tags:
        labels = tag_table.merge_tag_sets(paths, labels)
    splits = [split] * len(paths)
    notes = [
        f"Paths are in {table.format_names([path_column])}, "
        f"{'tags' if has_tags else 'labels'} in {table.format_names(label_columns)}"
    ]
    if predicted:
        notes.append(
            "The labels are a model's predictions, so a class that it never predicted is absent; "
            "once they are checked, delete the column of probabilities to have them scored"
        )
    if split_column is not None:
        splits = columns.read_splits(table, split_column, labels, "split" in explicit)
        notes.append(f"Split by the column {table.format_names([split_column])}")
    elif not flags["split"] and (path_splits := _find_splits_in_paths(paths, labels)):
        splits = path_splits
        notes.append("Split by the directories in the paths")
    if group_column is not None:
        notes.append(
            f"Images with one value in {table.format_names([group_column])} are a group, which is "
            "never divided to hold images out; --group-column none ignores the column"
        )
        if "group" not in explicit:
            warn_python_caller(notes[-1])
    groups = blank if group_column is None else table.get_values(group_column)

    examples: dict[str, Example] = {}
    missing = []
    for row, path, label, row_split, group in zip(
        table.rows, paths, labels, splits, groups, strict=True
    ):
        if not path:
            missing.append(_describe_missing_file(table, row, path_column))
            continue
        example = Example(path, label, row_split, _parse_group(group))
        if examples.setdefault(path, example) != example:
            problem = "split or group; correct it"
            if not has_tags:
                problem = (
                    "label, split or group; an image cannot have several labels, so keep one row, "
                    f"or {columns.TAGS_ADVICE}"
                )
            raise ManiptError(
                f"{table.format_location(row)} lists {path} again, with another {problem}"
            )
    return Listing(list(examples.values()), file.parent, missing, [], predicted, notes, has_tags)


def read_path_table(file: Path, layout: Layout) -> Listing:
    """List the images of a table as unlabelled. Only its paths and groups are read.

    Args:
        file: The table.
        layout: The path and group columns and the images' directory, if the user has named them.

    Raises:
        ManiptError: A column is missing or ambiguous, or none of the files exists.
    """
    table = load_table(file, layout, needs_labels=False)
    finder = ImageFinder(table, layout.images)
    path_column = _find_path_column(table, finder, layout.path_column)
    blank = [""] * len(table.rows)
    labels: list[str | None] = [None] * len(table.rows)
    group_column = None
    if not layout.group_column:
        free_columns = [column for column in range(len(table.header)) if column != path_column]
        group_column = columns.find_group_column(table, free_columns, labels)
    elif layout.group_column.lower() != "none":
        group_column = table.find_column(layout.group_column, "--group-column")
    groups = blank if group_column is None else table.get_values(group_column)
    paths = finder.find_paths(path_column, labels, blank)
    examples, missing = [], []
    for row, path, group in zip(table.rows, paths, groups, strict=True):
        if path:
            examples.append(Example(path, None, "train", _parse_group(group)))
        else:
            missing.append(_describe_missing_file(table, row, path_column))
    return Listing(examples, file.parent, missing)


def _parse_group(cell: str) -> str:
    return normalize_class_name(parse_label(cell) or "")


def _describe_missing_file(table: Table, row: Row, column: int) -> str:
    return f"{table.format_location(row)}: {quote_cell(row.cells[column])} does not exist"


def _has_predicted_labels(table: Table, column: int) -> bool:
    """Return whether `column` contains predictions, by its name or by a probability column."""
    keys = list(map(normalize_column_name, table.header))
    if PREDICTION_NAMES.match(keys[column]):
        return True
    # A probability refers to this column, unless the table has a separate prediction column.
    has_prediction = any(re.match("y?pred", key) for key in keys)
    is_true_label = re.match("y?true", keys[column])
    return bool(table.match_columns(PROBABILITY_NAMES)) and not (has_prediction or is_true_label)


def _find_path_column(table: Table, finder: ImageFinder, name: str) -> int:
    if name:
        return table.find_column(name, "--path-column")

    def filter_existing(indices: list[int]) -> list[int]:
        return [c for c in indices if any(map(finder.exists, table.get_values(c)[:SAMPLE_ROWS]))]

    named = columns.prefer_name(table, table.match_columns(PATH_NAMES), "path")
    if len(named) == 1 and normalize_column_name(table.header[named[0]]) == "path":
        return named[0]
    labels = table.match_columns(columns.LABEL_NAMES)
    others = [column for column in range(len(table.header)) if column not in labels]
    candidates = filter_existing(named) or filter_existing(others) or named[:1]
    if not candidates:
        raise ManiptError(
            f"no column of {table.file} ({table.format_names()}) names images in "
            f"{finder.directory}; give their directory with --images, or the column with "
            "--path-column"
        )
    # An id or a file name beside the path of the same file is not an alternative.
    cells = {c: "/" + table.rows[0].cells[c].replace("\\", "/") for c in candidates}
    longest = max(candidates, key=lambda column: len(cells[column]))
    paths = (cells[longest], cells[longest].rpartition(".")[0])
    others = [c for c in candidates if not any(path.endswith(cells[c]) for path in paths)]
    return columns.choose_column(table, [longest, *others], "path")


def _find_splits_in_paths(paths: list[str], labels: columns.Labels) -> list[str]:
    """Return each row's split if the images are in `train` and `test` directories, or else []."""
    directories = [path.split("/")[:-1] for path in paths]
    classes = {normalize_class_name(label) for label in set(labels) if label}
    names = {name for row in directories for name in row}
    named_splits = {
        name: parse_split_name(name) for name in names if normalize_class_name(name) not in classes
    }
    splits = [next(filter(None, map(named_splits.get, reversed(row))), None) for row in directories]
    if "train" not in splits or not {"val", "test"} & set(splits):
        return []
    return [split or "train" for split in splits]
