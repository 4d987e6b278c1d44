"""The flags with which several commands open a run on a list of classes."""

import argparse
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from manipt.utils.errors import ManiptError, format_one_line
from manipt.utils.files import read_lines

if TYPE_CHECKING:
    from manipt.inference.classifier import Classifier

HELP = "class names, or a .txt, .csv or .xlsx file with one name per line"
HEADER = re.compile("(class(es)?|labels?|category|categories)(names?)?|names?")
LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".yaml", ".yml", ".xlsx", ".xls", ".names")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add --classes, --descriptions and --weights to `parser`."""
    parser.add_argument("--classes", nargs="+", help=f"{HELP} (default: the run's)")
    parser.add_argument("--descriptions", type=Path, help="JSON file, for classes that need them")
    parser.add_argument("--weights", type=Path, help="where the run's local CLIP weights are now")


def open_run(args: argparse.Namespace, run: Path, **options: Any) -> Classifier:
    """Load `run` with the flags in `args`, passing `options` to `load`."""
    from manipt.inference.classifier import load

    names = parse_class_names(args.classes)
    model = load(run, names, args.descriptions, weights=args.weights, **options)
    if args.descriptions and model.method.classes.descriptions is None:
        raise ManiptError(f"{run} does not classify with descriptions; leave them out")
    return model


def parse_class_names(words: list[str] | None) -> list[str] | None:
    """Return the class names that the arguments of `--classes` give, or None if it is absent."""
    if not words:
        return None
    if len(words) == 1 and words[0].lower().endswith((".txt", ".csv", ".xlsx")):
        from manipt.data.tables import read_column

        file = Path(words[0]).expanduser()
        names = read_lines(file) if file.suffix.lower() == ".txt" else read_column(file, HEADER)
        if not names:
            raise ManiptError(f"{words[0]} is empty; put one class name on each line")
        return names
    for word in words:
        if problem := _find_name_error(word, words):
            raise ManiptError(f"{format_one_line(word)!r} after --classes {problem}")
    return words


def _find_name_error(word: str, words: list[str]) -> str:
    """Return why `word` is not a valid class name, or "". A .txt file may contain any name."""
    from manipt.data.image_files import has_image_suffix

    is_dir, is_file = os.path.isdir, os.path.isfile  # pathlib's raise for a long name
    # A class may have the name of a local directory, but then the first class does too.
    is_directory = is_dir(word) and ("/" in word or os.sep in word or not is_dir(words[0]))
    if is_directory or has_image_suffix(word):
        return "is an image or a directory; images go before --classes"
    if word.lower().endswith(LIST_SUFFIXES) or (is_file(word) and (len(words) == 1 or "/" in word)):
        return (
            "is a file; give names, or only a .txt, .csv or .xlsx file with one name on each line"
        )
    # "Paris, Texas" may be one of several names, but "red,green" and "red," are parts of a list.
    if re.search(r"[,;]" if len(words) == 1 else r"[,;]$|[,;][^\s\d]", word):
        return "is a list; separate the names with spaces, or put them in a .txt file"
    return ""
