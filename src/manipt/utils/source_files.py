"""Fingerprints the source code of a plug-in."""

import ast
import hashlib
import site
import sys
from collections.abc import Iterator
from pathlib import Path

from .files import digest_json


def digest_module_source(module_name: str) -> str:
    """Return a digest of a module's file and of the local files that it imports, recursively.

    Local files are those under the module's own import root. In site-packages, only its own
    top-level package counts. The digest does not depend on paths or on line endings.

    Args:
        module_name: A module in `sys.modules`. One without a file gives an empty string.
    """
    file = Path(getattr(sys.modules.get(module_name), "__file__", None) or "").resolve()
    if file.suffix != ".py" or not file.is_file():
        return ""
    root = file.parents[module_name.count(".") + (file.name == "__init__.py")]
    is_installed = root in {
        Path(directory).resolve()
        for directory in (*site.getsitepackages(), site.getusersitepackages())
    }
    scope = root / module_name.partition(".")[0] if is_installed else root
    sources: dict[Path, bytes] = {}
    pending = [file]
    while pending:
        path = pending.pop()
        if path not in sources:
            sources[path] = path.read_bytes().replace(b"\r\n", b"\n")
            imported = _find_imported_files(sources[path], path, root)
            pending += [other for other in imported if other.is_relative_to(scope)]
    return digest_json(sorted(hashlib.sha256(source).hexdigest() for source in sources.values()))


def _find_imported_files(source: bytes, path: Path, root: Path) -> Iterator[Path]:
    """Yield the files under `root` that the import statements in `source` name."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # Python reports it if the file is ever imported.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            base, names = root, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = path.parents[node.level - 1] if node.level else root
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
        else:
            continue
        for parts in (name.split(".") for name in names):
            if parts[0] == "manipt":
                continue
            for length in range(1, len(parts) + 1):
                stem = base.joinpath(*parts[:length])
                yield from filter(Path.is_file, (stem.with_suffix(".py"), stem / "__init__.py"))
