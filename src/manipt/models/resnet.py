"""CLIP's ResNet with its attention pool, as open_clip builds it. No layer takes a prompt."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from manipt.utils.errors import ManiptError, format_one_line

from .edits import Edits
from .encoders import (
    GRID_SIZE,
    ImageEncoder,
    ImageEncoderOutput,
    Prompts,
    is_any_option_set,
    pool_inner_features,
)
from .kernels import autocast, select_autocast_dtype
from .weights import Weights


class ResNet(ImageEncoder):
    """The image encoder of RN50 and its variants.

    Args:
        architecture: open_clip's `model_cfg`.
        weights: The encoder's tensors.
        dtype: The autocast dtype on devices other than a CPU.
    """

    depth = width = 0
    libraries = ("open_clip_torch",)

    def __init__(self, architecture: dict[str, Any], weights: Weights, dtype: torch.dtype) -> None:
        from open_clip.modified_resnet import ModifiedResNet

        super().__init__()
        config = architecture["vision_cfg"]
        self.inner_sizes = (8 + 16 + 32) * config["width"], GRID_SIZE**2 * 16 * config["width"]
        head_count = config["width"] * 32 // config.get("head_width", 64)
        with torch.device("meta"):  # This skips the random initialisation.
            resnet = ModifiedResNet(
                config["layers"],
                architecture["embed_dim"],
                head_count,
                config["image_size"],
                config["width"],
            )
        try:
            resnet.load_state_dict(weights.take_all(), assign=True)
        except RuntimeError as error:
            raise weights.create_mismatch_error(format_one_line(error)) from error
        self.resnet: Any = resnet.to(weights.device).float().eval().requires_grad_(False)
        self.dtype = select_autocast_dtype(weights.device, dtype)

    def stem(self, pixels: Tensor, edits: Edits | None = None) -> Sequence[Tensor]:
        """Return the work on `pixels` that calls can share; see `ImageEncoder.stem`."""
        return (pixels,)

    def forward(
        self, stem: Sequence[Tensor], prompts: Prompts = (), **options: Any
    ) -> ImageEncoderOutput:
        """Encode the result of `stem`; see `Images.encode` for the options."""
        if len(prompts) or is_any_option_set(options):
            raise ManiptError("a ResNet takes no prompts, tokens or edits; use a ViT backbone")
        return ImageEncoderOutput(self.extract_features(stem)[0])

    def extract_features(self, stem: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Pool the inner features from the feature maps of the last three stages."""
        (x,) = stem
        maps = []
        with autocast(x.device, self.dtype):
            x = self.resnet.layer1(self.resnet.stem(x))
            for stage in (self.resnet.layer2, self.resnet.layer3, self.resnet.layer4):
                x = stage(x)
                maps.append(x.permute(0, 2, 3, 1))
            features = self.resnet.attnpool(x).float()
        return features, pool_inner_features(maps, normalize=False)
