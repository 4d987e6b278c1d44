"""Parts of open_clip, read without importing the package.

Its `__init__` imports timm, torchvision and the compiler, which takes longer than importing torch.
"""

import importlib.util
from functools import cache
from pathlib import Path
from typing import Any


def get_open_clip_directory() -> Path:
    """Return the directory of the installed open_clip package."""
    spec = importlib.util.find_spec("open_clip")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent


@cache
def load_open_clip_module(name: str) -> Any:
    """Load open_clip's module `name`, which must import none of its siblings."""
    spec = importlib.util.spec_from_file_location(name, get_open_clip_directory() / f"{name}.py")
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@cache
def get_tokenizer() -> Any:
    """Return CLIP's byte-pair tokenizer."""
    return load_open_clip_module("tokenizer").SimpleTokenizer()


def load_imagenet_templates(collection: str) -> list[str]:
    """Return OpenAI's ImageNet templates, with {} for the class name.

    Args:
        collection: "OPENAI" for all 80, or "SIMPLE" for the best seven.
    """
    templates = getattr(
        load_open_clip_module("zero_shot_metadata"), f"{collection}_IMAGENET_TEMPLATES"
    )
    return [template("{}") for template in templates]
