"""Writes the rules for one tool's arguments, which may come in any order.

A value that is JSON goes to the compiler of JSON schemas. Strings without quotes, and Gemma's arrays and
objects, are written here.
"""

import json
import re
from collections.abc import Callable, Collection

from nanovllm.options.structured_outputs import StructuredOutputsParams
from nanovllm.text.constraints.json_grammar import ORDERED, JsonGrammar, array_items, object_members
from nanovllm.text.constraints.lark import Lark
from nanovllm.text.constraints.schema import NEVER, Document, listed, type_of
from nanovllm.text.constraints.strings import BYTES, TEXT, choice_rule, string_terminal
from nanovllm.text.messages import Json
from nanovllm.text.tools.values import CDATA_CLOSE, CDATA_OPEN, QUOTE, GemmaValues, JsonValues, XmlValues

_WORDS = {None: ("null", "None"), True: ("true", "True"), False: ("false", "False")}  # templates write either
_FIRST_CHARACTERS = {"array": r"\[", "object": r"\{", "integer": r"\-0-9", "number": r"\-0-9"}
_XML_KEY = r'[^"<>\n]+'  # the keys that can be written without escapes
_GEMMA_KEY = r'[^{}\[\],:<"\s]+( +[^{}\[\],:<"\s]+)*'


class ArgumentGrammar:
    def __init__(self, lark: Lark, root: Json) -> None:
        StructuredOutputsParams(json=root)  # checks its size and depth
        self._lark, self._document = lark, Document(root)
        self._alternatives = self._document.alternatives
        self._json = JsonGrammar(lark, self._document, in_any_order=True).value

    def arguments(self, values: JsonValues | XmlValues | GemmaValues) -> str:
        branches = self._alternatives(self._document.root)
        if not (objects := [_closed(each) for each in branches if each["type"] == "object"]):
            raise ValueError("their type must be 'object'")
        if not isinstance(values, XmlValues):
            return (self._gemma_value if isinstance(values, GemmaValues) else self._json)({"anyOf": objects})
        before, after = self._lark.literal(values.key_opening), self._lark.literal(values.key_closing)

        def tags(key: str, schema: Json) -> str:
            return f"{before} {key} {after} {self._xml_value(values, schema)}"

        return self._lark.rule(*(self._entries(each, _XML_KEY, tags, "") for each in objects))

    def _entries(self, schema: Json, keys: str, entry: Callable[[str, Json], str], comma: str) -> str:
        """An object's entries. `entry` writes one, from its key's terminal and its value's schema."""
        _refuse(schema)
        if unfit := [key for key in listed(schema) if not re.fullmatch(keys, key)]:
            raise ValueError(f"this model's format cannot write the key {unfit[0][:80]!r}")

        def key(names: Json) -> str:
            return string_terminal(names) + ("" if "enum" in names else f" & /{keys}/")

        members, other = object_members(self._lark, self._document, schema, key, entry)
        some = self._lark.any_order(members, other, comma)
        return some if any(members.values()) or not some else f"({some})?"

    def _xml_value(self, values: XmlValues, schema: Json) -> str:
        """With its closing tag. The parser takes a text for a string only if no other type fits it."""
        lark, branches, strings = self._lark, self._alternatives(schema), self._strings(schema)
        # Where any string will do, so will any text, unless the parser would read it as a value with rules.
        others = [each for each in branches if strings != TEXT or len(each) > 1]
        kinds = sorted({each["type"] for each in others} & _FIRST_CHARACTERS.keys())
        closing = lark.literal(values.value_closing)
        options = [f"{self._json(_only(kinds, branches))} {closing}"] if kinds else []
        if kinds and any(each["type"] == "string" and "enum" not in each for each in branches):
            strings = f"{strings} & ~(/[{''.join(map(_FIRST_CHARACTERS.__getitem__, kinds))}]/ {BYTES})"
        texts = [] if not strings else [f"{strings} & /[^<]*/"] if values.has_cdata else [strings]
        if texts := texts + ([] if strings == TEXT else _words(branches)):
            options.append(lark.text_then(" | ".join(texts), values.value_closing))
        if values.has_cdata and strings:
            options.append(f"{lark.literal(CDATA_OPEN)} {lark.text_then(strings, CDATA_CLOSE)} {closing}")
        return lark.rule(*options)

    def _gemma_value(self, schema: Json) -> str:
        return self._lark.once((self, json.dumps(schema)), lambda: self._gemma_options(schema))

    def _gemma_options(self, schema: Json) -> list[str]:
        lark, branches = self._lark, self._alternatives(schema)
        options = _words(branches, in_python=[None])
        if (numbers := _only(["integer", "number"], branches))["anyOf"]:
            options.append(self._json(numbers))
        if strings := self._strings(schema):
            options.append(f"{lark.literal(QUOTE)} {lark.text_then(strings, QUOTE)}")

        def pair(key: str, value: Json) -> str:
            return f'{key} ":" {self._gemma_value(value)}'

        for each in branches:
            if each["type"] == "array":
                _refuse(each)
                items = array_items(lark, each, self._gemma_value, '","')
                options += [f'"[" {items} "]"'] + ['"[" "]"'] * (not each.get("minItems"))
            elif each["type"] == "object":
                options.append('"{" ' + self._entries(each, _GEMMA_KEY, pair, '","') + ' "}"')
        return options

    def _strings(self, schema: Json) -> str:
        """A terminal for the strings that `schema` allows, with no quotes or escapes, if there are any."""
        terminals = [string_terminal(each) for each in self._alternatives(schema) if each["type"] == "string"]
        return "" if not terminals else TEXT if TEXT in terminals else self._lark.terminal(*terminals)


def _closed(schema: Json) -> Json:
    """A function takes no argument that it does not name, although JSON Schema would allow it."""
    if "properties" not in schema or schema.keys() & {"additionalProperties", *ORDERED}:
        return schema
    return schema | {"properties": listed(schema), "additionalProperties": NEVER}


def _only(types: Collection[str], branches: list[Json]) -> Json:
    return {"anyOf": [each for each in branches if each["type"] in types]}


def _words(branches: list[Json], in_python: Collection[bool | None] = tuple(_WORDS)) -> list[str]:
    """The ways to write the nulls and booleans among `branches`. Those `in_python` also have Python's."""
    return [
        choice_rule(_WORDS[value][: 1 + (value in in_python)])
        for each in branches
        for value in _WORDS
        if each["type"] == type_of(value) and value in each.get("enum", [value])
    ]


def _refuse(schema: Json) -> None:
    """Only the compiler of JSON schemas can enforce these for an array or an object."""
    if keywords := schema.keys() & {*ORDERED, "uniqueItems"}:
        raise ValueError(f"this model's format cannot enforce {min(keywords)!r} there")
