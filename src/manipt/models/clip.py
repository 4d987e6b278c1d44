"""Frozen CLIP on a device: both encoders and the cache of their features."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path

import torch
from torch import Tensor, nn

from manipt.utils.cache import FeatureCache, digest_large_file, digest_source_directory
from manipt.utils.files import digest_json

from .backbone import Backbone
from .encoders import TextEncoder
from .extractors import fetch_timm_weights, load_timm_extractor
from .hub import get_blob_digest, get_revision
from .integrity import FrozenWeightsGuard
from .kernels import compile_encoders
from .precision import CPU, describe_hardware, get_precision_name
from .quantization import quantize_encoder
from .towers import load_towers


class Clip:
    """A frozen image-text model. Instances are independent, so several can be in use at once.

    It is not an `nn.Module`, so the `state_dict` of a method that holds it has only learned
    tensors.

    Args:
        backbone: The architecture and the source of the weights.
        device: The device of both encoders.
        dtype: The dtype of the matrix products. int8 applies only to the blocks of a ViT.
        compiled: Whether to apply `torch.compile` to the blocks.

    Attributes:
        vision: The image encoder.
        dim: The dimension of the joint embedding space.
        scale: The factor from cosine similarities to logits.
        bias: The constant that is added to the logits.
    """

    @torch.inference_mode(False)  # It outlives the call that loads it, and may later train.
    def __init__(
        self,
        backbone: Backbone,
        device: torch.device = CPU,
        dtype: torch.dtype = torch.float32,
        compiled: bool = False,
    ) -> None:
        encoder_paths = list(map(fetch_timm_weights, backbone.encoders))
        path = backbone.fetch()
        executor = ThreadPoolExecutor(1)
        self._digests = [executor.submit(_digest_weights, p) for p in (path, *encoder_paths)]
        executor.shutdown(wait=False)
        is_int8 = dtype == torch.int8
        dtype = torch.float32 if is_int8 else dtype
        towers = load_towers(backbone, path, device, dtype)
        if is_int8:
            quantize_encoder(towers.vision)
        # Pin the commit that is loaded, since the model may outlive an update of its repository.
        self.backbone = backbone.with_revision(get_revision(path))
        self.device = device
        self.dtype = torch.int8 if towers.vision.is_quantized else dtype
        self.compiled = compiled
        self.dim: int = backbone.architecture["embed_dim"]
        self.scale, self.bias = towers.logit_scale, towers.logit_bias
        towers.vision.extractors.extend(
            load_timm_extractor(file, backbone, device, dtype) for file in encoder_paths
        )
        self.vision = towers.vision.eval()
        self._load_text = towers.load_text
        self._text: TextEncoder | None = None
        self._text_lock = threading.Lock()
        if compiled:
            compile_encoders(nn.Module(), self.vision)
        self.weights_guard = FrozenWeightsGuard()
        self.weights_guard.add_tower("vision", self.vision)
        self._mean, self._std = (
            255 * torch.tensor(values, device=device).view(3, 1, 1)
            for values in (backbone.mean, backbone.std)
        )

    @property
    def text(self) -> TextEncoder:
        """The text encoder. It and its tokenizer are loaded at the first access."""
        if self._text is None:
            with self._text_lock, torch.inference_mode(False):
                if self._text is None:
                    text = self._load_text().eval()
                    if self.compiled:
                        compile_encoders(text, None)
                    self.weights_guard.add_tower("text", text)
                    self._text = text
                    del self._load_text  # Releases the CPU's copy of the weights.
        return self._text

    @property
    def image_precision(self) -> str:
        """The name of the precision of the image encoder's matrix products, such as "int8"."""
        return get_precision_name(torch.int8 if self.vision.is_quantized else self.vision.dtype)

    @property
    def fingerprint(self) -> str:
        """The SHA-256 of the weights file or, with further encoders, of all files' digests."""
        digests = [future.result() for future in self._digests]
        return digest_json(digests) if self.backbone.encoders else digests[0]

    @cached_property
    def cache(self) -> FeatureCache:
        """The feature cache, scoped to the weights, the arithmetic and the code."""
        model = self.fingerprint, self.backbone.architecture, self.backbone.options
        arithmetic = str(self.dtype), self.compiled, describe_hardware(self.device)
        libraries = [*self.vision.libraries, *(["timm"] if self.backbone.encoders else [])]
        code = (
            digest_source_directory(Path(__file__).parent),
            torch.__version__,
            [_get_library_version(name) for name in libraries],
        )
        return FeatureCache([model, arithmetic, code], self.weights_guard.check)

    def to_device(self, tensor: Tensor) -> Tensor:
        """Return `tensor` on the model's device. The copy is asynchronous only on CUDA."""
        return tensor.to(self.device, non_blocking=self.device.type == "cuda")

    def normalize(self, pixels: Tensor) -> Tensor:
        """Return uint8 `pixels` [images, 3, size, size] normalized, on the model's device."""
        return (self.to_device(pixels) - self._mean) / self._std

    @torch.no_grad()
    def frozen_text(self, texts: Sequence[str]) -> Tensor:
        """Encode texts without prompts, using the feature cache.

        Args:
            texts: Complete sentences.

        Returns:
            Unnormalized features, [texts, dim].

        Raises:
            ManiptError: If a text has more tokens than the encoder accepts.
        """
        versions = [_get_library_version(name) for name in self.text.libraries]
        table = self.cache.get_table(["text", versions, self.text.get_cache_key(texts)])
        row_keys = [str(index) for index in range(len(texts))]
        if (features := table.get(row_keys)) is None:
            features = self.text(self.text.prepare_sentences(texts))
            table.put(row_keys, features)
            table.flush()
        return self.to_device(features)


def _digest_weights(path: Path) -> str:
    return get_blob_digest(path) or digest_large_file(path)


@cache
def _get_library_version(library: str) -> str:
    with suppress(metadata.PackageNotFoundError):
        return f"{library} {metadata.version(library)}"
    return library
