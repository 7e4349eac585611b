"""Writes the rules for one tool's arguments, which may come in any order.

A value that is JSON goes to the compiler of JSON schemas. Strings without quotes, and Gemma's arrays and
objects, are written here.
"""

import functools
import json
import math
import re
from collections.abc import Callable, Collection
from typing import Any

from nanovllm.options import checks
from nanovllm.options.structured_outputs import StructuredOutputsParams
from nanovllm.text.constraints.json_grammar import SPACE, json_rule
from nanovllm.text.constraints.schema import NEVER, Document
from nanovllm.text.constraints.strings import ANY_TEXT, choice_rule, string_terminal
from nanovllm.text.messages import Json
from nanovllm.text.tools.lark import BYTES, TEXT, Lark
from nanovllm.text.tools.parameters import alternatives, kind_of
from nanovllm.text.tools.values import CDATA_CLOSE, CDATA_OPEN, QUOTE, GemmaValues, JsonValues, XmlValues

_SPACE = f"/{SPACE}/?"
_WORDS = {None: ("null", "None"), True: ("true", "True"), False: ("false", "False")}  # templates write either
_FIRST_CHARACTERS = {"array": r"\[", "object": r"\{", "integer": r"\-0-9", "number": r"\-0-9"}
_JSON_KEY, _XML_KEY = r'[^"\\\x00-\x1F]+', r'[^"<>\n]+'  # the keys that can be written without escapes
_GEMMA_KEY = r'[^{}\[\],:<"\s]+( +[^{}\[\],:<"\s]+)*'
# Only the compiler of JSON schemas can enforce these.
_UNSUPPORTED = {"allOf", "oneOf", "uniqueItems", "patternProperties", "minProperties", "maxProperties"}


class ArgumentGrammar:
    def __init__(self, lark: Lark, root: Json) -> None:
        StructuredOutputsParams(json=root)  # checks its size and depth
        _listed(root)  # and the commonest mistakes
        self._lark, self._document = lark, Document(root)
        self._alternatives = functools.partial(alternatives, self._document)
        self._gemma_rules: dict[str, str] = {}  # by their schema's text

    def arguments(self, values: JsonValues | XmlValues | GemmaValues) -> str:
        lark, root = self._lark, self._document.root
        if not (objects := [each for each in self._alternatives(root) if each["type"] == "object"]):
            raise ValueError("their type must be 'object'")
        if isinstance(values, GemmaValues):
            return self._gemma_value({"allOf": [root, {"type": "object"}]})
        if isinstance(values, XmlValues):
            before, after = lark.literal(values.key_opening), lark.literal(values.key_closing)

            def tags(key: str, schema: Json) -> str:
                return f"{before} {key} {after} {self._xml_value(values, schema)}"

            return lark.rule(*(self._entries(each, _XML_KEY, tags, "") for each in objects))

        def pair(key: str, schema: Json) -> str:
            return lark.terminal(f'{_SPACE} "\\"" {key} "\\":" " "?') + " " + self._json(schema)

        first, *others = objects
        are_plain = all(re.fullmatch(_JSON_KEY, key) for key in _listed(first))
        if others or "properties" not in first or first.keys() & {*_UNSUPPORTED, "enum"} or not are_plain:
            return self._json({"type": "object", **root})  # its keys come in the schema's order
        return '"{" ' + self._entries(first, _JSON_KEY, pair, '","') + " " + lark.terminal(_SPACE + ' "}"')

    def _entries(self, schema: Json, keys: str, entry: Callable[[str, Json], str], comma: str) -> str:
        """An object's entries. `entry` writes one, from its key's terminal and its value's schema."""
        _refuse(schema.keys() & {*_UNSUPPORTED, "enum"})
        lark, listed, names = self._lark, _listed(schema), self._strings(schema.get("propertyNames", {}))

        def rule(key: str, value: Json) -> str:
            return lark.rule(entry(lark.terminal(key if names == TEXT else f"{key} & {names}"), value))

        required, optional = list[str](), list[str]()
        for key, value in listed.items():
            if not re.fullmatch(keys, key):
                raise ValueError(f"this model's format cannot write the key {key[:80]!r}")
            if key in schema.get("required", ()):
                required.append(rule(choice_rule([key]), value))
            elif self._alternatives(value):
                optional.append(rule(choice_rule([key]), value))
        # A function takes no argument that it does not name, although JSON Schema would allow it.
        if (others := schema.get("additionalProperties", NEVER if "properties" in schema else {})) == NEVER:
            return lark.any_order(required, optional, None, comma)
        unlisted = f"/{keys}/ & ~({choice_rule(listed)})" if listed else f"/{keys}/"
        return lark.any_order(required, optional, rule(unlisted, others), comma)

    def _xml_value(self, values: XmlValues, schema: Json) -> str:
        """With its closing tag. The parser takes a text for a string only if no other type fits it."""
        lark, branches, strings = self._lark, self._alternatives(schema), self._strings(schema)
        # Where any string will do, so will any text, unless the parser would read it as a value with rules.
        others = [each for each in branches if strings != TEXT or len(each) > 1]
        kinds = sorted({each["type"] for each in others} & _FIRST_CHARACTERS.keys())
        closing = lark.literal(values.value_closing)
        options = [f"{self._json_of(kinds, schema)} {closing}"] if kinds else []
        if kinds and any(each["type"] == "string" and "enum" not in each for each in branches):
            strings = f"{strings} & ~(/[{''.join(map(_FIRST_CHARACTERS.__getitem__, kinds))}]/ {BYTES})"
        texts = [] if not strings else [f"{strings} & /[^<]*/"] if values.has_cdata else [strings]
        if texts := texts + ([] if strings == TEXT else _words(branches)):
            options.append(lark.text_then(" | ".join(texts), values.value_closing))
        if values.has_cdata and strings:
            options.append(f"{lark.literal(CDATA_OPEN)} {lark.text_then(strings, CDATA_CLOSE)} {closing}")
        return lark.rule(*options)

    def _gemma_value(self, schema: Json) -> str:
        if name := self._gemma_rules.get(text := json.dumps(schema)):
            return name
        lark, branches = self._lark, self._alternatives(schema)
        name = self._gemma_rules[text] = lark.declare()
        options = _words(branches, in_python=[None])
        if numbers := sorted({each["type"] for each in branches} & {"integer", "number"}):
            options.append(self._json_of(numbers, schema))
        if strings := self._strings(schema):
            options.append(f"{lark.literal(QUOTE)} {lark.text_then(strings, QUOTE)}")

        def pair(key: str, value: Json) -> str:
            return f'{key} ":" {self._gemma_value(value)}'

        for each in branches:
            if each["type"] == "array":
                options.append(f'"[" {self._gemma_items(each)} "]"')
            elif each["type"] == "object":
                options.append('"{" ' + self._entries(each, _GEMMA_KEY, pair, '","') + ' "}"')
        lark.define(name, *options)
        return name

    def _gemma_items(self, schema: Json) -> str:
        """A tuple is written whole or not at all, although JSON Schema would let it end early."""
        _refuse(schema.keys() & {*_UNSUPPORTED, "enum"})
        first, others = schema.get("prefixItems", []), schema.get("items", {})
        least = schema.get("minItems", 0)
        most = min(schema.get("maxItems", math.inf), len(first) if others == NEVER else math.inf)
        if least > most:
            raise ValueError("an array's minItems is above the number of items that it may have")
        items = [self._gemma_value(each) for i, each in enumerate(first or [others]) if i < most]
        rule = ' "," '.join(items)
        if most > len(items):
            counts = f"{max(least - len(items), 0)},{'' if most == math.inf else most - len(items)}"
            rule += f' ("," {self._gemma_value(others)}){{{counts}}}'
        return rule if least or not items else f"({rule})?"

    def _strings(self, schema: Json) -> str:
        """A terminal for the strings that `schema` allows, with no quotes or escapes, if there are any."""
        terminals = [_string(each) for each in self._alternatives(schema) if each["type"] == "string"]
        return "" if not terminals else TEXT if TEXT in terminals else self._lark.terminal(*terminals)

    def _json_of(self, kinds: list[str], schema: Json) -> str:
        """The values of these types that `schema` allows."""
        is_all = all(each["type"] in kinds for each in self._alternatives(schema))
        return self._json(schema if is_all else {"allOf": [schema, {"type": kinds}]})

    def _json(self, schema: Json) -> str:
        return self._lark.rule(json_rule(schema | {"$defs": self._document.definitions}))


def _listed(schema: Json) -> Json:
    """The schema for each key that an object's schema names."""
    properties = checks.parse("'properties'", schema.get("properties", {}), dict[str, Any])
    required = checks.parse("'required'", schema.get("required", []), list[str])
    return dict.fromkeys(required, schema.get("additionalProperties", {})) | properties


def _words(branches: list[Json], in_python: Collection[bool | None] = tuple(_WORDS)) -> list[str]:
    """The ways to write the nulls and booleans among `branches`. Those `in_python` also have Python's."""
    words = []
    for each in branches:
        for value in _WORDS:
            if each["type"] == kind_of(value) and value in each.get("enum", [value]):
                _refuse(each.keys() & _UNSUPPORTED)
                words.append(choice_rule(_WORDS[value][: 1 + (value in in_python)]))
    return words


def _refuse(keywords: set[str]) -> None:
    if keywords:
        raise ValueError(f"this model's format cannot enforce {min(keywords)!r} there")


def _string(schema: Json) -> str:
    _refuse(schema.keys() & {"oneOf"})
    rules = [f"({choice_rule(schema['enum'])})"] if "enum" in schema else []
    rules += [string_terminal(schema), *map(_string, schema.get("allOf", ()))]
    return " & ".join(each for each in rules if each not in (ANY_TEXT, TEXT)) or TEXT
