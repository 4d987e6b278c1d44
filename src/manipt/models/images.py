"""A batch of images with lazily computed features, as passed to a method."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from .edits import Edits
from .encoders import ImageEncoder, ImageEncoderOutput, Prompts
from .vision import Rewrite

VIEW_PREFIX = "view"


class Images:
    """A batch that computes each feature at its first access, and shared activations once.

    Args:
        tower: The image encoder.
        *views: Normalized pixels, [images, 3, size, size]. With several views, the prompted branch
            uses the first and the frozen branch the last.
    """

    def __init__(self, tower: ImageEncoder, *views: Tensor) -> None:
        self._tower = tower
        self._views = views
        self._features: dict[str, Tensor] = {}
        self._memoized_passes: list[tuple[object, ImageEncoderOutput]] | None = None

    @classmethod
    def from_tensors(cls, tower: ImageEncoder, tensors: Mapping[str, Tensor]) -> Images:
        """Return a batch for `tower` from `tensors`, the output of `to_tensors`."""
        images = cls(
            tower, *(tensor for name, tensor in tensors.items() if name.startswith(VIEW_PREFIX))
        )
        images.cache_features(
            {name: tensor for name, tensor in tensors.items() if not name.startswith(VIEW_PREFIX)}
        )
        return images

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the views and the computed features by name, as the input of a CUDA graph."""
        return {f"{VIEW_PREFIX}{i}": view for i, view in enumerate(self.views)} | self._features

    @property
    def features(self) -> dict[str, Tensor]:
        """The frozen features that are computed so far, under the keys "frozen" and "inner"."""
        return self._features

    def cache_features(self, features: Mapping[str, Tensor]) -> None:
        """Store frozen `features` by name, keeping those that are already stored."""
        self._features = {**features, **self._features}

    @property
    def views(self) -> Sequence[Tensor]:
        """The normalized pixels of each view."""
        return self._views

    @property
    def frozen(self) -> Tensor:
        """The unnormalized features of the frozen encoder, [images, dim]."""
        return self._get_feature("frozen")

    @property
    def inner(self) -> Tensor:
        """The pooled activations of three inner layers of the frozen encoder, one row per image.

        The features of any further encoders follow. If this is read before `frozen`, one pass
        computes both.
        """
        return self._get_feature("inner")

    def prompted(self, prompts: Prompts | None = None, edits: Edits | None = None) -> Tensor:
        """Encode the images with prompts or edits.

        Args:
            prompts: `prompts[i]` is appended to the tokens in layer i.
            edits: The edits, by layer name.

        Returns:
            Unnormalized features [images, dim], which are `frozen` if both arguments are None.
        """
        if prompts is None and not edits:
            return self.frozen
        return self.encode(() if prompts is None else prompts, edits=edits).features

    def encode_frozen_and_prompted(self, prompts: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the frozen features and the features with `prompts`."""
        if prompts is None or not self._can_encode_jointly():
            return self.frozen, self.prompted(prompts)
        stem = [tensor.repeat(2, 1, 1) for tensor in self._stem]
        token_count = stem[0].shape[1]
        mask = stem[0].new_ones(2, 1, 1, token_count + len(prompts[0]), dtype=torch.bool)
        mask[0, ..., token_count:] = False
        frozen, prompted = self._tower(stem, prompts, mask=mask).features.chunk(2)
        return frozen, prompted

    def encode(
        self,
        prompts: Prompts = (),
        *,
        edits: Edits | None = None,
        extra: Tensor | None = None,
        mask: Tensor | None = None,
        layers: Sequence[int] = (),
        rewrite: Rewrite | None = None,
    ) -> ImageEncoderOutput:
        """Run one pass through the image encoder, with all of its inputs and outputs.

        Args:
            prompts: `prompts[i]` is appended to the tokens in layer i.
            edits: The edits, by layer name.
            extra: Tokens [n, width] that follow the patches through all layers. By default they
                attend to the image's tokens, which do not attend to them.
            mask: Replaces that default. True where a token (the row) may attend to another (the
                column), in the order class token, patches, extra tokens.
            layers: The zero-based indices of the layers whose output tokens are returned.
            rewrite: Called as `rewrite(layer, tokens)` before each layer. It may return
                replacements for the extra tokens. Without `extra` it may add the first ones, to
                which every token attends.

        Returns:
            The features, the projected extra tokens, and the tokens after each of `layers`.

        Raises:
            ManiptError: If the encoder does not support an argument, or a layer is out of range.
        """
        arguments = prompts, edits, extra, mask, layers, rewrite
        for memoized_arguments, result in self._memoized_passes or ():
            if _are_equal(memoized_arguments, arguments):
                return result
        stem = self._tower.stem(self.views[0], edits) if edits else self._stem
        options = {"rewrite": rewrite} if rewrite else {}
        encoded: ImageEncoderOutput = self._tower(
            stem, prompts, edits=edits, extra=extra, mask=mask, layers=layers, **options
        )
        if self._memoized_passes is not None:
            self._memoized_passes.append((arguments, encoded))
        return encoded

    def reuse_passes(self) -> None:
        """Memoize `encode` by the values of its arguments from now on.

        This is for a caller that needs both logits and features from a method in evaluation mode.
        It is not the default, because training updates parameters in place and samples new dropout
        masks.
        """
        self._memoized_passes = []

    def split_views(self) -> Sequence[Images]:
        """Return one batch for each view that is not reserved for the frozen branch."""
        if len(self.views) == 1:
            return [self]
        return [Images(self._tower, view) for view in self.views[:-1]]

    def to_fp32(self, indices: list[int]) -> Images:
        """Return the images at `indices` as a batch whose products are computed in fp32."""
        return Images(self._tower.to_fp32(), *(view[indices] for view in self.views))

    @cached_property
    def _stem(self) -> Sequence[Tensor]:
        return self._tower.stem(self.views[0])

    def _can_encode_jointly(self) -> bool:
        """For a single image at inference, one pass of two rows is faster than two passes."""
        if torch.is_grad_enabled() or torch.compiler.is_exporting() or self._features:
            return False
        return len(self.views) == 1 and len(self.views[0]) == 1

    def _has_feature(self, feature_name: str) -> bool:
        return feature_name in self._features

    def _get_feature(self, feature_name: str) -> Tensor:
        if not self._has_feature(feature_name):
            self.cache_features(self._compute_features(feature_name))
        return self._features[feature_name]

    @torch.no_grad()
    def _compute_features(self, feature_name: str) -> dict[str, Tensor]:
        pixels = self.views[-1]
        if self._tower.is_quantized and not torch.compiler.is_exporting() and len(pixels) > 1:
            # A batch's size can change fp32 rounding, which rounding to int8 would amplify.
            rows = [Images(self._tower, x)._compute_features(feature_name) for x in pixels.split(1)]
            return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
        stem = self._tower.stem(pixels) if len(self.views) > 1 else self._stem
        if feature_name == "frozen":
            return {"frozen": self._tower(stem).features}
        frozen, inner = self._tower.extract_features(stem)
        further = [extractor(pixels) for extractor in self._tower.extractors]
        return {"frozen": frozen, "inner": torch.cat([inner, *further], 1)}


def _are_equal(a: object, b: object) -> bool:
    """Compare tensors by value, since many methods recompute their prompts at each call."""
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_are_equal, a, b, strict=True))
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor) and torch.equal(a, b)
    return a == b
