"""Downloads a benchmark's files into CoOp's layout. Each target is installed atomically."""

import shutil
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from tqdm import tqdm

from manipt.utils.console import get_logger
from manipt.utils.errors import ManiptError, ManiptWarning, abbreviate_list, format_one_line
from manipt.utils.files import digest_json

from .archives import extract_archive, find_member
from .benchmark import Benchmark, Splits
from .checksums import has_checksum, verify_download
from .sources import DatasetNotFoundError, Source

logger = get_logger(__name__)

LARGE_DOWNLOAD_BYTES = 10**8
MAX_RETRIES = 5  # after a dropped connection, with backoff


def read_or_download(benchmark: Benchmark, root: Path) -> Splits:
    """Read `benchmark` from the data root `root`, after downloading any missing files.

    Raises:
        ManiptError: The files are invalid or cannot be downloaded.
    """
    try:
        return benchmark.read(root)
    except DatasetNotFoundError as read_error:
        try:
            download_benchmark(benchmark, root)
        except OSError as error:  # such as a read-only data root
            raise ManiptError(
                f"{read_error}; downloading failed: {format_one_line(error)}"
            ) from error
    return benchmark.read(root)


def download_benchmark(benchmark: Benchmark, root: Path, archives: Sequence[Path] = ()) -> None:
    """Download and install the missing files of a benchmark.

    Args:
        benchmark: The benchmark.
        root: The data root.
        archives: Local files. These and the files in `root/archives` are used instead of
            downloads, and are never deleted.

    Raises:
        ManiptError: A file cannot be downloaded, or a local file is invalid.
    """
    Installer(benchmark.short_name, benchmark.sources, root, archives).install_missing()


@dataclass(frozen=True)
class Installer:
    """Installs each missing target from the first of its sources that succeeds.

    Attributes:
        name: Identifies the download in messages, and names its lock and working directory.
        sources: The sources of all targets, in order of preference.
        root: The directory that the targets are relative to.
        archives: Local files to use instead of downloads.
    """

    name: str
    sources: Sequence[Source]
    root: Path
    archives: Sequence[Path] = ()

    @property
    def _working_directory(self) -> Path:
        return self.root / ".downloads" / self.name

    def install_missing(self) -> None:
        """Install all missing targets, under a file lock.

        Raises:
            ManiptError: No source of a target succeeds.
        """
        if not self._list_needed_sources():
            return
        from filelock import FileLock

        self._validate_availability()
        self._working_directory.mkdir(parents=True, exist_ok=True)
        # With the lock, concurrent jobs download each file once.
        with FileLock(self._working_directory.with_suffix(".lock")):
            for target in dict.fromkeys(source.target for source in self.sources):
                needed = self._list_needed_sources()  # One archive may supply several targets.
                candidates = [source for source in needed if source.target == target]
                if candidates:
                    self._install_target(candidates)
            # Failed sources leave partial files.
            shutil.rmtree(self._working_directory, ignore_errors=True)

    def _list_needed_sources(self) -> list[Source]:
        return [source for source in self.sources if source.is_needed(self.root)]

    def _find_local_file(self, source: Source) -> Path | None:
        """Return the user's file for `source`. Without a URL, it may be a sibling of an archive."""
        siblings = [path.parent / source.file for path in self.archives if not source.url]
        paths = [*self.archives, self.root / "archives" / source.file, *siblings]
        return next((path for path in paths if path.name == source.file and path.is_file()), None)

    def _validate_availability(self) -> None:
        needed = self._list_needed_sources()
        for target in (self.root / source.target for source in needed):
            for link in filter(Path.is_symlink, (target, *target.parents)):
                if not link.exists():
                    raise ManiptError(f"{link} links to {link.readlink()}, which does not exist")
        available_targets = {
            source.target for source in needed if source.url or self._find_local_file(source)
        }
        unavailable = [source for source in needed if source.target not in available_targets]
        if unavailable:
            raise ManiptError(
                f"{self.name} lacks "
                f"{abbreviate_list(self.root / source.target for source in unavailable)} and "
                f"cannot be downloaded ({unavailable[0].advice}); put "
                f"{abbreviate_list(source.file for source in unavailable)} in "
                f"{self.root / 'archives'}, or correct --root"
            )

    def _install_target(self, candidates: Sequence[Source]) -> None:
        """Try each source in turn. An invalid local file is an error, not a cause to download."""
        local_sources = [
            (source, file) for source in candidates if (file := self._find_local_file(source))
        ]
        remote_sources = [(source, None) for source in candidates if source.url]
        reasons = []
        for source, file in local_sources or remote_sources:
            try:
                if file:
                    return self._install(source, file)
                return self._download(source)
            except ManiptError as error:
                reasons.append(str(error))
                logger.info(f"Could not use {file or source.url}: {error}")
        if local_sources:
            raise ManiptError(
                f"cannot use {local_sources[0][1]}: {reasons[0]}; get that file again"
            )
        preferred = remote_sources[0][0]
        raise ManiptError(
            f"{self.root / preferred.target} is missing and cannot be downloaded "
            f"({'; then '.join(reasons)}); repeat the command to continue, save {preferred.url} as "
            f"{self.root / 'archives' / preferred.file}, or correct --root"
        )

    def _download(self, source: Source) -> None:
        # Two sources may share a file name, and one must not resume the other's transfer.
        directory = self._working_directory / digest_json(source.url)[:12]
        directory.mkdir(parents=True, exist_ok=True)
        _, byte_count = _probe_url(source.url, "HEAD")
        size = tqdm.format_sizeof(byte_count, "B") if byte_count else "size unknown"
        message = f"Downloading {source.url} ({size}) into {self.root}"
        if byte_count >= LARGE_DOWNLOAD_BYTES:  # A Python caller sees warnings, but not the log.
            warnings.warn(message, ManiptWarning, stacklevel=2)
        else:
            logger.info(message)
        _fetch_file(source.url, directory / source.file)
        try:
            self._install(source, directory / source.file)
        except ManiptError:
            shutil.rmtree(directory)
            raise
        shutil.rmtree(directory)

    def _install(self, source: Source, file: Path) -> None:
        verify_download(file, source.checksum)
        temporary_directory = self._working_directory / "unpacked"
        shutil.rmtree(temporary_directory, ignore_errors=True)
        temporary_directory.mkdir(parents=True)
        try:
            if source.member:
                logger.info(f"Extracting {file.name}")
                extract_archive(file, temporary_directory)
                target_paths = self._find_extracted_targets(source, temporary_directory)
            else:
                copy = shutil.copyfile(file, temporary_directory / file.name)
                target_paths = {source.target: copy}
            for target, path in target_paths.items():
                _move_atomically(path, self.root / target)
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)

    def _find_extracted_targets(self, source: Source, directory: Path) -> dict[str, Path]:
        """Return the path of each missing target in an archive, so that it is downloaded once."""
        target_paths = {}
        for other in self._list_needed_sources():
            if (other.file, other.url) == (source.file, source.url):
                member = directory if other.member == "." else find_member(directory, other.member)
                if not member:
                    raise ManiptError(f"{source.file} does not contain {other.member!r}")
                if other.arrange:
                    other.arrange(member, self.root)
                target_paths[other.target] = member
            elif source.member != "." and other.checksum and not other.member:
                # An archive in CoOp's layout also contains the split file or the class names.
                bundled = find_member(directory, other.file)
                if bundled and bundled.is_file() and has_checksum(bundled, other.checksum):
                    target_paths[other.target] = bundled
        return target_paths


def _probe_url(url: str, method: str, offset: int = 0) -> tuple[int, int]:
    """Return the status and the Content-Length of a response, without reading its body.

    Both are 0 if there is no response, or if it is an HTML page in place of the file.
    """
    import requests

    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={offset}-"} if offset else {})
    try:
        with requests.request(method, url, headers=headers, stream=True, timeout=30) as response:
            if not response.ok:
                return response.status_code, 0
            if "text/html" not in response.headers.get("Content-Type", ""):
                return response.status_code, int(response.headers.get("Content-Length", 0))
    except OSError, ValueError:
        pass  # The download itself reports the cause.
    return 0, 0


def _fetch_file(url: str, file: Path, remaining_restarts: int = 2) -> None:
    import gdown  # The import takes 0.3 s, and most runs download nothing.

    try:
        gdown.download(
            url, str(file), resume=True, retries=MAX_RETRIES, use_cookies=False, timeout=30
        )
    except (gdown.exceptions.DownloadError, OSError) as error:
        if isinstance(error, OSError) and error.errno:  # A local error, such as a full disk.
            raise
        reason = format_one_line(error)
        if "byte range" in reason:
            # gdown reports every status but 206 in this way, also a temporary one such as 503.
            partial_files = list(file.parent.iterdir())
            status, _ = _probe_url(url, "GET", sum(path.stat().st_size for path in partial_files))
            reason = f"the server did not resume the transfer (status {status or 'unknown'})"
            if status in (HTTPStatus.OK, HTTPStatus.RANGE_NOT_SATISFIABLE):
                for path in partial_files:
                    path.unlink()
                reason = "the connection keeps dropping, and the server cannot resume"
            if remaining_restarts:
                return _fetch_file(url, file, remaining_restarts - 1)
        elif "Download is incomplete" in reason:
            reason = "the connection keeps dropping"
        raise ManiptError(reason[:160]) from error


def _move_atomically(path: Path, target: Path) -> None:
    target = target.resolve()  # A symlink to an empty directory on another disk is preserved.
    target.parent.mkdir(parents=True, exist_ok=True)
    # A rename is atomic only within one file system.
    temporary_path = target.with_name(f".{target.name}.partial")
    shutil.rmtree(temporary_path, ignore_errors=True)
    shutil.move(path, temporary_path)
    if target.is_dir():
        # It contains only hidden files and empty directories, which are the user's and are kept.
        shutil.copytree(target, temporary_path, symlinks=True, dirs_exist_ok=True)
        shutil.rmtree(target)
    temporary_path.rename(target)
