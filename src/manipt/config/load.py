"""Reading, merging and validation of defaults, YAML files and KEY VALUE pairs."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from yacs.config import CfgNode

from manipt.utils.errors import ManiptError, create_unknown_name_error, format_one_line
from manipt.utils.files import read_text

from .keys import Key

FlatConfig = dict[str, Any]  # "OPTIM.LR" -> 0.002


def get_config_path(*parts: str) -> Path:
    """Return the installed path of the file or directory `parts` under `configs/`."""
    return Path(str(files("manipt.configs"))).joinpath(*parts)


def flatten_config(tree: Mapping[str, Any], prefix: str = "") -> FlatConfig:
    """Return the leaves of `tree` by their dotted keys, each preceded by `prefix`."""
    flat: FlatConfig = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            flat |= flatten_config(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def get_parent_node(tree: Any, name: str) -> tuple[Any, str]:
    """Find the node that holds a dotted key, creating any missing nodes.

    Args:
        tree: A nested dict or a `CfgNode`.
        name: A dotted key, such as "OPTIM.LR".

    Returns:
        The parent node, and the last component of `name`.
    """
    *sections, leaf = name.split(".")
    for section in sections:
        tree = tree.setdefault(section, type(tree)())
    return tree, leaf


def unflatten_config(flat: FlatConfig) -> dict[str, Any]:
    """Return the nested dict for the dotted keys of `flat`. The inverse of `flatten`."""
    tree: dict[str, Any] = {}
    for name, value in flat.items():
        section, leaf = get_parent_node(tree, name)
        section[leaf] = value
    return tree


class _Loader(yaml.composer.Composer, yaml.CSafeLoader):
    """A safe loader that rejects duplicate keys, which PyYAML would silently overwrite.

    It uses libyaml's fast parser, but PyYAML's composer: on deeply nested input, that raises
    RecursionError, while the C composer overflows the stack.
    """

    def __init__(self, text: str) -> None:
        yaml.CSafeLoader.__init__(self, text)
        yaml.composer.Composer.__init__(self)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for name in names:
            if names.count(name) > 1:
                raise yaml.YAMLError(f"{name} appears twice")
        return super().construct_mapping(node, deep)


@lru_cache(maxsize=64)
def _parse_yaml(text: str) -> FlatConfig | None:
    """Return the flattened mapping, or None. Cached, since a report rereads each config.yaml."""
    tree = yaml.load(text, _Loader)
    return flatten_config(tree) if isinstance(tree, dict) else None


def read_yaml(path: Path) -> FlatConfig:
    """Read a configuration file.

    Args:
        path: A YAML file.

    Returns:
        Its values by dotted key, not yet validated.

    Raises:
        ManiptError: If the file is missing, is invalid YAML or does not contain a mapping.
    """
    if not path.is_file():
        raise create_unknown_name_error(
            "config file", str(path), [str(other) for other in path.parent.glob("*.yaml")]
        )
    text = read_text(path)
    try:
        entries = _parse_yaml(text)
    except Exception as error:  # PyYAML propagates conversion errors, such as an invalid date's
        raise ManiptError(
            f"{path} is not valid YAML ({format_one_line(error)}); repair it"
        ) from error
    if entries is None:
        raise ManiptError(f"{path} must hold `KEY: value` entries")
    return dict(entries)


def read_pairs(arguments: Sequence[str]) -> FlatConfig:
    """Return the KEY VALUE pairs in the command-line `arguments` as a dict.

    Raises:
        ManiptError: If the number of arguments is odd.
    """
    if len(arguments) % 2:
        raise ManiptError(
            f"settings come as KEY VALUE pairs; one is missing in: {' '.join(arguments)}"
        )
    return dict(zip(arguments[::2], arguments[1::2], strict=True))


def parse_settings(keys: Mapping[str, Key], overrides: FlatConfig) -> FlatConfig:
    """Validate overrides, and merge them with the defaults.

    Args:
        keys: The declared settings, by dotted key.
        overrides: The explicit values, by dotted key.

    Returns:
        A value for each of `keys`.

    Raises:
        ManiptError: If an override has an unknown key or an invalid value.
    """
    for name in overrides:
        if name not in keys:
            raise create_unknown_name_error("key", name, keys)
    return {
        name: key.parse(name, overrides[name]) if name in overrides else key.default
        for name, key in keys.items()
    }


def as_node(flat: FlatConfig) -> CfgNode:
    """Return a mutable `CfgNode` with the values of `flat`."""
    return CfgNode(unflatten_config(flat))


def override_config(cfg: CfgNode, changes: FlatConfig) -> CfgNode:
    """Return a frozen copy of `cfg` in which `changes` replace the values of their keys."""
    result = as_node(flatten_config(cfg) | changes)
    result.freeze()
    return result


def to_yaml(cfg: CfgNode) -> str:
    """Return `cfg` as YAML text that `read_yaml` can read."""
    return yaml.safe_dump(
        unflatten_config(flatten_config(cfg)), default_flow_style=None, allow_unicode=True
    )
