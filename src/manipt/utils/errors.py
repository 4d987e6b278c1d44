"""The user-facing exceptions and warnings, and the formatting of their messages."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

MAX_MESSAGE_LENGTH = 900


class ManiptError(Exception):
    """Bad input. The message is one line that names the cause and the fix."""

    def __str__(self) -> str:
        return truncate_message(escape_control_characters(super().__str__()))


class RunMismatchError(ManiptError):
    """The output directory holds a run of other settings or inputs, which an overwrite replaces."""


class RunLockedError(ManiptError):
    """Another job is using the output directory."""


class ModelDownloadError(ManiptError):
    """A backbone's weights, configuration or tokenizer could not be fetched."""


class InvalidImageError(ManiptError):
    """An image could not be read or decoded."""


class ManiptWarning(UserWarning):
    """Valid input whose result may not be what the caller expects."""


def escape_control_characters(text: object, keep: str = "") -> str:
    """Return `text` with its control characters written as Python escapes, for a terminal.

    Args:
        text: A message, a name or a path.
        keep: The control characters to leave as they are, such as a message's own newlines.
    """
    return re.sub(
        r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]",
        lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1],
        str(text),
    )


def truncate_message(message: str) -> str:
    """Cut the middle of an overlong `message`, keeping its cause (first) and its fix (last)."""
    half = MAX_MESSAGE_LENGTH // 2
    if len(message) <= MAX_MESSAGE_LENGTH:
        return message
    return f"{message[:half]} ... {message[-half:]}"


def create_unknown_name_error(category: str, name: str, choices: Iterable[str]) -> ManiptError:
    """Return the error for an unknown name, which suggests the closest valid one.

    Args:
        category: What the name denotes, such as "trainer".
        name: The unknown name.
        choices: The valid names.
    """
    spellings = {option.lower(): option for option in choices}
    nearest = difflib.get_close_matches(name.lower(), spellings, n=1)
    if nearest:
        return ManiptError(f"unknown {category} {name!r}; did you mean {spellings[nearest[0]]!r}?")
    listing = abbreviate_list(spellings.values(), 20)
    return ManiptError(f"unknown {category} {name!r}; choose from {listing}")


def abbreviate_list(names: Iterable[object], max_count: int = 3) -> str:
    """Join the first `max_count` of `names` with commas, and append the count of the rest."""
    escaped = [escape_control_characters(name) for name in names]
    suffix = f" and {len(escaped) - max_count:,} more" if len(escaped) > max_count else ""
    return ", ".join(escaped[:max_count]) + suffix


def format_one_line(error: BaseException | str) -> str:
    """Return the message of a third-party `error` as one line of at most 300 characters."""
    return escape_control_characters(" ".join(str(error).split()))[:300] or type(error).__name__


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Wrap the import of an optional dependency.

    Args:
        extra: The name of the package extra that provides it.

    Raises:
        ManiptError: In place of an `ImportError`, with the command that installs `extra`.
    """
    try:
        yield
    except ImportError as error:
        raise ManiptError(
            f"{error.name} is not installed; run pip install '.[{extra}]' in the checkout"
        ) from None
