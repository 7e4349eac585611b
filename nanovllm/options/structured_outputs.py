"""The form that a reply must have. text/constraints/grammar.py compiles it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from nanovllm.options import checks

MAX_CHARS = 500_000  # of a schema, a regex, a grammar, or all choices together
MAX_DEPTH = 100  # of objects and arrays in a schema


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Give exactly one field. A schema is kept as text and choices as a tuple, so this is hashable."""

    json: Any = None  # a JSON schema, as a dict or as text, or a pydantic class
    json_object: bool | None = None  # True: any JSON object
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # in Lark or GBNF

    def __post_init__(self) -> None:
        if self.json_object is not None and not checks.flag(_name("json_object"), self.json_object):
            object.__setattr__(self, "json_object", None)
        given = [name for name in _KINDS if getattr(self, name) is not None]
        if len(given) != 1:
            raise checks.refuse("structured_outputs", f"exactly one of {', '.join(_KINDS)}", given)
        if self.json is not None:
            object.__setattr__(self, "json", _schema_text(self.json))
        if self.choice is not None:
            if not isinstance(self.choice, list | tuple) or not self.choice:
                raise checks.refuse(_name("choice"), "a non-empty list of strings", self.choice)
            choices = tuple(checks.text("each of " + _name("choice"), each) for each in self.choice)
            _check_size("choice", " ".join(choices))
            object.__setattr__(self, "choice", choices)
        for name in "regex", "grammar":
            if name in given:
                _check_size(name, getattr(self, name))


_KINDS = [field.name for field in fields(StructuredOutputsParams)]


def as_structured_outputs(value: Any) -> StructuredOutputsParams:
    if type(value) is StructuredOutputsParams:
        return value
    if not isinstance(value, Mapping):
        raise checks.refuse("structured_outputs", "a StructuredOutputsParams or a dict", value)
    given = {name: each for name, each in value.items() if each is not None}
    for name in given:
        checks.choice("each key of structured_outputs", name, _KINDS)
    return StructuredOutputsParams(**given)


def _name(kind: str) -> str:
    return f"structured_outputs.{kind}"


def _check_size(kind: str, text: Any) -> str:
    checks.integer(f"the length of {_name(kind)}", len(checks.text(_name(kind), text)), 0, MAX_CHARS)
    return text


def _schema_text(schema: Any) -> str:
    """Keys keep their order, because the reply's keys come in that order."""
    too_deep = ValueError(f"{_name('json')} is nested more than {MAX_DEPTH} deep")
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if isinstance(schema, str):
        _check_size("json", schema)
    try:
        schema = json.loads(schema.removeprefix("\ufeff")) if isinstance(schema, str) else schema
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except RecursionError:
        raise too_deep from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"{_name('json')} is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise checks.refuse(_name("json"), "a JSON schema or a pydantic class", schema)
    _check_size("json", text)
    level: list[Any] = [schema]
    for _ in range(MAX_DEPTH):
        groups = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for group in groups for child in group if isinstance(child, dict | list | tuple)]
    if level:
        raise too_deep
    return text
