"""Further frozen image encoders, each of which adds one block to the kernel head's features."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from manipt.utils.errors import ManiptError, create_unknown_name_error, format_one_line
from manipt.utils.files import read_json

from .backbone import TIMM_CONFIG_FILE, TIMM_WEIGHTS_FILE, Backbone
from .families import Config
from .hub import download_hub_file, wrap_download_errors
from .kernels import autocast, select_autocast_dtype

# A model whose input is larger than this multiple of the backbone's runs at the backbone's size.
MAX_UPSAMPLING = 1.5


class FeatureExtractor(nn.Module):
    """Maps the backbone's normalized pixels to the feature vectors of another frozen model.

    Args:
        model: Maps normalized images to features [images, dim].
        backbone: The source of the pixels' size and normalization.
        size: The side of the model's input in pixels.
        mean: The per-channel mean of the model's normalization.
        std: Its per-channel standard deviation.

    Attributes:
        dim: The length of a feature vector.
        dtype: The autocast dtype.
    """

    factor: Tensor
    shift: Tensor

    def __init__(
        self,
        model: nn.Module,
        backbone: Backbone,
        size: int,
        mean: Sequence[float],
        std: Sequence[float],
    ) -> None:
        super().__init__()
        self.model = model.eval().requires_grad_(False)
        self.size = size
        self.dtype = torch.float32
        input_mean, input_std, model_mean, model_std = (
            torch.tensor(values).view(-1, 1, 1)
            for values in (backbone.mean, backbone.std, mean, std)
        )
        self.register_buffer("factor", input_std / model_std)
        self.register_buffer("shift", (input_mean - model_mean) / model_std)
        _, self.dim = self(torch.zeros(1, 3, size, size)).shape

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the fp32 features [images, dim] of `pixels` [images, 3, size, size]."""
        pixels = pixels * self.factor + self.shift
        if pixels.shape[-1] != self.size:
            pixels = F.interpolate(pixels, self.size, mode="bilinear")
        if self.dtype == torch.float32 and pixels.is_cpu:  # ONNX cannot trace `autocast`.
            return self.model(pixels)
        with autocast(pixels.device, self.dtype):
            return self.model(pixels).float()


def fetch_timm_weights(name: str) -> Path:
    """Return the weights file of a timm model, which has the model's configuration beside it.

    Args:
        name: timm's name of the model, `hf-hub:ORG/NAME`, or a directory in timm's hub layout.

    Raises:
        ManiptError: If `name` is unknown, or its files are missing or cannot be downloaded.
    """
    directory = Path(name)
    if directory.is_absolute() or (directory / TIMM_CONFIG_FILE).is_file():
        for file in (TIMM_CONFIG_FILE, TIMM_WEIGHTS_FILE):
            if not (directory / file).is_file():
                raise ManiptError(f"the encoder {name} has no {file}; restore that directory")
        return directory / TIMM_WEIGHTS_FILE
    repository = name.removeprefix("hf-hub:")
    if repository == name:
        import timm

        if not (timm.is_model_pretrained(name) or name in timm.list_pretrained()):
            raise create_unknown_name_error("encoder", name, timm.list_pretrained())
        pretrained = timm.get_pretrained_cfg(name)
        assert pretrained is not None
        repository = pretrained.hf_hub_id or f"timm/{name}"
    with wrap_download_errors(
        f"weights for the encoder {name}",
        f"give a directory with timm's {TIMM_CONFIG_FILE} and {TIMM_WEIGHTS_FILE}",
    ):
        config = download_hub_file(repository, TIMM_CONFIG_FILE)
        _read_pretrained_config(config)  # Rejects another library's model before its download.
        return download_hub_file(repository, TIMM_WEIGHTS_FILE, config.parent.name)


def _read_pretrained_config(path: Path) -> Config:
    config = read_json(path)
    if not (isinstance(config, dict) and "architecture" in config):
        raise ManiptError(f"{path} has no `architecture`, so it is not timm's configuration")
    return config.get("pretrained_cfg", config)


def load_timm_extractor(
    path: Path, backbone: Backbone, device: torch.device, dtype: torch.dtype
) -> FeatureExtractor:
    """Load a timm model without its classifier.

    Args:
        path: The result of `fetch_timm_weights`.
        backbone: The model whose pixels the extractor receives.
        device: The extractor's device.
        dtype: The dtype of the backbone's matrix products.

    Raises:
        ManiptError: If timm cannot build the model from these files.
    """
    import timm

    config = _read_pretrained_config(path.with_name(TIMM_CONFIG_FILE))
    try:
        size = config["input_size"][-1]
        if size > MAX_UPSAMPLING * backbone.image_size:
            size = backbone.image_size
        options = {"img_size": size} if config.get("fixed_input_size") else {}
        with torch.random.fork_rng([]):  # timm initializes the weights before it loads them.
            model = timm.create_model(f"local-dir:{path.parent}", True, num_classes=0, **options)
        extractor = FeatureExtractor(model, backbone, size, config["mean"], config["std"])
    except Exception as error:  # timm and safetensors raise nothing more specific.
        raise ManiptError(
            f"timm cannot load the encoder in {path.parent} ({format_one_line(error)})"
        ) from error
    extractor.dtype = select_autocast_dtype(device, dtype)
    return extractor.to(device)
