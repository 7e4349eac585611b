"""Reads a tool's JSON schema for the dialects that do not write JSON, however the schema spells its types."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from nanovllm.text.messages import Json

TYPE_NAMES = {
    str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object",
    type(None): "null",
}  # fmt: skip
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_EXPANDED = {"$ref", "$defs", "definitions", "allOf", "anyOf", "oneOf", "const", "nullable", *_ANNOTATIONS}
_MAX_STEPS = 50_000  # for one value. A schema may refer to itself, and unions multiply
_REFERENCE = re.compile(r'"\$ref": ("(?:[^"\\]|\\.)*")')


def alternatives(schema: Any, root: Json) -> list[Json]:
    """Plain schemas that together allow what `schema` does. Each has one "type", and no $ref or union.

    One that cannot be made plain keeps the key "allOf" or "oneOf", so that a grammar can refuse it.
    """
    try:
        return _expand(schema, root, iter(range(_MAX_STEPS)))
    except (StopIteration, RecursionError):
        raise ValueError("a schema refers to itself, or has too many alternatives") from None
    except (TypeError, LookupError, AttributeError):
        raise ValueError(f"{str(schema)[:200]} is not a valid schema") from None


def parameter(schema: Json, key: str) -> Any:
    """The schema of one argument, from that of all."""
    objects = [each for each in alternatives(schema, schema) if each["type"] == "object"]
    listed = [each["properties"][key] for each in objects if key in each.get("properties", {})]
    return {"anyOf": listed or [each.get("additionalProperties") or {} for each in objects] or [{}]}


def standalone(schema: Any, root: Json) -> Json:
    """A part of `root` as a schema of its own, with the definitions that it needs and no others."""
    references: list[str] = []

    def renumbered(part: Any) -> Any:
        def replace(found: re.Match[str]) -> str:
            if (reference := json.loads(found[1])) not in references:
                references.append(reference)
            return f'"$ref": "#/$defs/{references.index(reference)}"'

        if not isinstance(part, dict):
            return {"allOf": [part]}
        kept = {key: each for key, each in part.items() if key not in {"$defs", "definitions", *_ANNOTATIONS}}
        return json.loads(_REFERENCE.sub(replace, json.dumps(kept)))

    schema = renumbered(schema)
    # The list grows while it is read, as definitions refer to others.
    definitions = {str(i): renumbered(_look_up(each, root)) for i, each in enumerate(references)}
    return {**schema, "$defs": definitions} if definitions else schema


def _look_up(reference: str, root: Json) -> Any:
    try:
        start, *path = unquote(reference).split("/")
        target: Any = {"#": root}[start]
        for step in path:
            target = target[
                int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")
            ]
    except (LookupError, ValueError, TypeError):
        raise ValueError(f"the $ref {reference[:80]!r} points to nothing in the schema") from None
    return target


def _expand(schema: Any, root: Json, steps: Iterator[int]) -> list[Json]:
    next(steps)
    if isinstance(schema, bool):
        return _by_type({}) if schema else []
    # Each group is a union, and a value must be in all of them.
    groups = [_expand(each, root, steps) for each in schema.get("allOf", ())]
    if "$ref" in schema:
        groups.append(_expand(_look_up(schema["$ref"], root), root, steps))
    for key in schema.keys() & {"anyOf", "oneOf"}:
        groups.append([each for member in schema[key] for each in _expand(member, root, steps)])
        for kind in TYPE_NAMES.values() if key == "oneOf" else ():
            if not _are_disjoint(same := [each for each in groups[-1] if each["type"] == kind], root, steps):
                same[0]["oneOf"] = schema[key]
    branches = _by_type(schema)
    for group in groups:
        branches = [
            _both(a, b, steps) for a, b in itertools.product(branches, group) if a["type"] == b["type"]
        ]
    return [each for each in branches if each.get("enum") != []] + [{"type": "null"}] * bool(
        schema.get("nullable")
    )


def _by_type(schema: Json) -> list[Json]:
    own = {key: each for key, each in schema.items() if key not in _EXPANDED}
    declared = schema.get("type", list(TYPE_NAMES.values()))
    kinds = {*declared} if isinstance(declared, list) else {declared}
    kinds |= {"integer"} if "number" in kinds else set()
    if unknown := kinds - {*TYPE_NAMES.values()}:
        raise ValueError(f"{unknown.pop()!r} is not a type of JSON Schema")
    if (choices := [schema["const"]] if "const" in schema else schema.get("enum")) is None:
        return [{**own, "type": kind} for kind in sorted(kinds)]
    return [
        {**own, "type": k, "enum": [c for c in choices if TYPE_NAMES[type(c)] == k]} for k in sorted(kinds)
    ]


def _both(first: Json, second: Json, steps: Iterator[int]) -> Json:
    next(steps)
    both = {**first, **second}
    for key in first.keys() & second.keys():
        if key == "enum":
            both[key] = [each for each in first[key] if each in second[key]]
        elif key == "required":
            both[key] = [*dict.fromkeys(first[key] + second[key])]
        elif key == "properties":
            shared = {
                name: {"allOf": [first[key][name], second[key][name]]}
                for name in first[key].keys() & second[key]
            }
            both[key] = {**first[key], **second[key], **shared}
        elif first[key] != second[key]:
            both["allOf"] = [first, second]
    # An object's own keys decide what counts as additional.
    if any(
        each.get("additionalProperties", True) is not True
        and each.get("properties") != both.get("properties")
        for each in (first, second)
    ):
        both["allOf"] = [first, second]
    return both


def _are_disjoint(branches: list[Json], root: Json, steps: Iterator[int]) -> bool:
    """Whether they are different constants, or objects that differ by the constant of a required key."""
    if len(branches) < 2:
        return True
    keys = set.intersection(
        *({*each.get("required", ())} & {*each.get("properties", ())} for each in branches)
    )
    tags = [
        [tag for each in branches for tag in _expand(each["properties"][key], root, steps)] for key in keys
    ]
    for column in branches, *tags:
        choices = [json.dumps(choice) for each in column for choice in each.get("enum", ())]
        if all("enum" in each for each in column) and len({*choices}) == len(choices):
            return True
    return False
