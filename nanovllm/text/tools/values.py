"""The values of arguments in the XML formats, where a tool's schema must say which type a text has."""

import ast
import json
from contextlib import suppress
from typing import Any, NamedTuple

from nanovllm.text.messages import Json

ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", "nullable"}
_MAX_BRANCHES = 64  # of one parameter. A schema may refer to itself
_TYPE_NAMES = {
    str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object",
    type(None): "null",
}  # fmt: skip


class Parameter(NamedTuple):
    types: frozenset[str] = frozenset()  # that JSON Schema names. Empty if any will do
    is_bare: bool = False  # it is a string, or perhaps null, with no rule other than `choices`
    choices: tuple[str, ...] = ()

    def read(self, text: str) -> Any:
        if self.is_bare:
            is_null = "null" in self.types and text in ("null", "None") and text not in self.choices
            return None if is_null else text
        # Templates write True and None, and some write lists and dicts, as Python does.
        for parse in json.loads, ast.literal_eval:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = parse(text.strip())
                if (kind := _TYPE_NAMES.get(type(value))) and (
                    kind in self.types or "string" not in self.types
                ):
                    return value
        return text


def parameters_of(schema: Json) -> dict[str, Parameter]:
    """The schema need not be valid: only a grammar checks it."""
    properties = resolve(schema, schema).get("properties")
    if not isinstance(properties, dict):
        return {}
    return {key: _parameter(_branches(each, schema)) for key, each in properties.items()}


def resolve(schema: Any, root: Json) -> Json:
    """Follow a $ref into the root's definitions, unless other rules stand beside it."""
    if not isinstance(schema, dict):
        return {}
    if schema.keys() - ANNOTATIONS - {"$defs", "definitions"} == {"$ref"}:
        section, _, name = str(schema["$ref"]).removeprefix("#/").partition("/")
        if isinstance(root.get(section), dict) and isinstance(root[section].get(name), dict):
            return root[section][name]
    return schema


def _branches(schema: Any, root: Json) -> list[Json]:
    """The alternatives that a schema allows, without their annotations."""
    branches, unread = [], [schema]
    for _ in range(_MAX_BRANCHES):
        branch = {key: value for key, value in resolve(unread.pop(), root).items() if key not in ANNOTATIONS}
        if branch.keys() == {"anyOf"} and isinstance(branch["anyOf"], list):
            unread += branch["anyOf"]
        else:
            branches.append(branch)
        if not unread:
            return branches
    return [{}]


def _parameter(branches: list[Json]) -> Parameter:
    all_types = [_types(branch) for branch in branches]
    types = frozenset[str]().union(*all_types) if all(all_types) else frozenset()
    strings = [branch for branch in branches if branch != {"type": "null"}]
    if types - {"null"} != {"string"} or len(strings) != 1 or strings[0].keys() - {"type", "enum", "const"}:
        return Parameter(types)
    choices = tuple(each for each in _choices(strings[0]) if isinstance(each, str))
    is_bare = not any("<" in each or "\n" in each for each in choices)  # those could be taken for the markup
    return Parameter(types, is_bare, choices)


def _types(branch: Json) -> set[str]:
    if choices := _choices(branch):
        return {_TYPE_NAMES.get(type(each), "array") for each in choices}
    declared = branch.get("type", [])
    types = set(map(str, declared if isinstance(declared, list) else [declared]))
    return types | {"integer"} if "number" in types else types


def _choices(branch: Json) -> list[Any]:
    choices = [branch["const"]] if "const" in branch else branch.get("enum")
    return choices if isinstance(choices, list) else []
