"""A registry of trainers or data sets, which importing their modules populates."""

import importlib
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path

from .errors import ManiptError, create_unknown_name_error
from .plugins import create_missing_plugin_error, get_plugin_name, load_plugins
from .source_files import digest_module_source


class Registry[T]:
    """Entries by name, from every module of a package and from the plug-ins.

    Args:
        category: What an entry is called in error messages.
        package: The package whose modules register the built-in entries.
    """

    def __init__(self, category: str, package: str) -> None:
        self._category = category
        self._package = package
        self._entries: dict[str, T] = {}
        self._modules: dict[str, str] = {}
        self._source_digests: dict[str, str] = {}
        self._has_builtin_entries = False

    def add(self, name: str, entry: T, module: str) -> None:
        """Register an entry.

        Args:
            name: The name to look it up by.
            entry: The registered object.
            module: The declaring module. It may be imported twice, by path and by name.

        Raises:
            ManiptError: If another file has registered `name`.
        """
        if not module.startswith(self._package):
            self._import_builtin_modules()  # A plug-in must not shadow a built-in entry.
        path = _get_module_path(module)
        if name in self._entries and _get_module_path(self._modules[name]) != path:
            raise ManiptError(f"the {self._category} name {name!r} is taken; choose another")
        self._entries[name] = entry
        self._modules[name] = module
        if get_plugin_name(module):  # Hashed now, because the file may be edited later.
            # A script also holds the calls that use the entry, whose edits must not count.
            is_script = module == "__main__"
            self._source_digests[name] = "" if is_script else digest_module_source(module)

    def get_entries(self) -> dict[str, T]:
        """Return all entries by name, after importing the built-in modules and the plug-ins."""
        self._import_builtin_modules()
        load_plugins()
        return dict(self._entries)

    def find(self, name: str, plugins: Sequence[str] = ()) -> T:
        """Return the entry that is registered as `name`.

        Args:
            name: The entry's name.
            plugins: The plug-ins that a stored run records, which the error message suggests.

        Raises:
            ManiptError: If `name` is not registered.
        """
        entries = self.get_entries()
        if name in entries:
            return entries[name]
        if plugins:
            raise create_missing_plugin_error(f"the {self._category} {name}", plugins)
        raise create_unknown_name_error(self._category, name, entries)

    __getitem__ = find

    def get_plugin(self, name: str) -> str:
        """Return the plug-in that registered `name`, or "" for a built-in or unknown entry."""
        return get_plugin_name(self._modules[name]) if name in self._modules else ""

    def get_source_digest(self, name: str) -> str:
        """Return the digest of the code that registered `name`, or "" for a shipped entry."""
        from .code_digest import digest_code

        if name not in self._source_digests:
            return ""
        # A notebook's entry is hashed at each use, because other cells can change its globals.
        return self._source_digests[name] or digest_code(self._entries[name])

    def _import_builtin_modules(self) -> None:
        if not self._has_builtin_entries:
            for module in pkgutil.iter_modules(importlib.import_module(self._package).__path__):
                importlib.import_module(f"{self._package}.{module.name}")
            self._has_builtin_entries = True


def _get_module_path(module: str) -> Path:
    return Path(getattr(sys.modules.get(module), "__file__", None) or module).resolve()
