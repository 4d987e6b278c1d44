"""Reads and writes `prompts.safetensors`: a method's learned tensors and their metadata."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from manipt.config import CfgNode
from manipt.config.load import FlatConfig
from manipt.data.descriptions import TREES_KEYWORD, AttributeDescription, get_attributes
from manipt.method import METHODS, Classes, Method
from manipt.method.anchors import compute_inference_prototypes
from manipt.method.head import Head
from manipt.models.hub import get_revision
from manipt.utils.errors import ManiptError, abbreviate_list, format_one_line
from manipt.utils.extra_inputs import parse_extra_inputs
from manipt.utils.files import digest_json, write_atomically

from .detection import is_run_directory

FORMAT_VERSION = 1
PROMPTS_FILE = "prompts.safetensors"
PROTOTYPES_FILE = "prototypes.safetensors"
HEAD_PREFIX = "kernel_head/"  # the prefix of a kernel head's tensor names


def encode_metadata(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Encode `metadata` for safetensors, with the format version. Non-strings become JSON."""
    return {
        name: value if isinstance(value, str) else json.dumps(value)
        for name, value in {"format_version": FORMAT_VERSION, **metadata}.items()
    }


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> None:
    """Write `tensors` and `metadata` to the safetensors file `path` atomically."""
    # Each is copied, since safetensors rejects tensors that share memory, as tied weights do.
    cpu_tensors = {
        name: t.detach().to("cpu", copy=True).contiguous() for name, t in tensors.items()
    }
    write_atomically(path, safetensors.torch.save(cpu_tensors, encode_metadata(metadata)))


def _is_run_tensor_file(path: Path) -> bool:
    """Return whether an unreadable file belongs to a run, judging by its name and directory."""
    has_known_name = re.fullmatch(
        r"(resume|prototypes|prompts(-epoch\d+)?)\.safetensors", path.name
    )
    return bool(has_known_name) and is_run_directory(path.parent)


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and the metadata of a file that `write_tensors` wrote.

    Raises:
        ManiptError: If `path` is corrupt, was not written by manipt, or has another format version.
    """
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        if not _is_run_tensor_file(path):
            raise ManiptError(
                f"{path} cannot be read as prompts ({format_one_line(error)}); give the run's "
                "directory"
            ) from error
        raise ManiptError(
            f"{path} is damaged ({format_one_line(error)}); restore it, or delete it and train "
            "again"
        ) from error
    version = metadata.get("format_version")
    if version is None:
        raise ManiptError(f"{path} was not written by manipt; give a training run's directory")
    if version != str(FORMAT_VERSION):
        raise ManiptError(
            f"{path} has format version {version} and this release reads {FORMAT_VERSION}; "
            "upgrade manipt"
        )
    return tensors, metadata


def save_prompts(
    path: Path,
    method: Method,
    cfg: CfgNode,
    epoch: int,
    trained_on: tuple[str, str] | None = None,
    precisions: Iterable[str] = (),
    ancestors: Iterable[tuple[str, str]] = (),
) -> None:
    """Write the method's learned tensors, its kernel head and its metadata to `path`.

    Args:
        path: The safetensors file.
        method: The trained method.
        cfg: The run's settings.
        epoch: The epoch that the tensors are from.
        trained_on: The data set and its SUBSAMPLE_CLASSES, if those are not `cfg`'s.
        precisions: The precisions that training used.
        ancestors: The `get_training_stage` of each earlier run that this one continues.
    """
    weights, descriptions = cfg.MODEL.BACKBONE.WEIGHTS, cfg.DATASET.DESCRIPTIONS
    dataset, subsample = trained_on or (cfg.DATASET.NAME, cfg.DATASET.SUBSAMPLE_CLASSES)
    if descriptions not in ("", TREES_KEYWORD):
        descriptions = str(Path(descriptions).expanduser().absolute())
    metadata = {
        "method": type(method).__name__,
        "settings": dict(method.settings),
        "backbone": method.clip.backbone.name,
        "traits": method.clip.backbone.options,
        "weights": str(Path(weights).absolute()) if Path(weights).is_file() else weights,
        "revision": get_revision(method.clip.backbone.fetch()),
        "weights_sha256": method.clip.fingerprint,
        "interpolation": cfg.INPUT.INTERPOLATION,
        "dataset": dataset,
        "subsample": subsample,
        "ancestors": list(ancestors),
        "extra_inputs": parse_extra_inputs(method.extra_inputs),
        "classnames": method.classes.names,
        "template": method.classes.template,
        "descriptions": method.classes.descriptions,
        "descriptions_file": descriptions,
        "custom": [key for key in ("DESCRIPTIONS", "TEMPLATE") if cfg.DATASET[key]],
        "epoch": epoch,
        "precision": "+".join(sorted(precisions)),
        "plugin": METHODS.get_plugin(type(method).__name__),
    }
    attributes = get_attributes(method.classes.descriptions or [])
    if any(map(any, attributes)):
        metadata["attributes"] = attributes
    head = (
        {f"{HEAD_PREFIX}{name}": t for name, t in method.head.tensors.items()}
        if method.head
        else {}
    )
    write_tensors(path, method.state_dict() | head, metadata)


def save_prototypes(directory: Path, method: Method) -> None:
    """Cache the frozen text features of `method` in `directory`, for `manipt.load`."""
    prototypes = compute_inference_prototypes(method)
    if prototypes:
        texts = list(prototypes)
        metadata = {"of": digest_json([method.clip.fingerprint, texts])}
        if texts != list(map(tuple, method.classes.descriptions or [])):
            metadata["texts"] = json.dumps(texts)
        tensors = {"prototypes": torch.stack(list(prototypes.values()))}
        write_tensors(directory / PROTOTYPES_FILE, tensors, metadata)


@dataclass(frozen=True)
class MethodCheckpoint:
    """A trained method's checkpoint.

    Attributes:
        path: The safetensors file.
        tensors: The method's state dict, and the tensors of its kernel head.
        metadata: The file's metadata, as `encode_metadata` encodes it.
    """

    path: Path
    tensors: dict[str, Tensor]
    metadata: dict[str, str]

    @classmethod
    def read(cls, path: Path) -> MethodCheckpoint:
        """Read the checkpoint file `path`.

        Raises:
            ManiptError: If the file is not a method's checkpoint.
        """
        tensors, metadata = read_tensors(path)
        if "method" not in metadata:
            if "epoch" in tensors:
                raise ManiptError(
                    f"{path} is the state of an unfinished run; resume that run first"
                )
            raise ManiptError(f"{path} holds no prompts; give the run's directory")
        return cls(path, tensors, metadata)

    @classmethod
    def find(cls, location: Path, epoch: int | None = None) -> MethodCheckpoint:
        """Read a checkpoint from a file or a run directory.

        Args:
            location: The file or the directory.
            epoch: The epoch of the snapshot to read. By default, the final checkpoint is read.

        Raises:
            ManiptError: If there is no checkpoint, or none of `epoch`.
        """
        candidates = [location, location / get_snapshot_name(epoch), location / PROMPTS_FILE]
        path = next(filter(Path.is_file, candidates), None)
        if path is None or path.suffix != ".safetensors":
            raise ManiptError(_explain_missing_prompts(location))
        checkpoint = cls.read(path)
        if path == location / get_snapshot_name(epoch) != location / PROMPTS_FILE:
            # The final prompts also have what is fitted after the last epoch, such as the head.
            with suppress(FileNotFoundError):
                final = cls.read(location / PROMPTS_FILE)
                checkpoint = final if final.get_field("epoch") == epoch else checkpoint
        if epoch is not None and checkpoint.get_field("epoch") != epoch:
            raise ManiptError(
                f"{path} is from epoch {checkpoint.get_field('epoch')}, not {epoch}; drop "
                "--load-epoch"
            )
        return checkpoint

    @property
    def method_class(self) -> type[Method]:
        """The class of the trained method."""
        plugin = self.metadata.get("plugin")
        return METHODS.find(self.metadata["method"], [plugin] if plugin else [])

    @property
    def has_head(self) -> bool:
        """Whether the file holds a kernel head."""
        return any(name.startswith(HEAD_PREFIX) for name in self.tensors)

    def get_field(self, name: str) -> Any:
        """Return the decoded value of the JSON metadata field `name`."""
        return json.loads(self.metadata[name])

    def get_run_settings(self) -> FlatConfig:
        """Return the run's settings that the metadata records, for use without `config.yaml`."""
        metadata = self.metadata
        method_class = self.method_class
        defaults = {name: key.default for name, key in method_class.keys.items()}
        method_settings = defaults | self.get_field("settings")
        return {
            "TRAINER.NAME": metadata["method"],
            "MODEL.KERNEL_HEAD": self.has_head,
            "MODEL.BACKBONE.NAME": metadata["backbone"],
            "MODEL.BACKBONE.WEIGHTS": metadata["weights"],
            "MODEL.ENCODERS": ",".join(self.get_field("traits").get("encoders", [])),
            "INPUT.INTERPOLATION": metadata["interpolation"],
            "DATASET.NAME": metadata["dataset"],
            "DATASET.SUBSAMPLE_CLASSES": metadata["subsample"],
            "DATASET.DESCRIPTIONS": metadata.get("descriptions_file", ""),
            "DATASET.TEMPLATE": metadata["template"]
            if "TEMPLATE" in self.get_custom_text_keys()
            else "",
            **{
                f"TRAINER.{method_class.section}.{name}": value
                for name, value in method_settings.items()
            },
        }

    def get_descriptions(self) -> list[list[str]] | None:
        """Return the trained classes' descriptions, with attributes if they came from a tree."""
        if "attributes" not in self.metadata:
            return self.get_field("descriptions")
        pairs = zip(self.get_field("descriptions"), self.get_field("attributes"), strict=True)
        return [
            list(map(AttributeDescription, texts, attributes, strict=True))
            for texts, attributes in pairs
        ]

    def read_prototypes(self) -> dict[tuple[str, ...], Tensor]:
        """Return the cached prototypes, keyed by their texts, or {} if they are invalid."""
        path = self.path.with_name(PROTOTYPES_FILE)
        try:
            tensors, metadata = read_tensors(path)
            texts = json.loads(metadata.get("texts", self.metadata["descriptions"]))
        except FileNotFoundError, ManiptError, ValueError:  # The file is only a cache.
            return {}
        if metadata.get("of") != digest_json([self.metadata["weights_sha256"], texts]):
            return {}
        return dict(zip(map(tuple, texts), tensors["prototypes"], strict=True))

    def load_into(self, method: Method) -> None:
        """Load the tensors, the trained classes and the kernel head into `method`.

        Raises:
            ManiptError: If the method, weights, settings, classes or shapes differ. Equal shapes
                alone do not make tensors compatible.
        """
        name = type(method).__name__
        metadata = self.metadata
        is_same_method = metadata["method"] == name
        if not is_same_method and metadata["method"] not in method.starts_from:
            raise ManiptError(
                f"{self.path} holds {metadata['method']} prompts, not {name}; "
                f"use --trainer {metadata['method']}"
            )
        if metadata["weights_sha256"] != method.clip.fingerprint:
            source = f"{metadata['backbone']} {metadata['weights']}".rstrip()
            source = " and ".join([source, *self.get_field("traits").get("encoders", [])])
            raise ManiptError(
                f"{self.path} was trained on other weights ({source}) than those of "
                f"{method.clip.backbone.name}; give the same backbone and encoders"
            )
        if self.get_field("traits") != method.clip.backbone.options:
            raise ManiptError(
                f"{self.path} was trained with {metadata['traits']}, but the backbone's options "
                f"are {json.dumps(method.clip.backbone.options)}; "
                "name the backbone and its weights as in training"
            )
        trained = self.get_field("settings")
        for key, key_spec in method.keys.items():
            value = trained.get(key, key_spec.default if is_same_method else method.settings[key])
            # A tuple comes back from JSON as a list.
            if not key_spec.training and _round_trip_json(value) != _round_trip_json(
                method.settings[key]
            ):
                raise ManiptError(
                    f"{self.path} was trained with TRAINER.{method.section}.{key} {value!r}, not "
                    f"{method.settings[key]!r}; give the same value"
                )
        if (
            method.tied_to_classes(method.settings)
            and self.get_field("classnames") != method.classes.names
        ):
            raise ManiptError(
                f"{self.path} holds class-specific tensors, which fit only the classes that they "
                f"were trained on ({abbreviate_list(self.get_field('classnames'))}); evaluate on "
                "those"
            )
        extra_inputs = json.loads(metadata.get("extra_inputs", "[]"))
        method.extra_inputs.update(parse_extra_inputs(extra_inputs, self.path))
        method.set_trained_classes(
            Classes(
                self.get_field("classnames"),
                metadata["template"],
                self.get_descriptions(),
                metadata["dataset"],
            )
        )
        head = {
            k.removeprefix(HEAD_PREFIX): t
            for k, t in self.tensors.items()
            if k.startswith(HEAD_PREFIX)
        }
        load_state_dict_strict(
            method,
            {k: t for k, t in self.tensors.items() if not k.startswith(HEAD_PREFIX)},
            self.path,
        )
        names = self.get_field("classnames"), method.classes.names
        method.head = Head(head, *names, method.clip.device) if head else None

    def get_custom_text_keys(self) -> list[str]:
        """Return the DATASET keys with which training overrode the data set's default texts."""
        return self.get_field("custom")

    def get_training_stage(self) -> tuple[str, str]:
        """Return the DATASET.NAME and DATASET.SUBSAMPLE_CLASSES of training."""
        return self.metadata["dataset"], self.metadata["subsample"]


def _round_trip_json(value: object) -> Any:
    return json.loads(json.dumps(value))


def _explain_missing_prompts(location: Path) -> str:
    hint = "give the run's directory first"
    if not location.exists():
        return f"{location} does not exist, so it holds no trained prompts; {hint}"
    if not location.is_dir():
        example = f" ({location.parent})" if location.with_name(PROMPTS_FILE).is_file() else ""
        return f"{location} is a file, not a run; {hint}{example}"
    if not is_run_directory(location):
        return f"{location} holds no trained prompts; {hint}"
    if (location / "results.json").is_file():
        return (
            f"{location} holds no trained prompts ({PROMPTS_FILE}); repeat its training command, "
            "or, if it is a test's directory, give the training run's"
        )
    return f"{location} holds no trained prompts; run (or resume) the training first"


def get_snapshot_name(epoch: int | None) -> str:
    """Return the file name of the checkpoint of `epoch`, or of the final one for None."""
    return PROMPTS_FILE if epoch is None else f"prompts-epoch{epoch}.safetensors"


def load_state_dict_strict(method: Method, tensors: Mapping[str, Tensor], path: Path) -> None:
    """Load a state dict whose names and shapes must match exactly.

    Args:
        method: The method to load into.
        tensors: The state dict.
        path: Its source, for the error message.

    Raises:
        ManiptError: If a tensor is missing, unexpected or of another shape.
    """
    method.resize_data_tensors(tensors)
    expected, actual = (
        {name: list(tensor.shape) for name, tensor in state.items()}
        for state in (method.state_dict(), tensors)
    )
    for name in sorted(expected.keys() | actual.keys()):
        if expected.get(name) != actual.get(name):
            raise ManiptError(
                f"{path} does not fit this {type(method).__name__}: {name} is "
                f"{actual.get(name, 'absent')} there and {expected.get(name, 'absent')} here; give "
                "the trainer, backbone, depth and context length that it was trained with"
            )
    method.load_state_dict(tensors)
