"""Resolves a run's configuration: defaults, data set YAML, trainer YAML, flags, pairs."""

import math
import sys
from itertools import product
from pathlib import Path

from manipt.config import CfgNode, Key, create_choice_key
from manipt.config.defaults import ENGINE_KEYS, RETIRED_KEYS
from manipt.config.load import (
    FlatConfig,
    as_node,
    get_config_path,
    override_config,
    parse_settings,
    read_yaml,
)
from manipt.data.benchmark import DATASETS, find_benchmark
from manipt.data.descriptions import (
    TREES_KEYWORD,
    find_descriptions,
    get_attributes,
    get_tree_name,
    read_description_table,
)
from manipt.method import METHODS, Method
from manipt.models import Backbone, find_backbone
from manipt.utils.errors import ManiptError, abbreviate_list
from manipt.utils.files import digest_json

# CoOp keeps the precision in each trainer's section. Its "fp16" and "amp" are the same thing here.
PRECISION_KEY = create_choice_key("fp16", "amp", "bf16", "fp32", "int8", training=True)
# Second moments underflow in fp16, and then only epsilon bounds the size of a step.
MIN_FP16_EPS = 1e-4


def get_section_keys(method: type[Method]) -> dict[str, Key]:
    """Return the keys of the `TRAINER.<section>` of `method`, by their full names."""
    keys = {**method.keys, "PREC": PRECISION_KEY}
    return {f"TRAINER.{method.section}.{name}": key for name, key in keys.items()}


def get_run_keys(method: type[Method]) -> dict[str, Key]:
    """Return all keys that a run of `method` accepts."""
    return {**ENGINE_KEYS, **get_section_keys(method)}


def get_method_and_settings(cfg: CfgNode) -> tuple[type[Method], CfgNode]:
    """Return the method class that `cfg` selects, and its section of `cfg`."""
    method = METHODS[cfg.TRAINER.NAME]
    return method, cfg.TRAINER[method.section]


def find_recipe_file(trainer: str, recipe: str) -> Path:
    """Return the YAML file of a recipe, or its expected path if there is none.

    A plug-in's recipes are searched beside its file, and then among those of its base classes.
    The working directory takes the role of the file's directory for a method of a notebook.

    Args:
        trainer: The method's registered name.
        recipe: The file's name without `.yaml`.
    """
    name = f"{recipe}.yaml"
    directories = []
    for method in METHODS[trainer].__mro__:
        module = sys.modules.get(method.__module__)
        file = getattr(module, "__file__", None)
        if METHODS.get_plugin(method.__name__):
            plugin_directory = Path(file).parent if file else Path.cwd()
            relative_path = Path("configs", "trainers", method.__name__)
            directories += [
                plugin_directory / relative_path,
                plugin_directory.parent / relative_path,
                plugin_directory / "configs" / relative_path.name,
                plugin_directory / relative_path.name,
                plugin_directory / "configs",
                plugin_directory,
            ]
        elif method.__name__ in METHODS.get_entries():
            directories.append(get_config_path("trainers", method.__name__))
            break
    candidates = [directory / name for directory in directories]
    return next(filter(Path.is_file, candidates), candidates[0])


def get_recorded_plugins(settings: FlatConfig) -> list[str]:
    """Return the plug-ins that the PLUGINS key of `settings` lists."""
    return [name for name in str(settings.get("PLUGINS", "")).split(",") if name]


def configure(
    overrides: FlatConfig,
    config_file: Path | None = None,
    dataset_file: Path | None = None,
    use_recipe: bool = True,
) -> CfgNode:
    """Return a run's validated, frozen settings.

    Args:
        overrides: Settings that take precedence over the files.
        config_file: The trainer's YAML file, which takes precedence over `dataset_file`.
        dataset_file: The data set's YAML file.
        use_recipe: Whether the trainer's default recipe replaces a missing `config_file`.

    Raises:
        ManiptError: If the trainer or data set is missing or unknown, or a setting is invalid.
    """
    dataset_settings = read_yaml(dataset_file) if dataset_file else {}
    trainer_settings = read_yaml(config_file) if config_file else {}
    explicit_settings = {**dataset_settings, **trainer_settings, **overrides}
    if not explicit_settings.get("TRAINER.NAME"):
        raise ManiptError(
            f"choose a method with --trainer: {abbreviate_list(METHODS.get_entries(), 20)}"
        )
    if not explicit_settings.get("DATASET.NAME"):
        raise ManiptError("choose a data set with --dataset-config-file or DATASET.NAME")
    method = METHODS.find(
        str(explicit_settings["TRAINER.NAME"]), get_recorded_plugins(explicit_settings)
    )
    dataset = find_benchmark(
        str(explicit_settings["DATASET.NAME"]), get_recorded_plugins(explicit_settings)
    ).name
    if use_recipe and not config_file:
        trainer_settings = read_yaml(
            find_recipe_file(method.__name__, method.select_recipe(dataset))
        )
    trainer_settings, overrides = map(method.translate_settings, (trainer_settings, overrides))
    if METHODS.get_plugin(method.__name__):
        trainer_settings = _inherit_section_settings(method, trainer_settings) | trainer_settings

    # A YAML file may serve several trainers, but a pair for another trainer is a mistake.
    keys = get_run_keys(method)
    foreign_keys = {
        key for other in METHODS.get_entries().values() for key in get_section_keys(other)
    }
    foreign_keys -= keys.keys()
    misplaced = foreign_keys & overrides.keys()
    if misplaced:
        raise ManiptError(
            f"{method.__name__} does not read {min(misplaced)}; its keys are "
            f"TRAINER.{method.section}.{{{','.join(method.keys)}}}"
        )
    ignored = foreign_keys | RETIRED_KEYS
    file_settings = {
        k: v for k, v in {**dataset_settings, **trainer_settings}.items() if k not in ignored
    }
    plugins = dict.fromkeys([METHODS.get_plugin(method.__name__), DATASETS.get_plugin(dataset)])
    explicit_settings = {
        **file_settings,
        **overrides,
        "TRAINER.NAME": method.__name__,
        "DATASET.NAME": dataset,
        "PLUGINS": ",".join(filter(None, plugins)),
    }
    return validate_and_freeze(method, explicit_settings)


def validate_and_freeze(method: type[Method], explicit_settings: FlatConfig) -> CfgNode:
    """Complete, validate and freeze a run's settings.

    Args:
        method: The method's class.
        explicit_settings: The values that are set. Other keys get their defaults, or the backbone's
            value.

    Raises:
        ManiptError: If a key is unknown, or a value is invalid for `method`.
    """
    cfg = as_node(parse_settings(get_run_keys(method), explicit_settings))
    if "INPUT.INTERPOLATION" not in explicit_settings:
        backbone = find_backbone(cfg.MODEL.BACKBONE.NAME, cfg.MODEL.BACKBONE.WEIGHTS)
        cfg.INPUT.INTERPOLATION = backbone.interpolation
    method.check(cfg)
    validate_precision(method, cfg.TRAINER[method.section], cfg.TRAINER[method.section].PREC)
    if cfg.OPTIM.FP16_STATE and cfg.OPTIM.NAME == "adam" and cfg.OPTIM.EPS < MIN_FP16_EPS:
        raise ManiptError(
            f"OPTIM.EPS is {cfg.OPTIM.EPS}, but OPTIM.FP16_STATE needs at least {MIN_FP16_EPS}; "
            "add OPTIM.FP16_STATE False"
        )
    if cfg.MODEL.KERNEL_HEAD and not method.learns:
        raise ManiptError("the kernel head on frozen CLIP is --trainer KernelHead; use that")
    return override_config(cfg, {})


def validate_precision(method: type[Method], settings: CfgNode, precision: str) -> None:
    """Raise ManiptError if `precision` is int8, and `method` tunes the image encoder.

    Args:
        method: The method's class.
        settings: Its section of the configuration.
        precision: A value of PREC.
    """
    if precision == "int8" and method.prompts_vision(settings):
        raise ManiptError(
            f"the precision int8 is for frozen image features, but {method.__name__} tunes the "
            "image encoder; use fp16, bf16 or fp32"
        )


def _inherit_section_settings(method: type[Method], recipe: FlatConfig) -> FlatConfig:
    """Map the keys of `recipe` from the sections of a plug-in's base classes to its section."""
    sections = [getattr(base, "section", "") for base in reversed(method.__mro__)]
    return {
        f"TRAINER.{method.section}.{name}": recipe[key]
        for section, name in product(sections, method.keys)
        if (key := f"TRAINER.{section}.{name}") in recipe
    }


def find_descriptions_file(cfg: CfgNode, training: bool) -> Path | None:
    """Return the file of class descriptions that a run reads, or None if it reads none.

    Args:
        cfg: The run's settings.
        training: Whether the run trains its method.
    """
    method, settings = get_method_and_settings(cfg)
    if not method.needs_descriptions(settings, training):
        return None
    if cfg.DATASET.DESCRIPTIONS not in ("", TREES_KEYWORD):
        return Path(cfg.DATASET.DESCRIPTIONS).expanduser()
    root = Path(cfg.DATASET.ROOT).expanduser()
    return find_descriptions(root, get_descriptions_name(cfg), cfg.DATASET.DOWNLOAD)


def get_descriptions_name(cfg: CfgNode) -> str:
    """Return the name of the benchmark's file of sentences or trees, or "" if it has none."""
    benchmark = DATASETS.get_entries().get(cfg.DATASET.NAME)  # Dassl may register other data sets.
    name = benchmark.descriptions if benchmark else ""
    if cfg.DATASET.DESCRIPTIONS == TREES_KEYWORD or get_method_and_settings(cfg)[0].prefers_trees:
        return get_tree_name(name)
    return name


def digest_descriptions(path: Path) -> str:
    """Return the SHA-256 of all descriptions in `path`, independent of the file's formatting."""
    table = read_description_table(path)
    attributes = get_attributes(table.values())
    return digest_json(
        [table, dict(zip(table, attributes, strict=True))] if any(map(any, attributes)) else table
    )


def resolve_backbone(cfg: CfgNode) -> Backbone:
    """Return the backbone that `cfg` selects.

    Raises:
        ManiptError: If it does not support the method, or contradicts the INPUT settings.
    """
    backbone = find_backbone(cfg.MODEL.BACKBONE.NAME, cfg.MODEL.BACKBONE.WEIGHTS)
    method, settings = get_method_and_settings(cfg)
    backbone.validate_method_support(
        method.__name__,
        text=method.prompts_text(settings),
        vision=method.prompts_vision(settings),
        class_token=method.needs_class_token,
    )
    backbone_values = {
        "SIZE": (backbone.image_size,) * 2,
        "PIXEL_MEAN": backbone.mean,
        "PIXEL_STD": backbone.std,
    }
    for name, expected in backbone_values.items():
        actual = cfg.INPUT[name]
        is_equal = len(actual) == len(expected) and all(
            math.isclose(a, b, abs_tol=1e-4) for a, b in zip(actual, expected, strict=True)
        )
        if actual and not is_equal:
            raise ManiptError(
                f'INPUT.{name} is {actual}, but {backbone.name} needs "{expected}"; set it to that'
            )
    return backbone
