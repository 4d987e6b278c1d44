"""Extracts the archives of benchmarks and of users."""

import lzma
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

from manipt.utils.console import get_logger
from manipt.utils.errors import ManiptError, format_one_line
from manipt.utils.files import digest_file, digest_json, get_cache_directory

from .image_files import is_system_file
from .sources import is_present

logger = get_logger(__name__)

MAX_SEARCH_DEPTH = 4
MAX_EXTRACTED_BYTES = 20 * 10**9  # of a user's zip or parquet files
MAX_MEMBER_COUNT = 1_000_000
ARCHIVE_ERRORS = (
    tarfile.TarError,
    zipfile.BadZipFile,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    RuntimeError,  # zipfile raises it for a password or an unknown compression method
)


@contextmanager
def _wrap_archive_errors(archive: Path) -> Iterator[None]:
    try:
        yield
    except ARCHIVE_ERRORS as error:
        raise ManiptError(
            f"cannot unpack {archive.name} ({format_one_line(error)[:120]})"
        ) from error


def extract_archive(archive: Path, directory: Path) -> None:
    """Extract a benchmark's zip or tar `archive`. No member is written outside `directory`.

    Raises:
        ManiptError: The archive is corrupt or encrypted.
    """
    with _wrap_archive_errors(archive):
        if archive.suffix == ".zip":
            with zipfile.ZipFile(archive) as zip_file:
                zip_file.extractall(directory)
        else:
            with tarfile.open(archive) as tar:  # ImageNetV2's .tar.gz is not compressed.
                tar.extractall(directory, filter="data")


def check_extracted_size(file: Path, byte_count: int, member_count: int) -> None:
    """Raise a ManiptError if the content of `file` is over the limits for users' archives."""
    if byte_count > MAX_EXTRACTED_BYTES or member_count > MAX_MEMBER_COUNT:
        raise ManiptError(
            f"{file} contains at least {byte_count / 1e9:,.1f} GB in {member_count:,} files, and "
            f"the limit is {MAX_EXTRACTED_BYTES / 1e9:g} GB and {MAX_MEMBER_COUNT:,} files; "
            "extract it yourself, and pass the directory"
        )


def extract_to_cache(
    files: Sequence[Path], write: Callable[[Path], None], options: object = None
) -> Path:
    """Return the cache directory for the content of `files`, which is complete or absent.

    Args:
        files: The archives. Their digests are the cache key.
        write: Extracts them into the directory that it is passed, on a cache miss.
        options: Any other JSON value that the result depends on.
    """
    key = digest_json([options, *map(digest_file, files)])
    directory = get_cache_directory().absolute() / "extracted" / key[:32]
    if not directory.is_dir():
        logger.info(f"Extracting {files[0]} to {directory}")
        directory.parent.mkdir(parents=True, exist_ok=True)
        temporary_directory = Path(tempfile.mkdtemp(suffix=".partial", dir=directory.parent))
        try:
            write(temporary_directory)
            temporary_directory.rename(directory)
        except OSError:
            if not directory.is_dir():  # Otherwise another process has finished first.
                raise
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)
    return directory


def extract_zip(archive: Path) -> Path:
    """Extract a user's zip file into the cache, and return the directory.

    Raises:
        ManiptError: The archive is corrupt, encrypted or over the limits, two members have one
            path, or a member's path leaves the directory.
    """
    with _wrap_archive_errors(archive), _open_zip(archive) as zip_file:
        members = zip_file.infolist()
        check_extracted_size(archive, sum(member.file_size for member in members), len(members))
        paths = set()
        for member in members:
            member.filename = member.filename.replace("\\", "/")  # as PowerShell writes them
            path = PureWindowsPath(member.filename)
            if not member.is_dir() and (path.anchor or ".." in path.parts or path.parts in paths):
                raise ManiptError(
                    f"the member {member.filename!r} of {archive} is repeated, or is not a path "
                    "inside the archive; create the archive again"
                )
            paths.add(path.parts)
        return extract_to_cache([archive], lambda target: zip_file.extractall(target, members))


def _open_zip(archive: Path) -> zipfile.ZipFile:
    try:  # macOS writes UTF-8 names without the flag that declares them.
        return zipfile.ZipFile(archive, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        return zipfile.ZipFile(archive)


def find_member(directory: Path, name: str) -> Path | None:
    """Search an extracted archive breadth-first, down to `MAX_SEARCH_DEPTH` levels.

    Args:
        directory: The root of the extracted archive.
        name: The file or directory to find. A nested `NAME.tar.gz` is extracted first.

    Returns:
        The shallowest match, or None if there is none.
    """
    level = [directory]
    for _ in range(MAX_SEARCH_DEPTH):
        for parent in level:
            nested_archive = parent / f"{name}.tar.gz"
            if nested_archive.is_file():  # Caltech-101's zip contains a tar.
                extract_archive(nested_archive, parent)
            if is_present(parent / name):
                return parent / name
        entries = (entry for parent in level for entry in parent.iterdir())
        level = sorted(
            entry for entry in entries if not is_system_file(entry.name) and entry.is_dir()
        )
    return None
