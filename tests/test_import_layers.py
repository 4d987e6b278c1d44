"""Each layer imports only lower layers, in the order of pyproject.toml."""

from importlinter.cli import lint_imports

from .test_scripts import CHECKOUT


def test_no_layer_imports_one_above_it():
    assert lint_imports(str(CHECKOUT / "pyproject.toml"), no_cache=True) == 0
