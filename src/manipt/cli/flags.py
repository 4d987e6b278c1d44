"""Flags that several commands share."""

import argparse
from pathlib import Path
from typing import Any

LAYOUT = (
    *("path_column", "label_column", "split_column", "group_column"),
    *("images", "class_level", "class_from_name", "tags"),
)
IMAGE_CHECKS = ("skip_invalid", "find_groups")
HARDWARE = ("precision", "device")


def add_layout(parser: argparse.ArgumentParser) -> None:
    """Add the flags in LAYOUT to `parser`."""
    add = parser.add_argument_group("where a source can be read in more than one way").add_argument
    add("--path-column", metavar="NAME", help="the table's column of image files")
    add("--label-column", metavar="NAME", help="the table's column of classes")
    add("--split-column", metavar="NAME", help="the table's column of splits, or `none`")
    add(
        "--group-column",
        metavar="NAME",
        help="the table's column of patients, videos or the like, or `none`",
    )
    add("--images", type=Path, metavar="DIRECTORY", help="where the table's paths start")
    add("--class-level", type=int, metavar="N", help="depth of the class directories; 1 is the top")
    add(
        "--class-from-name",
        action="store_true",
        default=None,
        help="read cat_12.jpg as an image of the class cat",
    )
    add("--tags", action="store_true", default=None, help="the table has several tags per image")


def add_image_checks(parser: argparse.ArgumentParser) -> None:
    """Add the flags in IMAGE_CHECKS."""
    add = parser.add_argument
    add("--skip-invalid", action="store_true", help="list invalid files, and continue without them")
    add(
        "--no-find-groups",
        action="store_false",
        dest="find_groups",
        help="do not relate images by their names or similarity",
    )


def add_hardware(parser: argparse.ArgumentParser) -> None:
    """Add the flags in HARDWARE to `parser`."""
    add = parser.add_argument
    add(
        "--precision",
        choices=["fp16", "bf16", "fp32", "int8"],
        help="default: the fastest that keeps the accuracy",
    )
    add("--device", help="cpu, cuda, cuda:N or mps (default: a CUDA GPU if there is one)")


def add_reject_unknown(parser: argparse.ArgumentParser) -> None:
    """Add --reject-unknown to `parser`."""
    parser.add_argument(
        "--reject-unknown", action="store_true", help="answer `unknown` for images of no class"
    )


def get_overrides(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Return the flags among `names` that are set in `args`, as keyword arguments."""
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}
