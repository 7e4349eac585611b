"""Splits a value's schema by type, for the dialects that write strings without JSON's quotes."""

import itertools

from nanovllm.text.constraints.json_grammar import merge
from nanovllm.text.constraints.schema import Document, Schema, type_of, types_of

_UNIONS = {"$ref", "allOf", "anyOf", "oneOf"}
_TYPES = {"string", "integer", "number", "boolean", "null", "array", "object"}
INVALID = ValueError, TypeError, LookupError, AttributeError, RecursionError  # what a wrong schema may raise


def kind_of(value: object) -> str:
    """Here "number" means one that is not an integer, so that no value has two types."""
    return "integer" if type(value) is int else type_of(value)


def alternatives(document: Document, schema: Schema) -> list[Schema]:
    """Schemas that together allow what `schema` does. Each has one type, and no $ref or union.

    One that cannot be made so plain keeps an "allOf" or a "oneOf", which a grammar must enforce or refuse.
    """
    document.step()
    # Each group is a union, and a value must be in all of them.
    groups = [alternatives(document, each) for each in schema.get("allOf", ())]
    if "$ref" in schema:
        groups.append(alternatives(document, document.target(schema)))
    for key in schema.keys() & {"anyOf", "oneOf"}:
        mark: Schema = {"oneOf": []} if key == "oneOf" else {}  # a Document keeps those that may overlap
        groups.append([each | mark for option in schema[key] for each in alternatives(document, option)])
    branches = _by_type(schema)
    for group in groups:
        pairs = itertools.product(branches, group)
        branches = [_both(document, a, b) for a, b in pairs if a["type"] == b["type"]]
    return [each for each in branches if each.get("enum") != []]


def argument_types(parameters: Schema, key: str) -> list[Schema]:
    """The alternatives for one argument. Any, if the schema is wrong: only a grammar refuses that."""
    try:
        document = Document(parameters, is_enforced=False)
        objects = [each for each in alternatives(document, document.root) if each["type"] == "object"]
        listed = [each["properties"][key] for each in objects if key in each.get("properties", {})]
        others = [each.get("additionalProperties", {}) for each in objects]
        return alternatives(document, {"anyOf": listed or others}) or _by_type({})
    except INVALID:
        return _by_type({})


def _by_type(schema: Schema) -> list[Schema]:
    own = {key: each for key, each in schema.items() if key not in _UNIONS}
    kinds = {*types_of(schema), *["integer"] * ("number" in types_of(schema))}
    if unknown := kinds - _TYPES:
        raise ValueError(f"{min(unknown)!r} is not a type of JSON Schema")
    branches = [own | {"type": kind} for kind in sorted(kinds)]
    for branch in branches if "enum" in own else ():
        branch["enum"] = [each for each in own["enum"] if kind_of(each) == branch["type"]]
    return branches


def _both(document: Document, first: Schema, second: Schema) -> Schema:
    document.step()
    if "enum" in first and "enum" in second:
        shared = {"enum": [each for each in first["enum"] if each in second["enum"]]}
        first, second = first | shared, second | shared
    try:
        return merge(first, second)
    except ValueError:
        return first | second | {"allOf": [first, second]}
