"""The grammar of each dialect allows what a template writes, and nothing that jsonschema calls invalid."""

import itertools
import math
import random
from typing import Literal

import jsonschema
import pydantic
import pytest

from nanovllm.text.messages import MAX_TOOLS
from tests.text.replies import Request, allowed_ids
from tests.text.test_tools import STRICT_BOOK, Verdict, named
from tests.text.tool_models import CALLS, FAMILIES, WEATHER, write_call

every_format = pytest.mark.parametrize("form", CALLS)
with_bare_strings = pytest.mark.parametrize("form", ["qwen3_xml", "minicpm5", "gemma4"])
BOOKING = {"name": "A\n<b>", "note": None, "seat": "1", "code": "07", "guests": 2, "paid": True, "places": []}
REASONING = {
    "mistral": "[THINK]Hm.[/THINK]",
    "mistral_list": "[THINK]Hm.[/THINK]",
    "gemma4": "<|channel>thought\nHm.\n<channel|>",
    "harmony": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
}


def reply(form, content="", *calls):
    """As the model writes it. Only Harmony cannot do without reasoning."""
    text = "".join(write_call(form, name, **arguments) for name, arguments in calls)
    if form == "harmony":
        return REASONING[form] + (text or "<|channel|>final<|message|>" + content)
    return content + text.replace("][TOOL_CALLS] [", ", ")


def forced(form, schema, tags="special"):
    options = {"tool_choice": "required", "chat_template_kwargs": {"enable_thinking": False}}
    return Request(form, tags, tools=[{"name": "f", "parameters": schema}], **options)


@pytest.mark.parametrize(
    ("form", "tags"),
    [(form, tags) for form in CALLS for tags in ("spelled", "added", "special")[2 * (form in FAMILIES) :]],
)
def test_the_grammars_allow_what_the_template_writes_and_bar_wrong_arguments(form, tags):
    def allows(content, calls, answer=None, **options):
        options |= {"chat_template_kwargs": {"enable_thinking": False}}
        request = Request(
            form, tags, params={"structured_outputs": answer}, tools=[STRICT_BOOK, WEATHER], **options
        )
        return request.allows(reply(form, content, *calls))

    good, bad, loose = ("book", BOOKING), ("book", {**BOOKING, "guests": 0}), ("get_weather", {"x": "y"})
    assert allows("", [good], tool_choice="required") and allows("Well, 1 < {2}.\n", [good])
    assert allows("Only text.", []) and not allows("Only text.", [], tool_choice="required")
    assert allows("", [loose]) and not allows("", [loose], tool_choice="required")
    assert not allows("", [bad]) and not allows("", [("other", {})])
    assert allows("", [good, loose]) == (form not in ("llama3_json", "harmony"))
    assert not allows("", [good, loose], parallel_tool_calls=False)
    for answer, text in (
        ({"json": Verdict}, '{"is_cold": true}'),
        ({"regex": r"\d/\d"}, "1/2"),
        ({"choice": ["a"]}, "a"),
        ({"grammar": 'root ::= "(" root? ")"'}, "(())"),
        ({"json_object": True}, '{"name": "bookish", "age": 3}'),
        ({"json_object": True}, '{"names": 1}'),
    ):
        assert allows(text, [], answer) and allows("", [good], answer) and not allows("Text.", [], answer)


@every_format
def test_allowed_tools_are_a_part_of_those_that_the_model_sees(form):
    def request(mode):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [named("get_weather")]}}
        return Request(form, tools=[STRICT_BOOK, WEATHER], tool_choice=choice)

    replies = (
        reply(form, "", ("get_weather", {"city": "Oslo"})),
        reply(form, "", ("book", BOOKING)),
        reply(form, "No."),
    )
    assert list(map(request("auto").allows, replies)) == [True, False, True]
    assert list(map(request("required").allows, replies)) == [True, False, False]
    assert request("auto").ids == Request(form, tools=[STRICT_BOOK, WEATHER]).ids


def test_a_second_call_is_prevented_or_read_but_never_content():
    call = "get_weather", {"city": "Oslo"}
    request = Request("hermes", params={"stop": "."}, tools=[WEATHER], parallel_tool_calls=False)
    assert request.allows(reply("hermes", "Wait.", call)) and not request.allows(
        reply("hermes", "", call, call)
    )
    assert request.params.structured_outputs is None  # so a stop string in its text still gives "stop"
    assert Request("llama3_json", tools=[WEATHER]).message(reply("llama3_json", "", call, call)) == (
        "",
        "",
        [call] * 2,
    )


@every_format
def test_arguments_come_in_any_order_and_once(form):
    request = forced(form, {"properties": {key: {"type": "integer"} for key in "abc"}, "required": ["b"]})
    for keys in (keys for count in range(4) for keys in itertools.permutations("abc", count)):
        # The templates take a dict, and Gemma's sorts it. So the keys are put in afterwards.
        text = reply(form, "", ("f", {f"#{i}": 7 for i in range(len(keys))}))
        for order, is_valid in (keys, "b" in keys), (["b"] * len(keys), len(keys) == 1):
            written = text
            for i, key in enumerate(order):
                written = written.replace(f"#{i}", key)
            assert request.allows(written) == is_valid, written


@pytest.mark.parametrize("form", ["hermes", "qwen3_xml", "gemma4"])
def test_the_keys_of_a_nested_object_also_come_in_any_order(form):
    page = {"type": "object", "properties": {"start": {"type": "integer"}, "count": {"type": "integer"}}}
    page["properties"]["never"] = {"type": "array", "enum": ["a"]}
    page["additionalProperties"] = False
    one = {"type": "object", "properties": {"count": {"type": "null"}}, "required": ["count"]}
    properties = {"pages": {"items": {"anyOf": [page, one]}}, "free": {"type": "object", "properties": {}}}
    request = forced(form, {"properties": properties})
    for arguments, is_valid in (
        ({"pages": [{"count": 5, "start": 7}, {}, {"count": None}], "free": {"a": 1}}, True),
        ({"pages": [{"count": 5, "end": 7}]}, False),
        ({"other": 1}, False),
    ):
        assert request.allows(reply(form, "", ("f", arguments))) == is_valid, arguments


@pytest.mark.parametrize("form", ["hermes", "qwen3_xml"])
def test_as_many_tools_as_a_request_may_have(form):
    keys = [[f"{key}{i}" for key in "abcd"] for i in range(MAX_TOOLS)]
    tools = [{"name": own[0], "parameters": {"properties": dict.fromkeys(own, WORD)}} for own in keys]
    request = Request(form, tools=tools, tool_choice="required")
    assert request.allows(reply(form, "", ("a300", {"d300": "x", "a300": "y"})))


def test_calls_have_a_time_limit_only_beside_a_users_grammar():
    for answer, is_timed in (None, False), ({"json": Verdict}, False), ({"grammar": 'root ::= "a"'}, True):
        request = Request("hermes", params={"structured_outputs": answer}, tools=[STRICT_BOOK])
        assert request.rules.grammar.may_be_ambiguous == is_timed


@pytest.mark.parametrize("form", ["hermes", "qwen3_xml"])
@pytest.mark.parametrize("num_required", [2, 66])
def test_more_arguments_than_a_rule_has_bits(form, num_required):
    keys = [f"k{i}" for i in range(68)]
    request = forced(
        form, {"properties": {key: {"const": 1} for key in keys}, "required": keys[:num_required]}
    )
    assert request.allows(reply(form, "", ("f", dict.fromkeys(keys[:2] + keys[:1:-1], 1))))
    assert not request.allows(reply(form, "", ("f", dict.fromkeys(keys[1:], 1))))


WORD = {"type": "string", "minLength": 1}
SPELLINGS = [  # a schema, and values of which jsonschema knows whether they are valid
    (WORD, ["12", '"a"', " a\n", "true", ""]),
    ({"type": "string", "pattern": "^[a-c]+$", "maxLength": 2}, ["ab", "abc", "d", ""]),
    ({**WORD, "maxLength": 65_536}, ["<b>1</b>\n", ""]),
    ({"type": "string", "format": "date"}, ["2024-02-29", "2025-02-29", "12"]),
    ({"const": 1234567890123456789}, [1234567890123456789, 1234567890123456768]),
    ({"type": "string", "pattern": "b"}, ["abc", "a"]),
    ({"allOf": [{"$ref": "#/$defs/Word"}], "description": "A word"}, ["1", ""]),
    ({"$ref": "#/$defs/Word", "maxLength": 2}, ["[]", "abc"]),
    ({"$ref": "#/properties/other"}, ["null", "a<b"]),
    ({"type": ["string", "null"], "minLength": 6}, [None, "123456", "a"]),
    ({"oneOf": [{"const": "1"}, {"const": "a b"}, {"const": 2}]}, ["1", "a b", 2, "a"]),
    ({"enum": ["auto", True, None, 1.5]}, ["auto", True, None, 1.5, False]),
    ({"anyOf": [WORD, {"type": "array", "items": WORD, "maxItems": 2}]}, ["a", ["a", "1"], ["a"] * 3, [""]]),
    ({"anyOf": [{"type": "integer", "minimum": 3}, {"type": "string"}]}, [3, 2, "three", ""]),
    ({"type": "array", "prefixItems": [{"type": "boolean"}, WORD], "items": False}, [[True, "a"], [1, "a"]]),
    ({"type": "object", "additionalProperties": {"type": "number"}}, [{}, {"a": 1.5, "b": 2}, {"a": "x"}]),
    ({"allOf": [{"type": "string", "minLength": 2}, WORD], "pattern": "^1"}, ["12", "1", "22"]),
    ({"type": "object", "enum": ["a"]}, ["a"]),
    ({}, ["a", 1, None, {"a": [False]}]),
]


@with_bare_strings
@pytest.mark.parametrize("tags", ["spelled", "special"])
def test_a_value_is_written_and_read_as_the_template_writes_it(form, tags):
    for own, values in SPELLINGS:
        schema = {"properties": {"v": own, "other": {"type": "string"}}, "$defs": {"Word": WORD}}
        request = forced(form, schema, tags)
        for value in values:
            text = reply(form, "", ("f", {"v": value}))
            if form == "minicpm5" and isinstance(value, list | dict):  # a grammar asks for JSON, not Python
                text = text.replace("'", '"').replace("True", "true")
            is_valid = jsonschema.Draft202012Validator(
                schema, format_checker=jsonschema.FormatChecker()
            ).is_valid({"v": value})
            assert request.allows(text) == is_valid, (own, text)
            assert not is_valid or request.message(text)[2] == [("f", {"v": value})], (own, text)


@every_format
def test_a_number_beyond_a_floats_range_stays_a_number(form):
    properties = {"v": {"type": "number"}, "w": {"type": "array"}, "x": {"type": "string"}}
    request = forced(form, {"properties": properties})
    text = reply(form, "", ("f", {"v": 7, "w": [-7], "x": "Infinity"})).replace("7", "9E8814754")
    assert request.allows(text)
    assert request.message(text)[2] == [("f", {"v": math.inf, "w": [-math.inf], "x": "Infinity"})]


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]
    kitten: "Cat | None" = None


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]
    ages: dict[Literal["a"], int] | None = None


class Home(pydantic.BaseModel, extra="forbid"):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    name: str = pydantic.Field("", min_length=1, max_length=3)
    size: tuple[bool, Literal["x", 1]] | Literal["none"] = "none"


@every_format
def test_a_random_walk_through_the_grammar_is_a_valid_call(form):
    schema, rng = Home.model_json_schema(), random.Random(0)
    schema["$defs"]["Dog"]["properties"]["ages"] = {
        "type": "array",
        "items": {"enum": [1, "a"]},
        "maxItems": 2,
    }
    tools = [{"name": "f", "parameters": schema}]
    request = Request(form, params={"thinking_token_budget": 2}, tools=tools, tool_choice=named("f"))
    for _ in range(12):
        guide, ids = request.guide(), []
        while (id_ := rng.choice(allowed_ids(guide))) not in request.tokenizer.eos_ids:
            guide.advance(id_)
            ids.append(id_)
        _, content, ((_, arguments),) = request.message(ids)
        assert not content
        jsonschema.validate(arguments, schema)


@with_bare_strings
@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"oneOf": [WORD, {"type": "string"}]}, "oneOf"),
        ({"type": "string", "not": {"const": "a"}}, "not"),
        ({"$ref": "#/properties/v"}, "back to itself"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"type": "text"}, "text"),
        ({"anyOf": 1}, "wrong type"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name_and_read_without_a_grammar(form, schema, cause):
    with pytest.raises(ValueError, match=f"the tool 'f'.*{cause}"):
        forced(form, {"properties": {"v": schema}})
    request = Request(form, tools=[{"name": "f", "parameters": {"properties": {"v": schema}}}])
    assert request.message(write_call(form, v="a"))[2] == [("f", {"v": "a"})]


def test_a_mistake_in_a_schema_does_not_change_a_type():
    properties = {"v": {"type": "string", "required": True}, "w": {"type": "string", "enum": None}}
    schema = {"properties": properties | {"x": "string", "y": {"$ref": "#/absent"}}, "required": None}
    request = Request("qwen3_xml", tools=[{"name": "f", "parameters": schema}])
    assert request.message(write_call("qwen3_xml", v="1", w="2"))[2] == [("f", {"v": "1", "w": "2"})]


def test_a_keyword_that_no_grammar_enforces_does_not_change_a_type():
    properties = {"v": {"type": "string", "not": {"const": "a"}}, "w": {"type": "string", "format": "regex"}}
    request = Request("qwen3_xml", tools=[{"name": "f", "parameters": {"properties": properties}}])
    assert request.message(write_call("qwen3_xml", v="1", w="[1]"))[2] == [("f", {"v": "1", "w": "[1]"})]


@pytest.mark.parametrize(
    ("form", "tags"), [("hermes", "spelled"), *((form, "special") for form in ["hermes", *FAMILIES])]
)
def test_a_grammar_waits_for_the_reasoning(form, tags):
    def request(thinks, **options):
        return Request(form, tags, chat_template_kwargs={"enable_thinking": thinks}, **options)

    thought, call = (
        REASONING.get(form, "<think>\nHm.\n</think>\n\n"),
        write_call(form, "get_weather", city="Oslo"),
    )
    answer = thought + "<|channel|>final<|message|>" * (form == "harmony")
    as_json = request(True, params={"structured_outputs": {"json": Verdict}})
    assert as_json.allows(answer + '{"is_cold":true}') and not as_json.allows(answer + "Yes.")
    assert as_json.message(answer + '{"is_cold":true}') == ("Hm.", '{"is_cold":true}', [])
    as_call = request(True, tools=[WEATHER], tool_choice="required")
    assert as_call.allows(thought + call)
    assert as_call.allows(thought.replace("Hm.", call) + call) == (tags == "spelled")
    assert as_call.allows(call) == (form != "harmony" and tags != "spelled")  # there "<" begins <think>
    assert as_call.message(thought + call) == ("Hm.", "", [("get_weather", {"city": "Oslo"})])
    assert request(False, tools=[WEATHER], tool_choice="required").allows(thought + call) == (
        form == "harmony"
    )


@pytest.mark.parametrize(
    ("form", "tags"), [("hermes", "spelled"), ("gemma4", "special"), ("harmony", "special")]
)
def test_a_rollback_leaves_the_masks_of_a_fresh_start(form, tags):
    options = {
        "tools": [STRICT_BOOK],
        "tool_choice": "required",
        "chat_template_kwargs": {"enable_thinking": True},
    }
    request, rng = (
        Request(form, tags, params={"thinking_token_budget": 4, "bad_words": ["ab"]}, **options),
        random.Random(0),
    )
    guide, ids = request.guide(), []
    for _ in range(150):
        guide.advance(id_ := rng.choice(allowed_ids(guide)))
        ids.append(id_)
        # Drafts may be barred, and a mask may or may not be asked for after each.
        drafts = [rng.choice(ids) for _ in range(rng.choice([0, 1, 3, 70]))]
        for draft in drafts:
            guide.advance(draft)
            if rng.random() < 0.5:
                guide.mask([guide])
        count = min(rng.choice([0, 0, 0, 2]), len(ids))
        guide.rollback(len(drafts) + count)
        del ids[len(ids) - count :]
        fresh = request.guide()
        for id_ in ids:
            fresh.advance(id_)
        assert allowed_ids(guide) == allowed_ids(fresh)
