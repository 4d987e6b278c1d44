"""Builds a model and its tokenizer with open_clip, without running any code from the hub."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from manipt.utils.errors import ManiptError, format_one_line
from manipt.utils.seeds import use_seed

from .backbone import CONFIG_FILE, Backbone
from .families import Config
from .hub import wrap_download_errors
from .weights import create_mismatch_error

TIKTOKEN_FILE_KEYS = "tiktoken_bpe_path", "tiktoken_config_path"


def load_model(backbone: Backbone, path: Path) -> Any:
    """Build an open_clip model, leaving the caller's random state unchanged.

    Args:
        backbone: The architecture.
        path: The weights file.

    Returns:
        The frozen model, in fp32 on the CPU.

    Raises:
        ManiptError: If the model cannot be built, needs remote code, or does not match the weights.
    """
    import open_clip

    if backbone.text_config.get("hf_model_name"):
        _reject_remote_code(backbone)
    try:
        with _write_temporary_config(backbone.architecture) as name, use_seed(0):
            model = open_clip.create_model(name, load_weights=False, pretrained_text=False)
    except Exception as error:  # Each tower's library raises its own exception types.
        raise ManiptError(
            f"open_clip cannot build {backbone.name}; check its configuration, or upgrade "
            f"open_clip_torch and timm ({format_one_line(error)})"
        ) from error
    try:
        open_clip.load_checkpoint(model, str(path), strict=True, weights_only=True)
    except Exception as error:
        raise create_mismatch_error(path, backbone.name, format_one_line(error)) from error
    return model.float().eval().requires_grad_(False)


def load_tokenizer(backbone: Backbone) -> Any:
    """Return open_clip's tokenizer for `backbone`.

    Raises:
        ModelDownloadError: If the tokenizer cannot be downloaded or loaded.
    """
    import open_clip

    config = backbone.text_config
    with wrap_download_errors(f"tokenizer for {backbone.name}"):
        if config.get("hf_tokenizer_name") and config.get("tokenizer_type") != "tiktoken":
            # Through `get_tokenizer`, transformers would offer to run a repository's own code.
            return open_clip.tokenizer.HFTokenizer(
                backbone.tokenizer_source,
                context_length=config.get("context_length", 77),
                tokenizer_mode=config.get("tokenizer_mode"),
                **config.get("tokenizer_kwargs", {}) | {"trust_remote_code": False},
            )
        files = {
            key: str(backbone.resolve_file(config[key]))
            for key in TIKTOKEN_FILE_KEYS
            if config.get(key)
        }
        config_key = "text_cfg" if "text_cfg" in backbone.architecture else "multimodal_cfg"
        with _write_temporary_config(backbone.architecture | {config_key: config | files}) as name:
            return open_clip.get_tokenizer(name)


@contextmanager
def _write_temporary_config(architecture: Config) -> Iterator[str]:
    """Yield an open_clip name for `architecture`, and suppress the missing-weights warning."""
    logger = logging.getLogger("open_clip.factory")
    with TemporaryDirectory() as directory:
        Path(directory, CONFIG_FILE).write_text(json.dumps({"model_cfg": architecture}))
        disabled, logger.disabled = logger.disabled, True
        try:
            yield f"local-dir:{directory}"
        finally:
            logger.disabled = disabled


def _reject_remote_code(backbone: Backbone) -> None:
    """Raise ManiptError if transformers would download a model class or a kernel."""
    from transformers import CONFIG_MAPPING, MODEL_MAPPING, PretrainedConfig

    name = backbone.text_config["hf_model_name"]
    with wrap_download_errors(f"configuration of {name}", "copy it into the Hugging Face cache"):
        config = PretrainedConfig.get_config_dict(name)[0]
    model_type = str(config.get("model_type"))
    settings = [*config.items(), *(backbone.text_config.get("hf_model_config") or {}).items()]
    kernels = [value for key, value in settings if "implementation" in key]
    is_built_in = model_type in CONFIG_MAPPING and CONFIG_MAPPING[model_type] in MODEL_MAPPING
    if not is_built_in or any(kernel not in (None, "eager", "sdpa") for kernel in kernels):
        raise ManiptError(
            f"the text tower {name} of {backbone.name} needs code that is not part of "
            "transformers, and manipt runs none from the hub; choose another backbone"
        )
