"""Downloads files from huggingface.co, with no request for a file that is cached."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from manipt.utils.errors import ModelDownloadError, format_one_line


def download_hub_file(repository: str, file: str, revision: str | None = None) -> Path:
    """Return the local path of a repository's file, and download it if it is not cached.

    Args:
        repository: The repository's ORG/NAME.
        file: The file's name in it.
        revision: The commit to prefer. The default branch is used if that cannot be fetched.

    Raises:
        MissingHubFileError: If the repository has no such file, or the cache has recorded that.
    """
    from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError

    cached = try_to_load_from_cache(repository, file, revision=revision)
    if isinstance(cached, str):
        return Path(cached)
    if cached is not _CACHED_NO_EXIST:
        with suppress(RemoteEntryNotFoundError):
            try:
                return Path(hf_hub_download(repository, file, revision=revision))
            except (HfHubHTTPError, OSError) as error:
                if revision is None or isinstance(error, RemoteEntryNotFoundError):
                    raise
                return download_hub_file(repository, file)
    raise MissingHubFileError(f"{repository} has no file {file}")


class MissingHubFileError(FileNotFoundError):
    """The repository exists, and does not have the file."""


def get_revision(path: Path) -> str:
    """Return the commit of a file in the hub's cache, or "" for any other file."""
    return path.parent.name if path.parent.parent.name == "snapshots" else ""


def get_blob_digest(path: Path) -> str:
    """Return the SHA-256 under which the hub's cache stores `path`, without reading the file.

    It is "" for any other file, and for one that was modified after the cache linked to it.
    """
    blob = path.resolve()
    is_blob = blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name)
    is_unmodified = path.is_symlink() and blob.stat().st_mtime_ns <= path.lstat().st_mtime_ns
    return blob.name if is_blob and is_unmodified else ""


@contextmanager
def wrap_download_errors(
    description: str,
    alternative: str = "give a directory that holds the model's files as the backbone",
) -> Iterator[None]:
    """Turn any failure of a download into a ModelDownloadError that names its remedy.

    Args:
        description: What is downloaded, such as "weights for ViT-B/16".
        alternative: The remedy that needs no download.
    """
    try:
        yield
    except Exception as error:  # huggingface_hub propagates the errors of its HTTP library.
        from huggingface_hub.errors import (
            GatedRepoError,
            HFValidationError,
            RepositoryNotFoundError,
        )

        causes = (error, error.__cause__, error.__context__)  # open_clip wraps the hub's errors.
        if any(isinstance(cause, GatedRepoError) for cause in causes):
            remedy = "the repository is gated, so accept its terms and run `hf auth login`"
        elif any(isinstance(c, RepositoryNotFoundError | HFValidationError) for c in causes):
            remedy = "check the repository's name, and run `hf auth login` if it is private"
        elif isinstance(error, MissingHubFileError):
            remedy = "choose a repository in open_clip's format"
        else:
            remedy = "connect to huggingface.co once"
        raise ModelDownloadError(
            f"no {description}: {remedy}, or {alternative} ({format_one_line(error)})"
        ) from error
