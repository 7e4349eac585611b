"""What a schema's grammar allows, with no model. jsonschema and pydantic judge it, in both directions."""

import dataclasses
import datetime as dt
import enum
import ipaddress
import json
import re
import uuid
from decimal import Decimal
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, NewType

import jsonschema
import numpy as np
import pydantic
import pytest
from pydantic import BaseModel, Field, TypeAdapter
from typing_extensions import TypeAliasType, TypedDict

from nanovllm import StructuredOutputsParams
from nanovllm.text.constraints import string_ends
from nanovllm.text.constraints.strings import FORMATS
from tests.text.walks import Walker

BIG = 1234567890123456789


@pytest.fixture(scope="module")
def walker(smollm):
    return Walker(smollm)


def replies(walker, count=4, **form):
    found = [text for seed in range(count) if (text := walker.reply(seed, **form)) is not None]
    assert found
    return found


class Color(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel, frozen=True):
    kind: Literal["cat"] = "cat"
    lives: int = Field(9, ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    tags: set[Color]


class Tree(BaseModel):
    id: int = Field(ge=BIG, le=BIG + 2)
    children: list["Tree"] = Field([], max_length=1)


@dataclasses.dataclass
class Point:
    x: bool


class Movie(TypedDict):
    seen: bool


# A type, and a value of it that the grammar must allow.
TYPES = [
    (dict[Literal["a", "b"], int], {"b": 1, "a": 2}),
    (dict[Color, bool], {"green": True}),
    (dict[int, bool], {"-12": True}),
    (dict[uuid.UUID, None], {"12345678-1234-1234-1234-123456789abc": None}),
    (dict[Annotated[str, Field(pattern="^x[0-9]$")], bool], {"x1": True}),
    (
        Annotated[dict[Annotated[str, Field(pattern="^x[01]$")], bool], Field(min_length=2, max_length=2)],
        {"x1": True, "x0": True},
    ),
    (Annotated[dict[str, bool], Field(min_length=3)], {"a": True, "ab": True, 'b"': False}),
    (set[str], ["a, b", "a", '"]', "é"]),
    (set[int], [1, 10, 11, -1]),
    (set[Color], ["green", "red"]),
    (Annotated[set[Annotated[int, Field(ge=0, le=11)]], Field(min_length=12)], list(range(12))),
    (frozenset[Literal["apple", "apricot", "a", 1, None]], ["apricot", None, "a", 1]),
    (set[dt.date], ["2024-02-29", "2024-02-28"]),
    (set[frozenset[int]], [[1, 2], [1]]),
    (list[Cat], [{"kind": "cat", "lives": 3}, {}]),
    (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "dog", "tags": ["red"]}),
    (Cat | Dog | None, None),
    (Tree, {"id": BIG, "children": [{"id": BIG + 2}]}),
    (tuple[Point, Movie, Decimal], [{"x": True}, {"seen": False}, 1.5]),
    (Annotated[Decimal, Field(max_digits=5, decimal_places=2)], 123.45),
    (Annotated[int, Field(ge=-(2**63), le=2**63 - 1)], 2**63 - 1),
    (Literal[BIG, -BIG, "a"], BIG),
    (tuple[Path, bytes, pydantic.SecretStr], ["/a b", "é", "?"]),
    (pydantic.UUID4, "12345678-1234-4234-8234-123456789abc"),
    (pydantic.HttpUrl, "https://example.org:8080/a%20b?c=d#e"),
    (pydantic.AnyUrl, "mailto:a@example.org"),
    (tuple[pydantic.FileUrl, pydantic.PostgresDsn], ["file:///a", "postgres://me@example.org:5432/db"]),
    (tuple[pydantic.Base64Bytes, pydantic.Base64UrlBytes], ["YQ==", "-_8="]),
    (dict[Decimal, bool], {"1.5": True}),
    (TypeAliasType("Flags", list[bool]), [True]),
    (NewType("Flag", bool), True),
    (dt.datetime, "2000-02-29T23:59:59.5+05:30"),
    (pydantic.NaiveDatetime, "2000-02-29T23:59:59"),
    (complex, "1.5-2j"),
    (dt.time, "00:00:00Z"),
    (dt.timedelta, "P1DT2H30M"),
    (pydantic.IPvAnyAddress, "2001:db8::1"),
    (ipaddress.IPv6Interface, "::1/128"),
    (dict[str, Any], {"a": [1, {"b": None}]}),
]


@pytest.mark.parametrize(("kind", "value"), TYPES, ids=[str(value) for _, value in TYPES])
def test_pydantic_accepts_every_reply(walker, kind, value):
    adapter = TypeAdapter(kind)
    for text in replies(walker, json=kind):
        adapter.validate_json(text)
        jsonschema.validate(json.loads(text), adapter.json_schema())
    assert walker.allows(json.dumps(value, ensure_ascii=False, separators=(",", ":")), json=kind)


def test_a_class_allows_only_its_own_keys_unless_it_says_otherwise(walker):
    class Open(BaseModel, extra="allow"):
        x: bool

    for kind, is_open in (Open, True), (Point, False), (pydantic.create_model("Plain", x=(bool, ...)), False):
        assert walker.allows('[{"x": true}]', json=list[kind])
        assert walker.allows('[{"x": true, "y": 1}]', json=list[kind]) == is_open


def tagged(tag):
    return {"type": "object", "properties": {"k": {"const": tag}}, "required": ["k"]}


SET = {"type": "array", "uniqueItems": True}
NEAR_BIG = [
    sign * (BIG + step) for sign in (1, -1) for step in (-1000, -21, -1, 0, 1, 2, 3, 11, 211, 9 * BIG)
] + [0, 2**53 + 1]
# A schema, and replies that it must allow exactly if jsonschema does. Several are as zod writes them.
CASES = [
    ({"enum": [BIG, [BIG + 1]]}, [*NEAR_BIG, [BIG], [BIG + 1]]),
    ({"type": "integer", "const": -BIG}, NEAR_BIG),
    ({"type": "integer", "minimum": BIG, "maximum": BIG + 2}, NEAR_BIG),
    ({"type": "integer", "exclusiveMinimum": -BIG, "exclusiveMaximum": BIG + 11}, NEAR_BIG),
    ({"type": "number", "maximum": -BIG}, NEAR_BIG),
    ({"type": ["number", "null"], "minimum": 0, "maximum": 3.4e38}, [*NEAR_BIG, 0.5, -0.5, None, 10**39]),
    (
        SET,
        [
            "[1, 1.0]",
            "[1, 1.5]",
            "[1, true]",
            '["a", "a"]',
            "[[1], [1]]",
            "[[1,1], [1]]",
            "[10, 1, 10]",
            "[1 ]",
            '["", ""]',
        ],
    ),
    (
        {"properties": {"a": SET, "b": {"type": "array"}}},
        [{"a": [1], "b": [1, 1]}, {"a": [1, 1]}, {"b": ["[", "["]}],
    ),
    (
        {"type": "object", "minProperties": 2},
        ['{"a": 1, "a": 2}', '{"a": {"b": 1}, "b": "a"}', '{"a": 1, "\\u0061": 2}'],
    ),
    ({"properties": {"a": {"type": "null"}}}, ['{"a": null, "\\u0061": 2}', '{"a": null, "b": 2}']),
    (
        {"propertyNames": {"type": "string"}, "additionalProperties": {"type": "null"}},
        [{"a": None}, {"a": 1}],
    ),
    (
        {"propertyNames": {"anyOf": [{"const": "a"}, {"const": "b"}]}, "required": ["a"]},
        [{"a": 1}, {"a": 1, "b": 1}, {"b": 1}, {"a": 1, "c": 1}],
    ),
    (
        {"propertyNames": {"enum": ["a"]}, "properties": {"a": {}, "b": {}}, "additionalProperties": False},
        [{"a": 1}, {"a": 1, "b": 1}],
    ),
    ({"propertyNames": {"minLength": 2}, "maxProperties": 1}, [{}, {"ab": 1}, {"a": 1}, {"ab": 1, "cd": 1}]),
    (
        {"oneOf": [tagged(1), {"$ref": "#/$defs/b"}], "$defs": {"b": tagged(2)}},
        [{"k": 1}, {"k": 2}, {"k": 3}, {}],
    ),
    (
        {"properties": {"a": {"not": {}}, "b": SET}, "additionalProperties": False},
        [{}, {"b": []}, {"a": 1}, {"c": 1}],
    ),
    (
        {"allOf": [tagged(1), {"properties": {"s": SET}}]},
        [{"k": 1, "s": [1]}, {"k": 1, "s": [1, 1]}, {"s": []}],
    ),
    (
        {"prefixItems": [SET, {"type": "null"}], "items": {"const": 1}, "minItems": 1, "maxItems": 3},
        [[], [[]], [[], None], [[], 1], [[], None, 1], [[], None, 1, 1]],
    ),
    (
        {
            "$ref": "#here",
            "$defs": {"a": {"$anchor": "here", "format": "a label", "deprecated": True, "type": "string"}},
        },
        ['"a"', 1],
    ),
]


@pytest.mark.parametrize(("schema", "values"), CASES, ids=str)
def test_a_reply_is_allowed_exactly_if_it_is_valid(walker, schema, values):
    validator = jsonschema.Draft202012Validator(schema)
    for text in (value if isinstance(value, str) else json.dumps(value) for value in values):
        assert walker.allows(text, json=schema) == validator.is_valid(json.loads(text)), text
    for text in replies(walker, json=schema):
        validator.validate(json.loads(text))


@pytest.mark.parametrize(
    "pattern",
    [
        r"^(?!-)[a-c-]{1,3}$",
        r"^(?=.*a)(?=.*-).+$",
        r"a(?!b)",
        r"^(?:a|(?!.*--)(-(?=a))?[a-]+)$",
        r"(?i)(^A$)|(?=b)B$",
    ],
)
def test_a_look_ahead_means_what_it_does_in_re(walker, pattern):
    for text in ("".join(chars) for length in range(4) for chars in product("ab-", repeat=length)):
        allowed = walker.allows(json.dumps(text), json={"type": "string", "pattern": pattern})
        assert allowed == bool(re.search(pattern, text)), text


def test_several_look_aheads_with_a_length(walker):
    rules = r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*[!?])[A-Za-z\d!?]{8,}$"
    for schema in (
        {"pattern": rules, "maxLength": 64},
        {"pattern": rules.replace(r"[A-Za-z\d!?]{8,}", ".{8,500}")},
        {"pattern": "^(?!s).*$", "maxLength": 65_536},
    ):
        assert walker.allows('"Secret123!"', json=schema) and not walker.allows('"secret123!"', json=schema)


def test_dates_are_those_of_the_calendar():
    for year, month, day in product([0, 1, 4, 1900, 2000, 2024, 2025, 2100], range(14), range(33)):
        try:
            is_real = bool(dt.date(year, month, day))
        except ValueError:
            is_real = False
        assert bool(re.fullmatch(FORMATS["date"], f"{year:04}-{month:02}-{day:02}")) == is_real


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"oneOf": [SET, {"type": "array"}]}, "oneOf"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "oneOf"),
        ({"items": SET, "contains": {}}, "contains"),
        ({"format": "regex"}, "regex"),
        ({"type": "string", "pattern": "^((?!a).)*$"}, "inside a repeat"),
        ({"type": "integer", "minimum": BIG, "maximum": BIG - 1}, "no number"),
        (SET | {"items": {"type": "boolean"}, "minItems": 3}, "minItems"),
        ({"type": "object", "propertyNames": {"enum": ["a"]}, "required": ["b"]}, "no value"),
        ({"properties": 5}, "'properties' must be"),
        ({"anyOf": 5}, "wrong type"),
        ({"name": "string", "age": "integer"}, "no keyword"),
        ({"properties": {f"p{i}": {} for i in range(1001)}}, "1,000 optional"),
    ],
)
def test_what_cannot_be_enforced_is_refused_before_the_reply(walker, schema, cause):
    with pytest.raises(ValueError, match=cause):
        walker.reply(0, json=schema)


def test_openais_wrapper_is_its_schema():
    wrapper = {"name": "flag", "strict": True, "schema": {"type": "boolean"}}
    for given in wrapper, json.dumps(wrapper), {"type": "json_schema", "json_schema": wrapper}:
        assert StructuredOutputsParams(json=given) == StructuredOutputsParams(json={"type": "boolean"})


@pytest.mark.parametrize("kind", [list[Cat], list[Dog]])
def test_white_space_can_be_turned_off(walker, kind):
    assert any(re.search(r"\s", text) for text in replies(walker, 12, json=kind))
    assert not any(
        re.search(r"\s", text) for text in replies(walker, 12, json=kind, disable_any_whitespace=True)
    )


def test_thousands_of_choices_and_hundreds_of_optional_properties(walker):
    choices = [f"{i} of them" for i in range(5000)]
    assert set(replies(walker, choice=choices)) <= set(choices)
    properties = {f"p{i}": {"type": ["string", "number"]} for i in range(700)}
    for more in {}, {"set": SET}:
        schema = {"properties": properties | more, "additionalProperties": False}
        assert walker.allows('{"p0": "a.", "p1": 1, "p699": 2}', json=schema)

    # With words for keys, many tokens lead from one key's end into the next.
    words = sorted(word for word in walker.tokenizer.get_vocab() if re.fullmatch("[a-z]+", word))[::9][:1000]
    schema = {"properties": {word: {"type": "string"} for word in words}}
    assert walker.allows(json.dumps({words[0]: "a b", words[9]: "c."}), json=schema)


def test_the_quick_masks_at_a_strings_end_allow_nothing_more_and_little_less(walker, monkeypatch):
    schema = {"items": {"properties": {"a": {"maxLength": 24, "minLength": 1}}, "required": ["a"]}}
    quick = walker.start(json=schema)
    monkeypatch.setattr(string_ends, "suits", lambda schema: False)
    plain = walker.start(json={**schema, "title": "another"})
    for token in walker.tokenizer.encode('[{"a": "Héllo,\\n 世界 and so on."}, {"a": "x", "b": 1}]').ids:
        ours, theirs = walker.allowed(quick), walker.allowed(plain)
        assert np.isin(ours, theirs).all() and token in ours and len(theirs) - len(ours) < 10
        quick.advance(token)
        plain.advance(token)
    assert quick._grammar.string_ends.mask.cache_info().misses  # so the shortcut was taken
