"""A setting's default and the values that it accepts."""

import ast
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from manipt.utils.errors import ManiptError


@dataclass(frozen=True)
class Key:
    """The declaration of a setting. For a tuple, the constraints apply to each element.

    Attributes:
        default: The default value, which also determines the type.
        low: The inclusive lower bound of a number.
        high: The inclusive upper bound of a number.
        choices: The accepted values, or empty to accept any.
        training: Whether it affects only training, so that a checkpoint loads with any value.
        neutral: Whether it cannot affect a result, so that a run can resume with another value.
    """

    default: Any
    low: float = -math.inf
    high: float = math.inf
    choices: tuple[Any, ...] = ()
    training: bool = False
    result_invariant: bool = False

    def parse(self, name: str, raw_value: Any) -> Any:
        """Convert and validate a value from a YAML file or the command line.

        Args:
            name: The dotted key, for error messages.
            raw_value: The value, or its text.

        Returns:
            The value, with the type of `default`.

        Raises:
            ManiptError: If the value has the wrong type or violates a constraint.
        """
        value = raw_value
        if isinstance(raw_value, str) and not isinstance(self.default, str):
            with suppress(Exception):  # YAML leaves "(224, 224)" and "1e-5" as text
                value = ast.literal_eval(
                    {"true": "True", "false": "False"}.get(raw_value, raw_value)
                )
        if not isinstance(self.default, tuple):
            return self._validate(name, value, type(self.default))
        if self.choices and isinstance(value, str):  # Words need no quotes, as in [train, test].
            value = [word.strip() for word in value.strip("[]()").split(",") if word.strip()]
        if not isinstance(value, list | tuple):
            raise ManiptError(f"{name} must be a list such as [a, b], not {raw_value!r}")
        expected_type = type((self.default or self.choices or (0.0,))[0])
        return tuple(self._validate(name, element, expected_type) for element in value)

    def _validate(self, name: str, value: Any, expected_type: type) -> Any:
        if expected_type is float and type(value) is int and abs(value) < 1e308:
            value = float(value)
        if type(value) is not expected_type or (
            isinstance(value, float) and not math.isfinite(value)
        ):
            type_names = {
                bool: "True or False",
                int: "a whole number",
                float: "a number",
                str: "text",
            }
            raise ManiptError(f"{name} must be {type_names[expected_type]}, not {value!r}")
        if self.choices and value not in self.choices:
            raise ManiptError(
                f"{name} must be {' or '.join(map(repr, self.choices))}, not {value!r}"
            )
        if isinstance(value, int | float) and not self.low <= value <= self.high:
            limit = f"at least {self.low}" if value < self.low else f"at most {self.high}"
            raise ManiptError(f"{name} must be {limit}, not {value!r}")
        return value


def create_choice_key(*choices: Any, training: bool = False) -> Key:
    """Return a key that accepts only `choices`, of which the first is the default.

    Args:
        *choices: The accepted values.
        training: See `Key`.
    """
    return Key(choices[0], choices=choices, training=training)
