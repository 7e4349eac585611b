"""A JSON schema as a grammar in llguidance's Lark.

llguidance's `%json` does nearly all of it. But it rounds numbers beyond 2^53, and has no look-ahead,
`propertyNames`, `uniqueItems` or keys in any order. So we write the rules for such values, and for the
arrays, objects and unions on the way to them. Every other part of the schema stays a `%json`.
"""

import json
import math
from collections.abc import Callable, Iterable
from typing import Any

from nanovllm.options.structured_outputs import nesting
from nanovllm.text.constraints.lark import Lark
from nanovllm.text.constraints.schema import BOUNDS, NEVER, Document, Schema, listed, naming_faults
from nanovllm.text.constraints.strings import TEXT, choice_rule, has_lookahead, string_terminal
from nanovllm.text.constraints.unique import MARK, MARK_NAME

EXACT = 2**53  # a float holds every integer up to this
# One space, or a line break and its indentation. With no limit, a model may write spaces for ever.
SPACE = r"\x20|\x0A[\x20\x09]{0,32}"
_ANY_STRING = r'/"([^"\\\x00-\x1F]|\\[nrbtf\\"])*"/'
# Keywords that we cannot enforce while an object's keys come in any order.
ORDERED = {"allOf", "enum", "patternProperties", "minProperties", "maxProperties"}


def json_rule(schema: Schema, spaces: bool = True) -> str:
    """A Lark expression that needs no other rule. `spaces` allows white space between JSON's tokens."""
    with naming_faults():
        return JsonGrammar(Lark({}), Document(schema)).standalone(spaces)


class JsonGrammar:
    """Each method takes a schema of the document, and returns a Lark expression for its values."""

    def __init__(self, lark: Lark, document: Document, in_any_order: bool = False) -> None:
        self._lark, self._document, self._in_any_order = lark, document, in_any_order
        self._space = lark.terminal(f"/{SPACE}/") + "?"

    def standalone(self, spaces: bool) -> str:
        """The whole document, as an expression that needs no other rule."""
        if not self._needs_rules(root := self._document.root):
            return self._json(root, spaces)
        return f"%lark {{\n{self._lark.source(self.value(root, spaces))}\n}}"

    def value(self, schema: Schema, spaces: bool = True) -> str:
        if not self._needs_rules(schema):
            return self._lark.rule(self._json(schema, spaces))
        options = (self._typed(each, spaces) for each in self._document.alternatives(schema))
        return self._lark.once((self, _compact(schema), spaces), lambda: options)

    def _needs_rules(self, schema: Schema) -> bool:
        reorders = self._in_any_order and not any(
            each["type"] in ("array", "object") and each.keys() & ORDERED
            for each in self._document.alternatives(schema)
        )
        return any(
            _is_beyond_llguidance(each) or (reorders and len(each.get("properties", ())) > 1)
            for each in self._document.reachable(schema)
        )

    def _json(self, schema: Schema, spaces: bool) -> str:
        refs = [each["$ref"] for each in self._document.reachable(schema) if "$ref" in each]
        definitions = {ref.rpartition("/")[2]: self._document.definitions[ref] for ref in refs}
        options: Schema = {"whitespace_pattern": SPACE} if spaces else {"whitespace_flexible": False}
        if "\\u00" not in _compact([schema, definitions]):
            # Only control characters need \u. With it, a reply could spell a key that it must not repeat.
            options["json_allowed_escapes"] = 'nrbtf\\"'
        return "%json " + _compact({**schema, "$defs": definitions, "x-guidance": options})

    def _typed(self, schema: Schema, spaces: bool) -> str:
        """`schema` is one of a document's alternatives."""
        kind = schema["type"]
        if not self._needs_rules(schema):
            return self.value(schema, spaces)
        if kind == "string":
            return self._lark.terminal(_quoted(schema))
        if schema.keys() == {"type", "enum"}:
            return self._lark.terminal(_constants(schema["enum"]))
        if keywords := schema.keys() & {"allOf", "enum"}:
            raise ValueError(f"this {min(keywords)} cannot be enforced together with the other keywords")
        if kind in ("integer", "number"):
            return self._number(schema)
        if kind in ("array", "object"):
            return self._array(schema, spaces) if kind == "array" else self._object(schema, spaces)
        return self.value({"type": kind}, False)

    def _number(self, schema: Schema) -> str:
        """Up to EXACT, llguidance's own rule. Beyond it, whole numbers by their digits."""
        low, high = _integer_range(schema)
        options = []
        if low < EXACT and high > -EXACT:
            bounds = {key: schema[key] for key in BOUNDS if key in schema and abs(schema[key]) <= EXACT}
            small: Schema = {key: schema[key] for key in ("type", "multipleOf") if key in schema}
            options.append(self.value({"minimum": -EXACT, "maximum": EXACT, **small, **bounds}, False))
        if "multipleOf" not in schema:
            for sign, least, most in ("", max(low, EXACT), high), ('"-" ', max(-high, EXACT), -low):
                if least <= most:
                    above = "" if most == math.inf else f" & ~{_at_least(most + 1)}"
                    options.append(self._lark.terminal(f"{sign}({_at_least(least)}{above})"))
        if not options:
            raise ValueError("no number is within these bounds, or multipleOf is given beyond 2^53")
        return " | ".join(options)

    def _array(self, schema: Schema, spaces: bool) -> str:
        if is_unique := bool(schema.get("uniqueItems")):
            most = len(schema.get("prefixItems", ())) + self._count(schema.get("items", {}))
            schema = schema | {"maxItems": min(schema.get("maxItems", math.inf), most)}
        # unique.py compares items by their text, so they have no white space inside.
        inner, space = spaces and not is_unique, self._space * spaces
        items = array_items(self._lark, schema, lambda item: self.value(item, inner), f'"," {space}')
        return _enclose("[]", items, not schema.get("minItems"), is_unique, space)

    def _object(self, schema: Schema, spaces: bool) -> str:
        lark, space = self._lark, self._space * spaces
        schema, comma = _without_patterns(schema), f'"," {space}'

        def member(key: str, value: Schema) -> str:
            return f'{key} ":" {space} {self.value(value, spaces)}'

        members, other = object_members(lark, self._document, schema, _quoted, member)
        # How many keys come beside the required ones.
        num_required = sum(members.values())
        least = schema.get("minProperties", 0) - num_required
        most = schema.get("maxProperties", math.inf) - num_required
        if not all(members.values()) and (least > 0 or most < math.inf):
            raise ValueError("minProperties and maxProperties cannot be enforced beside optional properties")
        most = min(most, self._count(_names(schema)) - num_required) if other else 0
        if max(least, 0) > most:
            raise ValueError("no object has enough valid properties")
        if self._in_any_order and spaces and least <= 0 and most in (0, math.inf):
            some = lark.any_order(members, other if most else "", comma)
        else:
            some = lark.in_order(
                members | ({_repeat(other, comma, least, most): least > 0} if most else {}), comma
            )
        # A repeated key would count towards minProperties, or use up one of a few names.
        is_unique = least > 1 or 1 < most < math.inf
        return _enclose("{}", some, not num_required and least <= 0, is_unique, space)

    def _count(self, schema: Schema) -> Any:
        """How many values there are at most, so that a set ends once it has them all."""
        constants, total = set[str](), 0
        for each in self._document.alternatives(schema):
            low, high = _integer_range(each)
            sizes = {"null": 1, "boolean": 2, "integer": high - low + 1}
            constants.update(map(_compact, each.get("enum", ())))
            total += 0 if "enum" in each else sizes.get(each["type"], math.inf)
        return total + len(constants)


def array_items(lark: Lark, schema: Schema, value: Callable[[Schema], str], comma: str) -> str:
    """One or more items, or "" if an array may have none. `value` writes an item's rule."""
    first, item = schema.get("prefixItems", []), schema.get("items", {})
    least = schema.get("minItems", 0)
    most: Any = min(schema.get("maxItems", math.inf), len(first) if item == NEVER else math.inf)
    if least > most:
        raise ValueError("no array has minItems valid items")
    rest = _repeat(value(item), comma, least - len(first), most - len(first)) if most > len(first) else ""
    for index in reversed(range(min(len(first), most))):
        more = f"({comma} {rest}){'?' * (index + 1 >= least)}" if rest else ""
        rest = lark.rule(f"{value(first[index])} {more}")
    return rest


def object_members(
    lark: Lark,
    document: Document,
    schema: Schema,
    string: Callable[[Schema], str],
    member: Callable[[str, Schema], str],
) -> tuple[dict[str, bool], str]:
    """The rule for each key that an object names, with whether it is required; and one for any other, or "".

    `string` writes the terminal for a string's schema, and `member` joins such a key and a value's schema.
    """
    named, other, members = listed(schema), schema.get("additionalProperties", {}), {}
    for key, value in named.items():
        keys = document.alternatives(_names(schema) | {"enum": [key]})
        is_required = key in schema.get("required", ())
        if is_required or (keys and document.alternatives(value)):
            members[lark.rule(member(lark.terminal(*map(string, keys)), value))] = is_required
    if other == NEVER or not (keys := document.alternatives(_names(schema))):
        return members, ""
    taken = f" & ~({string({'type': 'string', 'enum': list(named)})})" if named else ""
    return members, lark.rule(member(lark.terminal(f"({' | '.join(map(string, keys))}){taken}"), other))


def _names(schema: Schema) -> Schema:
    """For an object's keys."""
    return {"type": "string", "allOf": [schema.get("propertyNames", {})]}


def _without_patterns(schema: Schema) -> Schema:
    """An object's schema, with `patternProperties` as a rule for all its keys."""
    if not (patterns := schema.get("patternProperties")):
        return schema
    if len(patterns) > 1 or schema.get("additionalProperties") != NEVER or schema.get("properties"):
        raise ValueError("these patternProperties cannot be enforced beside the object's other rules")
    ((pattern, value),) = patterns.items()
    return schema | {"propertyNames": _names(schema) | {"pattern": pattern}, "additionalProperties": value}


def _quoted(schema: Schema) -> str:
    """A terminal for a string. One that has rules, and is no constant, has no character with an escape."""
    if schema.keys() == {"type", "enum"}:
        return _constants(schema["enum"])
    text = string_terminal(schema)
    return _ANY_STRING if text == TEXT else rf'("\"" ({text} & /[^"\\\x00-\x1F]*/) "\"")'


def _constants(values: Iterable[Any]) -> str:
    return choice_rule(map(_compact, values))


def _is_beyond_llguidance(schema: Schema) -> bool:
    groups = [each for level in nesting([schema.get(key) for key in ("enum", *BOUNDS)]) for each in level]
    values = (value for each in groups for value in (each.values() if isinstance(each, dict) else each))
    has_free_keys = schema.get("additionalProperties") != NEVER or "patternProperties" in schema
    return (
        bool(schema.keys() & {"uniqueItems", "propertyNames"})
        or any(isinstance(value, int | float) and abs(value) > EXACT for value in values)
        or any(map(has_lookahead, [schema.get("pattern", ""), *schema.get("patternProperties", ())]))
        or (has_free_keys and schema.get("minProperties", 0) > len(schema.get("required", ())) + 1)
    )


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


def _enclose(brackets: str, content: str, may_be_empty: bool, is_unique: bool, space: str) -> str:
    options = [f"{space} {content} {space}"] if content else []
    options += [f"{choice_rule([MARK.decode()])} /{MARK_NAME}/"] * is_unique
    inside = f"({' | '.join(options)}){'?' * may_be_empty}" if options else ""
    return f'"{brackets[0]}" {inside} "{brackets[1]}"'


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
