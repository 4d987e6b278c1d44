"""A disk cache of vectors, such as frozen CLIP's features, keyed by all that they depend on.

A table is a directory of files with named rows. Files are written atomically and never modified, so
any number of jobs can share the cache. Rows that cannot be read or written are computed again.
"""

import json
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, cached_property
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .errors import ManiptError
from .files import digest_file, digest_json, get_cache_directory, write_atomically

SHA256_GLOB = "[0-9a-f]" * 64
CACHE_FILE_PATTERNS = (
    f"{SHA256_GLOB}/*{SHA256_GLOB}.safetensors*",
    f"*{SHA256_GLOB}.safetensors*",
)  # also partial files
FLUSH_ROW_COUNT = 1024
# A smaller file could be rewritten within the resolution of its timestamps.
MIN_MEMOIZED_FILE_BYTES = 2**26
MAX_LOADED_BYTES = 2**28  # per table, in memory
_is_read_only = ContextVar("is_read_only", default=False)


@contextmanager
def read_only_cache() -> Iterator[None]:
    """Add nothing to the cache from this thread inside the block."""
    with _is_read_only.set(True):
        yield


@cache
def digest_source_directory(directory: Path) -> str:
    """Return the SHA-256 of the `*.py` files in `directory`, for use in cache keys."""
    return digest_json([digest_file(path) for path in sorted(directory.rglob("*.py"))])


def digest_large_file(path: Path) -> str:
    """Return the SHA-256 of `path`, from the cache if its inode, size and timestamps are equal."""
    stat = path.stat()
    if stat.st_size < MIN_MEMOIZED_FILE_BYTES:
        return digest_file(path)
    version = str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    table = FeatureCache("file digests").get_table(version)
    rows = table.get(["sha256"])
    if rows is None:
        rows = torch.tensor([list(bytes.fromhex(digest_file(path)))], dtype=torch.uint8)
        table.put(["sha256"], rows)
        table.flush()
    return rows.numpy().tobytes().hex()


class FeatureCache:
    """The cached tables of one model, with least-recently-used eviction.

    Args:
        scope: A JSON-serialisable value that identifies what all vectors depend on.
        check: Raises if `scope` no longer describes the model. It is called with False on each
            access, and with True before a write, when a slower check is acceptable.
    """

    def __init__(self, scope: object, check: Callable[[bool], None] = lambda _: None) -> None:
        self.scope = scope
        self.check = check
        self._remaining_bytes = 0.0  # until the directory's size is measured again

    @property
    def max_bytes(self) -> float:
        """The maximum size of the cache in bytes, from `MANIPT_CACHE_GB`."""
        gigabytes = os.environ.get("MANIPT_CACHE_GB") or 5
        try:
            return float(gigabytes) * 1e9
        except ValueError as error:
            raise ManiptError(
                f"MANIPT_CACHE_GB must be a number, not {gigabytes!r}; 0 turns the cache off"
            ) from error

    def get_table(self, key: object) -> FeatureTable:
        """Return the table for the JSON-serialisable `key` within this cache's scope."""
        return FeatureTable(
            self, get_cache_directory() / "features" / digest_json([self.scope, key])
        )

    def write(self, path: Path, content: bytes) -> None:
        """Write `content` to the cache file `path` and evict old files. OS errors are ignored."""
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content, durable=False)
            self._remaining_bytes -= len(content)
            if self._remaining_bytes < 0:
                self._evict_files(path.parent.parent)

    def _evict_files(self, directory: Path) -> None:
        """Delete the least recently used files, until a tenth of the limit is free."""
        files = [
            (path.stat(), path)
            for pattern in CACHE_FILE_PATTERNS
            for path in directory.glob(pattern)
        ]
        used_bytes = 0
        for stat, path in sorted(files, key=lambda file: -file[0].st_mtime):
            used_bytes += stat.st_size
            if used_bytes > 0.9 * self.max_bytes:
                path.unlink(missing_ok=True)
                with suppress(OSError):
                    path.parent.rmdir()
        self._remaining_bytes = 0.1 * self.max_bytes


class FeatureTable:
    """Feature vectors by name. New rows are buffered, and written at the latest by `flush`.

    Args:
        feature_cache: The cache that the table belongs to.
        directory: The directory of the table's files.
    """

    def __init__(self, feature_cache: FeatureCache, directory: Path) -> None:
        self._cache = feature_cache
        self._directory = directory
        self._is_enabled = feature_cache.max_bytes > 0
        self._loaded: dict[Path, Tensor] = {}
        self._pending_names: list[str] = []
        self._pending_features: list[Tensor] = []

    @cached_property
    def _index(self) -> dict[str, tuple[Path, int]]:
        index: dict[str, tuple[Path, int]] = {}
        for path in (
            sorted(self._directory.glob(f"{SHA256_GLOB}.safetensors")) if self._is_enabled else ()
        ):
            with suppress(OSError, SafetensorError, LookupError, TypeError, ValueError):
                with safe_open(path, "pt") as file:
                    names = json.loads(file.metadata()["rows"])
                index |= {name: (path, row) for row, name in enumerate(names)}
        return index

    def __contains__(self, name: str) -> bool:
        return name in self._index

    def get(self, names: Sequence[str]) -> Tensor | None:
        """Return the stacked rows of `names`, or None if any is missing or unreadable."""
        self._cache.check(False)
        try:
            locations = [self._index[name] for name in names]
            return torch.stack([self._load_file(path)[row] for path, row in locations])
        except OSError, SafetensorError, LookupError, ValueError:
            return None

    def put(self, names: Sequence[str], features: Tensor) -> None:
        """Buffer the rows of `features` under `names`, unless the cache is off or read-only."""
        self._cache.check(False)
        if self._is_enabled and not _is_read_only.get():
            self._pending_names += names
            # Cloned, because the caller may modify `features` in place.
            self._pending_features.append(features.clone())
            if len(self._pending_names) >= FLUSH_ROW_COUNT:
                self.flush()

    def flush(self) -> None:
        """Write the buffered rows to a new file."""
        if not self._pending_features:
            return
        self._cache.check(True)
        features, names = torch.cat(self._pending_features).cpu(), self._pending_names
        self._pending_features, self._pending_names = [], []
        metadata = {"rows": json.dumps(names), "crc": _compute_checksum(features)}
        content = safetensors.torch.save({"features": features}, metadata)
        self._cache.write(self._directory / f"{digest_json(names)}.safetensors", content)

    def _load_file(self, path: Path) -> Tensor:
        if path not in self._loaded:
            with safe_open(path, "pt") as file:
                features = file.get_tensor("features").clone()
                expected = file.metadata()["crc"]
            # Files are written without fsync, so a crash may corrupt one.
            if _compute_checksum(features) != expected:
                raise ValueError(f"{path} is damaged")
            while sum(tensor.nbytes for tensor in self._loaded.values()) > MAX_LOADED_BYTES:
                del self._loaded[next(iter(self._loaded))]
            self._loaded[path] = features
            with suppress(OSError):
                os.utime(path)
        return self._loaded[path]


def _compute_checksum(features: Tensor) -> str:
    return str(zlib.crc32(features.numpy().data))
