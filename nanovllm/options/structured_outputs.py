"""The form that a reply must have. text/constraints/grammar.py compiles it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from nanovllm.options import checks
from nanovllm.options.checks import Flag, Text, parsed_as

MAX_CHARS = 500_000  # of a schema, a regex, a grammar, or all choices together
MAX_DEPTH = 100  # of objects and arrays in a schema

_KINDS = "json", "json_object", "regex", "choice", "grammar"
_Source = Annotated[Text, Field(max_length=MAX_CHARS)]
_Choices = Annotated[list[Text], Field(min_length=1), AfterValidator(tuple)]


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Give exactly one field. A schema is kept as text and choices as a tuple, so this is hashable."""

    json: Any = None  # a JSON schema, as a dict or as text, or a pydantic class
    json_object: Annotated[Flag, AfterValidator(lambda on: on or None)] | None = None  # True: any JSON object
    regex: _Source | None = None
    choice: Annotated[Sequence[str], parsed_as(_Choices)] | None = None
    grammar: _Source | None = None  # in Lark or GBNF

    def __post_init__(self) -> None:
        try:
            checks.parse_fields(self, StructuredOutputsParams)
            checks.parse("choice", " ".join(self.choice or ()), _Source)
            if self.json is not None:
                object.__setattr__(self, "json", checks.parse("json", _schema_text(self.json), _Source))
        except ValueError as error:
            raise ValueError(f"structured_outputs.{error}") from None
        given = [name for name in _KINDS if getattr(self, name) is not None]
        if len(given) != 1:
            raise checks.refuse("structured_outputs", f"exactly one of {', '.join(_KINDS)}", given)


def as_structured_outputs(value: Any) -> StructuredOutputsParams:
    if type(value) is StructuredOutputsParams:
        return value
    if not isinstance(value, Mapping):
        raise checks.refuse("structured_outputs", "a StructuredOutputsParams or a dict", value)
    given = {name: each for name, each in value.items() if each is not None}
    for name in given:
        checks.choice(
            "each key of structured_outputs", name, [field.name for field in fields(StructuredOutputsParams)]
        )
    return StructuredOutputsParams(**given)


def nesting(value: Any) -> list[list[Any]]:
    """The objects and arrays in a JSON value, level by level. It uses no recursion."""
    levels = []
    level = [value] if isinstance(value, dict | list | tuple) else []
    while level:
        levels.append(level)
        groups = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for group in groups for child in group if isinstance(child, dict | list | tuple)]
    return levels


def _schema_text(schema: Any) -> str:
    """Keys keep their order, because the reply's keys come in that order."""
    too_deep = ValueError(f"json is nested more than {MAX_DEPTH} deep")
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    try:
        schema = json.loads(schema.removeprefix("\ufeff")) if isinstance(schema, str) else schema
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except RecursionError:
        raise too_deep from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"json is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise checks.refuse("json", "a JSON schema or a pydantic class", schema)
    if len(nesting(schema)) > MAX_DEPTH:
        raise too_deep
    return text
