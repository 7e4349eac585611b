"""Checks of values that come from outside. Each returns the value or raises a ValueError naming it."""

import math
import reprlib
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

# Integral and Real also admit NumPy's numbers. The built-in types come first: they are quicker to test.
_INTEGERS, _NUMBERS = (int, Integral), (float, int, Real)


def refuse(name: str, expected: str, value: object) -> ValueError:
    try:
        shown = reprlib.repr(value)
    except ValueError:  # repr() refuses an int with too many digits
        shown = "a value too large to show"
    return ValueError(f"{name} must be {expected}, not {shown}")


def integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, _INTEGERS):
        raise refuse(name, "an integer", value)
    return _within(name, int(value), low, high)


def integer_or_none(name: str, value: Any, low: float = -math.inf) -> int | None:
    return None if value is None else integer(name, value, low)


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    try:
        finite = isinstance(value, _NUMBERS) and not isinstance(value, bool) and math.isfinite(value)
    except OverflowError:  # an int too large for a float
        finite = False
    if not finite:
        raise refuse(name, "a finite number", value)
    return float(_within(name, value, low, high))


def positive(name: str, value: Any, high: float = math.inf) -> float:
    if number(name, value, high=high) <= 0:
        raise refuse(name, "above 0", value)
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise refuse(name, "True or False", value)
    return value


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise refuse(name, "text", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} has a lone surrogate at character {error.start}") from None
    return value


def choice(name: str, value: Any, choices: Collection[Any]) -> Any:
    # Types must match too, because 1 == True.
    if not any(type(value) is type(option) and value == option for option in choices):
        raise refuse(name, f"one of {', '.join(map(repr, choices))}", value)
    return value


def _within(name: str, value: Any, low: float, high: float) -> Any:
    if not low <= value <= high:
        raise refuse(name, f"at least {low}" if value < low else f"at most {high}", value)
    return value
