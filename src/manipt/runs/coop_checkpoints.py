"""Reads the `model.pth.tar-N` checkpoints of the official ManiPT and CoOp-family code bases."""

import re
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from typing import Any
from zipfile import is_zipfile

import torch
from torch import Tensor

from manipt.method import Method
from manipt.models.families import Family
from manipt.models.open_clip_files import get_tokenizer
from manipt.utils.errors import ManiptError, abbreviate_list, format_one_line

from .commit import recover_commit
from .prompts import PROMPTS_FILE, MethodCheckpoint, load_state_dict_strict

State = dict[str, Tensor]

# The first of these keys that a checkpoint contains identifies its method.
METHOD_BY_KEY = {
    "adapter_image.fc.0.weight": "CoPrompt",
    "prompt_learner.cross_prompts_visual.0": "ManiPT",
    "prompt_learner.proj.weight": "MaPLe",
    "prompt_learner.ZS_image_encoder.proj": "PromptSRC",
    "prompt_learner.ctx": "IVLP",
    "bias_vectors": "KgCoOp",
    "meta_net.linear2.weight": "CoCoOp",
    "ctx": "CoOp",
}
MALFORMED_FILE_ERRORS = RuntimeError, ValueError, EOFError, LookupError, TypeError, AttributeError
MANIPT_PROMPTS = {"text_prompts": "cross_prompts_text", "vision_prompts": "cross_prompts_visual"}


def find_prompts(
    location: Path, epoch: int | None, latest: bool = False
) -> MethodCheckpoint | CoOpCheckpoint:
    """Open a checkpoint in this package's format or in that of an official code base.

    Args:
        location: A run directory or a checkpoint file.
        epoch: The epoch to load, or None for the best or only checkpoint.
        latest: Whether to load the last epoch of a Dassl directory that has no best model.

    Returns:
        The checkpoint.

    Raises:
        ManiptError: If `location` has no readable checkpoint, or several that match.
    """
    recover_commit(location.parent if location.suffix == ".safetensors" else location)
    if location.is_file() and location.suffix != ".safetensors":
        if re.search(r"\.(pth?|tar)\b", location.name) or is_zipfile(location):
            return CoOpCheckpoint.read(location)
        return MethodCheckpoint.find(location)
    files = sorted(f for prefix in ("", "*/") for f in location.glob(f"{prefix}model*.pth.tar*"))
    if not files or (location / PROMPTS_FILE).exists():
        return MethodCheckpoint.find(location, epoch)
    if len({file.parent for file in files}) > 1:
        raise ManiptError(
            f"{location} holds checkpoints of several models; give one of their directories"
        )
    if latest and not any(file.name == "model-best.pth.tar" for file in files):
        return CoOpCheckpoint.read(max(files, key=_parse_epoch))
    return CoOpCheckpoint.read(_select_file(files, epoch))


def _parse_epoch(path: Path) -> int:
    match = re.search(r"\.tar-(\d+)$", path.name)
    return int(match[1]) if match else 0


def _select_file(files: list[Path], epoch: int | None) -> Path:
    by_name = {file.name: file for file in files}
    if epoch is None and len(files) == 1:
        return files[0]
    expected_name = "model-best.pth.tar" if epoch is None else f"model.pth.tar-{epoch}"
    if expected_name not in by_name:
        raise ManiptError(
            f"{files[0].parent} has {abbreviate_list(by_name, 6)}; choose one with --load-epoch"
        )
    return by_name[expected_name]


class _Placeholder:
    """Replaces any pickled object, such as the optimizer inside Dassl's scheduler."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


def _load_weights_only(path: Path) -> Any:
    """Load `path` without running its code, with a placeholder for each disallowed class."""

    def create_placeholder(name: str) -> Any:
        if name.endswith((".defaultdict", ".dict")):
            return lambda *arguments: {}
        return type("Placeholder", (_Placeholder,), {})

    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals([(create_placeholder(name), name) for name in names]):
        return torch.load(path, map_location="cpu", weights_only=True)


@dataclass(frozen=True)
class CoOpCheckpoint:
    """A checkpoint that Dassl saved. It supports the loading interface of `MethodCheckpoint`.

    Attributes:
        path: The checkpoint file.
        state: Its state dict.
        log: The run's log.txt, the only record of its settings, or "" if that is missing.
    """

    path: Path
    state: State
    log: str

    @classmethod
    def read(cls, path: Path) -> CoOpCheckpoint:
        """Read the checkpoint at `path`, and the log.txt in its parent or grandparent directory.

        Raises:
            ManiptError: If the file is not a readable Dassl checkpoint.
        """
        try:
            stored = _load_weights_only(path)["state_dict"]
            state = {key.removeprefix("module."): value for key, value in stored.items()}
        except (UnpicklingError, *MALFORMED_FILE_ERRORS) as error:
            has_code = isinstance(error, UnpicklingError)
            cause = "it asks to run code" if has_code else format_one_line(error)
            raise ManiptError(
                f"{path} is not a readable Dassl checkpoint ({cause}); give the run's directory, "
                "or get the file again"
            ) from error
        logs = [directory / "log.txt" for directory in path.absolute().parents[:2]]
        log = next(filter(Path.is_file, logs), None)
        return cls(path, state, log.read_text(errors="replace") if log else "")

    def get_logged_setting(self, key: str) -> str | None:
        """Return the value of the dotted `key` in the log's configuration, or None if absent."""
        *sections, leaf = key.split(".")
        pattern = "".join(
            rf"{'  ' * depth}{name}:\n(?:{'  ' * (depth + 1)}.*\n)*?"
            for depth, name in enumerate(sections)
        )
        match = re.search(rf"^{pattern}{'  ' * len(sections)}{leaf}:(.*)", self.log, re.MULTILINE)
        return match[1].strip() if match else None

    @property
    def epoch(self) -> int:
        """The epoch in the file name, or 0."""
        return _parse_epoch(self.path)

    @property
    def method(self) -> str:
        """The name of the method that saved the checkpoint. Raises ManiptError if unsupported."""
        name = next((name for key, name in METHOD_BY_KEY.items() if key in self.state), None)
        if name is None or name == "CoPrompt":
            raise ManiptError(
                f"{self.path} is from {name or 'an unknown method'}; only checkpoints of CoOp, "
                "KgCoOp, CoCoOp, IVLP, MaPLe, PromptSRC and ManiPT can be imported"
            )
        return name

    @property
    def prompt_state(self) -> State:
        """The state dict, without the prefix `prompt_learner`."""
        return {name.removeprefix("prompt_learner."): value for name, value in self.state.items()}

    @property
    def has_reference_encoder(self) -> bool:
        """Whether ManiPT's frozen image branch was enabled, and so saved with the prompts."""
        return any(key.startswith("semantic_visual_reference_encoder.") for key in self.state)

    @property
    def class_position(self) -> str | None:
        """The trained CLASS_TOKEN_POSITION, if known. KgCoOp logs the setting but ignores it."""
        if self.method != "CoOp":
            return "end"
        return self.get_logged_setting("TRAINER.COOP.CLASS_TOKEN_POSITION")

    def get_learned_tensors(self) -> State:
        """Return the learned tensors under this package's parameter names.

        Raises:
            ManiptError: If a tensor is missing or malformed.
        """
        method = self.method
        state = self.prompt_state
        for name in ("ctx", "token_prefix", "token_suffix"):
            if not isinstance(state.get(name), Tensor) or state[name].ndim < 2:
                raise ManiptError(f"{self.path} is not a complete {method} checkpoint: no {name}")
        try:
            return _translate_state(method, state)
        except (KeyError, RuntimeError, TypeError) as error:
            raise ManiptError(
                f"{self.path} is not a complete {method} checkpoint: {format_one_line(error)}"
            ) from error

    def get_custom_text_keys(self) -> list[str]:
        """Return an empty list, since Dassl does not record which settings were overridden."""
        return []

    def get_training_stage(self) -> tuple[str, str]:
        """Return the logged DATASET.NAME and DATASET.SUBSAMPLE_CLASSES, or "" where unknown."""
        dataset = self.get_logged_setting("DATASET.NAME") or ""
        return dataset, self.get_logged_setting("DATASET.SUBSAMPLE_CLASSES") or ""

    def load_into(self, method: Method) -> None:
        """Copy the learned tensors into `method`.

        Raises:
            ManiptError: If `method` differs from the checkpoint in its type, backbone, tensor
                shapes or prompt settings.
        """
        stored_method = self.method
        requested_method = type(method).__name__
        if stored_method not in (requested_method, *method.starts_from):
            raise ManiptError(
                f"{self.path} holds {stored_method} prompts, not {requested_method}; "
                f"use --trainer {stored_method}"
            )
        load_state_dict_strict(method, self.get_learned_tensors(), self.path)
        self._check_tokens(method)
        self._check_reference(method)
        position = self.class_position
        if position and method.settings.get("CLASS_TOKEN_POSITION", position) != position:
            raise ManiptError(
                f"{self.path} was trained with TRAINER.COOP.CLASS_TOKEN_POSITION {position}; "
                "give the same value"
            )

    def _check_reference(self, method: Method) -> None:
        """Raise ManiptError if `method` fuses other frozen features than ManiPT's training did."""
        if self.method != "ManiPT":
            return
        reference = self.get_logged_setting("TRAINER.MANIPT.SEMANTIC_REFERENCE_MODEL_NAME")
        is_fused = self.has_reference_encoder
        if is_fused and reference != self.get_logged_setting("MODEL.BACKBONE.NAME"):
            raise ManiptError(
                f"{self.path} was trained with SEMANTIC_REFERENCE_MODEL_NAME {reference}, which is "
                "not its backbone; such a checkpoint cannot be imported"
            )
        if is_fused == (method.settings.FUSION_VISION == "none"):
            raise ManiptError(
                f"{self.path} was trained with TRAINER.MANIPT.SEMANTIC_REFERENCE_ENABLED "
                f"{is_fused}; give the same value"
            )

    def _check_tokens(self, method: Method) -> None:
        """Validate the backbone, fixed words and class names against the saved embeddings."""
        clip, settings, state = method.clip, method.settings, self.prompt_state

        def starts_with(saved: Tensor, tokens: list[int]) -> bool:
            return torch.allclose(saved[: len(tokens)].float(), clip.text.embed(tokens), atol=1e-3)

        is_clip = clip.backbone.family is Family.CLIP
        if not (is_clip and starts_with(state["token_prefix"][0], [get_tokenizer().sot_token_id])):
            raise ManiptError(
                f"{self.path} was trained on another backbone than {clip.backbone.name}; "
                "give that one (--backbone, or --weights to predict)"
            )
        fixed = clip.text.tokenize(settings.CTX_INIT.replace("_", " "))[state["ctx"].shape[-2] :]
        if self.method != "ManiPT" and not starts_with(state["token_suffix"][0], fixed):
            raise ManiptError(
                f"{self.path} was not trained with CTX_INIT {settings.CTX_INIT!r}; "
                "set the value that it was trained with"
            )
        if method.tied_to_classes(settings):
            names = [clip.text.tokenize(f"{words}.") for words in method.classes.display_names]
            if not all(map(starts_with, state["token_suffix"], names, strict=False)):
                raise ManiptError(
                    f"{self.path} holds class-specific context for other classes; evaluate on those"
                )


def _translate_state(method: str, state: State) -> State:
    """Return the learned tensors in `state` under this package's parameter names."""

    def collect_layers(first_key: str, deep_key_pattern: str) -> list[Tensor]:
        matches = filter(None, (re.fullmatch(deep_key_pattern, key) for key in state))
        by_layer = {int(match[1]): state[match[0]] for match in matches}
        return [state[first_key], *(by_layer[layer] for layer in sorted(by_layer))]

    if method in ("CoOp", "KgCoOp"):
        return {"ctx": state["ctx"]}
    if method == "CoCoOp":
        return {name: value for name, value in state.items() if not name.startswith("token_")}
    if method == "ManiPT":
        return {
            name: torch.stack(collect_layers(f"{key}.0", rf"{key}\.([1-9]\d*)"))
            for name, key in MANIPT_PROMPTS.items()
        }
    if method == "MaPLe":
        prompts = collect_layers("ctx", r"compound_prompts_text\.(\d+)")
        tensors = {"text_prompts": torch.stack(prompts)}
        for name in ("weight", "bias"):
            deep = rf"compound_prompt_projections\.(\d+)\.{name}"
            for layer, value in enumerate(collect_layers(f"proj.{name}", deep)):
                tensors[f"couplings.{layer}.{name}"] = value
        return tensors
    deep = r"_encoder\.transformer\.resblocks\.(\d+)\.VPT_shallow"
    tensors = {"text_prompts": torch.stack(collect_layers("ctx", f"text{deep}"))}
    if "image_encoder.VPT" in state:
        tensors["vision_prompts"] = torch.stack(collect_layers("image_encoder.VPT", f"image{deep}"))
    return tensors
