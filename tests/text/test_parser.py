"""A reply's text becomes the same message however it is cut into pieces, and nothing is lost."""

import json
import random
from itertools import pairwise

import pytest

from nanovllm.text.parser import ReplyFormat, ReplyParser, Tools, join
from nanovllm.text.reasoning import MARKERS, Phase, Tracker
from nanovllm.text.tools.dialects import DIALECTS
from tests.text.tool_models import CALLS
from tests.text.tool_models import write_call as write

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "size": {"type": "number"},
    "flag": {"type": "boolean"},
    "items": {"type": "array"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "code": {"type": "string", "pattern": "^[0-9]+$"},
    "kind": {"$ref": "#/$defs/Kind"},
}
SCHEMAS = {"f": {"properties": PROPERTIES, "$defs": {"Kind": {"enum": ["1", "2"]}}}, "now": {}}
every_format = pytest.mark.parametrize("form", CALLS)


def new_parser(form=None, phase=Phase.START, allows_many=True, markers="<think>"):
    sample = form and "".join(write(form, "NAME", KEY="").split())
    tools = form and Tools(next(row for row in DIALECTS if row.sign in sample), SCHEMAS, allows_many)
    return ReplyParser(ReplyFormat(Tracker(MARKERS[markers], phase), tools, {}))


def parse(text, *options, reason="stop", **more):
    """(reasoning, content, calls), once cuts after each character and at random places are seen to agree."""
    rng, everywhere = random.Random(0), range(len(text))
    all_cuts = [[], everywhere, *([cut] for cut in everywhere[:: 1 + len(text) // 40])]
    all_cuts += [sorted(rng.sample(everywhere, len(text) // 5)) for _ in range(5)]
    results = []
    for cuts in all_cuts:
        parser, edges = new_parser(*options, **more), [0, *cuts, len(text)]
        pieces = [parser.feed(text[start:end], None) for start, end in pairwise(edges[:-1])]
        whole = join([*pieces, parser.feed(text[edges[-2] :], reason)])
        assert [call.number for call in whole.calls] == list(range(len({call.id for call in whole.calls})))
        calls = [(call.name, json.loads(call.arguments)) for call in whole.calls]
        results.append((whole.reasoning, whole.content, calls))
        assert results[-1] == results[0], cuts
    return results[0]


@pytest.mark.parametrize(
    ("text", "phase", "reasoning", "content"),
    [
        ("<think>\na\n\nb <\n</think>\n\nc\n", Phase.START, "a\n\nb <", "c\n"),
        ("\n<think></think>c", Phase.START, "", "c"),
        ("a</think>\n\n\nb</think>", Phase.REASONING, "a", "\nb</think>"),
        ("<think>cut short </thi", Phase.START, "cut short </thi", ""),
        ("cut short", Phase.REASONING, "cut short", ""),
        ("Write <think>a</think> b", Phase.START, "", "Write <think>a</think> b"),
        (" <thin", Phase.START, "", " <thin"),
        ("<think>a</think>", Phase.ANSWER, "", "<think>a</think>"),
        ("", Phase.START, "", ""),
    ],
)
def test_reasoning(text, phase, reasoning, content):
    assert parse(text, None, phase) == parse(text, "hermes", phase) == (reasoning, content, [])


@every_format
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"text": "12", "flag": True, "size": 2, "count": -7},
        {"items": [1, {"a": None}, "</param></parameter></tool_call>"]},
        {"text": ' é "😀"\n\n} </tool_call> </parameter> </param> </function> x\n'},
        {"maybe": None, "code": "123", "kind": "1", "size": 1e-3},
        {"maybe": "true", "text": "", "unlisted": 5},
    ],
    ids=str,
)
def test_a_call_reads_back_as_the_template_wrote_it(form, arguments):
    assert parse(write(form, **arguments), form) == ("", "", [("f", arguments)])


@every_format
def test_text_around_two_calls(form):
    first, second = write(form, count=1), write(form, "now")
    calls = [("f", {"count": 1}), ("now", {})]
    text = f"<think>{first}</think>\n\nIf a < b {{\n{first}\n{second} done.\n"
    assert parse(text, form) == (first, "If a < b {\n\n done.", calls)
    assert parse(f"\n{first}\n{second}\n", form) == ("", "", calls)
    assert parse(f"{first}\n{second}", form, allows_many=False) == ("", second, calls[:1])


@every_format
def test_a_call_that_is_cut_short_is_content(form):
    whole = "Wait. " + write(form, text="a")
    for end in range(len(whole)):
        parser = new_parser(form)
        assert parser.feed(whole[:end], "length") == ("", whole[:end], ())
    assert parse(whole[:-1], form) == ("", whole[:-1], [])


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "f", "arguments": {"a": }}',
        '{"name": "f", "arguments": {"a": NaN}}',
        '{"name": "f", "arguments": {"a": "\\ud800"}}',
        '{"name": "f", "arguments": [1]}',
        '{"name": "f", "text": "under another key"}',
        '{"name": 1}',
        "no JSON",
    ],
)
def test_a_broken_call_is_content_and_the_next_is_read(body):
    broken = f"<tool_call>{body}</tool_call>"
    assert parse(broken + write("hermes", "now"), "hermes") == ("", broken, [("now", {})])


def test_markup_inside_a_json_value_is_not_markup():
    items = ['</param></function><param name="x">']
    text = f'<function name="f"><param name="items">{json.dumps(items)}</param></function>'
    assert parse(text, "minicpm5") == ("", "", [("f", {"items": items})])


def test_json_that_names_no_tool_is_an_answer():
    text = '{"name": "Ada", "parameters": {}}'
    assert parse(text, "llama3_json") == ("", text, [])
    text = '{\n "type": "function", "name": "f", "parameters": "{\\"count\\": 1}"}'
    assert parse(text, "llama3_json") == ("", "", [("f", {"count": 1})])


@every_format
def test_text_that_cannot_be_a_call_is_not_held_back(form):
    parser = new_parser(form)
    for piece in "<b>", ' {"a": 1}', " the <tool_call> tag", " <function>":
        assert parser.feed(piece, None).content == piece


@every_format
def test_any_mix_of_markup_parses_alike_however_it_is_cut(form):
    rng = random.Random(0)
    parts = [write(form, items=["a"], text="b"), write(form, count=1), write(form, "now")]
    for _ in range(16):
        cuts = [(part := rng.choice(parts), rng.randrange(len(part))) for _ in range(3)]
        parse("".join(rng.choice([part, part[:cut], part[cut:]]) for part, cut in cuts), form)


def test_nesting_beyond_the_stack_is_content():
    for form, text in (
        ("hermes", '<tool_call>{"a":%s</tool_call>'),
        ("minicpm5", write("minicpm5", items="%s")),
    ):
        parser = new_parser(form)
        parsed = parser.feed(text % ("[" * 100_000), "length")
        assert "[" * 100_000 in (parsed.calls[0].arguments if parsed.calls else parsed.content)


@every_format
def test_a_call_that_ends_unclosed_reasoning_is_a_call(form):
    draft, call = write(form, count=1), write(form, "now")
    text = f"<think>\nNot {draft} but\n{call}\n"
    assert parse(text, form) == (f"Not {draft} but", "", [("now", {})])
    assert parse(text, form, reason="length") == (f"Not {draft} but\n{call}", "", [])
    assert parse(text + "No.", form) == (f"Not {draft} but\n{call}\nNo.", "", [])


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("mistral", '[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"count": 1}[TOOL_CALLS]now{}'),
        (
            "mistral_list",
            '[TOOL_CALLS][{"arguments": {"count": 1}, "name": "f", "id": "a"},\n{"name": "now"} ]',
        ),
        ("gemma4", "<|tool_call>call:f{ count : 1 }<tool_call|><|tool_call>call:now{}<tool_call|>"),
        ("gemma4", '<|tool_call>call:f{<|"|>count<|"|>:1}<tool_call|>\n<|tool_call>call:now{ }<tool_call|>'),
    ],
)
def test_other_spellings_of_two_calls(form, text):
    assert parse(text, form) == ("", "", [("f", {"count": 1}), ("now", {})])


def test_gemmas_values_need_no_schema():
    arguments = {"a b": {"None": [None, -1.5e3, "None", 'x:1,{y:"\\n}<tool_call|>']}, "count": "1"}
    text = write("gemma4", **arguments)
    assert (
        parse(text, "gemma4") == parse(text.replace("null", "None"), "gemma4") == ("", "", [("f", arguments)])
    )


@pytest.mark.parametrize(
    ("markers", "text"),
    [("<|channel>", "<|channel>thought\nHm.\n<channel|>Yes."), ("[THINK]", "[THINK]Hm.[/THINK]Yes.")],
)
def test_other_markers_of_reasoning(markers, text):
    assert parse(text, markers=markers) == ("Hm.", "Yes.", [])
    assert parse("Yes. " + text, markers=markers) == ("", "Yes. " + text, [])


THOUGHT, NEXT = "<|channel|>analysis<|message|>Hm.", "<|end|><|start|>assistant"
COUNT = [("f", {"count": 1})]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THOUGHT}{NEXT}<|channel|>final<|message|>Go to=x or to", ("Hm.", "Go to=x or to", [])),
        ("<|channel|>final <|constrain|>json<|message|>{}", ("", "{}", [])),
        (f"{THOUGHT}{NEXT}{THOUGHT}{NEXT}<|channel|>fin", ("Hm.Hm.", "", [])),
        ("<|channel|>anal", ("", "", [])),
        (
            f'{THOUGHT}{NEXT} to=functions.f<|channel|>commentary json<|message|>{{"count":1}}',
            ("Hm.", "", COUNT),
        ),
        ('<|channel|>analysis to=functions.f<|constrain|>json<|message|>{"count":1}', ("", "", COUNT)),
        (' to=functions.f<|channel|>analysis<|message|>{"count":1}<|end|>', ("", "", COUNT)),
        (
            f"{THOUGHT}{NEXT}<|channel|>commentary<|message|>Wait.{NEXT}{write('harmony', count=1)}",
            ("Hm.", "Wait.", COUNT),
        ),
    ],
)
def test_harmony(text, expected):
    assert parse(text, "harmony", markers="<|channel|>") == expected
    assert expected[2] or parse(text, markers="<|channel|>") == expected
