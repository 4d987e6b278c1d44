"""Makes Dassl's image pipeline produce the input that CLIP's weights expect."""

from typing import Any

from dassl.config import get_cfg_default
from dassl.data.transforms.randaugment import RandAugment, SolarizeAdd
from PIL import Image, ImageOps

from manipt.config import CfgNode
from manipt.config.load import flatten_config
from manipt.models import Backbone, find_backbone


def _get_pixel_settings(backbone: Backbone) -> dict[str, Any]:
    return {
        "INTERPOLATION": backbone.interpolation,
        "PIXEL_MEAN": list(backbone.mean),
        "PIXEL_STD": list(backbone.std),
    }


def set_clip_defaults(cfg: CfgNode) -> None:
    """Replace Dassl's default interpolation and ImageNet statistics in `cfg` with OpenAI CLIP's.

    The shipped recipes leave these keys to the backbone, and a host's own CLIP trainers read them
    too. A value that the host has already changed is kept.
    """
    dassl_defaults = get_cfg_default().INPUT
    for name, value in _get_pixel_settings(find_backbone("ViT-B/16")).items():
        if cfg.INPUT[name] == dassl_defaults[name]:
            cfg.INPUT[name] = value


def apply_backbone_defaults(cfg: CfgNode) -> CfgNode:
    """Return a frozen copy of `cfg` whose default preprocessing is replaced by the backbone's.

    Any other value is kept, so that it is validated against the backbone later.
    """
    settings = flatten_config(cfg)
    backbone = find_backbone(
        settings["MODEL.BACKBONE.NAME"], settings.get("MODEL.BACKBONE.WEIGHTS", "")
    )
    cfg = cfg.clone()
    cfg.defrost()
    clip_defaults = _get_pixel_settings(find_backbone("ViT-B/16"))
    if all(cfg.INPUT[name] == value for name, value in clip_defaults.items()):
        cfg.INPUT.update(_get_pixel_settings(backbone))
    if tuple(cfg.INPUT.SIZE) == get_cfg_default().INPUT.SIZE:
        cfg.INPUT.SIZE = (backbone.image_size,) * 2
    cfg.freeze()
    return cfg


def _solarize_add(image: Image.Image, addition: float) -> Image.Image:
    return ImageOps.solarize(image.point(lambda value: min(255, int(value + addition))), 128)


def repair_randaugment(transform: Any) -> None:
    """Replace Dassl's `SolarizeAdd` in a composed transform: it uses the removed `np.int`."""
    for step in transform.transforms:
        if isinstance(step, RandAugment):
            step.augment_list = [
                (_solarize_add if operation is SolarizeAdd else operation, low, high)
                for operation, low, high in step.augment_list
            ]
