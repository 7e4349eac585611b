"""Checks of values that come from outside. pydantic does the work, and a ValueError names the first fault."""

import os
import reprlib
from collections.abc import Collection
from functools import cache, lru_cache
from numbers import Integral
from typing import Annotated, Any, get_type_hints

from pydantic import BeforeValidator, Field, GetPydanticSchema, InstanceOf, TypeAdapter, ValidationError
from pydantic_core.core_schema import custom_error_schema
from typing_extensions import TypedDict


def parsed_as(kind: Any, words: str = "") -> GetPydanticSchema:
    """For `Annotated`, where callers may give more types than we keep. An error says `words`, if given."""
    if not words:
        return GetPydanticSchema(lambda _, schema_of: schema_of(kind))
    error: Any = {"custom_error_message": words, "custom_error_context": {"words": words}}
    return GetPydanticSchema(lambda _, schema_of: custom_error_schema(schema_of(kind), "described", **error))


# NumPy's integers count as integers. True, 2.0 and "2" do not.
_FROM_NUMPY = BeforeValidator(lambda x: int(x) if not isinstance(x, int) and isinstance(x, Integral) else x)
Integer = Annotated[int, Field(strict=True), _FROM_NUMPY]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Flag = Annotated[bool, Field(strict=True)]
Text = Annotated[str, Field(strict=True, min_length=0)]  # to measure it, pydantic checks that it is Unicode
Count = Annotated[Integer, Field(ge=0)]
Positive = Annotated[Integer, Field(ge=1)]
_Location = Annotated[str, Field(strict=True, min_length=1)] | InstanceOf[os.PathLike]
Location = Annotated[str | os.PathLike[str], parsed_as(_Location, "a folder or a Hugging Face id")]

_EXPECTED = {
    "int_type": "an integer", "float_type": "a finite number", "finite_number": "a finite number",
    "bool_type": "True or False", "string_type": "text", "string_unicode": "text with no lone surrogate",
    "list_type": "a list", "dict_type": "a dict", "literal_error": "one of {expected}",
    "greater_than": "above {gt:.15g}", "greater_than_equal": "at least {ge:.15g}",
    "less_than_equal": "at most {le:.15g}", "string_pattern_mismatch": "text that matches {pattern}",
    "model_type": "an object", "described": "{words}",
}  # fmt: skip
_adapter = lru_cache(1024)(TypeAdapter)


def parse(name: str, value: Any, kind: Any) -> Any:
    """`value` as the type `kind`. Define `kind` once, at the top of a module: each new one is compiled."""
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as errors:
        error = errors.errors()[0]
    path = "".join(f"[{key}]" if isinstance(key, int) else f".{key[:80]}" for key in error["loc"])
    name = (name + path).removeprefix(".")
    if name.endswith(".[key]"):  # pydantic's mark for a fault in a dict's key, and not in its value
        name = f"the key of {name.removesuffix('.[key]')}"
    if expected := _EXPECTED.get(error["type"]):
        raise refuse(name, expected.format(**error.get("ctx", {})), error["input"])
    cause = error["msg"].removeprefix("Value error, ")[:500]  # it may quote the input
    raise ValueError(f"{name}: {cause}" if name else cause)


def parse_fields(instance: Any, cls: type) -> None:
    """For the `__post_init__` of the dataclass `cls`: parse each field as its annotation says, in place."""
    vars(instance).update(parse("", vars(instance), _fields_of(cls)))


@cache
def _fields_of(cls: type) -> Any:
    return TypedDict(cls.__name__, get_type_hints(cls, include_extras=True))  # type: ignore[operator]


def refuse(name: str, expected: str, value: object) -> ValueError:
    try:
        shown = reprlib.repr(value)
    except ValueError:  # repr() refuses an int with too many digits
        shown = "a value too large to show"
    return ValueError(f"{name} must be {expected}, not {shown}")


def integer(name: str, value: Any, low: float | None = None, high: float | None = None) -> int:
    return parse(name, value, _between(Integer, ge=low, le=high))


def number(name: str, value: Any, low: float | None = None, high: float | None = None) -> float:
    return parse(name, value, _between(Number, ge=low, le=high))


def positive(name: str, value: Any) -> float:
    return parse(name, value, _between(Number, gt=0))


def flag(name: str, value: Any) -> bool:
    return parse(name, value, Flag)


def text(name: str, value: Any) -> str:
    return parse(name, value, Text)


def choice(name: str, value: Any, choices: Collection[Any]) -> Any:
    # Types must match too, because 1 == True.
    if not any(type(value) is type(option) and value == option for option in choices):
        raise refuse(name, f"one of {', '.join(map(repr, choices))}", value)
    return value


@lru_cache(1024)
def _between(kind: Any, **bounds: Any) -> Any:
    return Annotated[kind, Field(**bounds)]
