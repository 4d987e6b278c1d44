"""Stores confirmed labels in a `path,label` table, and all other state in a hidden file."""

import csv
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from filelock import FileLock, Timeout

from manipt.data.custom import columns
from manipt.data.custom.listing import clean_name, parse_label
from manipt.data.tables import quote_cell, read_rows
from manipt.utils.errors import ManiptError, escape_control_characters
from manipt.utils.files import format_csv, read_json, read_lines, write_atomically, write_json
from manipt.utils.names import normalize_class_name

HEADER = ["path", "label"]
MAX_CLASS_COUNT = 1000
MAX_NAME_LENGTH = 100
MAX_UNDO_STEPS = 100


@dataclass(frozen=True)
class LabelState:
    """Everything that the user has decided. Paths are relative to the table's directory.

    Attributes:
        classes: The class names, including those without labels.
        labels: The confirmed class of each path, or "" if the user has cleared its cell.
        skipped: The paths that the user declined to label.
        verified: The paths whose label was confirmed a second time, and so is not doubtful.
    """

    classes: tuple[str, ...] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    skipped: frozenset[str] = frozenset()
    verified: frozenset[str] = frozenset()


def validate_classes(names: Sequence[str]) -> None:
    """Raise a ManiptError unless `fit` reads each of `names` from a table as one distinct class."""
    if len(names) > MAX_CLASS_COUNT:
        raise ManiptError(f"{len(names):,} classes are over the limit of {MAX_CLASS_COUNT:,}")
    seen_names = set()
    for name in names:
        if len(name) > MAX_NAME_LENGTH:
            raise ManiptError(f"{quote_cell(name)} has more than {MAX_NAME_LENGTH} characters")
        if not is_storable(name):
            raise ManiptError(f"the class name {name!a} has a control character; remove it")
        if parse_label(name) is None:
            raise ManiptError(f"{name!r} marks a missing label in a table; choose another name")
        if normalize_class_name(name) in seen_names:
            raise ManiptError(f"the class {name!r} already exists")
        seen_names.add(normalize_class_name(name))
    parsed_names = columns.parse_tags(set(names), HEADER[1])
    for name in names:
        if parsed_names[name] != [name]:
            raise ManiptError(f"a table would read {name!r} as a list; join its words with _")


def is_storable(text: str) -> bool:
    """Return whether a table cell preserves `text`: UTF-8 without control characters or padding."""
    is_unicode = text.encode(errors="replace").decode() == text
    return is_unicode and text == escape_control_characters(text).strip()


class LabelStore:
    """The labels of one table. Each change is on disk before its method returns.

    It holds a lock on the table until `close`, and is not thread-safe. If another program edits the
    table, the edits are loaded before the next change.

    Args:
        table_path: The CSV file, which need not exist.

    Attributes:
        state: The current state. A change replaces it.

    Raises:
        ManiptError: If another process has the lock, or the file was not written by this class.
    """

    def __init__(self, table_path: Path) -> None:
        self.path = table_path.resolve()
        self.state = LabelState()
        self._state_path = self.path.with_name(f".{self.path.name}.json")
        self._history: deque[LabelState] = deque(maxlen=MAX_UNDO_STEPS)
        self._file_version: tuple[int, ...] | None = None
        self._lock = FileLock(self.path.with_name(f".{self.path.name}.lock"), thread_local=False)
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise ManiptError(
                f"another `manipt label` is using {self.path}; use its page, or stop it"
            ) from None
        except OSError as error:
            raise ManiptError(
                f"cannot write to {self.path.parent} ({error.strerror}); give a writable path "
                "with --labels"
            ) from error
        try:
            self._load_state_file()
            self.reload()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Release the lock."""
        self._lock.release()

    @property
    def can_undo(self) -> bool:
        """Whether `undo` has a change to revert."""
        return bool(self._history)

    def set_labels(self, labels: Mapping[str, str | None], overwrite: bool = True) -> None:
        """Confirm labels.

        Args:
            labels: The class of each path, or None to skip the path.
            overwrite: Whether to change paths that are already labelled or skipped.

        Raises:
            ManiptError: If a class does not exist.
        """
        state = self.reload()
        if not overwrite:
            labels = {
                path: name
                for path, name in labels.items()
                if not state.labels.get(path) and path not in state.skipped
            }
        confirmed = {path: name for path, name in labels.items() if name is not None}
        for name in confirmed.values():
            self._require_class(name)
        skipped = labels.keys() - confirmed.keys()
        repeated = {path for path, name in confirmed.items() if state.labels.get(path) == name}
        changed = labels.keys() - repeated  # Their rows move to the end, where the newest are.
        remaining = {path: name for path, name in state.labels.items() if path not in changed}
        self._commit(
            LabelState(
                state.classes,
                remaining | confirmed,
                state.skipped.difference(confirmed) | skipped,
                state.verified.difference(labels) | repeated,
            )
        )

    def keep_labels(self, paths: Iterable[str]) -> None:
        """Mark the current label of each of `paths` as verified, if it has one."""
        labels = self.reload().labels
        self.set_labels({path: labels[path] for path in paths if labels.get(path)})

    def add_classes(self, names: Iterable[str]) -> None:
        """Append the classes `names`, which must pass `validate_classes` with the others."""
        state = self.reload()
        classes = (*state.classes, *map(clean_name, names))
        validate_classes(classes)
        self._commit(replace(state, classes=classes))

    def rename_class(self, old_name: str, new_name: str) -> None:
        """Replace the class name `old_name` with `new_name`, also in every row."""
        state = self.reload()
        self._require_class(old_name)
        renamed = {old_name: clean_name(new_name)}
        classes = tuple(renamed.get(name, name) for name in state.classes)
        validate_classes(classes)
        labels = {path: renamed.get(name, name) for path, name in state.labels.items()}
        self._commit(replace(state, classes=classes, labels=labels))

    def remove_class(self, name: str) -> None:
        """Remove the class `name`, or raise a ManiptError if a photo has it."""
        state = self.reload()
        self._require_class(name)
        if name in state.labels.values():
            raise ManiptError(f"the class {name!r} has labelled photos; relabel them first")
        self._commit(replace(state, classes=tuple(n for n in state.classes if n != name)))

    def clear_history(self) -> None:
        """Prevent `undo` from reverting any change that was made so far."""
        self._history.clear()

    def undo(self) -> list[str]:
        """Revert the last change, and return the paths that it affected.

        Raises:
            ManiptError: If there is no change to revert.
        """
        state = self.reload()
        if not self._history:
            raise ManiptError("there is nothing to undo")
        previous = self._history[-1]
        self._write(previous)
        self._history.pop()
        if state.classes != previous.classes:
            return []
        paths = {path for path, _ in set(state.labels.items()) ^ set(previous.labels.items())}
        paths |= (state.skipped ^ previous.skipped) | (state.verified ^ previous.verified)
        return sorted(paths)

    def reload(self) -> LabelState:
        """Read the table if another program has changed it, and return the current state.

        Raises:
            ManiptError: If rewriting the table would lose some of its content.
        """
        file_version = self._get_file_version()
        if file_version is None or file_version == self._file_version:
            return self.state
        labels = self._read_table()
        names = dict.fromkeys(filter(None, labels.values()))
        spellings = {normalize_class_name(name): name for name in names}  # "cat" may now be "Cat".
        known_names = [spellings.get(normalize_class_name(n), n) for n in self.state.classes]
        classes = tuple(dict.fromkeys([*known_names, *names]))
        try:
            validate_classes(classes)
        except ManiptError as error:
            raise ManiptError(f"{self.path} has an invalid label: {error}") from error
        skipped = frozenset(path for path in self.state.skipped if not labels.get(path))
        self.state = replace(self.state, classes=classes, labels=labels, skipped=skipped)
        self._file_version = file_version
        self._history.clear()
        return self.state

    def _require_class(self, name: str) -> None:
        if name not in self.state.classes:
            raise ManiptError(f"there is no class {quote_cell(name)}; reload the page")

    def _get_file_version(self) -> tuple[int, ...] | None:
        with suppress(FileNotFoundError):
            stat = self.path.stat()
            return stat.st_ino, stat.st_size, stat.st_mtime_ns
        return None

    def _load_state_file(self) -> None:
        if not self._state_path.exists():
            return
        stored = read_json(self._state_path)
        try:
            self.state = LabelState(
                tuple(stored["classes"]),
                skipped=frozenset(stored["skipped"]),
                verified=frozenset(stored["verified"]),
            )
        except (KeyError, TypeError) as error:
            raise ManiptError(f"{self._state_path} is damaged; restore it") from error

    def _read_table(self) -> dict[str, str]:
        advice = (
            "so it is left unchanged. To start from its labels, give --labels NEW.csv "
            f"--import-labels {self.path}"
        )
        if not self._state_path.exists():
            raise ManiptError(f"{self.path} was not written by `manipt label`, {advice}")
        lines = read_lines(self.path)
        # A spreadsheet may have saved the table with semicolons.
        if lines and next(csv.reader([lines[0].replace(";", ",")])) != HEADER:
            raise ManiptError(f"{self.path} does not start with the header path,label, {advice}")
        if len(lines) < 2:
            return {}
        table = read_rows(self.path, {name: name for name in HEADER})
        labels: dict[str, str] = {}
        for row in table.rows:
            path, name = row.cells[0], clean_name(row.cells[1])
            if labels.setdefault(path, name) != name:
                raise ManiptError(f"{table.format_location(row)} gives {path} a second label")
        return labels

    def _commit(self, state: LabelState) -> None:
        previous = self.state
        if state != previous:
            self._write(state)
            self._history.append(previous)

    def _write(self, state: LabelState) -> None:
        """Write the hidden file first, since it marks the table as one that may be rewritten."""
        if replace(state, labels={}) != replace(self.state, labels={}) or not self._file_version:
            write_json(
                self._state_path,
                {
                    "classes": state.classes,
                    "skipped": sorted(state.skipped),
                    "verified": sorted(state.verified),
                },
            )
        mode = self.path.stat().st_mode if self.path.exists() else None
        write_atomically(self.path, format_csv([HEADER, *state.labels.items()]))
        if mode is not None:
            self.path.chmod(mode)
        self._file_version = self._get_file_version()
        self.state = state
