"""Finds the label, split and group columns of a table, and interprets their cells."""

import ast
import re
from collections import Counter
from contextlib import suppress

from manipt.data.exports import EXPORT_ADVICE
from manipt.data.tables import Row, Table, normalize_column_name, quote_cell
from manipt.utils.errors import ManiptError, format_one_line
from manipt.utils.names import normalize_class_name

from .listing import find_mentioned_split, parse_label, parse_split_name

Labels = list[str | None]

LABEL_NAMES = re.compile(
    r"(image|true)?(label|class|classe|category|categorie|choice)+s?"
    r"(name|text|id|idx|index|number)?s?"
)
EXTRA_LABEL_NAMES = re.compile(r"(label|class|tag)\d+|(second(ary)?|other|extra)(label|tag)s?")
SPLIT_NAMES = re.compile(r"((data|dataset)?(split|subset|partition)|set)s?(name)?")
GROUP_WORDS = (
    "(patient|subject|participant|person|individual|animal|plant|specimen|lesion|case|study|series|"
    "slide|video|clip|sequence|seq|burst|session|scene|product|item|sku|group|"
    "patienten|paciente|customer|leaf|exam|visit|encounter|sourcevideo)"
)
GROUP_ID_NAMES = re.compile(
    f"{GROUP_WORDS}(id|uid|instanceuid|no|nr|num|number|key)|id{GROUP_WORDS}|mrn"
)
GROUP_NAMES = re.compile(f"{GROUP_WORDS}(name|code|file)?")
# Label Studio adds these columns to each export.
ANNOTATION_NAMES = re.compile("annotat(or|ionid)|(cre|upd)atedat|leadtime")
TAGS_ADVICE = "give `fit --tags` if an image may have several tags"
NUMBER = re.compile(r"[+-]?\d+(\.0*)?")
TRUE = re.compile(r"1(\.0)?|[xty✓✔]|true|yes|wahr|ja|vrai|oui|verdadero|s[iíì]m?|vero|waar", re.I)
FALSE = re.compile(r"0(\.0)?|[fn]|false|no|falsch|nein|faux|non|falso|não|onwaar|nee", re.I)


def choose_column(table: Table, columns: list[int], role: str) -> int:
    """Return the only index in `columns`, or raise a ManiptError that names `--ROLE-column`."""
    if len(columns) == 1:
        return columns[0]
    if columns:
        problem = f"could have its {role}s in any of {table.format_names(sorted(columns))}"
    else:
        problem = f"has no {role} column among {table.format_names()}"
    advice = f", or {TAGS_ADVICE}" if role == "label" and columns else ""
    raise ManiptError(f"{table.file} {problem}; choose one with --{role}-column{advice}")


def prefer_name(table: Table, columns: list[int], name: str) -> list[int]:
    """Return those of `columns` whose key is `name`, or all of them if there is none."""
    return [
        column for column in columns if normalize_column_name(table.header[column]) == name
    ] or columns


def _collect_unnamed_values(table: Table, free_columns: list[int]) -> dict[int, set[str]]:
    """Return the distinct values of each of `free_columns` whose name gives it no role."""
    roles = LABEL_NAMES, GROUP_ID_NAMES, ANNOTATION_NAMES
    excluded = {column for names in roles for column in table.match_columns(names)}
    return {c: set(table.get_values(c)) for c in free_columns if c not in excluded}


def list_class_candidates(table: Table, free_columns: list[int]) -> list[int]:
    """Return those of `free_columns` that may hold classes, though their names do not say so."""
    return [
        column
        for column, distinct in _collect_unnamed_values(table, free_columns).items()
        if 1 < len(distinct) < len(table.rows) and not is_split_column(table, column)
    ]


def find_label_columns(table: Table, free_columns: list[int]) -> list[int]:
    """Return the label column among `free_columns`, or all the columns of a one-hot table.

    Raises:
        ManiptError: There is no label column, there are several, or names and numbers disagree.
    """
    named = [column for column in table.match_columns(LABEL_NAMES) if column in free_columns]
    extra = [
        column for column in table.match_columns(EXTRA_LABEL_NAMES) if any(table.get_values(column))
    ]
    if extra and named:
        raise ManiptError(
            f"{table.file} has several labels, in {table.format_names(named + extra)}, but an "
            f"image can have only one class; choose a column with --label-column, or {TAGS_ADVICE}"
        )
    values = _collect_unnamed_values(table, free_columns)
    others = list_class_candidates(table, free_columns)
    binary = [
        column
        for column, distinct in values.items()
        if any(distinct) and all(map(is_boolean, distinct - {""}))
    ]
    if table.file.name == "_classes.csv" and len(binary) == len(free_columns) > 1:
        return binary
    if not named and len(others) > 1 and set(others) <= set(binary):
        # A class may be named "train", and a class may be absent from this table.
        counts = [len(list_true_columns(table, row, binary)) for row in table.rows]
        if 2 * counts.count(0) < len(counts):
            return binary if max(counts) == 1 else others

    def choose_label_column(columns: list[int]) -> list[int]:
        columns = prefer_name(table, prefer_name(table, columns, "truelabel"), "label")
        distinct = {
            tuple(map(normalize_class_name, table.get_values(c))): c for c in reversed(columns)
        }
        return [choose_column(table, list(distinct.values()), "label")]

    numeric = [
        column
        for column in named + others
        if all(
            NUMBER.fullmatch(cell) for cell in set(table.get_values(column)) if parse_label(cell)
        )
    ]
    numbers = [column for column in named or others if column in numeric]
    texts = [column for column in named or others if column not in numeric]
    if not texts:
        (number,) = choose_label_column(numbers)
        # CLIP reads class names, so a column that has a name for each number is an alternative.
        names = [c for c in others if c not in numeric and not _find_mismatch(table, number, c)]
        return [choose_column(table, [number, *names], "label")]
    (label,) = choose_label_column(texts)
    for number in numbers:
        mismatch = _find_mismatch(table, number, label)
        if mismatch and not named:
            choose_column(table, others, "label")
        # A `category_id` with fewer values than `label` numbers superclasses.
        is_coarser = len(set(table.get_values(number))) <= len(set(table.get_values(label)))
        keys = (
            normalize_column_name(table.header[label]),
            normalize_column_name(table.header[number]),
        )
        if mismatch and not (is_coarser and keys[0] == "label" and "label" not in keys[1]):
            raise ManiptError(
                f"{mismatch}; give each class one name and one number, or choose a column with "
                "--label-column"
            )
    return [label]


def is_boolean(cell: str) -> bool:
    """Return whether `cell` spells true or false."""
    return bool(TRUE.fullmatch(cell) or FALSE.fullmatch(cell))


def list_true_columns(table: Table, row: Row, columns: list[int]) -> list[str]:
    """Return the names of those of `columns` that are true in `row` of `table`."""
    return [table.header[column] for column in columns if TRUE.fullmatch(row.cells[column])]


def _find_mismatch(table: Table, number: int, text: int) -> str:
    """Describe the first row at which two columns are not one-to-one, or return ""."""
    for key_column, value_column in ((text, number), (number, text)):
        first_values: dict[str, str] = {}
        for row in table.rows:
            key, value = row.cells[key_column], row.cells[value_column]
            if first_values.setdefault(key, value) != value:
                return (
                    f"{table.format_location(row)}: the class {quote_cell(key)} has the "
                    f"{table.format_names([value_column])} {quote_cell(value)} here and "
                    f"{quote_cell(first_values[key])} above"
                )
    return ""


def read_labels(table: Table, columns: list[int]) -> Labels:
    """Return each row's class, or None if it has none.

    Raises:
        ManiptError: A row has several labels, as a list, as separated text or as one-hot cells.
    """
    if len(columns) > 1:
        tags = [list_true_columns(table, row, columns) for row in table.rows]
    else:
        cells = table.get_values(columns[0])
        parsed = parse_tags(set(cells), normalize_column_name(table.header[columns[0]]))
        tags = [parsed[cell] for cell in cells]
    for row, row_tags in zip(table.rows, tags, strict=True):
        if row_tags:
            reject_region_label(table, row, row_tags[0])
        if len(row_tags) > 1:
            raise ManiptError(
                f"{table.format_location(row)} has several labels "
                f"({quote_cell(', '.join(row_tags))}), but an image can have only one class; keep "
                "one, join the words with _ if they name one class, or choose another column with "
                f"--label-column; or {TAGS_ADVICE}"
            )
    return [parse_label(row_tags[0]) if row_tags else None for row_tags in tags]


def reject_region_label(table: Table, row: Row, label: str) -> None:
    """Raise a ManiptError if `label`, in `row` of `table`, is an object that describes a region."""
    if re.match(r"""\{['"]""", label):
        raise ManiptError(
            f"{table.format_location(row)} labels regions, not the image; {EXPORT_ADVICE}"
        )


def parse_list(cell: str) -> list[str] | None:
    """Return the items of a JSON, Python or NumPy list or of Label Studio's choices, else None."""
    if match := re.fullmatch(r"""(?s)(?:\{"choices": *)?[\[({]\s*(['"\d{].*|)[\])}]""", cell):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            items = re.sub(r"""(?<=['"\d])\s+(?=['"])""", ",", match[1].removesuffix("]"))
            return list(map(str, ast.literal_eval(f"[{items}]")))
    return None


def parse_tags(cells: set[str], column_name: str) -> dict[str, list[str]]:
    """Split each cell that lists several tags."""
    tags = {cell: cell.split("\n") for cell in cells}
    if "+" not in cells:  # Only beside "+" is a hyphen a class.
        tags["-"] = []
    tags |= {cell: items for cell in cells if (items := parse_list(cell)) is not None}
    classes = set(map(normalize_class_name, cells))
    for separator in (r"[;|]", r"[,/+&]| and ", r"\s"):
        tokens = {
            cell: re.split(separator, normalize_class_name(cell.replace("_", "\0")))
            for cell in cells
        }
        tokens = {
            cell: [token.strip("[]() ") for token in tokens[cell] if token.strip()]
            for cell in cells
        }
        counts = Counter(token for cell in cells for token in set(tokens[cell]))
        # Commas and spaces also occur in names: "Paris, Texas" beside "Austin, Texas".
        is_list = separator == "[;|]" or column_name.endswith("tags")
        is_list |= "," in separator and column_name in ("labels", "classes", "categories")
        for cell in cells:
            is_shared = is_list and any(counts[token] > 1 for token in tokens[cell])
            is_known = all(
                normalize_class_name(token.replace("\0", "_")) in classes for token in tokens[cell]
            )
            if tags[cell] == [cell] and len(tokens[cell]) > 1 and (is_shared or is_known):
                tags[cell] = [token.replace("\0", "_") for token in tokens[cell]]
    return tags


def _get_flagged_split(header: str) -> str | None:
    """Return the split that a Boolean column such as `is_valid` or `holdout` denotes."""
    return parse_split_name(
        re.sub(r"(?i)^(is|(in|for|used?([ _-]for)?)[ _-])|[ _-]flag$", "", header)
    )


def is_split_column(table: Table, column: int) -> bool:
    """Decide by the name or by most of the values, so that a mistyped value is reported."""
    header, values = table.header[column], table.get_values(column)
    distinct = set(values) - {""}
    if normalize_column_name(header) == "split":
        return True
    if not distinct or len(set(map(str.lower, distinct))) > 8:
        return False
    if _get_flagged_split(header):
        return len(set(values)) > 1
    if find_mentioned_split(header) and all(map(is_boolean, distinct)):
        return len(set(values)) > 1
    splits = {cell: find_mentioned_split(cell) for cell in distinct}
    mentioned_splits = set(splits.values()) - {None}
    if SPLIT_NAMES.fullmatch(normalize_column_name(header)):
        return len(distinct) > 1 or bool(mentioned_splits)
    if all(map(parse_split_name, distinct)):
        return mentioned_splits != {"train"} and (len(mentioned_splits) > 1 or "" in values)
    is_majority = 2 * sum(splits.get(cell) is not None for cell in values) > len(values)
    return is_majority and len(mentioned_splits) > 1 and "train" in mentioned_splits


def find_split_column(table: Table, free_columns: list[int], labels: Labels) -> int | None:
    """Return the split column among `free_columns`, or None if there is none.

    Raises:
        ManiptError: Two candidates disagree, or a row with one of `labels` has no valid split.
    """
    columns = [column for column in free_columns if is_split_column(table, column)]
    # A column such as "fit" and "eval" is reported, since its test rows must not be trained on.
    if not columns:
        for column in free_columns:
            distinct = set(map(str.lower, table.get_values(column))) - {"valid"}
            if 1 < len(distinct) < 4 and {"val", "test"} & set(map(parse_split_name, distinct)):
                columns.append(column)
    columns = prefer_name(table, columns, "split")
    column_by_assignment = {
        tuple(split == "train" for split in read_splits(table, column, labels)): column
        for column in reversed(columns)
    }
    return choose_column(table, list(column_by_assignment.values()), "split") if columns else None


def read_splits(table: Table, column: int, labels: Labels, explicit: bool = False) -> list[str]:
    """Return each row's split.

    Args:
        table: The table.
        column: The index of a column of split names, or of a Boolean one such as `is_valid`.
        labels: Each row's class. An unlabelled row needs no split.
        explicit: Whether the user has named the column. Only then may the header of a Boolean
            column have other words, as `test_passed` does.

    Raises:
        ManiptError: A labelled row has no valid split.
    """
    header, distinct = table.header[column], set(table.get_values(column))
    flagged_split = _get_flagged_split(header) or (
        find_mentioned_split(header) if explicit else None
    )
    splits = {cell: find_mentioned_split(cell) for cell in distinct}
    if flagged_split:
        # A blank cell means false, unless other cells spell that out.
        false_cells = set(filter(FALSE.fullmatch, distinct)) or {""}
        splits |= dict.fromkeys(false_cells, "test" if flagged_split == "train" else "train")
        splits |= dict.fromkeys(filter(TRUE.fullmatch, distinct), flagged_split)
    for row, label in zip(table.rows, labels, strict=True):
        if label is not None and not splits[row.cells[column]]:
            raise ManiptError(
                f"{table.format_location(row)}: {format_one_line(header)} must be train, val or "
                f"test, not {quote_cell(row.cells[column])}; correct it, name the column of splits "
                "with --split-column, or give --split-column none"
            )
    return [splits[cell] or "train" for cell in table.get_values(column)]


def find_group_column(table: Table, free_columns: list[int], labels: Labels) -> int | None:
    """Return the column that identifies a patient, a video or the like, or None.

    Of nested columns, such as patient and lesion, this is the outermost. A name without "id" may
    be that of a category, so such a column must have more values than there are classes.

    Raises:
        ManiptError: Several candidates among `free_columns` are not nested.
    """
    values = {column: set(table.get_values(column)) for column in free_columns}
    columns = [c for c in table.match_columns(GROUP_ID_NAMES) if c in values]
    for column in table.match_columns(GROUP_NAMES):
        is_identifier = normalize_column_name(table.header[column]) in (
            "patient",
            "participant",
            "video",
        )
        if column in values and (is_identifier or len(values[column]) > len(set(labels))):
            columns.append(column)
    columns = [column for column in columns if any(map(parse_label, values[column]))]
    if not columns:
        return None
    outer = min(columns, key=lambda column: len(values[column]))
    overlapping = [
        column
        for column in columns
        if len({(row.cells[column], row.cells[outer]) for row in table.rows if row.cells[column]})
        > len(values[column] - {""})
    ]
    return choose_column(table, [outer, *overlapping], "group")
