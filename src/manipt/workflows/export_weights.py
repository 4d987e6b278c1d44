"""Exports a run for other libraries: its class embeddings, and a merged open_clip checkpoint."""

import io
import json
import shutil
import warnings
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from manipt.inference.classifier import Classifier
from manipt.method import LoRA, Method, TunedNorm, unit
from manipt.models import Clip, Images, find_backbone
from manipt.models.backbone import CONFIG_FILE, WEIGHTS_FILE, Backbone
from manipt.models.families import Family
from manipt.models.siglip_vision import TIMM_NAMES
from manipt.models.weights import read_state_dict
from manipt.utils.errors import ManiptError, ManiptWarning
from manipt.utils.files import write_atomically

EMBEDDINGS_FILE = "class_embeddings.npz"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
# The start of the keys of a block's layer in open_clip, by the layer's name here.
BLOCK_KEYS = {
    **dict.fromkeys("qkv", "attn.in_proj_"),
    "out": "attn.out_proj.",
    "up": "mlp.c_fc.",
    "down": "mlp.c_proj.",
    "ln_1": "ln_1.",
    "ln_2": "ln_2.",
}
LOGIT_TOLERANCE = 1e-3
FEATURE_TOLERANCE = 1e-4


def _create_probe_images(clip: Clip) -> Images:
    """Return fixed random images, on which an export is compared with the method."""
    colours = torch.rand(3, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    pixels = F.interpolate(255 * colours, clip.backbone.image_size, mode="bilinear")
    return Images(clip.vision, clip.normalize(pixels.byte()))


@torch.no_grad()
def _encode_embeddings(model: Classifier) -> bytes:
    """Return the content of the npz file, after checking that it reproduces the probabilities."""
    method, clip = model.method, model.method.clip
    if method.head is not None and method.head.covers_any_class:
        raise ManiptError(
            "the run has a kernel head, which no class embeddings can reproduce; export it with "
            "--onnx, or train without a head, as with `fit --trainer CoOp`"
        )
    error = ManiptError(
        f"the logits of {type(method).__name__} are not similarities to one embedding per class; "
        "export it with --onnx"
    )
    # A further term, such as a cache's votes, may vanish on the probe images.
    hooks = {
        name
        for name in ("forward", "scores", "logits", "final_class_features")
        if getattr(type(method), name) is not getattr(Method, name)
    }
    if hooks and "final_class_features" not in hooks:
        raise error
    images, class_features = _create_probe_images(clip), model.scorer.class_features
    features = unit(method.image_features(images))
    embeddings = unit(method.final_class_features(class_features))
    if embeddings.shape != (len(model.classnames), features.shape[-1]) or not torch.allclose(
        (clip.scale * features @ embeddings.T).log_softmax(-1),
        method(images, class_features).log_softmax(-1),
        atol=LOGIT_TOLERANCE,
    ):
        raise error
    is_frozen = torch.allclose(features, unit(images.frozen), atol=FEATURE_TOLERANCE)
    file = io.BytesIO()
    np.savez(
        file,
        classnames=np.array(model.classnames),
        embeddings=embeddings.numpy(),
        logit_scale=np.float32(clip.scale),
        logit_bias=np.float32(clip.bias),
        image_encoder=np.array("frozen" if is_frozen else "tuned"),
    )
    return file.getvalue()


def export_embeddings(model: Classifier, path: Path) -> list[Path]:
    """Write one unit vector per class, whose similarities to `model.embed` give the logits.

    Args:
        model: An fp32 classifier on the CPU.
        path: A new npz file. Its arrays are `classnames`, `embeddings`, `logit_scale`, `logit_bias`
            and `image_encoder`, which is "frozen" if the backbone's own image features will do.

    Returns:
        The file that was written.

    Raises:
        ManiptError: If `path` exists, or no embeddings reproduce the model's probabilities.
    """
    if path.exists():
        raise ManiptError(f"{path} exists; choose another name for --embeddings")
    content = _encode_embeddings(model)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
    return [path]


def _get_key_prefix(layer_name: str, backbone: Backbone) -> str | None:
    """Return the start of a layer's keys in open_clip, or None for a layer outside the blocks."""
    match layer_name.split("/"):
        case ["vision", index, layer] if backbone.family is Family.SIGLIP:
            timm_keys = {key: timm_key for timm_key, key in TIMM_NAMES.items()}
            return f"visual.trunk.blocks.{index}.{timm_keys[BLOCK_KEYS[layer]]}"
        case [tower, index, layer]:
            text_prefix = "text." if backbone.family is Family.SIGLIP else ""
            prefix = "visual." if tower == "vision" else text_prefix
            return f"{prefix}transformer.resblocks.{index}.{BLOCK_KEYS[layer]}"
    return None


def _find_edits(method: Method) -> dict[str, nn.Module]:
    """Return the method's edits, by the name of the layer that each applies to."""
    modules = {name.rpartition(".")[2]: module for name, module in method.named_modules()}
    return {name: m for name, m in modules.items() if name.startswith(("text/", "vision/"))}


@torch.no_grad()
def _merge_edits(method: Method) -> dict[str, Tensor]:
    """Return the backbone's state dict with the method's edits applied."""
    backbone, edits = method.clip.backbone, _find_edits(method)
    if not edits:
        raise ManiptError(
            f"{type(method).__name__} tunes no weights, so there is nothing to merge; export it "
            "with --embeddings or --onnx"
        )
    state = read_state_dict(backbone.fetch())
    for name, edit in edits.items():
        prefix = _get_key_prefix(name, backbone)
        if prefix and type(edit) is TunedNorm:
            state |= {f"{prefix}{key}": tensor for key, tensor in edit.state_dict().items()}
        elif prefix and type(edit) is LoRA:
            weight = state[f"{prefix}weight"].to(torch.float32, copy=True)
            # One matrix holds the rows of q, k and v.
            rows = dict(zip("qkv", weight.tensor_split(3), strict=True)).get(name[-1], weight)
            rows += edit.scale * edit.up.weight @ edit.down.weight
            state[f"{prefix}weight"] = weight
        else:
            raise ManiptError(
                f"the {type(edit).__name__} of {name} cannot be merged, since it is no LoRA or "
                "TunedNorm inside a block; export the run with --onnx"
            )
    return {key: tensor.contiguous() for key, tensor in state.items()}


@torch.no_grad()
def _validate_image_encoder(method: Method, directory: Path) -> None:
    """Check that the checkpoint in `directory` computes the method's image features."""
    actual = _create_probe_images(Clip(find_backbone(str(directory)))).frozen
    expected = method.image_features(_create_probe_images(method.clip))
    if actual.shape != expected.shape or not torch.allclose(
        unit(actual), unit(expected), atol=FEATURE_TOLERANCE
    ):
        raise ManiptError(
            f"{type(method).__name__} changes the image features by more than their weights, as "
            "visual prompts do, so open_clip cannot run it; export it with --onnx"
        )


def export_open_clip(model: Classifier, directory: Path) -> list[Path]:
    """Write the backbone with the method's weight updates merged, in open_clip's hub layout.

    EMBEDDINGS_FILE holds the method's classifier, which the text encoder alone may not reproduce.

    Args:
        model: An fp32 classifier on the CPU.
        directory: A new or empty directory, which open_clip loads as `local-dir:DIRECTORY`.

    Returns:
        The files that were written.

    Raises:
        ManiptError: If `directory` is not empty, or the method's changes are not weight updates.
    """
    if directory.exists() and any(directory.iterdir()):
        raise ManiptError(f"{directory} is not empty; choose another directory for --open-clip")
    method, backbone = model.method, model.method.clip.backbone
    state = _merge_edits(method)
    preprocessing = {
        "size": backbone.image_size,
        "mean": backbone.mean,
        "std": backbone.std,
        "interpolation": model.transform.interpolation,
        "resize_mode": backbone.resize_mode,
    }
    config = {"model_cfg": backbone.architecture, "preprocess_cfg": preprocessing}
    directory.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".", dir=directory.parent) as temporary_path:
        staged = Path(temporary_path)
        safetensors.torch.save_file(state, staged / WEIGHTS_FILE)
        (staged / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")
        for name in TOKENIZER_FILES if backbone.family is Family.SIGLIP else ():
            with suppress(FileNotFoundError):  # Not every tokenizer has the last one.
                shutil.copyfile(backbone.resolve_tokenizer_file(name), staged / name)
        _validate_image_encoder(method, staged)
        try:
            (staged / EMBEDDINGS_FILE).write_bytes(_encode_embeddings(model))
        except ManiptError as error:
            message = f"The checkpoint has the tuned encoders but not the classifier: {error}"
            warnings.warn(message, ManiptWarning, stacklevel=2)
        directory.mkdir(exist_ok=True)
        return [file.replace(directory / file.name) for file in sorted(staged.iterdir())]
