"""Generates docs/api.md from the docstrings: `python tools/generate_api_reference.py`."""

import inspect
import re
from annotationlib import Format
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from types import FunctionType
from typing import Any

import manipt
from manipt import data, method
from manipt.config import Key
from manipt.data.custom.manifest import Entry, Manifest

OUTPUT_PATH = Path(__file__).resolve().parent.parent / "docs" / "api.md"
INTRODUCTION = """\
# API reference

<!-- Generated from the docstrings by `python tools/generate_api_reference.py`. Do not edit. -->

[Your own images](own-images.md#from-python) introduces the package's functions, and
[Extending manipt](extending.md) the interfaces for methods and data sets."""

# These classes also have internal members without an underscore, so their public ones are listed.
PUBLIC_MEMBERS = {
    "Classifier": ("predict", "predict_proba", "logits", "embed", "threshold"),
    "Clip": ("frozen_text",),
    "Images": ("frozen", "prompted", "encode"),
    "Manifest": ("select", "describe"),
    "Key": (),
}


def format_docstring(definition: Any) -> str:
    """Return the Google-style docstring of `definition` as Markdown."""
    blocks = []
    for block in inspect.cleandoc(definition.__doc__ or "").split("\n\n"):
        section = re.fullmatch(r"(\w+):\n(.*)", block, re.DOTALL)
        if section is None:
            blocks.append(block)
        elif section[1] in ("Args", "Attributes", "Raises"):
            items = re.sub(r"(?m)^ {4}([\w*]+):", r"- `\1`:", section[2])
            blocks += [f"**{section[1]}**", re.sub(r"(?m)^ +", "  ", items)]
        else:
            blocks.append(f"**{section[1]}:** {' '.join(section[2].split())}")
    return "\n\n".join(blocks)


def format_signature(function: Any) -> str:
    """Return the parameter list of `function` with its defaults, without `self` or annotations."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(
            function, annotation_format=Format.STRING
        ).parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    return str(inspect.Signature(parameters))


def render_definition(definition: Any) -> Iterator[str]:
    """Yield the Markdown blocks of a function, or of a class and its documented members."""
    name = definition.__name__
    yield f"### {name}"
    if inspect.isfunction(definition):
        yield f"`{name}{format_signature(definition)}`"
        yield format_docstring(definition)
        return
    docstring = format_docstring(definition)
    if "**Args**" in docstring or issubclass(definition, tuple):
        yield f"`{name}{format_signature(definition)}`"
    if definition.__base__.__module__.startswith("manipt."):
        yield f"Extends `{definition.__base__.__name__}`."
    if not docstring.startswith(f"{name}("):  # A named tuple's default repeats its signature.
        yield docstring
    public_names = [member for member in vars(definition) if not member.startswith("_")]
    for member_name in PUBLIC_MEMBERS.get(name, public_names):
        member = inspect.getattr_static(definition, member_name)
        if isinstance(member, property | cached_property):
            signature = ""
        elif isinstance(member, FunctionType | classmethod):
            signature = format_signature(getattr(definition, member_name))
        else:
            continue
        yield f"#### `{name}.{member_name}{signature}`"
        yield format_docstring(member)


def list_definitions(module: Any) -> list[Any]:
    """Return the exported functions of `module`, then its classes, then its exceptions."""
    exports = [getattr(module, name) for name in module.__all__]
    classes = list(filter(inspect.isclass, exports))
    classes.sort(key=lambda definition: issubclass(definition, Exception))
    return list(filter(inspect.isfunction, exports)) + classes


def render_reference() -> str:
    """Return the content of docs/api.md."""
    sections = {
        "`manipt`": list_definitions(manipt),
        "The manifest of a result": [Manifest, Entry],
        "`manipt.method`": list_definitions(method),
        "`manipt.data`": list_definitions(data),
        "`manipt.config`": [Key],
    }
    blocks = [INTRODUCTION]
    for title, definitions in sections.items():
        blocks.append(f"## {title}")
        for definition in definitions:
            blocks.extend(render_definition(definition))
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_reference(), encoding="utf-8")
