"""How each model family writes a tool call: one row of a table, for the parser and the grammar."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import regex

from nanovllm.text.messages import Json
from nanovllm.text.reasoning import HARMONY_CALL
from nanovllm.text.tools.values import NAME, GemmaValues, JsonValues, XmlValues, loose, match, read_json

Call = tuple[str, Json]  # a tool's name, and its arguments
BARE_CALL = r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"'  # how a call with no marker starts


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """A block is `marker`, `opening`, a call and `closing`, and a call is a name, `middle` and the arguments.

    That is what a grammar makes a model write. The parser takes any white space between the parts.
    """

    name: str  # in the option tool_call_parser
    sign: str  # what the family's template writes for the call NAME(KEY=...), without white space
    marker: str  # tells a call from text
    opening: str = ""
    middle: str = ""
    closing: str = ""
    values: JsonValues | XmlValues | GemmaValues = JsonValues()  # noqa: RUF009 (it is immutable)
    arguments_key: str = ""  # if set, a call is one JSON object, with "name" and this key
    variants: str = ""  # a regex for all that comes before the values, if models write it in several ways
    separator: str = ""  # if set, one block holds all of a reply's calls, with this between them
    allows_many: bool = True  # whether the family makes several calls in one message
    has_short_ids: bool = False  # whether the template insists on ids of nine letters and digits

    @property
    def markup(self) -> str:
        return self.marker + self.opening + self.middle + self.closing + self.values.markup

    @cached_property
    def head(self) -> "regex.Pattern[str]":
        """Matches a block up to its JSON object, or else up to its arguments."""
        call = r"\s*(?=\{)" if self.arguments_key else NAME + (loose(self.middle) or r"(?=\{)")
        return regex.compile(self.variants or loose(self.marker + self.opening) + call)

    def read(self, text: str, schemas: Mapping[str, Json]) -> tuple[list[Call], int] | None:
        """The calls of the block that starts `text`, and where it ends. None if it is broken or unfinished.

        More text never changes a block that has been read, so it does not matter how a reply is cut up.
        """
        if not (head := self.head.match(text)):
            return None
        if not self.arguments_key:
            name = head["name"]
            if not (found := self.values.read(text, head.end(), schemas.get(name, {}), self.closing)):
                return None
            calls, end = [(name, found[0])], found[1]
        else:
            calls, start = [], head.end()
            while True:
                if not ((found := read_json(text, start)) and (call := _call_in(found[0]))):
                    return None
                calls, end = [*calls, call], found[1]
                if not (self.separator and (more := match(r"\s*,\s*", text, end))):
                    break
                start = more.end()
        if not self.marker and calls[0][0] not in schemas:  # only the name tells such a call from an answer
            return None
        closing = match(self.closing and rf"\s*{loose(self.closing)}", text, end)
        return closing and (calls, closing.end())

    def write(self, name: str, arguments: Json) -> str:
        """For a template that leaves out earlier calls."""
        if not self.arguments_key:
            raise ValueError("this model's chat template leaves out earlier tool calls")
        call = json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False)
        return self.marker + self.opening + call + self.closing


DIALECTS = [
    Dialect(
        name="hermes",
        sign='<tool_call>{"name":',
        marker="<tool_call>",
        opening="\n",
        arguments_key="arguments",
        closing="\n</tool_call>",
    ),
    Dialect(
        name="qwen3_xml",
        sign="<tool_call><function=NAME>",
        marker="<tool_call>",
        opening="\n<function=",
        middle=">\n",
        values=XmlValues("<parameter=", ">\n", "\n</parameter>\n"),
        closing="</function>\n</tool_call>",
    ),
    Dialect(
        name="minicpm5",
        sign='<functionname="NAME"><paramname="KEY">',
        marker="<function",
        opening=' name="',
        middle='">',
        values=XmlValues('<param name="', '">', "</param>", has_cdata=True),
        closing="</function>",
    ),
    Dialect(  # from version 11 of Mistral's tokenizer on
        name="mistral",
        sign="[TOOL_CALLS]NAME",
        marker="[TOOL_CALLS]",
        middle="[ARGS]",
        variants=rf"\[TOOL_CALLS\]{NAME}(?:\[CALL_ID\]\w+)?(?:\[ARGS\]\s*)?(?=\{{)",
        has_short_ids=True,
    ),
    Dialect(
        name="mistral",
        sign='[TOOL_CALLS][{"name":',
        marker="[TOOL_CALLS]",
        opening=" [",
        arguments_key="arguments",
        separator=", ",
        closing="]",
        has_short_ids=True,
    ),
    Dialect(
        name="gemma4",
        sign="<|tool_call>call:NAME{",
        marker="<|tool_call>",
        opening="call:",
        values=GemmaValues(),
        closing="<tool_call|>",
    ),
    Dialect(  # gpt-oss's Harmony. The stop token <|call|> follows the arguments
        name="openai",
        sign="to=functions.NAME",
        marker="<|channel|>",
        opening="commentary to=functions.",
        middle=" <|constrain|>json<|message|>",
        variants=HARMONY_CALL,
        allows_many=False,
    ),
    Dialect(
        name="llama3_json",
        sign='{"name":"NAME","parameters":{"KEY"',
        marker="",
        arguments_key="parameters",
        variants=f"(?={BARE_CALL})",
        allows_many=False,
    ),
]


def _call_in(call: Any) -> Call | None:
    # Arguments under any other key would be lost.
    if not isinstance(call, dict) or call.keys() - {"name", "arguments", "parameters", "type", "id"}:
        return None
    name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
    if isinstance(arguments, str):  # JSON in a string, as in OpenAI's replies
        arguments = (read_json(arguments.strip() or "{}", 0) or [arguments])[0]
    return (name, arguments or {}) if isinstance(name, str) and isinstance(arguments, dict | None) else None
