"""Opens prompts that are shared on the Hugging Face Hub. Only safetensors files are read."""

import re
from contextlib import suppress
from pathlib import Path

from manipt.models import find_backbone
from manipt.models.hub import (
    MissingHubFileError,
    download_hub_file,
    get_revision,
    wrap_download_errors,
)
from manipt.utils.errors import ManiptError

from .prompts import PROMPTS_FILE, PROTOTYPES_FILE, MethodCheckpoint

HUB_PREFIX = "hf-hub:"
REQUIRED_TEXT_FIELDS = (
    "backbone",
    "weights",
    "weights_sha256",
    "interpolation",
    "dataset",
    "template",
)
REQUIRED_JSON_FIELDS = ("settings", "traits", "classnames", "descriptions")


def download_prompts(location: str, has_local_weights: bool = False) -> MethodCheckpoint:
    """Download and read the files that `manipt export --output-dir` wrote.

    The hub is asked for the latest commit each time. Without a connection, the cache is used.

    Args:
        location: `hf-hub:ORG/NAME`, optionally followed by `@` and a branch, tag or commit.
        has_local_weights: Whether the caller supplies the backbone's weights.

    Raises:
        ModelDownloadError: If the repository cannot be reached or does not exist.
        ManiptError: If it has no valid prompts, or they name weights that are a pickle.
    """
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import OfflineModeIsEnabled, RemoteEntryNotFoundError

    match = re.fullmatch(rf"{HUB_PREFIX}([^/@]+/[^/@]+)(?:@(.+))?", location)
    if not match:
        raise ManiptError(f"{location} must have the form {HUB_PREFIX}ORG/NAME[@REVISION]")
    repository, revision = match.groups()
    path = None
    with wrap_download_errors(f"prompts for {location}", "give a local directory"):
        with suppress(RemoteEntryNotFoundError):
            path = Path(hf_hub_download(repository, PROMPTS_FILE, revision=revision))
        if path:
            # This file is optional, and `read_prototypes` finds it beside the prompts.
            with suppress(MissingHubFileError, OfflineModeIsEnabled, FileNotFoundError):
                download_hub_file(repository, PROTOTYPES_FILE, get_revision(path))
    if path is None:
        raise ManiptError(
            f"{location} has no {PROMPTS_FILE}; upload the files of `manipt export --output-dir`"
        )
    checkpoint = MethodCheckpoint.read(path)
    _validate_metadata(checkpoint, location)
    if not has_local_weights:
        _reject_pickled_weights(checkpoint, location)
    return checkpoint


def _validate_metadata(checkpoint: MethodCheckpoint, location: str) -> None:
    invalid_fields = [name for name in REQUIRED_TEXT_FIELDS if name not in checkpoint.metadata]
    for name in REQUIRED_JSON_FIELDS:
        try:
            checkpoint.get_field(name)
        except KeyError, ValueError:
            invalid_fields.append(name)
    if invalid_fields:
        raise ManiptError(
            f"{location} has no valid metadata field {invalid_fields[0]!r}; export and upload it "
            "again"
        )


def _reject_pickled_weights(checkpoint: MethodCheckpoint, location: str) -> None:
    """The repository chooses the backbone, so it could name a pickle in another repository."""
    metadata = checkpoint.metadata
    backbone = find_backbone(metadata["backbone"], metadata["weights"])
    weights = backbone.with_revision(metadata.get("revision")).fetch()
    if weights.suffix != ".safetensors":
        raise ManiptError(
            f"{location} needs {weights}, which is not a safetensors file; if you trust it, "
            "pass it as `weights` (--weights)"
        )
