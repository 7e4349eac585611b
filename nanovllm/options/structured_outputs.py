"""The form that a reply must have. text/constraints/grammar.py compiles it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, get_origin

from pydantic import AfterValidator, Field, PydanticUserError, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from nanovllm.options import checks
from nanovllm.options.checks import Flag, Text, parsed_as

MAX_CHARS = 500_000  # of a schema, a regex, a grammar, or all choices together
MAX_DEPTH = 100  # of objects and arrays in a schema

_KINDS = "json", "json_object", "regex", "choice", "grammar"
_WRAPPERS = (("name", "description", "strict"), "schema"), (("type",), "json_schema")
# The keys of a dict, by their type.
_DECIMAL = r"^-?\d+(\.\d+)?$"
_KEYS = {"int": r"^-?(0|[1-9]\d*)$", "float": _DECIMAL, "decimal": _DECIMAL, "bool": "^(true|false)$"}
_Source = Annotated[Text, Field(max_length=MAX_CHARS)]
_Choices = Annotated[list[Text], Field(min_length=1), AfterValidator(tuple)]


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Give one kind of form. A schema is kept as text and choices as a tuple, so this is hashable."""

    json: Any = None  # a JSON schema, as a dict or as text, or a type that pydantic knows
    json_object: Annotated[Flag, AfterValidator(lambda on: on or None)] | None = None  # True: any JSON object
    regex: _Source | None = None
    choice: Annotated[Sequence[str], parsed_as(_Choices)] | None = None
    grammar: _Source | None = None  # in Lark or GBNF
    disable_any_whitespace: Flag = False  # JSON has no white space outside its strings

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
    try:
        if hasattr(schema, "model_json_schema") and not get_origin(schema):
            schema = schema.model_json_schema(schema_generator=_StrictSchemas)
        elif callable(schema) or get_origin(schema) or hasattr(schema, "__value__"):  # a `type` alias
            schema = TypeAdapter(schema).json_schema(schema_generator=_StrictSchemas)
    except PydanticUserError as error:
        raise ValueError(f"json has a type with no JSON schema: {error.message}") from None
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
    # OpenAI's response_format wraps a schema. Read as a schema itself, a wrapper would allow anything.
    for wrapper, key in _WRAPPERS:
        if key in schema and schema.keys() <= {key, *wrapper}:
            return _schema_text(schema[key])
    return text


class _StrictSchemas(GenerateJsonSchema):
    """Adds what pydantic checks, and leaves out of its own schemas. A class allows only its own keys."""

    def model_schema(self, schema: Any) -> dict[str, Any]:
        return _closed(super().model_schema(schema))

    def dataclass_schema(self, schema: Any) -> dict[str, Any]:
        return _closed(super().dataclass_schema(schema))

    def typed_dict_schema(self, schema: Any) -> dict[str, Any]:
        return _closed(super().typed_dict_schema(schema))

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        pattern = _KEYS.get(schema.get("keys_schema", {}).get("type"))
        names = {"propertyNames": {"pattern": pattern}} if pattern else {}
        return _closed(super().dict_schema(schema)) | names

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        """Only the number, since pydantic's other option is any string."""
        number, places = super().decimal_schema(schema)["anyOf"][0], schema.get("decimal_places")
        if digits := schema.get("max_digits"):
            places = digits // 2 if places is None else places
            limit = 10 ** (digits - places)
            number = {"exclusiveMinimum": -limit, "exclusiveMaximum": limit} | number
        return number if places is None else {"multipleOf": 10**-places} | number

    def datetime_schema(self, schema: Any) -> dict[str, Any]:
        is_naive = schema.get("tz_constraint") == "naive"
        return super().datetime_schema(schema) | ({"format": "date-time-local"} if is_naive else {})

    def complex_schema(self, schema: Any) -> dict[str, Any]:
        return {"type": "string", "pattern": r"^-?\d+(\.\d+)?([+-]\d+(\.\d+)?j)?$"}

    def url_schema(self, schema: Any) -> dict[str, Any]:
        schemes = "|".join(map(re.escape, schema.get("allowed_schemes") or ()))
        start = "^file:///" if schemes == "file" else f"^({schemes})://"  # a file's URL takes no port or user
        return super().url_schema(schema) | ({"pattern": start} if schemes else {})

    def multi_host_url_schema(self, schema: Any) -> dict[str, Any]:
        return self.url_schema(schema)


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    if schema.keys() & {"properties", "patternProperties"}:
        schema.setdefault("additionalProperties", False)  # with extra="allow" it is there already
    return schema
