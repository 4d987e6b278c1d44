"""Imports installed and requested plug-ins. A stored run never triggers an import."""

import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from .errors import ManiptError, format_one_line
from .files import digest_json

ENVIRONMENT_VARIABLE = "MANIPT_PLUGINS"
ENTRY_POINT_GROUP = "manipt.plugins"
_FILE_MODULE_PREFIX = "manipt_plugin_"  # of plug-ins that are imported by path
_imported_plugins: set[str] = set()


def get_requested_plugins() -> list[str]:
    """Return the modules and files in `MANIPT_PLUGINS`, with files as absolute paths."""
    entries = re.split(f"[,{os.pathsep}]", os.environ.get(ENVIRONMENT_VARIABLE, ""))
    names = [entry.strip() for entry in entries if entry.strip()]
    return [
        str(Path(name).expanduser().resolve()) if _is_file_name(name) else name for name in names
    ]


@contextmanager
def request_plugins(names: list[str]) -> Iterator[None]:
    """Add `names` to `MANIPT_PLUGINS` inside the block, so that subprocesses inherit them."""
    previous = os.environ.get(ENVIRONMENT_VARIABLE)
    os.environ[ENVIRONMENT_VARIABLE] = os.pathsep.join([*get_requested_plugins(), *names])
    try:
        yield
    finally:
        if previous is None:
            os.environ.pop(ENVIRONMENT_VARIABLE, None)
        else:
            os.environ[ENVIRONMENT_VARIABLE] = previous


def load_plugins() -> None:
    """Import each installed or requested plug-in that is not imported yet.

    Raises:
        ManiptError: If an import fails.
    """
    for name in [*_list_installed_plugins(), *get_requested_plugins()]:
        if name not in _imported_plugins:
            _imported_plugins.add(name)  # First, because its import may look up other methods.
            try:
                if _is_file_name(name):
                    _import_file(Path(name))
                else:
                    importlib.import_module(name)
            except Exception as error:
                _imported_plugins.discard(name)
                raise ManiptError(
                    f"cannot load the plug-in {name}: {_format_import_error(error)}"
                ) from error


def get_plugin_name(module: str) -> str:
    """Return the `--plugin` argument that imports `module`, or "" for a built-in module."""
    if module.startswith("manipt."):
        return ""
    is_file = module.startswith(_FILE_MODULE_PREFIX) or module == "__main__"
    return (getattr(sys.modules.get(module), "__file__", None) or module) if is_file else module


def create_missing_plugin_error(subject: str, plugins: Iterable[str]) -> ManiptError:
    """Return the error for `subject`, a method or data set that needs the unloaded `plugins`."""
    plugins = list(plugins)
    if "__main__" in plugins:
        return ManiptError(
            f"{subject} was defined in a notebook; run its cell first, or save the cell as "
            "FILE.py and add --plugin FILE.py"
        )
    flags = " ".join(f"--plugin {name}" for name in plugins)
    return ManiptError(
        f"{subject} comes from a plug-in; if you trust it, add {flags} "
        f"(or set {ENVIRONMENT_VARIABLE})"
    )


@cache
def _list_installed_plugins() -> list[str]:
    return [entry_point.module for entry_point in entry_points(group=ENTRY_POINT_GROUP)]


def _is_file_name(name: str) -> bool:
    return name.endswith(".py") or "/" in name or os.sep in name


def _import_file(path: Path) -> None:
    name = f"{_FILE_MODULE_PREFIX}{digest_json(str(path))[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise ManiptError("there is no such Python file")
    sys.path.append(str(path.parent))  # The file may import others beside it.
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _format_import_error(error: Exception) -> str:
    """Describe `error`, with the innermost line number in a plug-in's file."""
    traceback, line = error.__traceback__, ""
    while traceback:
        if traceback.tb_frame.f_globals.get("__name__", "").startswith(_FILE_MODULE_PREFIX):
            line = f"line {traceback.tb_lineno}: "
        traceback = traceback.tb_next
    type_prefix = "" if isinstance(error, ManiptError) else f"{type(error).__name__}: "
    return f"{line}{type_prefix}{format_one_line(error)}"
