"""How model families write a tool call, and how one is read back."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from nanovllm.text.messages import Json
from nanovllm.text.tools.values import Parameter, parameters_of

_JSON = json.JSONDecoder(strict=False)  # models write line breaks inside strings
_NAME = r"""(?P<name>[^"<>\n]+)"""
CDATA_OPEN, CDATA_CLOSE = "<![CDATA[", "]]>"


class Call(NamedTuple):
    name: str
    arguments: Any
    end: int  # the position after its last character


@dataclass(frozen=True, kw_only=True)
class Format:
    """A call is `opening`, the tool's name, `middle`, the arguments and `closing`.

    That is how the template writes it. A model may put white space between the tags as it likes.
    """

    opening: str
    middle: str
    closing: str
    marker: str  # the start of `opening`, which tells a call from text
    loose_marker: str = ""  # a regex for the marker, if models have several ways to write it
    heads: tuple[str, ...]  # a call without its white space starts with one of these
    allows_many: bool = True  # whether the template takes several calls in one message

    def write(self, name: str, key: str, text: str) -> str:
        """A call with one argument, which is a string."""
        raise NotImplementedError

    def read(self, text: str, schemas: Mapping[str, Json]) -> Call | None:
        """The call at the start of `text`. None if it is broken or unfinished.

        More text never changes a call that has been read, so it does not matter how a reply is cut up.
        """
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class JsonFormat(Format):
    """The name and the arguments are one JSON object, which may stand between two tags."""

    tags: tuple[str, str] = "", ""

    def write(self, name: str, key: str, text: str) -> str:
        return self.opening + name + self.middle + json.dumps({key: text}) + self.closing

    def read(self, text: str, schemas: Mapping[str, Json]) -> Call | None:
        start = _match(rf"{self.tags[0]}\s*(?={{)", text, 0)
        if not (start and (found := _read_json(text, start.end()))):
            return None
        call, end = found
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
        if isinstance(arguments, str):  # JSON in a string, as in OpenAI's replies
            arguments = (_read_json(arguments.strip() or "{}", 0) or [arguments])[0]
        if not (isinstance(name, str) and isinstance(arguments, dict | None)):
            return None
        # Arguments under another key would be lost. Without tags, only the name tells a call from an answer.
        if call.keys() - {"name", "arguments", "parameters", "type", "id"}:
            return None
        if not self.tags[1]:
            return Call(name, arguments or {}, end) if name in schemas else None
        closing = _match(rf"\s*{self.tags[1]}", text, end)
        return closing and Call(name, arguments or {}, closing.end())


@dataclass(frozen=True, kw_only=True)
class XmlFormat(Format):
    """An argument is `key_opening`, its key, `middle`, the value and `value_closing`.

    A string has no quotes, so only the tool's schema tells the string "1" from the number.
    """

    key_opening: str
    value_closing: str
    has_cdata: bool = False  # whether a value that holds "<" is wrapped in <![CDATA[ ]]>

    def write(self, name: str, key: str, text: str) -> str:
        argument = self.key_opening + key + self.middle + text + self.value_closing
        return self.opening + name + self.middle + argument + self.closing

    def read(self, text: str, schemas: Mapping[str, Json]) -> Call | None:
        middle = _loose(self.middle)
        if not (start := _match(_loose(self.opening) + _NAME + middle, text, 0)):
            return None
        parameters, arguments, position = parameters_of(schemas.get(start["name"], {})), {}, start.end()
        while key := _match(rf"\s*{_loose(self.key_opening)}{_NAME}{middle}", text, position):
            if not (found := self._read_value(text, key.end(), parameters.get(key["name"], Parameter()))):
                return None
            arguments[key["name"]], position = found
        closing = _match(rf"\s*{_loose(self.closing)}", text, position)
        return closing and Call(start["name"], arguments, closing.end())

    def _read_value(self, text: str, start: int, parameter: Parameter) -> tuple[Any, int] | None:
        # The closing tag may also stand inside a value. It counts only before what must follow it.
        following = rf"(?=\s*(?:{_loose(self.key_opening)}|{_loose(self.closing)}))"
        closing = _loose(self.value_closing) + following
        padding = "\n" if self.middle.endswith("\n") else ""
        if is_cdata := self.has_cdata and text.startswith(CDATA_OPEN, start):
            start, closing = start + len(CDATA_OPEN), rf"{re.escape(CDATA_CLOSE)}\s*{closing}"
        earliest = start
        if not (parameter.is_bare or is_cdata) and (quoted := _match(r'\s*(?=["\[{])', text, start)):
            earliest = _end_of_json(text, quoted.end())
        if not (end := re.compile(closing).search(text, earliest)):
            return None
        return parameter.read(
            text[start : end.start()].removeprefix(padding).removesuffix(padding)
        ), end.end()


FORMATS: dict[str, Format] = {
    "hermes": JsonFormat(
        opening='<tool_call>\n{"name": "',
        middle='", "arguments": ',
        closing="}\n</tool_call>",
        marker="<tool_call>",
        heads=("<tool_call>{",),
        tags=("<tool_call>", "</tool_call>"),
    ),
    "qwen3_xml": XmlFormat(
        opening="<tool_call>\n<function=",
        middle=">\n",
        closing="</function>\n</tool_call>",
        marker="<tool_call>",
        heads=("<tool_call><function=",),
        key_opening="<parameter=",
        value_closing="\n</parameter>\n",
    ),
    "llama3_json": JsonFormat(
        opening='{"name": "',
        middle='", "parameters": ',
        closing="}",
        marker='{"name"',
        loose_marker=r'\{\s*("type"\s*:\s*"function"\s*,\s*)?"name"',
        heads=('{"name"', '{"type":"function","name"'),
        allows_many=False,
    ),
    "minicpm5": XmlFormat(
        opening='<function name="',
        middle='">',
        closing="</function>",
        marker="<function",
        heads=("<functionname=",),
        key_opening='<param name="',
        value_closing="</param>",
        has_cdata=True,
    ),
}


def without_spaces(text: str) -> str:
    return "".join(text.split())


def _loose(tags: str) -> str:
    """A regex for these tags, with any white space between them."""
    return r"\s*".join(map(re.escape, tags.split()))


def _match(pattern: str, text: str, position: int) -> re.Match[str] | None:
    return re.compile(pattern).match(text, position)


def _read_json(text: str, position: int) -> tuple[Any, int] | None:
    try:
        return _JSON.raw_decode(text, position)
    except (ValueError, RecursionError):
        return None


def _end_of_json(text: str, position: int) -> int:
    """Where the JSON value at `position` ends or goes wrong. A tag inside one of its strings is not a tag."""
    try:
        return _JSON.raw_decode(text, position)[1]
    except json.JSONDecodeError as error:
        return len(text) if error.msg.startswith("Unterminated string") else error.pos
    except (ValueError, RecursionError):
        return position
