"""Fingerprints a class of a notebook cell or of the running script by its bytecode."""

import dis
import hashlib
import inspect
import re
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from .files import digest_json

# Python and copyreg add these. They depend on the cell's layout or on earlier calls.
IGNORED_ATTRIBUTES = {
    *("__doc__", "__firstlineno__", "__dict__", "__weakref__", "__slotnames__"),
    *("__annotations_cache__", "__annotate_func__", "__dataclass_fields__"),
}
GLOBAL_OPCODES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")


def digest_code(definition: object) -> str:
    """Return a digest of a class's bytecode, and of the current values that it refers to.

    It follows the user's base classes, functions, modules and variables, also those of other
    cells. Installed libraries count by name. Comments and cell numbers have no effect.

    Args:
        definition: A class or a function.
    """
    return digest_json(_describe(definition, {}))


def _is_user_module(name: str | None) -> bool:
    """Return whether the module `name` is neither manipt, nor installed, nor part of Python."""
    if name == "__main__":
        return True
    package = str(name).partition(".")[0]
    if package == "manipt" or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def _is_user_class(definition: type) -> bool:
    if definition.__module__ == "builtins":  # `exec` gives this module to its classes.
        return "__firstlineno__" in vars(definition)
    return _is_user_module(definition.__module__)


def _iterate_names(code: CodeType, globals_only: bool) -> Iterator[str]:
    """Yield the names in `code` and in its nested functions, or only those of global variables."""
    for instruction in dis.get_instructions(code):
        is_used = instruction.opname in GLOBAL_OPCODES or not globals_only
        if instruction.opcode in dis.hasname and is_used and instruction.argval[:2] != "__":
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant, globals_only)


def _get_references(function: FunctionType) -> dict[str, object]:
    """Return the global variables of `function`, and the attributes of the user's modules."""
    references: dict[str, object] = {}
    pending, visited = [("", function.__globals__)], set()
    while pending:
        prefix, namespace = pending.pop()
        # `self.settings` does not refer to a notebook's variable `settings`.
        names = set(_iterate_names(function.__code__, globals_only=not prefix))
        for name in sorted(names & namespace.keys()):
            references[prefix + name] = value = namespace[name]
            is_module = isinstance(value, ModuleType) and value not in visited
            if is_module and _is_user_module(value.__name__):
                visited.add(value)
                pending.append((f"{prefix}{name}.", vars(value)))
    return references


def _describe(value: Any, visited: dict[int, tuple[int, object]]) -> object:
    """Return a JSON value that identifies `value`, or its index if it is in `visited` already."""
    if id(value) in visited:
        return visited[id(value)][0]
    parts = _list_parts(value)
    if parts is None:
        return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
    if not isinstance(value, tuple | frozenset | CodeType):  # The compiler may share these.
        visited[id(value)] = len(visited), value  # The reference keeps its `id` from being reused.
    descriptions = [_describe(part, visited) for part in parts]
    if isinstance(value, set | frozenset):
        descriptions.sort(key=str)
    return [type(value).__name__, descriptions]


def _list_parts(value: Any) -> list[Any] | None:
    """Return the objects that determine `value`, or None if its `repr` does."""
    match value:
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names, value.co_exceptiontable]
        case FunctionType() if _is_user_module(value.__globals__.get("__name__")):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            defaults = value.__defaults__, value.__kwdefaults__
            return [value.__code__, defaults, cells, _get_references(value)]
        case type() if _is_user_class(value):
            attributes = {k: v for k, v in vars(value).items() if k not in IGNORED_ATTRIBUTES}
            return [value.__name__, value.__bases__, attributes]
        case type():
            return None
        case ModuleType():
            return [value.__name__]
        case property():
            return [value.fget, value.fset]
        case cached_property():
            return [value.func]
        case partial():
            return [value.func, value.args, value.keywords]
        case MethodType():
            return [value.__func__, value.__self__]
        case torch.Tensor():
            return [value.detach().cpu().double().numpy()]
        case np.ndarray():
            return [value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
        case Mapping():
            return list(value.items())
        case list() | tuple() | set() | frozenset():
            return list(value)
        case classmethod() | staticmethod():
            return [value.__func__]
    if inspect.getattr_static(value, "__wrapped__", None):  # a decorated function
        return [value.__wrapped__]
    is_container = isinstance(value, SimpleNamespace | Namespace | torch.nn.Module)
    if is_container or _is_user_class(type(value)):
        return [type(value), getattr(value, "__dict__", None) or repr(value)]
    return None
