"""Reads several tags per image from a table: lists in cells, repeated rows or Boolean columns."""

import re
from collections import Counter, defaultdict

from manipt.data.tables import Row, Table, normalize_column_name, quote_cell
from manipt.utils.errors import ManiptError, abbreviate_list
from manipt.utils.names import normalize_class_name

from . import columns
from .columns import FALSE, TRUE, Labels
from .listing import clean_name, parse_label
from .tag_sets import NO_TAGS, join_tags, split_tags

TAG_NAMES = re.compile("(image)?(tag|keyword)s?")
NUMBERED_NAMES = re.compile(r"(label|class|tag|category|keyword)\d+")
NEGATIVE = re.compile(r"-1(\.0)?")
# The first of these that occurs in a column is its separator.
SEPARATORS = ("\n", ";", "|", ",")
# These also occur in names, so they separate only if nothing else gives an image two tags.
WEAK_SEPARATORS = (r"[/+&]", r"\s")
MIN_LIST_FRACTION = 0.1  # With fewer lists, they may be mistakes in a table of classes.


def declares_tags(table: Table, free_columns: list[int], label_column: int | None) -> bool:
    """Return whether a table has tags beyond doubt, so that it needs no `--tags`.

    That requires several tags in MIN_LIST_FRACTION of the rows, and one of these: bracketed lists,
    punctuation in a column named "tags", or Roboflow's `_classes.csv`.

    Args:
        table: The table.
        free_columns: The columns that have no other role.
        label_column: The column that the user has named, if any.

    Raises:
        ManiptError: If another column may hold the classes, and the user has named neither.
    """
    if label_column is None and table.file.name == "_classes.csv":
        counts = [len(columns.list_true_columns(table, row, free_columns)) for row in table.rows]
        return sum(count > 1 for count in counts) >= MIN_LIST_FRACTION * len(counts)
    candidates = (
        _list_named_columns(table, free_columns) if label_column is None else [label_column]
    )
    if len(candidates) != 1:
        return False
    is_named_tags = candidates[0] in table.match_columns(TAG_NAMES)
    cells = Counter(filter(None, table.get_values(candidates[0])))
    list_count = sum(
        count
        for cell, count in cells.items()
        if (is_named_tags and any(separator in cell for separator in SEPARATORS))
        or len(columns.parse_list(cell) or ()) > 1
    )
    has_lists = list_count >= max(2, MIN_LIST_FRACTION * cells.total())
    if has_lists and is_named_tags and label_column is None:
        class_columns = [
            column
            for column in columns.list_class_candidates(table, free_columns)
            if column not in candidates
            and not all(map(columns.NUMBER.fullmatch, filter(None, table.get_values(column))))
        ]
        if class_columns:
            raise ManiptError(
                f"{table.file} has tags in {table.format_names(candidates)}, but may have classes "
                f"in {table.format_names(class_columns)}; choose a column with --label-column"
            )
    return has_lists


def find_tag_columns(table: Table, free_columns: list[int], finds_split: bool) -> list[int]:
    """Return the columns of tags among `free_columns`.

    Args:
        table: The table.
        free_columns: The columns that have no other role.
        finds_split: Whether a Boolean column such as `is_valid` is a split, and not a tag.

    Raises:
        ManiptError: No column has tags, or the choice is ambiguous.
    """
    named = _list_named_columns(table, free_columns)
    numbered = [c for c in table.match_columns(NUMBERED_NAMES) if c in free_columns]
    if named or numbered:
        return [columns.choose_column(table, named, "label"), *numbered] if named else numbered
    ignored = table.match_columns(columns.GROUP_ID_NAMES)
    ignored += table.match_columns(columns.ANNOTATION_NAMES)
    candidates = [
        column
        for column in free_columns
        if column not in ignored and not (finds_split and _is_split_column(table, column))
    ]
    boolean = [column for column in candidates if _is_boolean_column(table, column)]
    if len(boolean) > 1:
        return boolean
    if len(candidates) != 1:
        raise ManiptError(
            f"{table.file} has no column of tags among {table.format_names()}; name one, or "
            "several with commas between them, after --label-column"
        )
    return candidates


def find_explicit_columns(table: Table, names: str) -> list[int]:
    """Return the columns that `--label-column` names: one, or several separated by commas."""
    listed = [names] if names in table.header else names.split(",")
    return [table.find_column(name.strip(), "--label-column") for name in listed]


def read_tag_sets(table: Table, tag_columns: list[int], path_column: int) -> Labels:
    """Return the name of each row's set of tags, or None if the row is unlabelled.

    Args:
        table: The table.
        tag_columns: Columns of tags or lists of them, and Boolean columns that are named for a tag.
        path_column: The column of image files, which shows whether rows are repeated.

    Raises:
        ManiptError: A cell is invalid or ambiguous.
    """
    boolean = [c for c in tag_columns if len(tag_columns) > 1 and _is_boolean_column(table, c)]
    parsed = [_read_boolean_columns(table, boolean)] if boolean else []
    labelled_paths = {(row.cells[path_column], row.cells[tag_columns[0]]) for row in table.rows}
    has_one_cell = len(tag_columns) == 1 and len(labelled_paths) == len(dict(labelled_paths))
    parsed += [_read_list_column(table, c, has_one_cell) for c in tag_columns if c not in boolean]
    tag_sets: Labels = []
    for row, cells in zip(table.rows, zip(*parsed, strict=True), strict=True):
        tags = [tag for cell in cells for tag in cell or () if tag.lower() != NO_TAGS]
        for tag in tags:
            columns.reject_region_label(table, row, tag)
            if ";" in tag:
                raise ManiptError(
                    f"{table.format_location(row)}: the tag {quote_cell(tag)} contains a "
                    "semicolon; rename it"
                )
        tag_sets.append(None if all(cell is None for cell in cells) else join_tags(tags))
    return tag_sets


def merge_tag_sets(paths: list[str], tag_sets: Labels) -> Labels:
    """Give each row the union of the `tag_sets` of all rows that have its one of `paths`."""
    tags: dict[str, list[str]] = defaultdict(list)
    for path, name in zip(paths, tag_sets, strict=True):
        if name is not None:
            tags[path] += split_tags(name)
    names = {path: join_tags(path_tags) for path, path_tags in tags.items()}
    return [names.get(path) for path in paths]


def _list_named_columns(table: Table, free_columns: list[int]) -> list[int]:
    """Return the columns that are named like tags or labels, without their numbers if possible."""
    named = table.match_columns(TAG_NAMES) + table.match_columns(columns.LABEL_NAMES)
    named = [column for column in named if column in free_columns]
    texts = [c for c in named if not all(map(columns.NUMBER.fullmatch, table.get_values(c)))]
    return columns.prefer_name(table, texts or named, "truelabel")


def _is_split_column(table: Table, column: int) -> bool:
    """A Boolean column "train" that is mostly false is the vehicle, as in Pascal VOC."""
    if normalize_column_name(table.header[column]) == "train":
        return 2 * sum(bool(TRUE.fullmatch(c)) for c in table.get_values(column)) > len(table.rows)
    return columns.is_split_column(table, column)


def _is_boolean_column(table: Table, column: int) -> bool:
    """Include a column with a few other cells, so that those are reported."""
    cells = Counter(filter(parse_label, table.get_values(column)))
    boolean_count = sum(
        count
        for cell, count in cells.items()
        if columns.is_boolean(cell) or NEGATIVE.fullmatch(cell)
    )
    return boolean_count > (0 if len(cells) <= 3 else 0.7 * cells.total())


def _read_boolean_columns(table: Table, boolean: list[int]) -> list[list[str] | None]:
    """A blank cell means false, and so does -1, unless the table spells false otherwise."""
    distinct = {cell for column in boolean for cell in table.get_values(column)}
    false_cells = set(filter(FALSE.fullmatch, distinct))
    false_cells = false_cells or set(filter(NEGATIVE.fullmatch, distinct)) or {""}
    valid_cells = false_cells | set(filter(TRUE.fullmatch, distinct))

    def read_row(row: Row) -> list[str] | None:
        if not any(parse_label(row.cells[column]) for column in boolean):
            return None
        for column in boolean:
            if row.cells[column] not in valid_cells:
                raise ManiptError(
                    f"{table.format_location(row)}: {table.format_names([column])} must be 1 or 0, "
                    f"not {quote_cell(row.cells[column])}; correct it, or list the columns of tags "
                    "after --label-column, with commas between them"
                )
        return list(map(clean_name, columns.list_true_columns(table, row, boolean)))

    return list(map(read_row, table.rows))


def _read_list_column(table: Table, column: int, has_one_cell: bool) -> list[list[str] | None]:
    """Split each cell into tags. `has_one_cell` says that each image has no other cell of tags."""
    cells = table.get_values(column)
    distinct = {cell for cell in cells if parse_label(cell) and cell != "-"}
    parsed = {cell: items for cell in distinct if (items := columns.parse_list(cell)) is not None}
    texts = {cell: re.sub(r"(?s)^\[(.*)\]$", r"\1", cell) for cell in distinct - parsed.keys()}
    separator = _find_separator(list(texts.values()), has_one_cell and not parsed)
    for cell, text in texts.items():
        parsed[cell] = re.split(separator, text) if separator else [text]
    tags = {cell: list(filter(None, map(parse_label, items))) for cell, items in parsed.items()}
    known_tags = {normalize_class_name(tag) for cell_tags in tags.values() for tag in cell_tags}
    for row, cell in zip(table.rows, cells, strict=True):
        for tag in tags[cell] if cell in texts else ():
            pieces = re.split("[;|,]", tag)
            if len(pieces) > 1 and known_tags.intersection(map(normalize_class_name, pieces)):
                raise ManiptError(
                    f"{table.format_location(row)}: {quote_cell(tag)} is either one tag or "
                    f"{abbreviate_list(quote_cell(piece.strip()) for piece in pieces)}; use one "
                    'separator throughout, or write JSON lists such as ["a", "b"]'
                )
    return [tags.get(cell) for cell in cells]


def _find_separator(texts: list[str], has_one_cell: bool) -> str:
    """Return a regular expression for the separator of tags in `texts`, or "" if there is none."""
    for separator in SEPARATORS if has_one_cell else SEPARATORS[:-1]:
        if any(separator in text for text in texts):
            return re.escape(separator)
    # Beside other cells of tags, "Paris, Texas" is a name unless one of its pieces is a tag too.
    for separator in WEAK_SEPARATORS if has_one_cell else ():
        pieces = (set(map(str.strip, re.split(separator, text))) - {""} for text in texts)
        if max(Counter(piece for cell in pieces for piece in cell).values(), default=0) > 1:
            return separator
    return ""
