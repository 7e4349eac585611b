"""A JSON schema as a grammar in llguidance's Lark.

llguidance's `%json` does nearly all of it. But it rounds numbers beyond 2^53, and has no look-ahead,
`propertyNames` or `uniqueItems`. So we write the rules for such values, and for the arrays, objects and
unions on the way to them. Every other part of the schema stays a `%json`.
"""

import json
import math
from functools import reduce
from typing import Any

from nanovllm.options.structured_outputs import nesting
from nanovllm.text.constraints.schema import BOUNDS, NEVER, Document, Schema, type_of, types_of
from nanovllm.text.constraints.strings import choice_rule, has_lookahead, string_terminal
from nanovllm.text.constraints.unique import MARK, MARK_NAME

EXACT = 2**53  # a float holds every integer up to this
# One space, or a line break and its indentation. With no limit, a model may write spaces for ever.
SPACE = r"\x20|\x0A[\x20\x09]{0,32}"
_OBJECT_KEYS = {
    "properties",
    "patternProperties",
    "additionalProperties",
}  # each changes what the others mean


def json_rule(schema: Schema, spaces: bool = True) -> str:
    """A Lark expression that needs no other rule. `spaces` allows white space between JSON's tokens."""
    try:
        return _Writer(Document(schema)).expression(spaces)
    except RecursionError:
        raise ValueError("the schema refers to itself without end, or is nested too deeply") from None
    except (TypeError, AttributeError, LookupError) as error:
        raise ValueError(f"a keyword of the schema has a value of the wrong type: {error}") from None


class _Writer:
    """Each method takes a plain schema, and returns a Lark expression for its values."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._rules: dict[str, str] = {}  # names by body, so that equal rules are written once
        self._references: dict[tuple[str, bool], str] = {}

    def expression(self, spaces: bool) -> str:
        if not self._needs_rules(root := self._document.root):
            return self._json(root, spaces)
        start = self._value(root, spaces)
        lines = [f"start: {start}", f"SPACE: /{SPACE}/"]
        lines += [f"{name}: {body}" for body, name in self._rules.items()]
        return "%lark {\n" + "\n".join(lines) + "\n}"

    def _needs_rules(self, schema: Schema) -> bool:
        return any(map(_is_beyond_llguidance, self._document.reachable(schema)))

    def _json(self, schema: Schema, spaces: bool) -> str:
        refs = [each for each in self._document.reachable(schema) if "$ref" in each]
        definitions = {each["$ref"].rpartition("/")[2]: self._document.target(each) for each in refs}
        options: Schema = {"whitespace_pattern": SPACE} if spaces else {"whitespace_flexible": False}
        if "\\u00" not in _compact([schema, definitions]):
            # Only control characters need \u. With it, a reply could spell a key that it must not repeat.
            options["json_allowed_escapes"] = 'nrbtf\\"'
        return "%json " + _compact({**schema, "$defs": definitions, "x-guidance": options})

    def _rule(self, body: str, prefix: str = "rule") -> str:
        """A terminal, which the lexer reads as one token, has a `prefix` in capitals."""
        return self._rules.setdefault(body, f"{prefix}{len(self._rules)}")

    def _value(self, schema: Schema, spaces: bool) -> str:
        if not self._needs_rules(schema):
            return self._rule(self._json(schema, spaces))
        if schema.keys() == {"$ref"}:
            if (key := (schema["$ref"], spaces)) not in self._references:
                self._references[key] = name = f"reference{len(self._references)}"
                body = self._value(self._document.target(schema), spaces)
                self._rules[f"{body}  // {name}"] = name
            return self._references[key]
        if "$ref" in schema:
            return self._value(merge(self._document.target(schema), _without(schema, "$ref")), spaces)
        if "anyOf" in schema:
            options = [merge(each, _without(schema, "anyOf")) for each in schema["anyOf"] if each != NEVER]
            return self._rule(" | ".join(self._value(each, spaces) for each in options))
        if "oneOf" in schema:
            raise ValueError("a oneOf whose options may overlap cannot be enforced")
        if "allOf" in schema and types_of(schema) != ["string"]:
            return self._value(reduce(merge, schema["allOf"], _without(schema, "allOf")), spaces)
        if "enum" in schema:
            return self._rule(self._constants(schema), "CONSTANT")
        return self._rule(
            " | ".join(self._typed(schema | {"type": each}, spaces) for each in types_of(schema))
        )

    def _typed(self, schema: Schema, spaces: bool) -> str:
        match schema["type"]:
            case "string":
                return self._rule(self._string(schema), "STRING")
            case "integer" | "number":
                return self._number(schema)
            case "array":
                return self._array(schema, spaces)
            case "object":
                return self._object(schema, spaces)
        return self._value({"type": schema["type"]}, False)

    def _constants(self, schema: Schema) -> str:
        if others := schema.keys() - {"enum", "type"}:
            raise ValueError(f"{min(others)!r} cannot be enforced beside these constants")
        types = types_of(schema)
        return choice_rule(
            _compact(value)
            for value in schema["enum"]
            if type_of(value) in types or (type(value) is int and "integer" in types)
        )

    def _string(self, schema: Schema) -> str:
        """A terminal, with its quotes. One that is not a constant has no character that needs an escape."""
        self._document.step()
        parts = [rf'("\"" ({string_terminal(schema)} & /[^"\\\x00-\x1F]*/) "\"")']
        if schema.keys() & {"enum", "$ref", "anyOf"} and not schema.keys() & {
            "pattern",
            "minLength",
            "maxLength",
        }:
            parts = []
        if "oneOf" in schema:
            raise ValueError("a oneOf whose options may overlap cannot be enforced")
        if "enum" in schema:
            parts.append(f"({self._constants({'enum': schema['enum'], 'type': 'string'})})")
        if "$ref" in schema:
            parts.append(self._string(self._document.target(schema)))
        if "anyOf" in schema:
            parts.append(f"({' | '.join(map(self._string, schema['anyOf']))})")
        return " & ".join([*parts, *map(self._string, schema.get("allOf", ()))])

    def _number(self, schema: Schema) -> str:
        """Up to EXACT, llguidance's own rule. Beyond it, whole numbers by their digits."""
        low, high = _integer_range(schema)
        options = []
        if low < EXACT and high > -EXACT:
            bounds = {key: schema[key] for key in BOUNDS if key in schema and abs(schema[key]) <= EXACT}
            small: Schema = {key: schema[key] for key in ("type", "multipleOf") if key in schema}
            options.append(self._value({"minimum": -EXACT, "maximum": EXACT, **small, **bounds}, False))
        if "multipleOf" not in schema:
            for sign, least, most in ("", max(low, EXACT), high), ('"-" ', max(-high, EXACT), -low):
                if least <= most:
                    above = "" if most == math.inf else f" & ~{_at_least(most + 1)}"
                    options.append(self._rule(f"{sign}({_at_least(least)}{above})", "NUMBER"))
        if not options:
            raise ValueError("no number is within these bounds, or multipleOf is given beyond 2^53")
        return " | ".join(options)

    def _array(self, schema: Schema, spaces: bool) -> str:
        first, item = schema.get("prefixItems", []), schema.get("items", {})
        least, most = schema.get("minItems", 0), schema.get("maxItems", math.inf)
        is_unique = bool(schema.get("uniqueItems"))
        if is_unique or item == NEVER:
            most = min(most, len(first) + self._count(item))
        if least > most:
            raise ValueError("no array has minItems valid items")
        # unique.py compares items by their text, so they have no white space inside.
        inner, comma = spaces and not is_unique, _separator(",", spaces)
        rest = ""  # the items from some index on, of which there is at least one
        if most > len(first):
            rest = _repeat(self._value(item, inner), comma, least - len(first), most - len(first))
        for index in reversed(range(min(len(first), most))):
            more = f"({comma} {rest}){'?' * (index + 1 >= least)}" if rest else ""
            rest = self._rule(f"{self._value(first[index], inner)} {more}")
        return _enclose("[]", rest, least == 0, is_unique, spaces)

    def _object(self, schema: Schema, spaces: bool) -> str:
        names, other = schema.get("propertyNames", {}), schema.get("additionalProperties", {})
        if patterns := schema.get("patternProperties"):
            if len(patterns) > 1 or other != NEVER or schema.get("properties"):
                raise ValueError("these patternProperties cannot be enforced beside the object's other rules")
            ((pattern, other),) = patterns.items()
            names = {"allOf": [names, {"pattern": pattern}]}
        required, listed = schema.get("required", []), schema.get("properties", {})
        named = listed | {key: other for key in required if key not in listed}
        colon, comma = _separator(":", spaces), _separator(",", spaces)
        members = []  # each with whether it is required
        for key, value in named.items():
            if value != NEVER or key in required:
                name = choice_rule([_compact(key)])
                name = self._rule(f"{name} & {self._string(names)}", "KEY") if names else name
                members.append((f"{name} {colon} {self._value(value, spaces)}", key in required))
        least = schema.get("minProperties", 0) - len(required)
        most = schema.get("maxProperties", math.inf) - len(required)
        if len(members) > len(required) and (least > 0 or most < math.inf):
            raise ValueError("minProperties and maxProperties cannot be enforced beside optional properties")
        most = 0 if other == NEVER else min(most, self._count(names) - len(required))
        if max(least, 0) > most:
            raise ValueError("no object has enough valid properties")
        if most:
            taken = f" & ~({choice_rule(map(_compact, named))})" if named else ""
            any_key = r'/"([^"\\\x00-\x1F]|\\[nrbtf\\"])*"/'
            key = self._rule((self._string(names) if names else any_key) + taken, "KEY")
            member = self._rule(f"{key} {colon} {self._value(other, spaces)}")
            members.append((_repeat(member, comma, least, most), least > 0))
        some, may_be_empty = "", True  # `some` is one or more of the members so far
        for member, is_required in members:
            options = [f"{some} {comma} {member}"] if some else []
            options += [member] * may_be_empty + [some] * bool(some and not is_required)
            some, may_be_empty = self._rule(" | ".join(options)), may_be_empty and not is_required
        # A repeated key would count towards minProperties, or use up one of a few names.
        return _enclose("{}", some, may_be_empty, least > 1 or 1 < most < math.inf, spaces)

    def _count(self, schema: Schema) -> Any:
        """How many values there are at most, so that a set ends once it has them all."""
        sizes = {"null": 1, "boolean": 2}
        constants, total = set[str](), 0
        for branch in self._document.branches(schema):
            low, high = _integer_range(branch)
            if "enum" in branch:
                constants.update(map(_compact, branch["enum"]))
            else:
                total += sum(
                    (sizes | {"integer": high - low + 1}).get(each, math.inf) for each in types_of(branch)
                )
        return total + len(constants)


def _is_beyond_llguidance(schema: Schema) -> bool:
    groups = [each for level in nesting([schema.get(key) for key in ("enum", *BOUNDS)]) for each in level]
    values = (value for each in groups for value in (each.values() if isinstance(each, dict) else each))
    has_free_keys = schema.get("additionalProperties") != NEVER or "patternProperties" in schema
    return (
        bool(schema.keys() & {"uniqueItems", "propertyNames"})
        or any(type_of(value) == "number" and abs(value) > EXACT for value in values)
        or any(map(has_lookahead, [schema.get("pattern", ""), *schema.get("patternProperties", ())]))
        or (has_free_keys and schema.get("minProperties", 0) > len(schema.get("required", ())) + 1)
    )


def merge(a: Schema, b: Schema) -> Schema:
    """One schema for the values that match both."""
    merged = a | b
    conflicts = {key for key in a.keys() & b.keys() if a[key] != b[key]}
    for key in conflicts & {"required", "allOf"}:
        merged[key] = a[key] + [each for each in b[key] if each not in a[key]]
    if "properties" in conflicts:
        both = a["properties"] | b["properties"]
        merged["properties"] = {key: merge(a["properties"].get(key, {}), both[key]) for key in both}
    for keys in _OBJECT_KEYS, {"prefixItems", "items"}:
        if a.keys() & keys and b.keys() & keys:
            conflicts |= merged.keys() & keys - {"properties"}
    if conflicts := conflicts - {"required", "allOf", "properties"}:
        raise ValueError(f"{min(conflicts)!r} cannot be enforced in this allOf, anyOf or $ref")
    return merged


def _integer_range(schema: Schema) -> tuple[Any, Any]:
    """The least and the greatest integer within the bounds, or an infinity."""
    ends = []
    for sign, closed, open_ in (1, "minimum", "exclusiveMinimum"), (-1, "maximum", "exclusiveMaximum"):
        bounds = [math.ceil(sign * schema[closed])] if closed in schema else []
        if open_ in schema:  # in draft 4 it is True, and makes the other bound exclusive
            bounds.append(math.floor(sign * schema[closed if schema[open_] is True else open_]) + 1)
        ends.append(sign * max(bounds, default=-math.inf))
    return ends[0], ends[1]


def _at_least(number: int) -> str:
    """The integers from `number` up: it, those with more digits, and those greater at some digit."""
    digits = str(number)
    greater = [
        f"{digits[:i]}[{int(digit) + 1}-9][0-9]{{{len(digits) - i - 1}}}"
        for i, digit in enumerate(digits)
        if digit != "9"
    ]
    return f"/{'|'.join([digits, f'[1-9][0-9]{{{len(digits)},}}', *greater])}/"


def _repeat(item: str, comma: str, least: int, most: Any) -> str:
    """From `least` to `most` items, and at least one."""
    counts = f"{{{max(least - 1, 0)},{'' if most == math.inf else most - 1}}}"
    return item if most == 1 else f"{item} ({comma} {item}){counts}"


def _separator(text: str, spaces: bool) -> str:
    return f'"{text}" SPACE?' if spaces else f'"{text}"'


def _enclose(brackets: str, content: str, may_be_empty: bool, is_unique: bool, spaces: bool) -> str:
    space = "SPACE?" if spaces else ""
    options = [f"{space} {content} {space}"] if content else []
    options += [f"{choice_rule([MARK.decode()])} /{MARK_NAME}/"] * is_unique
    return (
        f'"{brackets[0]}" ({" | ".join(options)}){"?" * may_be_empty} "{brackets[1]}"'
        if options
        else f'"{brackets}"'
    )


def _without(schema: Schema, key: str) -> Schema:
    return {name: value for name, value in schema.items() if name != key}


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
