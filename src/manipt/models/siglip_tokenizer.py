"""SigLIP's tokenizers, read from their tokenizer.json without importing `transformers`."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from manipt.utils.errors import ManiptError, format_one_line
from manipt.utils.files import digest_file, read_json

from .backbone import Backbone
from .hub import wrap_download_errors
from .open_clip_files import load_open_clip_module

TOKENIZER_FILES = "tokenizer.json", "tokenizer_config.json"


def _load_unpadded(file: Path) -> Any:
    """Load `file` with tokenizers 1, or with the 0.x API that `transformers` pins."""
    import tokenizers

    backend: Any = tokenizers.Tokenizer.from_file(str(file))
    if tokenizers.__version__.startswith("0."):
        backend.no_padding()
        backend.no_truncation()
        return backend
    backend.padding = backend.truncation = None
    return backend.compile()


class SiglipTokenizer:
    """Lowercases texts and removes their punctuation, as in SigLIP's training.

    Args:
        backbone: The source of the tokenizer's files.

    Raises:
        ModelDownloadError: If the files cannot be downloaded.
    """

    def __init__(self, backbone: Backbone) -> None:
        with wrap_download_errors(f"tokenizer for {backbone.name}"):
            self._files = [backbone.resolve_tokenizer_file(name) for name in TOKENIZER_FILES]

    @cached_property
    def fingerprint(self) -> list[str]:
        """The SHA-256 of each of the tokenizer's files."""
        return [digest_file(file) for file in self._files]

    @cached_property
    def _backend(self) -> Any:
        try:
            return _load_unpadded(self._files[0])
        except Exception as error:  # The library raises nothing more specific.
            raise ManiptError(
                f"{self._files[0]} is not a tokenizer; get the file again "
                f"({format_one_line(error)})"
            ) from error

    @cached_property
    def special_tokens(self) -> tuple[list[int], list[int]]:
        """The token ids that precede every text, and those that follow it."""
        all_ids, word_ids = self._backend.encode("a").ids, self.encode("a")
        start = all_ids.index(word_ids[0])
        return all_ids[:start], all_ids[start + len(word_ids) :]

    @cached_property
    def pad_token_id(self) -> int:
        """The id of the padding token."""
        token = read_json(self._files[1]).get("pad_token") or ""
        pad_token_id = self._backend.token_to_id(
            token["content"] if isinstance(token, dict) else token
        )
        if pad_token_id is None:
            raise ManiptError(f"{self._files[1]} names no pad_token; get the file again")
        return pad_token_id

    def encode(self, text: str) -> list[int]:
        """Return the token ids of `text`, without special tokens."""
        clean = load_open_clip_module("tokenizer").get_clean_fn("canonicalize")
        return self._backend.encode(clean(text), add_special_tokens=False).ids

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text of the token ids `tokens`."""
        return self._backend.decode(list(tokens))
