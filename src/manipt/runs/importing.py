"""Adapts an official code base's checkpoint to the `MethodCheckpoint` interface, for prediction."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from manipt.config.defaults import ENGINE_KEYS
from manipt.method import METHODS, Classes, Method
from manipt.models.backbone import OPENAI_MODELS, WEIGHTS_FILE, find_backbone
from manipt.models.open_clip_files import get_tokenizer
from manipt.utils.errors import ManiptError, abbreviate_list

from .coop_checkpoints import CoOpCheckpoint, find_prompts
from .hub_prompts import HUB_PREFIX, download_prompts
from .prompts import MethodCheckpoint, encode_metadata

# IVLP, MaPLe and PromptSRC ignore CTX_INIT when they have more context vectors than this.
MAX_INITIALISED_CONTEXT = 4


@dataclass(frozen=True)
class ImportedPrompts(MethodCheckpoint):
    """A Dassl checkpoint, with metadata inferred from its tensors and its log."""

    checkpoint: CoOpCheckpoint

    def get_field(self, name: str) -> Any:
        """Return the metadata field `name`. Raises ManiptError for the unrecorded class names."""
        if name == "classnames":
            raise ManiptError(
                f"{self.path} does not record its class names; give them (--classes NAME NAME ...)"
            )
        return json.loads(self.metadata[name])

    def read_prototypes(self) -> dict[tuple[str, ...], Tensor]:
        """Return an empty dict, since Dassl saves no description features."""
        return {}

    def load_into(self, method: Method) -> None:
        """Validate the checkpoint against `method`, and copy its tensors into it."""
        self.checkpoint.load_into(method)


def open_prompts(location: Path, weights: Path | None = None) -> MethodCheckpoint:
    """Open a checkpoint of this package or of an official code base.

    Args:
        location: A run directory, a checkpoint file or `hf-hub:ORG/NAME`.
        weights: Local CLIP weights, for a Dassl checkpoint.

    Returns:
        The checkpoint, with all metadata that prediction requires.

    Raises:
        ManiptError: If it is unreadable, or its backbone or settings cannot be inferred.
    """
    if location.as_posix().startswith(HUB_PREFIX):
        return download_prompts(location.as_posix(), has_local_weights=weights is not None)
    checkpoint = find_prompts(location, None, latest=True)
    if isinstance(checkpoint, MethodCheckpoint):
        return checkpoint
    tensors = checkpoint.get_learned_tensors()
    if weights and weights.is_dir():
        backbone = find_backbone(str(weights))
    else:
        name = checkpoint.get_logged_setting("MODEL.BACKBONE.NAME")
        backbone = find_backbone(name or _recognise_backbone(checkpoint), str(weights or ""))
    interpolation = checkpoint.get_logged_setting("INPUT.INTERPOLATION") or "bicubic"
    metadata = {
        "method": checkpoint.method,
        "settings": _infer_settings(checkpoint, tensors),
        "backbone": backbone.name,
        "weights": "",
        "traits": backbone.options,
        "interpolation": ENGINE_KEYS["INPUT.INTERPOLATION"].parse(
            "the logged INPUT.INTERPOLATION", interpolation
        ),
        "template": Classes.template,
        "descriptions": None,
        "custom": [],
        **dict(zip(("dataset", "subsample"), checkpoint.get_training_stage(), strict=True)),
    }
    return ImportedPrompts(checkpoint.path, tensors, encode_metadata(metadata), checkpoint)


def _infer_settings(checkpoint: CoOpCheckpoint, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Infer prompt lengths and depths from the tensor shapes, and other settings from the log."""
    text = tensors["ctx"] if "ctx" in tensors else tensors["text_prompts"]
    vision = tensors.get("vision_prompts", torch.empty(0, 1))
    length = text.shape[-2]
    method_class = METHODS[checkpoint.method]
    # CoOp's scripts also put the position into the directory name.
    path_positions = re.findall(r"_ctp(end|middle|front)\b", str(checkpoint.path.absolute()))
    inferred = {
        **dict.fromkeys(("N_CTX", "N_CTX_TEXT"), length),
        **dict.fromkeys(("PROMPT_DEPTH", "PROMPT_DEPTH_TEXT"), len(text)),
        "N_CTX_VISION": vision.shape[1],
        "PROMPT_DEPTH_VISION": len(vision),
        "CSC": text.ndim == 3,
        "CLASS_TOKEN_POSITION": checkpoint.class_position
        or (path_positions[-1] if path_positions else "end"),
        "CTX_INIT": _infer_ctx_init(checkpoint, length, deep="ctx" not in tensors),
    }
    prefix = f"TRAINER.{method_class.section}."
    if checkpoint.method == "ManiPT" and not checkpoint.has_reference_encoder:
        disabled = method_class.translate_settings({f"{prefix}SEMANTIC_REFERENCE_ENABLED": False})
        inferred |= {name.removeprefix(prefix): value for name, value in disabled.items()}
    settings = {
        name: key.parse(name, inferred.get(name, key.default))
        for name, key in method_class.keys.items()
    }
    return settings | {"PREC": "fp16"}


def _infer_ctx_init(checkpoint: CoOpCheckpoint, length: int, deep: bool) -> str:
    """Infer CTX_INIT. Inference needs it, since tokens beyond `length` stay in the prompt."""
    method_class = METHODS[checkpoint.method]
    if checkpoint.method in ("KgCoOp", "ManiPT") or (deep and length > MAX_INITIALISED_CONTEXT):
        return ""
    logged = checkpoint.get_logged_setting(f"TRAINER.{method_class.section}.CTX_INIT")
    if logged is not None:
        return logged
    first_tokens = checkpoint.prompt_state["token_suffix"][:, 0]
    if not deep or not (first_tokens == first_tokens[0]).all():
        return ""  # No token precedes every class name.
    if length < MAX_INITIALISED_CONTEXT:
        return method_class.keys["CTX_INIT"].default  # Loading checks it against the embeddings.
    raise ManiptError(
        f"{checkpoint.path} may have fixed words before the class name; put its run's log.txt "
        "beside it, which names them"
    )


def _recognise_backbone(checkpoint: CoOpCheckpoint) -> str:
    """Identify an OpenAI backbone by tensor shapes, or else by the start token's embedding."""
    start_embedding = checkpoint.prompt_state["token_prefix"].flatten(0, -2)[0].float()
    patches = checkpoint.state.get("image_encoder.conv1.weight")
    positions = checkpoint.state.get("image_encoder.positional_embedding")

    def has_matching_shapes(name: str) -> bool:
        architecture = find_backbone(name).architecture
        if architecture["text_cfg"]["width"] != len(start_embedding):
            return False
        if patches is None or positions is None:
            return True
        size, patch = (architecture["vision_cfg"].get(k) for k in ("image_size", "patch_size"))
        return patch == patches.shape[-1] and len(positions) == 1 + (size // patch) ** 2

    def has_matching_cached_weights(name: str) -> bool:
        from huggingface_hub import try_to_load_from_cache

        repository = OPENAI_MODELS[name][1].rstrip("/")
        file = try_to_load_from_cache(repository, WEIGHTS_FILE)
        if not isinstance(file, str):
            return False
        with safe_open(file, "pt") as weights:
            row = weights.get_slice("token_embedding.weight")[get_tokenizer().sot_token_id]
        return torch.allclose(row.float(), start_embedding, atol=1e-3)

    candidates = [name for name in OPENAI_MODELS if has_matching_shapes(name)]
    if len(candidates) == 1:
        return candidates[0]
    for name in candidates:
        if has_matching_cached_weights(name):
            return name
    raise ManiptError(
        f"{checkpoint.path} does not name its backbone"
        + (f", which may be {abbreviate_list(candidates, 4)}" if candidates else "")
        + "; put its run's log.txt beside it, or give a directory of CLIP weights with --weights"
    )
