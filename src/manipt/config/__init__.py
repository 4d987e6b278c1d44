"""Configuration, with the key names of CoOp and Dassl."""

from yacs.config import CfgNode

from .keys import Key, create_choice_key

__all__ = ["CfgNode", "Key", "create_choice_key"]
