"""The options and results of the source readers, and the names of splits and missing labels."""

import os
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

SPLIT_WORDS = {
    "train": "train training trn trainval learn entrainement apprentissage entrenamiento treino "
    "treinamento 训练 训练集",
    "val": "val valid validation validate validating dev devel development eval evaluation "
    "validacion validacao validierung 验证 验证集",
    "test": "test tests testing tst holdout heldout prueba teste 测试 测试集",
}
SPLIT_BY_WORD = {word: split for split, words in SPLIT_WORDS.items() for word in words.split()}
# Words that may accompany a split word without making the name a class name.
FILLER_WORDS = r"(?:data|sets?|split|images?|imgs?|photos?|pictures?|files?|folder|dir|daten)"
# As R, Excel, pandas and databases write a missing value. "none" and "unknown" are often classes.
MISSING_VALUE = re.compile(
    r"|#?N/?A|#NV|#[A-Z/0]+[!?]|-?nan|NaN|NAN|\\N|\?+|--+"
    r"|(?i:n/a|n\.a\.?|null|undefined|tbd|todo|[<(\[](na|null|blank|empty|missing)[>)\]])"
)
UNLABELLED = re.compile(
    "(un|not|no)(label(l?ed)?|labels|sorted|classified|categori[sz]ed|annotated|tagged)"
    f"(yet|pile|pool|{FILLER_WORDS})?|to(be)?(label(l?ed)?|sort(ed)?)"
)


class Example(NamedTuple):
    """One image file of a source."""

    path: str  # relative to `Listing.root`
    name: str | None  # the class name, or None for an unlabelled image
    split: str  # "train", "val" or "test"
    group: str = ""  # the value of the group column, or "" if there is none


@dataclass(frozen=True)
class Listing:
    """The images of a source. None of them has been opened.

    Attributes:
        examples: The images that exist, labelled or not, sorted by path.
        root: The directory that the paths are relative to. For a zip or parquet file, this is
            the cache directory that the images were extracted to.
        missing: One message for each table row whose file is absent, with its line and path.
        skipped: The paths, relative to `root`, of the files that are not images.
        predicted: Whether the labels are a model's predictions, which must not be scored.
        notes: How a table was read, as `read_source` logs it.
        has_tags: Whether each example's name is a set of tags, as `tag_sets` writes it.
    """

    examples: list[Example]
    root: Path
    missing: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    predicted: bool = False
    notes: list[str] = field(default_factory=list)
    has_tags: bool = False


@dataclass(frozen=True)
class Layout:
    """The user's options for reading a source. An empty field is inferred from the source."""

    path_column: str = ""
    label_column: str = ""
    split_column: str = ""
    images: str = ""  # relative to the table's directory
    class_level: int = 0
    group_column: str = ""
    class_from_name: bool = False
    tags: bool = False


def clean_name(name: str) -> str:
    """Collapse white space, and compose the accents that macOS stores decomposed."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def parse_label(text: str) -> str | None:
    """Return the class that a cell or a directory names, or None if it marks a missing label."""
    name = clean_name(text)
    letters = re.sub(r"[\W\d_]", "", name.lower())
    return None if MISSING_VALUE.fullmatch(name) or UNLABELLED.fullmatch(letters) else name


def split_words(name: str) -> list[str]:
    """Split `name` into lower-case words without accents: `PublicTest_2` is public, test."""
    letters = "".join(
        c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c)
    )
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", letters).lower()
    return re.findall(r"[^\W\d_]+", re.sub(r"\b(hold|held)[ _-]out", r"\1out", spaced))


def _get_word_split(word: str) -> str | None:
    return SPLIT_BY_WORD.get(re.sub(f"{FILLER_WORDS}+$", "", word))


@lru_cache(maxsize=4096)
def find_mentioned_split(name: str) -> str | None:
    """Return the split that `name` mentions, as `seg_train` and `train station` do, or None."""
    splits = {_get_word_split(word) for word in split_words(name)} - {None}
    if splits == {"train", "val"}:
        return "train"
    return splits.pop() if len(splits) == 1 else None


@lru_cache(maxsize=4096)
def parse_split_name(name: str) -> str | None:
    """Return the split of a `name` with only split and filler words (`training_set`), or None."""
    is_split_name = all(
        _get_word_split(word) or re.fullmatch(f"{FILLER_WORDS}+", word)
        for word in split_words(name)
    )
    return find_mentioned_split(name) if is_split_name else None


def find_split_in_path(path: str) -> str:
    """Return the first split that a directory of a POSIX file path mentions, or else "train"."""
    return next(filter(None, map(find_mentioned_split, path.split("/")[:-1])), "train")


def remove_split_words(name: str) -> str:
    """Return `name` without its split words: `red_train` becomes `red`."""
    tokens = re.split(r"([ _.-]+)", name)
    return "".join(token for token in tokens if not parse_split_name(token)).strip(" _.-")


def relative_to_table(images: str | os.PathLike[str], table: str | os.PathLike[str]) -> str:
    """Return the image directory relative to the table, so that both can be moved together.

    Args:
        images: The directory. If it does not exist, it is taken to be relative to the table.
        table: The path of the label table.
    """
    directory = Path(images).expanduser()
    if directory.is_dir():
        with suppress(ValueError):  # Windows has no relative path to another drive.
            start = Path(table).expanduser().parent.resolve()
            directory = Path(os.path.relpath(directory.resolve(), start))
    return directory.as_posix()
