"""Resolves a backbone's name to an architecture, its preprocessing and a weights file."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from manipt.utils.errors import (
    ManiptError,
    abbreviate_list,
    create_unknown_name_error,
    require_extra,
)
from manipt.utils.files import read_json

from .families import Config, Family, detect_family, parse_siglip_vit
from .hub import MissingHubFileError, download_hub_file, wrap_download_errors
from .open_clip_files import get_open_clip_directory, load_open_clip_module

CONFIG_FILE, WEIGHTS_FILE = "open_clip_config.json", "open_clip_model.safetensors"
PICKLED_WEIGHTS_FILE = "open_clip_pytorch_model.bin"
TIMM_CONFIG_FILE, TIMM_WEIGHTS_FILE = "config.json", "model.safetensors"

# Plain "ViT-B-16" would run OpenAI's weights with an activation that they were not trained with.
OPENAI_MODELS = {
    "ViT-B/16": ("ViT-B-16-quickgelu", "timm/vit_base_patch16_clip_224.openai/"),
    "ViT-B/32": ("ViT-B-32-quickgelu", "timm/vit_base_patch32_clip_224.openai/"),
    "ViT-L/14": ("ViT-L-14-quickgelu", "timm/vit_large_patch14_clip_224.openai/"),
    "ViT-L/14@336px": ("ViT-L-14-336-quickgelu", "timm/vit_large_patch14_clip_336.openai/"),
    "RN50": ("RN50-quickgelu", "timm/resnet50_clip.openai/"),
    "RN101": ("RN101-quickgelu", "timm/resnet101_clip.openai/"),
}

BENCHMARK_BACKBONE = "ViT-B/16"
DEFAULT_BACKBONE = "hf-hub:timm/ViT-B-16-SigLIP2"  # for users' own images

PREPROCESSING_KEYS = "mean", "std", "interpolation", "resize_mode"


@dataclass(frozen=True)
class Backbone:
    """A model's metadata, available before its weights are downloaded."""

    name: str
    architecture: Config
    source: Config  # open_clip's `pretrained_cfg`: the weights' location and preprocessing
    encoders: tuple[str, ...] = ()  # the timm models whose features the kernel head also reads

    @property
    def family(self) -> Family:
        """The family whose encoders run this architecture."""
        return detect_family(self.architecture)

    @property
    def is_resnet(self) -> bool:
        """Whether it is OpenAI's ResNet architecture, whose text encoder accepts prompts."""
        layers = self.architecture["vision_cfg"].get("layers")
        return self.family is Family.CLIP and not isinstance(layers, int)

    @property
    def text_config(self) -> Config:
        """open_clip's configuration of the text encoder."""
        return self.architecture.get("text_cfg") or self.architecture["multimodal_cfg"]

    @property
    def image_size(self) -> int:
        """The side of an input image in pixels."""
        size = self.architecture["vision_cfg"].get("image_size", 224)
        return size if isinstance(size, int) else size[0]

    @property
    def image_token_count(self) -> int:
        """The token count per image. A ResNet's memory is close to a ViT's with patch size 16."""
        vision = self.architecture["vision_cfg"]
        if vit := parse_siglip_vit(vision):
            return (self.image_size // vit.patch_size) ** 2
        return 1 + (self.image_size // (vision.get("patch_size") or 16)) ** 2

    @property
    def mean(self) -> tuple[float, ...]:
        """The per-channel mean of the input normalization."""
        return tuple(
            self.source.get("mean") or load_open_clip_module("constants").OPENAI_DATASET_MEAN
        )

    @property
    def std(self) -> tuple[float, ...]:
        """The per-channel standard deviation of the input normalization."""
        return tuple(
            self.source.get("std") or load_open_clip_module("constants").OPENAI_DATASET_STD
        )

    @property
    def interpolation(self) -> str:
        """The resampling filter, "bilinear" or "bicubic"."""
        return "bilinear" if self.source.get("interpolation") == "bilinear" else "bicubic"

    @property
    def resize_mode(self) -> str:
        """The edge that is resized to `image_size`: "shortest", "longest", or both ("squash")."""
        return self.source.get("resize_mode") or "shortest"

    @property
    def options(self) -> Config:
        """The settings that affect the features but are not in the weights. Runs store them."""
        quick_gelu = self.architecture.get("quick_gelu", False)
        resizing = {} if self.resize_mode == "shortest" else {"resize_mode": self.resize_mode}
        encoders = {"encoders": list(self.encoders)} if self.encoders else {}
        return {
            "quick_gelu": quick_gelu,
            "mean": list(self.mean),
            "std": list(self.std),
            **resizing,
            **encoders,
        }

    def with_options(
        self,
        quick_gelu: bool,
        mean: list[float],
        std: list[float],
        resize_mode: str = "shortest",
        encoders: Sequence[str] = (),
    ) -> Backbone:
        """Return a copy with the values that a run has stored from `options`."""
        return replace(
            self,
            architecture=self.architecture | {"quick_gelu": quick_gelu},
            source=self.source | {"mean": mean, "std": std, "resize_mode": resize_mode},
            encoders=tuple(encoders),
        )

    def with_encoders(self, names: Sequence[str]) -> Backbone:
        """Return a copy with the further encoders `names`. A directory's path becomes absolute.

        Raises:
            ManiptError: If `names` is not a list, or lists an encoder twice.
        """
        validate_encoder_list(names)
        paths = [Path(str(name).removeprefix("local-dir:")).expanduser() for name in names]
        encoders = tuple(
            str(path.absolute() if (path / TIMM_CONFIG_FILE).is_file() else name)
            for name, path in zip(names, paths, strict=True)
        )
        if len(set(encoders)) < len(encoders):
            raise ManiptError(f"encoders lists a name twice: {abbreviate_list(encoders)}")
        return replace(self, encoders=encoders)

    def with_revision(self, revision: str | None) -> Backbone:
        """Return a copy that fetches its weights from that commit of its hub repository."""
        if not revision or "hf_hub" not in self.source:
            return self
        return replace(self, source=self.source | {"revision": revision})

    def with_resize_mode(self, resize_mode: str) -> Backbone:
        """Return this backbone with another `resize_mode`."""
        if resize_mode == self.resize_mode:
            return self
        return replace(self, source=self.source | {"resize_mode": resize_mode})

    def without_cropping(self) -> Backbone:
        """Return this backbone with a resize mode that keeps the whole image."""
        return self.with_resize_mode("squash") if self.resize_mode == "shortest" else self

    def validate_method_support(
        self, method: str, *, text: bool, vision: bool, class_token: bool
    ) -> None:
        """Verify that this backbone supports a method.

        Args:
            method: The method's name, for error messages.
            text: Whether it prompts or edits the text encoder.
            vision: Whether it prompts or edits the image encoder.
            class_token: Whether it needs a class token.

        Raises:
            ManiptError: If the backbone lacks one of these capabilities.
        """
        if self.family is Family.GENERIC and (text or vision or class_token):
            raise ManiptError(
                f"{method} tunes the towers, and {self.name} gives only frozen features; use "
                "KernelHead or LinearProbe, or a backbone such as ViT-B/16 or SigLIP"
            )
        if self.is_resnet and (vision or class_token):
            raise ManiptError(
                f"{method} learns visual prompts, which the ResNet {self.name} cannot "
                "take; use --backbone ViT-B/16 or a text-only trainer"
            )
        if self.family is Family.SIGLIP and class_token:
            raise ManiptError(
                f"{method} needs a class token, which {self.name} does not have; "
                "use --backbone ViT-B/16, or a trainer such as ManiPT"
            )

    @property
    def tokenizer_source(self) -> str:
        """The model's directory if it has a Hugging Face tokenizer, else `hf_tokenizer_name`."""
        directory = self.source.get("directory")
        has_tokenizer = directory and Path(directory, "tokenizer_config.json").is_file()
        return str(directory if has_tokenizer else self.text_config["hf_tokenizer_name"])

    def resolve_tokenizer_file(self, name: str) -> Path:
        """Return the local path of the tokenizer's file `name`, downloading it if needed."""
        return _resolve_file(self.tokenizer_source, name)

    def resolve_file(self, name: str) -> Path:
        """Return the local path of the file `name` next to the model's configuration."""
        location = self.source.get("directory") or self.source.get("hf_hub", "").rpartition("/")[0]
        return _resolve_file(location or ".", name)

    def fetch(self) -> Path:
        """Return the local path of the weights file, downloading it if needed.

        open_clip's downloader would contact the hub even for a cached file, and after any failure
        use the pickled file, whose fingerprint matches no saved run.

        Raises:
            ModelDownloadError: If the download fails.
        """
        if "file" in self.source:
            return Path(self.source["file"])
        with _wrap_weights_download_errors(self.name):
            repository = self.source.get("hf_hub", "")
            if repository.endswith("/"):
                revision = self.source.get("revision")
                try:
                    return download_hub_file(repository[:-1], WEIGHTS_FILE, revision)
                except MissingHubFileError:  # A few have only the pickled copy.
                    return download_hub_file(repository[:-1], PICKLED_WEIGHTS_FILE, revision)
            from open_clip.pretrained import download_pretrained

            return Path(download_pretrained(self.source))


def validate_encoder_list(names: object) -> None:
    """Raise a ManiptError if `names` is one name or path instead of a list of them."""
    if isinstance(names, str | PathLike):
        raise ManiptError(f"encoders must be a list of names, such as [{str(names)!r}]")


def select_default_backbone(weights: object = "", needs_class_token: bool = False) -> str:
    """Return the name of the backbone for a user's images, where the user names none.

    Args:
        weights: Any weights that the user gives. Without a name, they are those of a ViT-B/16.
        needs_class_token: Whether the method needs a class token, which SigLIP lacks.
    """
    return BENCHMARK_BACKBONE if weights or needs_class_token else DEFAULT_BACKBONE


def select_default_precision(backbone_name: str) -> str:
    """Return the precision of the frozen features that a user's head is fitted on.

    The effect of int8 on the accuracy has been measured only for the default backbone.
    """
    return "int8" if backbone_name == DEFAULT_BACKBONE else "fp16"


def find_backbone(name: str, weights: str = "") -> Backbone:
    """Resolve a backbone without downloading its weights.

    Args:
        name: OpenAI's or open_clip's model name, `hf-hub:ORG/NAME`, or a directory in open_clip's
            hub layout.
        weights: A file, an open_clip tag or `hf-hub:ORG/NAME`. By default, the weights of `name`.

    Returns:
        The architecture and the source of the weights.

    Raises:
        ManiptError: If the model or weights are unknown, or the model is unsupported.
    """
    directory = Path(name.removeprefix("local-dir:")).expanduser()
    file = Path(weights).expanduser()
    if directory.is_dir() and not _get_config_path(name).is_file():
        name = str(directory.absolute())
        file = file if weights else directory / WEIGHTS_FILE
        if not file.is_file():
            raise ManiptError(f"no weights: {file} does not exist")
        architecture, source = _read_config(name, directory / CONFIG_FILE)
        source["directory"] = name
    elif hub := next(
        (argument for argument in (weights, name) if argument.startswith("hf-hub:")), None
    ):
        repository = hub.removeprefix("hf-hub:")
        with _wrap_weights_download_errors(hub):
            config = download_hub_file(repository, CONFIG_FILE)
        architecture, source = _read_config(hub, config)
        source["hf_hub"] = f"{repository}/"
        if weights and weights != hub and not file.is_file():
            raise ManiptError(f"no weights: {file} does not exist")
        if (
            name != hub
            and _read_named_architecture(name)["vision_cfg"] != architecture["vision_cfg"]
        ):
            raise ManiptError(f"{hub} is not a {name}; give it as the backbone instead")
    else:
        architecture = _read_named_architecture(name)
        if file.is_file():
            source = (
                {} if detect_family(architecture) is Family.CLIP else _infer_preprocessing(name)
            )
        else:  # The activation belongs to the weights, whichever name was used.
            source = _find_pretrained_source(name, weights)
            has_variants = _get_config_path(name).stem.endswith("-quickgelu")
            is_quick_gelu = architecture.get("quick_gelu", False) and not has_variants
            architecture["quick_gelu"] = source.get("quick_gelu", is_quick_gelu)
    if file.is_file():
        source["file"] = str(file)
    backbone = Backbone(name, architecture, source)
    if backbone.family is Family.GENERIC and any(
        backbone.text_config.get(key) for key in ("hf_model_name", "hf_tokenizer_name")
    ):
        with require_extra("hf"):
            import transformers  # noqa: F401
    return backbone


def _wrap_weights_download_errors(name: str) -> AbstractContextManager[None]:
    return wrap_download_errors(f"weights for {name}", "set MODEL.BACKBONE.WEIGHTS to a local file")


def _resolve_file(directory_or_repository: str, name: str) -> Path:
    if Path(directory_or_repository).is_dir():
        return Path(directory_or_repository, name).resolve(strict=True)
    return download_hub_file(directory_or_repository, name)


def _validate_architecture(name: str, architecture: Config) -> Config:
    vision = architecture.get("vision_cfg")
    text = architecture.get("text_cfg") or architecture.get("multimodal_cfg")
    has_both_encoders = (
        isinstance(vision, dict) and isinstance(text, dict) and "embed_dim" in architecture
    )
    if not has_both_encoders or "genlip_cfg" in architecture:
        raise ManiptError(
            f"{name} does not embed images and texts in one space; use a model such as ViT-B/16"
        )
    size = architecture["vision_cfg"].get("image_size")
    if isinstance(size, list) and len(set(size)) > 1:
        raise ManiptError(f"{name} takes images of {size} pixels; use a model for square ones")
    return architecture


def _read_config(name: str, path: Path) -> tuple[Config, Config]:
    config = read_json(path)
    if not (isinstance(config, dict) and isinstance(config.get("model_cfg"), dict)):
        raise ManiptError(f"{path} has no model_cfg, so it is not open_clip's configuration")
    preprocess_config = config.get("preprocess_cfg") or {}
    preprocessing = {
        key: preprocess_config[key] for key in PREPROCESSING_KEYS if key in preprocess_config
    }
    return _validate_architecture(name, config["model_cfg"]), preprocessing


def _get_config_path(name: str) -> Path:
    model = OPENAI_MODELS[name][0] if name in OPENAI_MODELS else name
    return get_open_clip_directory() / "model_configs" / f"{model.replace('/', '?')}.json"


def _read_named_architecture(name: str) -> Config:
    if Path(name).expanduser().is_file():
        raise ManiptError(
            f"a weights file does not state its architecture: give that as the backbone "
            f"(such as ViT-B/16) and add MODEL.BACKBONE.WEIGHTS {name}"
        )
    config = _get_config_path(name)
    if not config.is_file():
        model_names = [path.stem for path in sorted(config.parent.glob("*.json"))]
        raise create_unknown_name_error("backbone", name, [*OPENAI_MODELS, *model_names])
    return _validate_architecture(name, read_json(config))


def _find_pretrained_source(name: str, tag: str) -> Config:
    """Return the source for `tag`. It defaults to the only tag, or else to "openai"."""
    if name in OPENAI_MODELS and tag in ("", "openai"):
        return {"hf_hub": OPENAI_MODELS[name][1], "quick_gelu": True}
    import open_clip

    model = _get_config_path(name).stem
    tags = open_clip.list_pretrained_tags_by_model(model)
    tag = tag or (tags[0] if len(tags) == 1 else "openai")
    for variant in (model, model.removesuffix("-quickgelu")):
        if source := open_clip.get_pretrained_cfg(variant, tag):
            return dict(source)
    raise ManiptError(
        f"no weights {tag!r} for {name}; set MODEL.BACKBONE.WEIGHTS to an existing file"
        + (f" or one of {abbreviate_list(tags, 8)}" if tags else "")
    )


def _infer_preprocessing(name: str) -> Config:
    """Return the preprocessing common to all published weights, since a file has none."""
    import open_clip

    tags = open_clip.list_pretrained_tags_by_model(name)
    sources = [open_clip.get_pretrained_cfg(name, tag) for tag in tags]
    values = {key: {source.get(key) for source in sources} for key in PREPROCESSING_KEYS}
    return {key: candidates.pop() for key, candidates in values.items() if len(candidates) == 1}
