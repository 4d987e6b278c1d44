"""Frozen models beside CLIP: any module, a second backbone, or a trained method as a teacher.

None of these is an `nn.Module`. A method that holds one therefore neither trains, counts nor saves
it, and `Method.train` leaves it in evaluation mode.
"""

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from manipt.models import Clip, Images, find_backbone

if TYPE_CHECKING:
    from .base import Method


class Frozen:
    """Calls a module in evaluation mode. Gradients reach its inputs, but not its parameters.

    Args:
        clip: The method's backbone, whose device the module is moved to.
        module: The module to freeze.
    """

    def __init__(self, clip: Clip, module: nn.Module) -> None:
        self.module = module.to(clip.device).eval().requires_grad_(False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Return the module's output for `args` and `kwargs`."""
        return self.module(*args, **kwargs)


class FrozenEncoder:
    """A second backbone, which encodes the batches that were prepared for the first.

    Args:
        source: The method's backbone.
        backbone: A value of MODEL.BACKBONE.NAME, or a loaded model.

    Attributes:
        clip: The second backbone.
    """

    def __init__(self, source: Clip, backbone: str | Clip) -> None:
        if isinstance(backbone, str):
            backbone = Clip(find_backbone(backbone), source.device, source.dtype)
        self.clip = backbone
        self._source = source
        self._mean, self._std = (
            255 * torch.tensor(values, device=source.device).view(3, 1, 1)
            for values in (source.backbone.mean, source.backbone.std)
        )

    def __call__(self, images: Images) -> Tensor:
        """Return the second backbone's unnormalised features of `images`, [images, dim]."""
        return self.convert_images(images).frozen

    def convert_images(self, images: Images) -> Images:
        """Return the last view of `images` with the second backbone's size and normalisation."""
        if self.clip is self._source and len(images.views) == 1:
            return images  # This keeps its cached features.
        pixels = images.views[-1] * self._std + self._mean
        size = self.clip.backbone.image_size
        if pixels.shape[-1] != size:
            pixels = F.interpolate(pixels, (size, size), mode="bicubic", antialias=True)
        return Images(self.clip.vision, self.clip.normalize(pixels.clamp(0, 255)))


class Teacher(FrozenEncoder):
    """A trained method, which scores images for all classes of the data set, base and new.

    Args:
        source: The student's backbone.
        method: The trained method.

    Attributes:
        classes: The classes of its logits. The base classes come first.
        extra_inputs: Those of its training, which a student inherits.
        is_replayable: Whether a CUDA graph may capture `compute_logits`.
    """

    @torch.no_grad()
    def __init__(self, source: Clip, method: Method) -> None:
        super().__init__(source, method.clip)
        self._method = method.eval().requires_grad_(False)
        self._class_features = method.class_features()
        self.classes = method.classes
        self.extra_inputs = method.extra_inputs
        self.is_replayable = method.uses_cuda_graphs

    @torch.no_grad()
    def compute_logits(self, images: Images) -> Tensor:
        """Return the teacher's final logits of `images`, [images, classes]."""
        return self._method(self.convert_images(images), self._class_features)

    @torch.no_grad()
    def compute_class_vectors(self) -> Tensor:
        """Return a unit vector per class: the teacher's, or if it has none, its frozen text's."""
        vectors = self._method.final_class_features(self._class_features)
        if vectors.shape != (len(self.classes), self.clip.dim):  # CoCoOp's depend on the image.
            vectors = self.clip.frozen_text(self.classes.format_sentences(self.classes.template))
        return F.normalize(vectors, dim=-1)
