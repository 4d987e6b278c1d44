"""The digest of a notebook's class follows everything that can change its behaviour."""

import pytest

from manipt.utils.code_digest import digest_code

SOURCE = """
import types
from dataclasses import dataclass
from functools import cached_property, partial

import torch

@dataclass
class Options:
    margin: float = 0.1

OPTIONS, TABLE, NAMES = Options(0.2), torch.full([2000], 3.0), {"a", "b"}
helpers = types.ModuleType("user_helpers")
helpers.scale = 4
UNUSED = 0

def create_closure(factor):
    return lambda x, offset=5: factor * x + offset

transform = partial(create_closure(6), 7)

class Parent:
    @classmethod
    def check(cls):
        return 8

class Child(Parent):
    recipes = {"default": "short"}

    @cached_property
    def size(self):
        return 9

    @torch.no_grad()
    def loss(self):
        return [OPTIONS.margin * TABLE * helpers.scale * transform() for _ in NAMES]
"""


def digest_source(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return digest_code(namespace["Child"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Options(0.2)", "Options(0.3)"),
        ("UNUSED = 0", "TABLE[1000] = 0"),
        ('"b"', '"c"'),
        ("scale = 4", "scale = 40"),
        ("offset=5", "offset=50"),
        ("closure(6)", "closure(60)"),
        (", 7)", ", 70)"),
        ("return 8", "return 80"),
        ("return 9", "return 90"),
        ("short", "long"),
        ("* TABLE", "+ TABLE"),
    ],
)
def test_edit_changes_the_digest(old, new):
    assert digest_source(SOURCE.replace(old, new)) != digest_source(SOURCE)


def test_layout_and_unrelated_variables_do_not_change_the_digest():
    edited = "# comment\n\n" + SOURCE.replace("UNUSED = 0", "UNUSED = 1")
    assert digest_source(edited) == digest_source(SOURCE)


def test_variable_with_the_name_of_an_attribute_does_not_change_the_digest():
    assert digest_source(SOURCE + "margin = scale = 1") == digest_source(SOURCE)
