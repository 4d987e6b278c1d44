"""Reads a run's settings from the host's configuration."""

from manipt.config import CfgNode
from manipt.config.load import flatten_config
from manipt.method import METHODS
from manipt.runs.settings import get_run_keys, validate_and_freeze
from manipt.utils.errors import ManiptError

# Dassl acts on these itself, and accepts more values than the built-in engine.
HOST_KEYS = ("INPUT.TRANSFORMS", "DATALOADER.TRAIN_X.SAMPLER", "TEST.EVALUATOR")


def convert_host_cfg(host_cfg: CfgNode) -> CfgNode:
    """Return the validated, frozen manipt configuration for Dassl's `host_cfg`.

    Raises:
        ManiptError: If `extend_cfg` was not called, or a setting is unsupported.
    """
    method = METHODS[host_cfg.TRAINER.NAME]
    keys = get_run_keys(method)
    host_settings = flatten_config(host_cfg)
    if not host_settings.keys() >= keys.keys():
        raise ManiptError("call manipt.dassl.extend_cfg(cfg) after train.py's own extend_cfg(cfg)")
    if "normalize" not in host_cfg.INPUT.TRANSFORMS or host_cfg.INPUT.NO_TRANSFORM:
        raise ManiptError(
            "Dassl's default preprocessing is not CLIP's; pass one of manipt's trainer YAML files "
            "as --config-file, or copy its INPUT section"
        )
    if host_cfg.OPTIM.STAGED_LR:
        raise ManiptError(
            "OPTIM.STAGED_LR is True, which prompt tuning does not support; set it to False"
        )
    if not host_cfg.DATALOADER.TRAIN_X.DROP_LAST:
        raise ManiptError("Dassl drops the last batch; set DATALOADER.TRAIN_X.DROP_LAST True")
    settings = {name: host_settings[name] for name in keys if name not in HOST_KEYS}
    supported_transforms = keys["INPUT.TRANSFORMS"].choices
    settings["INPUT.TRANSFORMS"] = [
        name for name in host_cfg.INPUT.TRANSFORMS if name in supported_transforms
    ]
    return validate_and_freeze(method, settings | {"PLUGINS": METHODS.get_plugin(method.__name__)})
