"""Property-based tests of run settings and config files."""

from contextlib import suppress

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from manipt import ManiptError
from manipt.config.load import to_yaml, unflatten_config
from manipt.method import METHODS
from manipt.runs.settings import configure, get_run_keys

from .strategies import (
    deterministic,
    encodings,
    fuzz_reader,
    json_values,
    newlines,
)

COOP_SETTINGS = {"TRAINER.NAME": "CoOp", "DATASET.NAME": "dtd"}
KEYS = get_run_keys(METHODS["ManiPT"])


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    """A directory for all Hypothesis examples, which cannot use a function-scoped fixture."""
    return tmp_path_factory.mktemp("examples")


@deterministic
@given(
    overrides=st.fixed_dictionaries(
        {},
        optional={
            "OPTIM.LR": st.floats(0, allow_infinity=False),
            "OPTIM.STEPSIZE": st.lists(st.integers(1, 99), min_size=1).map(tuple),
            "SEED": st.integers(0, 2**32 - 1),
            "USE_CUDA": st.booleans(),
            "DATASET.TEMPLATE": st.text() | st.sampled_from(["no", "1e-5", "[1]", "null"]),
        },
    ),
    encoding=encodings,
    newline=newlines,
)
def test_overrides_yaml_and_recorded_config_are_equivalent(
    example_directory, overrides, encoding, newline
):
    path = example_directory / "config"
    path.write_text(yaml.safe_dump(unflatten_config(overrides)), encoding, newline=newline)
    cfg = configure(COOP_SETTINGS, path)
    path.write_text("{}")
    assert (
        configure(COOP_SETTINGS | {key: str(value) for key, value in overrides.items()}, path)
        == cfg
    )
    path.write_text(to_yaml(cfg), encoding, newline=newline)
    assert configure({}, path) == cfg


@deterministic
@given(name=st.sampled_from(sorted(KEYS)), value=json_values, text=st.booleans())
@example(name="OPTIM.LR", value="{[1]}", text=True)
@example(name="OPTIM.LR", value=10**400, text=True)
def test_parsed_value_has_the_type_of_its_key(name, value, text):
    key = KEYS[name]
    with suppress(ManiptError):
        assert type(key.parse(name, str(value) if text else value)) is type(key.default)


def test_arbitrary_bytes_raise_only_user_errors(example_directory):
    fuzz_reader(lambda path: configure(COOP_SETTINGS, path), example_directory)
