"""The three ways in which families write a call's arguments, and how each is read.

`read(text, start, schema, closing)` gives the arguments and where they end, or None if they are broken or
unfinished. `closing` is the text that follows them.
"""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from nanovllm.text.constraints.schema import Document, by_type, naming_faults, type_of
from nanovllm.text.messages import Json

NAME = r'(?P<name>[^\s"<>]{1,256}?)'
CDATA_OPEN, CDATA_CLOSE = "<![CDATA[", "]]>"
QUOTE = '<|"|>'  # Gemma's

# Models write line breaks inside strings. NaN and Infinity are not JSON, and int() refuses them.
_JSON = json.JSONDecoder(strict=False, parse_constant=int)
_QUOTED = f"{re.escape(QUOTE)}(?P<string>(?s:.*?)){re.escape(QUOTE)}"
_STRING = r'"(?:[^"\\]|\\.)*"'
_NOT_JSON = re.compile(rf'{_QUOTED}|(?<=[{{,])(?P<key>[^{{}}\[\],:<"]+)(?=:)|None|{_STRING}')


class JsonValues(NamedTuple):
    markup: str = ""

    def read(self, text: str, start: int, schema: Json, closing: str) -> tuple[Json, int] | None:
        found = read_json(text, len(text) - len(text[start:].lstrip()))
        return found if found and isinstance(found[0], dict) else None


class GemmaValues(NamedTuple):
    """As JSON, but keys are bare, and a string stands between two QUOTE tokens with no escapes."""

    markup: str = QUOTE

    def read(self, text: str, start: int, schema: Json, closing: str) -> tuple[Json, int] | None:
        def as_json(part: re.Match[str]) -> str:
            if part["key"] or part["string"] is not None:
                return json.dumps(part["key"].strip() if part["key"] else part["string"])
            return "null" if part[0] == "None" else part[0]

        body = match(f"(?:{_QUOTED}|[^<]+)*", text, start)
        with suppress(ValueError, RecursionError):
            return body and (_JSON.decode(_NOT_JSON.sub(as_json, body[0])), body.end())
        return None


class XmlValues(NamedTuple):
    """An argument is `key_opening`, its key, `key_closing`, the value and `value_closing`.

    A string has no quotes, so only the tool's schema tells the string "1" from the number.
    """

    key_opening: str
    key_closing: str
    value_closing: str
    has_cdata: bool = False  # whether a value that holds "<" is wrapped in <![CDATA[ ]]>

    @property
    def markup(self) -> str:
        return self.key_opening + self.value_closing + (CDATA_OPEN + CDATA_CLOSE) * self.has_cdata

    def read(self, text: str, start: int, schema: Json, closing: str) -> tuple[Json, int] | None:
        key_pattern = rf'\s*{loose(self.key_opening)}(?P<key>[^"<>\n]+){loose(self.key_closing)}'
        # The closing tag may also stand inside a value. It counts only before what must follow it.
        value_end = rf"{loose(self.value_closing)}(?=\s*(?:{loose(self.key_opening)}|{loose(closing)}))"
        padding = "\n" if self.key_closing.endswith("\n") else ""
        arguments, document = {}, Document(schema, is_enforced=False)
        while key := match(key_pattern, text, start):
            branches = _argument_types(document, key["key"])
            start, end_pattern = key.end(), value_end
            earliest = start
            if self.has_cdata and text.startswith(CDATA_OPEN, start):
                start, end_pattern = start + len(CDATA_OPEN), rf"{re.escape(CDATA_CLOSE)}\s*{value_end}"
            elif not any(each["type"] == "string" for each in branches):
                earliest = _end_of_json(text, len(text) - len(text[start:].lstrip()))
            if not (end := re.compile(end_pattern).search(text, earliest)):
                return None
            value = text[start : end.start()].removeprefix(padding).removesuffix(padding)
            arguments[key["key"]], start = _typed(value, branches), end.end()
        return arguments, start


def _argument_types(document: Document, key: str) -> list[Json]:
    """The alternatives for one argument. Any, if the schema is wrong: only a grammar refuses that."""
    with suppress(ValueError), naming_faults():
        objects = [each for each in document.alternatives(document.root) if each["type"] == "object"]
        listed = [each["properties"][key] for each in objects if key in each.get("properties", {})]
        others = [each.get("additionalProperties", {}) for each in objects]
        return document.alternatives({"anyOf": listed or others}) or by_type({})
    return by_type({})


def _typed(text: str, branches: list[Json]) -> Any:
    """The value that a template writes as `text`. It is a string unless the schema allows another type."""
    if any(text in each.get("enum", ()) for each in branches):
        return text
    may_be_string = any(each["type"] == "string" for each in branches)
    source = text if may_be_string else text.strip()
    # Templates write True and None, and some write lists and dicts, as Python does.
    is_python = source in ("True", "False", "None") or source.startswith(("[", "{"))
    parsers: list[Callable[[str], Any]] = [_JSON.decode, ast.literal_eval] if is_python else [_JSON.decode]
    for parse in parsers:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = json.loads(json.dumps(parse(source)))
            kind = type_of(value)
            fits = any(each["type"] == kind and value in each.get("enum", [value]) for each in branches)
            if not may_be_string or (fits and kind != "string" and text == text.strip()):
                return value
    return text


def _end_of_json(text: str, position: int) -> int:
    """Where the JSON value at `position` ends or goes wrong. A tag inside one of its strings is not a tag."""
    try:
        return _JSON.raw_decode(text, position)[1]
    except json.JSONDecodeError as error:
        return len(text) if error.msg.startswith("Unterminated string") else error.pos
    except (ValueError, RecursionError):
        return position


def read_json(text: str, position: int) -> tuple[Any, int] | None:
    try:
        return _JSON.raw_decode(text, position)
    except (ValueError, RecursionError):
        return None


def write_json(value: Any) -> str:
    """A number beyond a float's range is read as infinity. It is written as one that is read so again."""
    return re.sub(f"({_STRING})|Infinity", lambda m: m[1] or "1e999", json.dumps(value, ensure_ascii=False))


def loose(tags: str) -> str:
    """A regex for these tags, with any white space between them."""
    return r"\s*".join(map(re.escape, tags.split()))


def match(pattern: str, text: str, position: int) -> re.Match[str] | None:
    return re.compile(pattern).match(text, position)
