"""File reading, atomic writing and SHA-256 digests."""

import csv
import hashlib
import io
import json
import math
import os
import re
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from .errors import ManiptError, format_one_line

# Text that a spreadsheet would run as a formula, after any apostrophes. A signed number is not.
FORMULA_PATTERN = re.compile(r"'*(?![+-]\d+(\.\d+)?\Z)[=+\-@\t\r]")


def get_cache_directory() -> Path:
    """Return the cache directory: `MANIPT_CACHE`, or `manipt` in the XDG cache directory."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "manipt"
    return Path(os.environ.get("MANIPT_CACHE") or default)


def write_atomically(path: Path, content: bytes | str, durable: bool = True) -> None:
    """Replace a file so that readers see the old or the complete new content, even after a kill.

    Args:
        path: The file to write.
        content: Bytes, or text to encode as UTF-8.
        durable: Whether to fsync the file, so that it also survives a crash of the machine.
    """
    partial_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial_path.open("wb") as file:
            file.write(
                content.encode(errors="backslashreplace") if isinstance(content, str) else content
            )
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with suppress(OSError):
            partial_path.unlink()


def read_text(path: Path) -> str:
    """Return the content of a UTF-8, UTF-16 or Windows-1252 file, with "\\n" line endings.

    Raises:
        ManiptError: The file is binary, or has another encoding.
    """
    import charset_normalizer

    content = path.read_bytes()
    # These are detected only to be refused. Three non-ASCII bytes are too few to identify them.
    unsupported = ["gbk", "cp1251"] if len(content.translate(None, bytes(range(128)))) > 3 else []
    matches = charset_normalizer.from_bytes(
        content,
        cp_isolation=["utf_8", "utf_16", "cp1252", *unsupported],
        threshold=math.inf,  # Class names are too short for its language statistics.
        preemptive_behaviour=False,
    )
    # Almost any bytes are valid in a legacy encoding, so Unicode has priority.
    match = min(
        matches,
        key=lambda m: (not m.encoding.startswith("utf"), m.chaos, m.encoding in unsupported),
        default=None,
    )
    if match is None or set(match.could_be_from_charset) <= set(unsupported) or "\0" in str(match):
        raise ManiptError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text; save it as UTF-8")
    return io.StringIO(str(match), newline=None).read()


def read_lines(path: Path) -> list[str]:
    """Return the non-blank lines of the text file `path`, stripped of whitespace."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def read_json(path: Path) -> Any:
    """Return the parsed content of the JSON file `path`.

    Raises:
        ManiptError: If it is not valid JSON, or an object has two different values for one key.
    """

    def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for key, value in pairs:
            if entries.setdefault(key, value) != value:
                raise ManiptError(f"{path} has two different entries for {key!r}; keep one")
        return entries

    try:
        return json.loads(read_text(path), object_pairs_hook=reject_duplicate_keys)
    except (ValueError, RecursionError) as error:
        raise ManiptError(
            f"{path} is not valid JSON ({format_one_line(error)}); repair or replace it"
        ) from error


def write_json(path: Path, value: object) -> None:
    """Write `value` to `path` atomically, as indented JSON."""
    write_atomically(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    """Format `rows` as CSV, with an apostrophe before cells that a spreadsheet would evaluate."""
    file = io.StringIO()
    csv.writer(file, lineterminator="\n").writerows(map(_escape_formula, row) for row in rows)
    return file.getvalue()


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and FORMULA_PATTERN.match(cell) else cell


def unescape_formula(cell: str) -> str:
    """Remove the apostrophe that `format_csv` adds to a cell."""
    return cell[1:] if cell.startswith("'") and FORMULA_PATTERN.match(cell) else cell


def digest_json(value: object) -> str:
    """Return the hexadecimal SHA-256 of a JSON-serialisable `value`."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def digest_file(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the content of `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
