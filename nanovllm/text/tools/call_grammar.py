"""Writes the Lark grammar that holds a reply to valid tool calls, in the model's own format."""

import json
import re
from collections.abc import Mapping

import llguidance

from nanovllm.options.structured_outputs import StructuredOutputsParams
from nanovllm.text.constraints.grammar import JSON_OPTIONS, choice_rule
from nanovllm.text.messages import Json
from nanovllm.text.tools.dialects import CDATA_CLOSE, CDATA_OPEN, Format, XmlFormat
from nanovllm.text.tools.values import ANNOTATIONS, Parameter, parameters_of, resolve

_DEFINITIONS = {"$defs", "definitions"}
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *ANNOTATIONS}


class CallGrammar:
    """`schemas` has the parameters of each tool that may be called, or None if it may get any arguments."""

    def __init__(
        self, form: Format, schemas: Mapping[str, Json | None], allows_many: bool, tag_ids: Mapping[str, int]
    ) -> None:
        self._format, self._allows_many, self._tag_ids = form, allows_many, tag_ids
        self._rules = ["TEXT: /(?s:.*)/"]
        tools = []
        for name, schema in schemas.items():
            head = self._literal(form.opening.removeprefix(form.marker) + name + form.middle)
            try:
                tools.append(self._rule(f"{head} {self._arguments(schema)}"))
            except ValueError as error:
                raise ValueError(f"the parameters of the tool {name!r}: {error}") from None
        self._rules.append(f"rest: ({' | '.join(tools)}) {self._literal(form.closing)}")  # after the marker
        self._rules.append(f"call: {self._literal(form.marker)} rest")
        self._rules.append('calls: call ("\\n"? call)*' if allows_many else "calls: call")

    def only_calls(self) -> StructuredOutputsParams:
        return self._grammar("calls")

    def calls_in_text(self) -> StructuredOutputsParams:
        if pattern := self._format.loose_marker:
            call = self._rule(f"TEXT /{pattern}/", "[lazy]") + " rest"
        else:
            call = self._text_until(self._format.marker) + " rest"
        return self._grammar(f"({call})* TEXT" if self._allows_many else f"{call} | TEXT")

    def calls_or(self, answer: StructuredOutputsParams) -> StructuredOutputsParams:
        if answer.choice is not None:
            rule = choice_rule(answer.choice)
        elif answer.regex is not None:
            rule = f"/{llguidance.regex_to_lark(answer.regex, '')}/"
        elif answer.grammar is not None:
            raise ValueError("structured_outputs.grammar cannot be combined with tools")
        else:
            rule = _json_rule(json.loads(answer.json or '{"type":"object"}'))
        return self._grammar(f"calls | answer\nanswer: {rule}")

    def _grammar(self, start: str) -> StructuredOutputsParams:
        return StructuredOutputsParams(grammar="\n".join(["%llguidance {}", f"start: {start}", *self._rules]))

    def _arguments(self, schema: Json | None) -> str:
        if schema is None:
            return self._any_arguments(self._format)
        StructuredOutputsParams(json=schema)  # checks its size and depth
        if schema.get("type", "object") != "object":
            raise ValueError("their type must be 'object'")
        if isinstance(self._format, XmlFormat):
            return self._xml_arguments(self._format, schema)
        properties, required = _properties(schema)
        # A function takes no argument that it does not name, although JSON Schema would allow it.
        if "properties" in schema and schema.keys() <= _PLAIN_OBJECT and set(required) <= properties.keys():
            schema = {"additionalProperties": False, **schema}
        return self._rule(_json_rule({"type": "object", **schema}))

    def _any_arguments(self, form: Format) -> str:
        if not isinstance(form, XmlFormat):
            return self._rule(_json_rule({"type": "object"}))
        value = self._xml_value(form, Parameter(is_bare=True), {})
        return f'({self._literal(form.key_opening)} /[^"<>\\n]+/ {self._literal(form.middle)} {value})*'

    def _xml_arguments(self, form: XmlFormat, root: Json) -> str:
        """Each value has a rule of its own, so a keyword about the whole object cannot be enforced."""
        schema, parameters = resolve(root, root), parameters_of(root)
        if others := sorted(schema.keys() - _PLAIN_OBJECT):
            raise ValueError(f"this model's format cannot enforce {others[0]!r} at their top level")
        if re.search(r'"\$ref": "(?!#/\$defs/|#/definitions/)', json.dumps(root)):
            raise ValueError("in this model's format, a $ref must point into $defs")
        properties, required = _properties(schema)
        unlisted = {key: schema.get("additionalProperties", {}) for key in required if key not in properties}
        definitions = {name: root[name] for name in root if name in _DEFINITIONS}
        arguments = []
        for key, own in {**properties, **unlisted}.items():
            if not re.fullmatch(r'[^"<>\n]+', key):
                raise ValueError(f"this model's format cannot write the key {key[:80]!r}")
            own = {**own, **definitions} if isinstance(own, dict) else {"allOf": [own]}
            value = self._xml_value(form, parameters.get(key, Parameter()), own)
            argument = f"({self._literal(form.key_opening + key + form.middle)} {value})"
            arguments.append(argument if key in required else argument + "?")
        return " ".join(arguments)

    def _xml_value(self, form: XmlFormat, parameter: Parameter, schema: Json) -> str:
        """With its closing tag. A string with a rule such as a pattern is written as JSON, in quotes."""
        closing = self._literal(form.value_closing)
        if parameter.is_bare and parameter.choices:
            nulls = ["null", "None"] if "null" in parameter.types else []
            return f"({choice_rule([*parameter.choices, *nulls])}) {closing}"
        if parameter.is_bare and form.has_cdata:
            return f"(/[^<]*/ | {self._literal(CDATA_OPEN)} {self._text_until(CDATA_CLOSE)}) {closing}"
        if parameter.is_bare:
            tag = form.value_closing.strip()
            return f"{self._text_until(tag)} {self._literal(form.value_closing.partition(tag)[2])}"
        if schema.get("type") == "boolean" and not schema.keys() & {"const", "enum"}:
            return f'({self._rule(_json_rule(schema))} | "True" | "False") {closing}'  # as templates write it
        return f"{self._rule(_json_rule(schema))} {closing}"

    def _rule(self, body: str, option: str = "") -> str:
        """Add a rule, and return its name."""
        self._rules.append(f"rule{len(self._rules)}{option}: {body}")
        return f"rule{len(self._rules) - 1}"

    def _literal(self, text: str) -> str:
        """llguidance never matches an added token by its text, so those are named by id."""
        if self._format.marker.startswith("{"):
            # The lexer takes the longest match and never goes back. So where an answer in JSON could begin
            # instead of the call, the two must be cut into the same lexemes.
            return " ".join(choice_rule([part]) for part in re.findall(r'"[^"]*"|.', text))
        tags = sorted((tag for tag in self._tag_ids if tag in text), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, tags))})", text) if tags else [text]
        return " ".join(
            f"<[{self._tag_ids[part]}]>" if part in tags else choice_rule([part]) for part in parts if part
        )

    def _text_until(self, tag: str) -> str:
        """Any text, up to and with the first `tag`."""
        spelled = self._rule(f"TEXT {choice_rule([tag])}", "[lazy]")
        return f"({spelled} | TEXT <[{self._tag_ids[tag]}]>)" if tag in self._tag_ids else spelled


def _properties(schema: Json) -> tuple[Json, list[str]]:
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(properties, dict):
        raise ValueError("'properties' must be an object")
    if not (isinstance(required, list) and all(isinstance(key, str) for key in required)):
        raise ValueError("'required' must be a list of strings")
    return properties, required


def _json_rule(schema: Json) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": JSON_OPTIONS}, ensure_ascii=False)
