"""Adds manipt's trainers and keys to Dassl's, leaving the host's unchanged."""

from typing import Any

import yacs.config
from dassl.engine import TRAINER_REGISTRY

from manipt.config import CfgNode
from manipt.config.defaults import ENGINE_KEYS
from manipt.config.load import get_parent_node
from manipt.method import METHODS
from manipt.runs.settings import get_section_keys

from .preprocessing import set_clip_defaults
from .trainer import DasslTrainer


def register_trainers() -> None:
    """Register a `DasslTrainer` for each method whose name the host has not registered."""
    for name in METHODS.get_entries():
        if name not in TRAINER_REGISTRY.registered_names():
            TRAINER_REGISTRY.register(type(name, (DasslTrainer,), {}))

    # Dassl rejects duplicate names. The host's trainer must take precedence in any import order.
    register = TRAINER_REGISTRY._do_register

    def register_with_override(name: str, trainer: Any, force: bool = False) -> None:
        register(name, trainer, force=force or _is_manipt_trainer(name))

    TRAINER_REGISTRY._do_register = register_with_override


def accept_integers_for_floats() -> None:
    """Make yacs accept `25` for a key whose default is `25.0`, as the built-in engine does."""
    coerce = yacs.config._check_and_coerce_cfg_value_type

    def coerce_integer(replacement: Any, original: Any, *keys: str) -> Any:
        if type(replacement) is int and type(original) is float:
            return float(replacement)
        return coerce(replacement, original, *keys)

    yacs.config._check_and_coerce_cfg_value_type = coerce_integer


def _is_manipt_trainer(name: str) -> bool:
    registered = name in TRAINER_REGISTRY.registered_names()
    return registered and issubclass(TRAINER_REGISTRY.get(name), DasslTrainer)


def extend_cfg(cfg: CfgNode) -> None:
    """Add the keys of manipt's trainers that `cfg` lacks, and default to CLIP's preprocessing.

    Args:
        cfg: The host's configuration, before any YAML file is merged into it. Modified in place.
    """
    set_clip_defaults(cfg)
    keys = dict(ENGINE_KEYS)
    for name, method in METHODS.get_entries().items():
        if _is_manipt_trainer(name):
            keys |= get_section_keys(method)
    for name, key in keys.items():
        section, leaf = get_parent_node(cfg, name)
        section.setdefault(leaf, key.default)
    # CoOp's data sets read 0 as they read -1, and manipt reads 0 as unset.
    if cfg.DATASET.NUM_SHOTS == -1:
        cfg.DATASET.NUM_SHOTS = 0
