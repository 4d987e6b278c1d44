"""Builds CLIP and a method, from a run's settings or from a checkpoint."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from weakref import WeakValueDictionary

from manipt.config import CfgNode
from manipt.config.load import as_node
from manipt.data import DATASETS
from manipt.data.benchmark import CUSTOM_DATASET
from manipt.data.descriptions import (
    match_descriptions,
    read_description_table,
    read_descriptions,
    validate_descriptions,
)
from manipt.method import METHODS, Classes, Method
from manipt.method.base import validate_class_names
from manipt.models import Backbone, Clip, find_backbone
from manipt.models.extractors import fetch_timm_weights
from manipt.models.precision import find_device, select_product_dtype
from manipt.utils.errors import ManiptError
from manipt.utils.files import digest_json
from manipt.utils.names import normalize_class_name
from manipt.utils.seeds import use_seed

from .prompts import MethodCheckpoint
from .settings import (
    PRECISION_KEY,
    find_descriptions_file,
    get_method_and_settings,
    validate_precision,
)

PathArgument = str | PathLike[str]
DescriptionsArgument = PathArgument | Mapping[str, Sequence[str] | Mapping[str, Sequence[str]]]

_models_in_use = WeakValueDictionary[str, Clip]()
_last_model: dict[str, Clip] = {}  # Keeps the last model alive between the jobs of a grid.
_build_lock = threading.RLock()  # Seeding acts on the generator that all threads share.


def load_clip(
    backbone: Backbone,
    precision: str = "fp16",
    device: str = "",
    use_cuda: bool = True,
    compiled: bool = False,
) -> Clip:
    """Return the frozen model, shared with any equal one that is in use or was loaded last.

    Args:
        backbone: The architecture and its weights.
        precision: "fp16", "amp", "bf16", "fp32" or "int8".
        device: A torch device, or "" to select one.
        use_cuda: Whether an empty `device` may select a GPU.
        compiled: Whether to use `torch.compile`.
    """
    torch_device = find_device(device, use_cuda)
    dtype = select_product_dtype(PRECISION_KEY.parse("the precision", precision), torch_device)
    paths = [*map(fetch_timm_weights, backbone.encoders), backbone.fetch()]
    file_version = [
        (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for stat in map(Path.stat, paths)
    ]
    # `file_version` identifies the weights, so the revision is not part of the key.
    model_fields = vars(backbone) | {"source": backbone.source | {"revision": None}}
    key = digest_json([model_fields, file_version, str(torch_device), str(dtype), compiled])
    with _build_lock:
        clip = _models_in_use.get(key)
        _last_model.clear()  # Release an unused model before the next one is allocated.
        if clip is not None:
            with suppress(ManiptError):
                clip.weights_guard.check(values=True)
                return _last_model.setdefault(key, clip)
            del clip  # A method has modified it.
        _models_in_use[key] = _last_model[key] = Clip(backbone, torch_device, dtype, compiled)
        return _last_model[key]


def create_method(
    method_class: type[Method],
    clip: Clip,
    classes: Classes,
    settings: CfgNode,
    seed: int = 0,
    trained_classes: Classes | None = None,
) -> Method:
    """Construct a method, and leave the caller's random state as it was.

    Args:
        method_class: The method's class.
        clip: The frozen model.
        classes: The classes to predict.
        settings: The method's section of the configuration.
        seed: The seed of its initial values.
        trained_classes: The classes that its tensors are learned on. Defaults to `classes`.
    """
    with _build_lock, use_seed(seed):
        method = method_class(clip, classes, settings)
        method.set_trained_classes(trained_classes or classes)
    clip.weights_guard.check(values=True)
    return method.to(clip.device)


def create_zero_shot_method(clip: Clip, classes: Classes) -> Method:
    """Return frozen CLIP on the descriptions of `classes` if it has any, or else on its names."""
    settings = as_node({"TEXT": "descriptions" if classes.descriptions else "template"})
    return create_method(METHODS["ZeroshotCLIP"], clip, classes, settings)


def check_distinct_tokens(method: Method, head_classnames: Sequence[str] = ()) -> None:
    """Reject two class names that the tokenizer maps to one sequence, as SigLIP's does C++ and C#.

    Args:
        method: The method whose classes are checked.
        head_classnames: The classes that a kernel head tells apart without their text.

    Raises:
        ManiptError: If two classes would always get the same score.
    """
    classes = method.classes
    if classes.descriptions or method.tied_to_classes(method.settings):
        return
    head_names = set(map(normalize_class_name, head_classnames))
    names_by_tokens: dict[tuple[int, ...], str] = {}
    for name, display_name in zip(classes.names, classes.display_names, strict=True):
        first_name = names_by_tokens.setdefault(
            tuple(method.clip.text.tokenize(display_name)), name
        )
        if first_name != name and not head_names >= {
            normalize_class_name(first_name),
            normalize_class_name(name),
        }:
            raise ManiptError(
                f"the classes {first_name!r} and {name!r} have the same tokens in "
                f"{method.clip.backbone.name}, so they would get the same score; spell out how "
                "they differ in words"
            )


def build_method(
    cfg: CfgNode,
    backbone: Backbone,
    names: list[str],
    training: bool,
    trained_classes: Classes | None = None,
) -> Method:
    """Return the untrained method that a run's settings describe.

    Args:
        cfg: The run's settings.
        backbone: The backbone to load.
        names: The names of the classes to predict.
        training: Whether the method will be trained, which may require descriptions.
        trained_classes: The classes that its tensors are learned on. Defaults to those of `names`.

    Raises:
        ManiptError: If the class names or their descriptions are invalid.
    """
    validate_class_names(names)
    method_class, settings = get_method_and_settings(cfg)
    benchmark = DATASETS.get_entries().get(cfg.DATASET.NAME)  # Dassl may register other data sets.
    template = cfg.DATASET.TEMPLATE or (benchmark.template if benchmark else Classes.template)
    path = find_descriptions_file(cfg, training)
    texts = read_descriptions(path, names) if path else None
    classes = Classes(names, template, texts, cfg.DATASET.NAME)
    clip = load_clip(backbone, settings.PREC, cfg.DEVICE, cfg.USE_CUDA, cfg.MODEL.COMPILE)
    method = create_method(method_class, clip, classes, settings, cfg.SEED, trained_classes)
    if cfg.DATASET.NAME == CUSTOM_DATASET and not cfg.MODEL.KERNEL_HEAD:
        check_distinct_tokens(method)
    return method


def restore_method(
    checkpoint: MethodCheckpoint,
    names: Sequence[str] | None = None,
    descriptions: DescriptionsArgument | None = None,
    weights: PathArgument | None = None,
    precision: str | None = None,
    device: str = "",
    use_cuda: bool = True,
) -> Method:
    """Return a trained method, built from its checkpoint alone.

    Args:
        checkpoint: The learned tensors and their metadata.
        names: The classes to predict. Defaults to the trained classes.
        descriptions: A file or mapping of descriptions that override the stored ones.
        weights: The backbone's weights, if they are not at the recorded location.
        precision: Overrides the precision of training.
        device: A torch device, or "" to select one.
        use_cuda: Whether an empty `device` may select a GPU.

    Raises:
        ManiptError: If the checkpoint does not match the weights or the classes.
    """
    metadata = checkpoint.metadata
    method_class = checkpoint.method_class
    defaults = {name: key.default for name, key in method_class.keys.items()}
    settings = as_node(defaults | checkpoint.get_field("settings"))
    names = checkpoint.get_field("classnames") if names is None else validate_candidate_names(names)
    texts = None
    if method_class.needs_descriptions(settings, training=False):
        stored_texts = checkpoint.get_descriptions()  # An imported checkpoint has none.
        trained_names = checkpoint.get_field("classnames") if stored_texts else []
        stored_descriptions = dict(zip(trained_names, stored_texts or [], strict=True))
        texts = resolve_descriptions(names, descriptions, stored_descriptions)
    classes = Classes(
        names, metadata["template"], texts, metadata["dataset"], checkpoint.read_prototypes()
    )
    if weights and Path(weights).is_dir():
        backbone = find_backbone(str(weights))
    else:
        backbone = find_backbone(metadata["backbone"], str(weights or metadata["weights"]))
    backbone = backbone.with_options(**checkpoint.get_field("traits"))
    backbone = backbone.with_revision(metadata.get("revision"))
    validate_precision(method_class, settings, precision or settings.PREC)
    clip = load_clip(backbone, precision or settings.PREC, device, use_cuda)
    method = create_method(method_class, clip, classes, settings)
    checkpoint.load_into(method)
    return method


def validate_candidate_names(names: Sequence[str]) -> list[str]:
    """Validate the candidate class `names` that a user passes, and return them as a list.

    Raises:
        ManiptError: If a name is invalid or duplicated, or there are fewer than two.
    """
    class_names = names if isinstance(names, str) else list(names)
    validate_class_names(class_names)
    if len(class_names) == 1:
        raise ManiptError("one class would get 100% for every image; give two or more")
    if len(set(map(normalize_class_name, class_names))) < len(class_names):
        raise ManiptError("a class is listed twice, which would halve its probability; keep one")
    return list(map(str, class_names))


def resolve_descriptions(
    names: Sequence[str], descriptions: DescriptionsArgument | None, stored: Mapping[str, list[str]]
) -> list[list[str]]:
    """Return the descriptions of each class.

    Args:
        names: The class names.
        descriptions: A file or mapping of descriptions, which take precedence over `stored`.
        stored: A checkpoint's descriptions by class name.

    Raises:
        ManiptError: If `descriptions` is malformed, or a class has no description.
    """
    if isinstance(descriptions, str | PathLike):
        table = read_description_table(Path(descriptions).expanduser())
        source = str(descriptions)
    else:
        table = validate_descriptions(dict(descriptions or {}), "descriptions")
        source = "`descriptions` (--descriptions)"
    replaced = set(map(normalize_class_name, table))
    unchanged = {
        name: texts for name, texts in stored.items() if normalize_class_name(name) not in replaced
    }
    return match_descriptions(unchanged | table, names, source)
