"""Downloads, validates and reads class descriptions.

A file is a JSON object that maps each class name to a list of sentences (CoPrompt's format), or
to a tree of attribute -> sentences (TAP's format).
"""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

from manipt.utils.errors import ManiptError, abbreviate_list
from manipt.utils.files import get_cache_directory, read_json
from manipt.utils.names import normalize_class_name

from .download import Installer
from .sources import Source

DescriptionTable = dict[str, list[str]]

SENTENCE_BASE_URL = (
    "https://raw.githubusercontent.com/ShuvenduRoy/CoPrompt/"
    "a2a6c12e3622cfe4b3a127f4ba0c4f3eb841418c/gpt_file/"
)
SENTENCE_BLOBS = {
    "caltech_prompt.json": "1990ab4ab8bd416d4e54a5bd53b11bf7bba92f99",
    "dtd_prompt.json": "8d66432094ad7a2ed104d0e722a99708cd8bc29d",
    "eurosat_prompt.json": "2689ca7893edaacc0ed863561213a4d3722a0481",
    "fgvc_prompt.json": "a33598845341654c41c585ba6fe17a3ac74791b6",
    "food101_prompt.json": "cbb438d59371af676a6d4342ef76d5f110e53b6d",
    "imagenet_prompt.json": "86ab87f6934a4be4d628eae53c30b15dbb683f34",
    "oxford_flowers_prompt.json": "9a5e5670d2f507f9ec513b0d73777a448bb8d334",
    "oxford_pets_prompt.json": "725ce24eebc21a26e646417150c4ca8d81029ac1",
    "stanford_cars_prompt.json": "eddd019a944c0592f88eade8aecd20b179a107e8",
    "sun397_prompt.json": "f314ba3d293e6ebddb1ee910443a9b315eddcd91",
    "ucf101_prompt.json": "58f1bd7e61d27fb216036a92154768b8c940460d",
}

TREES_KEYWORD = "TAP"  # As DATASET.DESCRIPTIONS, this selects the benchmark's attribute tree.
TREE_BASE_URL = (
    "https://raw.githubusercontent.com/HHenryD/TAP/"
    "ef70c4c7aea9e09b2406a5cb14d0351b2e1b97d3/descriptions/"
)
TREE_BLOBS = {  # each file's directory under TREE_BASE_URL, and its Git blob hash
    "caltech_tree.json": ("Caltech101", "c66dcd13b87f24266d9220fdfb6abd0d36152dc2"),
    "dtd_tree.json": ("DescribableTextures", "386423aa2d3f28a74354a094696f55c8bc08932c"),
    "eurosat_tree.json": ("EuroSAT", "537b644134e969bbf67d2adab2bdb14b1f3f70ae"),
    "fgvc_tree.json": ("FGVCAircraft", "bab48adbeaa52f8a090f63535bcbdaf48c87a3be"),
    "food101_tree.json": ("Food101", "606e25438bc4e6e098de1476f8b47d3576238fce"),
    "imagenet_tree.json": ("ImageNet", "3940e734d1664ed1417f387cebfd76076ac4a1a8"),
    "oxford_flowers_tree.json": ("OxfordFlowers", "5e92e832501a7fd5c80b802065851fad10bb4f62"),
    "oxford_pets_tree.json": ("OxfordPets", "9a6f13a9e0b0296fed600418956cbf757e93e9ba"),
    "stanford_cars_tree.json": ("StanfordCars", "65dc48c1017e25602f05bc76a52e64fc83f86fb0"),
    "sun397_tree.json": ("SUN397", "884341569d0bf1100fc2cb2a78d4ba0ab7875ddf"),
    "ucf101_tree.json": ("UCF101", "e555153d0a0deaada315d029807205840453ec81"),
}


class AttributeDescription(str):
    """A sentence from an attribute tree: a `str` that also stores the name of its attribute."""

    attribute: str

    def __new__(cls, text: str, attribute: str = "") -> Self:
        description = super().__new__(cls, text)
        description.attribute = attribute
        return description


def get_attributes(descriptions: Iterable[Sequence[str]]) -> list[list[str]]:
    """Return the attribute of each sentence of each class, or "" if it is not from a tree."""
    return [
        [text.attribute if isinstance(text, AttributeDescription) else "" for text in sentences]
        for sentences in descriptions
    ]


def get_tree_name(name: str) -> str:
    """Return the file name of a benchmark's tree, where `name` is that of its sentence file."""
    return name.replace("_prompt.json", "_tree.json")


def find_descriptions(
    root: Path, name: str, fetch: bool = True, archives: Sequence[Path] = ()
) -> Path:
    """Return the path of a benchmark's description file, and download the file if it is missing.

    Args:
        root: The data root. If it is not writable, the file is downloaded to the cache.
        name: The file name.
        fetch: Whether a download is allowed.
        archives: Local files, of which one named `name` is used instead of a download.

    Raises:
        ManiptError: `name` is empty, or the file is missing and cannot be downloaded.
    """
    if not name:
        raise ManiptError("this data set has no descriptions; set DATASET.DESCRIPTIONS to a file")
    root_path = root / "descriptions" / name
    for path in (root_path, get_cache_directory() / "descriptions" / name):
        if path.is_file():
            return path
    if name in TREE_BLOBS:
        directory, blob_hash = TREE_BLOBS[name]
        url = f"{TREE_BASE_URL}{directory}/descriptions_bag.json"
        command = "manipt data download --trees"
    else:
        blob_hash = SENTENCE_BLOBS.get(name, "")
        url = SENTENCE_BASE_URL + name
        command = "manipt data download"
    if not fetch:
        raise ManiptError(f"missing descriptions: run `{command}`, or save {url} as {root_path}")
    source = Source(f"descriptions/{name}", name, url, f"git:{blob_hash}")
    directories = (root, *filter(Path.exists, (root_path.parent, root / ".downloads")))
    is_writable = all(os.access(path, os.W_OK) for path in directories)
    base_directory = root if is_writable else get_cache_directory()
    local_files = [*archives, root / "archives" / name]
    Installer(Path(name).stem, [source], base_directory, local_files).install_missing()
    return base_directory / source.target


def validate_descriptions(table: object, source: str) -> DescriptionTable:
    """Validate parsed descriptions, and flatten each tree attribute by attribute.

    Args:
        table: The parsed JSON.
        source: The name of its origin, for the error message.

    Returns:
        The sentences of each class.

    Raises:
        ManiptError: `table` is in neither format.
    """
    format_error = ManiptError(
        f'{source} must have the form {{"class name": ["sentence", ...]}}, '
        'or {"class name": {"attribute": ["sentence", ...]}}'
    )

    def validate_sentences(texts: object) -> list[str]:
        if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
            raise format_error
        return list(texts)

    def flatten_tree(tree: dict[str, object]) -> list[str]:
        return [
            AttributeDescription(text, normalize_class_name(str(attribute)))
            for attribute, texts in tree.items()
            # SUN397's tree has single sentences that are not in a list.
            for text in validate_sentences([texts] if isinstance(texts, str) else texts)
        ]

    if not isinstance(table, dict):
        raise format_error
    return {
        name: flatten_tree(entry) if isinstance(entry, dict) else validate_sentences(entry)
        for name, entry in table.items()
    }


def read_description_table(path: Path) -> DescriptionTable:
    """Return the sentences of each class in the description file at `path`.

    Raises:
        ManiptError: The file does not exist or is malformed.
    """
    if not path.is_file():
        raise ManiptError(f"the descriptions file {path} does not exist")
    return validate_descriptions(read_json(path), str(path))


def read_descriptions(path: Path, classnames: Sequence[str]) -> list[list[str]]:
    """Return the non-blank sentences for each of `classnames` from the file at `path`.

    Raises:
        ManiptError: The file is missing or malformed, or has no or several entries for a class.
    """
    return match_descriptions(read_description_table(path), classnames, str(path))


def match_descriptions(
    table: DescriptionTable, classnames: Sequence[str], source: str
) -> list[list[str]]:
    """Return the non-blank sentences for each of `classnames`.

    Args:
        table: The sentences of each class.
        classnames: The classes to look up. Case and underscores are ignored.
        source: The name of the table's origin, for error messages.

    Raises:
        ManiptError: A class has no sentences, or matches several keys.
    """
    keys = match_keys(table, classnames, source)
    descriptions = [[text for text in table.get(key, []) if text.strip()] for key in keys]
    missing = [
        f"{name!r:.100}" for name, texts in zip(classnames, descriptions, strict=True) if not texts
    ]
    if missing:
        raise ManiptError(
            f"{source} has no description for {abbreviate_list(missing)}; add one for each"
        )
    return descriptions


def match_keys(table: DescriptionTable, classnames: Sequence[str], source: str) -> list[str]:
    """Return the key of each class in `table`, or a new key for a class that is not in it.

    Args:
        table: The sentences of each class.
        classnames: The classes to look up. An exact match is preferred to a normalised one.
        source: The name of the table's origin, for the error message.

    Raises:
        ManiptError: A class matches several keys.
    """
    spellings: dict[str, list[str]] = {}
    for key in table:
        spellings.setdefault(normalize_class_name(key), []).append(key)

    def find_key(name: str) -> str:
        spaced_name = name.replace("_", " ")
        exact_keys = [key for key in (name, spaced_name) if key in table]
        keys = exact_keys[:1] or spellings.setdefault(normalize_class_name(name), [spaced_name])
        if len(keys) > 1:
            raise ManiptError(
                f"{source} describes {name!r} as each of {abbreviate_list(map(repr, keys))}; keep "
                "one"
            )
        return keys[0]

    return [find_key(name) for name in classnames]
