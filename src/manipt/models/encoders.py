"""The interfaces of the text and image encoders, independent of their architecture."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from manipt.utils.errors import ManiptError, create_unknown_name_error

from .edits import Edits, ForwardContext
from .layers import LayerNorm, Linear

Prompts = Tensor | Sequence[Tensor]  # [vectors, width] for each layer, starting at the first
Texts = Sequence[Any]  # token sequences in the layout of `TextEncoder.prepare`
GRID_SIZE = 3


def get_slot_token(index: int) -> int:
    """Return the placeholder token id for row `index` of a learned context."""
    return -1 - index


def create_too_long_error(text: str, token_count: int, max_tokens: int) -> ManiptError:
    """Return the error for a `text` whose `token_count` exceeds `max_tokens`."""
    return ManiptError(
        f"the prompt for {text.strip()[:60]!r} has {token_count} tokens and this backbone takes "
        f"{max_tokens}; shorten that text or use fewer context vectors"
    )


def is_any_option_set(options: Mapping[str, Any]) -> bool:
    """Return whether any value of `options` is a tensor or is truthy."""
    return any(isinstance(value, Tensor) or value for value in options.values())


class Encoder(nn.Module, ABC):
    """The base class of the frozen text and image encoders."""

    depth: int  # the number of layers that can take prompts
    width: int
    dtype: torch.dtype  # of the matrix products
    libraries: tuple[str, ...] = ()  # other than torch; their versions are part of cache keys

    def layers(self, *roles: str) -> dict[str, Linear | LayerNorm]:
        """Return the layers that a method can edit, by name.

        A name such as "vision/3/q" consists of the tower, the block index if any, and the role.

        Args:
            *roles: The roles to select, such as "q" or "ln_1". By default, all.

        Raises:
            ManiptError: If no layer has one of `roles`.
        """
        layers = {m.name: m for m in self.modules() if isinstance(m, Linear | LayerNorm)}
        roles_by_name = {name: name.rpartition("/")[2] for name in layers}
        unknown_roles = set(roles) - set(roles_by_name.values())
        if unknown_roles:
            raise create_unknown_name_error(
                "layer role", min(unknown_roles), roles_by_name.values()
            )
        return {name: layers[name] for name in layers if not roles or roles_by_name[name] in roles}

    def create_forward_context(self, edits: Edits | None) -> ForwardContext:
        """Return the context of a forward pass with `edits`.

        Raises:
            ManiptError: If `edits` has an unknown layer name, which would otherwise be ignored.
        """
        if edits:
            layers = self.layers()
            tower = next(iter(layers), "vision").partition("/")[0]
            other_prefix = "text/" if tower == "vision" else "vision/"
            for name in edits:
                if name not in layers and not name.startswith(other_prefix):
                    raise create_unknown_name_error("layer", name, layers)
        return ForwardContext(self.dtype, edits)

    def to_fp32(self) -> Self:
        """Return a shallow copy that shares the weights and computes its products in fp32."""
        encoder = copy(self)
        encoder.dtype = torch.float32
        return encoder


class TextEncoder(Encoder):
    """A frozen text encoder with its tokenizer."""

    libraries: tuple[str, ...] = ("open_clip_torch", "ftfy", "regex")  # for CLIP's tokenizer

    @abstractmethod
    def tokenize(self, text: str) -> list[int]:
        """Return the token ids of `text`, without the start and end tokens."""

    def tokenize_continuation(self, text: str) -> list[int]:
        """Return the token ids of `text` when it follows other words.

        SigLIP 2 tokenizes the first word of a text differently.
        """
        return self.tokenize(text)

    @abstractmethod
    def embed(self, tokens: Sequence[int]) -> Tensor:
        """Return a copy of the word embeddings of `tokens`, in fp32 on the CPU."""

    @abstractmethod
    def prepare(self, texts: Sequence[Sequence[int]]) -> Texts:
        """Convert token sequences to the layout that `forward` takes.

        Args:
            texts: Token ids and slots, without the start and end tokens.

        Returns:
            The sequences, in chunks of bounded size on the encoder's device.

        Raises:
            ManiptError: If a sequence has more tokens than the encoder accepts.
        """

    def prepare_sentences(self, sentences: Sequence[str]) -> Texts:
        """Tokenize and `prepare` `sentences`. Every backbone supports this."""
        return self.prepare([self.tokenize(sentence) for sentence in sentences])

    def get_cache_key(self, sentences: Sequence[str]) -> object:
        """Return the values, other than `libraries`, that determine the tokens of `sentences`."""
        return list(sentences)

    @abstractmethod
    def forward(
        self,
        texts: Texts,
        context: Tensor | None = None,
        deep: Prompts = (),
        edits: Edits | None = None,
    ) -> Tensor:
        """Encode prepared texts.

        Args:
            texts: The result of `prepare`.
            context: The vectors for the slots, [slots, width] or [n, slots, width].
            deep: Deep prompts. `deep[i]` replaces each text's slots in layer i + 1.
            edits: The edits, by layer name.

        Returns:
            Unnormalized fp32 features, [texts, dim], or [n, texts, dim] for n contexts.
        """


def select_inner_layers(depth: int) -> list[int]:
    """Return the indices of the blocks that end 1/3, 2/3 and all but one of `depth` blocks."""
    return [max(0, end - 1) for end in (depth // 3, 2 * depth // 3, depth - 1)]


def pool_inner_features(feature_maps: Sequence[Tensor], normalize: bool) -> Tensor:
    """Pool the feature maps of three layers into one vector per image.

    Args:
        feature_maps: Three tensors [images, rows, columns, channels].
        normalize: Whether to apply a layer norm first, as a transformer's tokens need.

    Returns:
        The global mean of each map, followed by the second map's means in `GRID_SIZE` x
        `GRID_SIZE` overlapping cells, in fp32.
    """
    maps = [x.float() for x in feature_maps]
    if normalize:
        maps = [F.layer_norm(x, x.shape[-1:]) for x in maps]
    size = maps[1].shape[1]
    cells = [
        slice(i * size // GRID_SIZE, -(-(i + 1) * size // GRID_SIZE)) for i in range(GRID_SIZE)
    ]
    regions = [maps[1][:, rows, columns] for rows in cells for columns in cells]
    return torch.cat([x.mean((1, 2)) for x in maps + regions], 1)


class ImageEncoderOutput(NamedTuple):
    """The output of an image encoder."""

    features: Tensor  # [images, dim], unnormalized, in fp32
    extra: Tensor | None = None  # [images, extra tokens, dim], projected like the features
    tokens: Sequence[Tensor] = ()  # for each requested layer, [images, tokens, width]


class ImageEncoder(Encoder):
    """A frozen image encoder.

    Attributes:
        extractors: The `FeatureExtractor`s whose features follow the inner features.
    """

    inner_sizes: tuple[int, int]  # the lengths of the global and the grid inner features
    is_quantized = False  # whether the blocks multiply in int8

    def __init__(self) -> None:
        super().__init__()
        self.extractors: Any = nn.ModuleList()

    @abstractmethod
    def stem(self, pixels: Tensor, edits: Edits | None = None) -> Sequence[Tensor]:
        """Compute the activations that passes with different prompts can share.

        Args:
            pixels: Normalized images, [images, 3, size, size].
            edits: The edits, by layer name.

        Returns:
            The input of `forward` and `extract_features`.
        """

    @abstractmethod
    def forward(
        self, stem: Sequence[Tensor], prompts: Prompts = (), **options: Any
    ) -> ImageEncoderOutput:
        """Encode the output of `stem`. `Images.encode` describes `prompts` and `options`."""

    @abstractmethod
    def extract_features(self, stem: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Compute the frozen features and the inner features in one pass.

        Args:
            stem: The output of `stem`.

        Returns:
            The unnormalized features [images, dim], and the output of `pool_inner_features`
            [images, sum(inner_sizes)].
        """

    def _check_layers(self, prompts: Prompts, layers: Sequence[int]) -> None:
        if len(prompts) > self.depth or not all(0 <= layer < self.depth for layer in layers):
            raise ManiptError(
                f"the image encoder has only the layers 0 to {self.depth - 1}, but got prompts "
                f"for {len(prompts)} layers and layers={list(layers)}"
            )
