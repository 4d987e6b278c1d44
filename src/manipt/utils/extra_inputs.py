"""The inputs beyond the labelled training images, which make two results incomparable."""

from collections.abc import Iterable
from enum import StrEnum

from .errors import ManiptError


class ExtraInput(StrEnum):
    """Something that a result has used besides its labelled training images."""

    TEST_IMAGES = "test_images"
    UNLABELLED_IMAGES = "unlabelled_images"
    TEACHER = "teacher"


ExtraInputs = tuple[ExtraInput, ...]  # distinct, in the order of `ExtraInput`


def parse_extra_inputs(names: Iterable[str], source: object = "extra_inputs") -> ExtraInputs:
    """Convert names to distinct `ExtraInput` members, in their order of definition.

    Args:
        names: Values of `ExtraInput`.
        source: The origin of `names`, for the error message.

    Raises:
        ManiptError: If a name is unknown.
    """
    names = list(names)
    for name in names:
        if name not in list(ExtraInput):
            raise ManiptError(
                f"{source}: {name!r} is not an extra input; expected {', '.join(ExtraInput)}"
            )
    return tuple(member for member in ExtraInput if member in names)


def describe_extra_inputs(names: Iterable[str]) -> str:
    """Return a phrase for `names`, such as "with unlabelled images and a teacher", or ""."""
    nouns = [
        "a teacher" if member is ExtraInput.TEACHER else member.replace("_", " ")
        for member in parse_extra_inputs(names)
    ]
    return f"with {' and '.join(nouns)}" if nouns else ""
