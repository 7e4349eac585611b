"""Constrained replies, judged by jsonschema and re."""

import itertools
import json
import re
import shutil
import threading
from types import SimpleNamespace
from typing import Literal

import jsonschema
import pydantic
import pytest
import torch

from nanovllm import SamplingParams, StructuredOutputsParams
from nanovllm.text.constraints import grammar, matcher
from tests import scripted, support
from tests.scripted import ID, byte_ids
from tests.support import engine, ids_of, run


class Pet(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=4)
    kind: Literal["cat", "狗"]
    age: int = pydantic.Field(ge=0, le=30)


FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
YES_OR_NO = {"choice": ["yes", "no"]}


def validates(schema):
    return lambda text: jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))


LIST = {"type": "array", "items": {"enum": [1, None, "é"]}, "maxItems": 3}
FORMS = [
    (StructuredOutputsParams(json=Pet), Pet.model_validate_json),
    ({"json": json.dumps(LIST)}, validates(LIST)),
    ({"regex": r"\d{3}-(ab|cd)/[x-z]?"}, re.compile(r"\d{3}-(ab|cd)/[x-z]?").fullmatch),
    ({"choice": ["a", "ab", ' "😀"\n']}, ["a", "ab", ' "😀"\n'].__contains__),
    ({"grammar": 'start: "(" start ")" | "x"'}, re.compile(r"\(*x\)*").fullmatch),
    ({"grammar": 'root ::= [a-c] ("," [0-9]){2}'}, re.compile(r"[a-c](,\d){2}").fullmatch),
]


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    return scripted.save(tmp_path_factory.mktemp("script"))


@pytest.fixture(scope="module")
def noisy(script, tmp_path_factory):
    """Random weights, the scripted tokenizer, and 64 more ids than it has."""
    folder = tmp_path_factory.mktemp("noisy")
    support.tiny_model(folder, "Llama", vocab_size=len(scripted.TOKENS) + 64)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(script / name, folder)
    return folder


@pytest.fixture(scope="module")
def llm(noisy):
    with engine(noisy) as llm:
        yield llm


def params(form=None, **values):
    return SamplingParams(**{"structured_outputs": form, "seed": 0, "max_tokens": 200, **values})


def reply(llm, form=None, prompt="Hi", **values):
    (output,) = run(llm, prompt, params(form, **values))
    return output


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_kvcache_blocks": 48, "kvcache_block_size": 4, "max_num_batched_tokens": 17},
        {"tensor_parallel_size": 2},
    ],
    ids=str,
)
def test_every_reply_is_valid_and_neighbours_do_not_change(noisy, llm, options):
    free = params(max_tokens=30, top_p=0.9, ignore_eos=True)
    prompts = [f"{i}: a short prompt" for i in range(len(FORMS) + 1)]
    with engine(noisy, **options) as other:
        *outputs, neighbour = run(other, prompts, [*(params(form, n=3) for form, _ in FORMS), free])
        assert bool(other.stats()["preemptions"]) == ("num_kvcache_blocks" in options)
    for i, output in enumerate(outputs):
        assert output["finish_reason"] == "stop" and FORMS[i // 3][1](output["text"]), output
    assert len({output["text"] for output in outputs[:3]}) == 3
    assert [neighbour["token_ids"]] == ids_of(run(llm, prompts[-1], free))


def test_a_stream_gives_the_same_reply(llm):
    deltas = list(llm.stream("Hi", params({"json": Pet})))
    assert "".join(delta["text"] for delta in deltas) == reply(llm, {"json": Pet})["text"]


def test_an_output_has_the_value_of_its_json(llm):
    form, chat = {"json": list[Pet]}, [{"role": "user", "content": "Hi"}]
    whole, cut = llm.chat([chat] * 2, [params(form), params(form, max_tokens=1)], use_tqdm=False)["outputs"]
    assert (whole["parsed"], cut["parsed"]) == (json.loads(whole["text"]), None)
    thought = reply(llm, {"json": {"const": "</think>"}}, "<think>", thinking_token_budget=0)
    assert thought["parsed"] == "</think>" and "parsed" not in reply(llm, YES_OR_NO)


def test_any_json_object(llm):
    output = reply(llm, {"json_object": True}, logit_bias=dict.fromkeys(byte_ids('"}'), 4))
    assert output["finish_reason"] == "stop" and isinstance(json.loads(output["text"]), dict)


def test_a_grammar_may_name_an_added_token(llm):
    output = reply(llm, {"grammar": 'start: <note> %json {"type": "null"}'}, skip_special_tokens=False)
    assert (output["text"], output["token_ids"][0]) == ("<note>null", ID["<note>"])


@pytest.mark.parametrize("preferred", [ID["▁"], *byte_ids("\n"), len(scripted.TOKENS) + 63])
def test_a_model_that_prefers_a_space_or_an_unknown_id_still_finishes(llm, preferred):
    output = reply(llm, {"json": FLAG}, max_tokens=64, logit_bias={preferred: 100, byte_ids("}")[0]: 50})
    assert output["finish_reason"] == "stop" and validates(FLAG)(output["text"])
    assert max(output["token_ids"]) < len(scripted.TOKENS)


def test_the_grammar_agrees_with_the_rules_that_end_a_reply(llm):
    eos, (x, y) = ID["</s>"], byte_ids("xy")

    def ending(form, **values):
        output = reply(llm, form, **values)
        return output["text"], output["finish_reason"]

    assert ending({"json": {"type": "boolean"}}, min_tokens=20) in [("true", "stop"), ("false", "stop")]
    assert ending({"regex": "x+"}, min_tokens=3, logit_bias={eos: 100}) == ("xxx", "stop")
    assert ending({"regex": "x"}, ignore_eos=True) == ("x", "stop")
    assert ending({"regex": "[xy]{3}"}, stop_token_ids=[y], logit_bias={y: 100}) == ("xxx", "stop")
    assert ending({"regex": "xyz"}, stop="y") == ("x", "length")
    assert ending({"regex": "[xy]{2}"}, allowed_token_ids=[y, eos], logit_bias={x: 100}) == ("yy", "stop")


def test_rules_that_leave_no_token_fail_that_request_alone(llm):
    stuck = params({"regex": "xy"}, bad_words=["y"])
    failed, other = run(llm, ["Hi"] * 2, [stuck, params(YES_OR_NO)])
    assert (failed["text"], failed["finish_reason"]) == ("x", "error") and "bad_words" in failed["error"]
    assert other["text"] in ("yes", "no")


def test_bias_allowed_ids_and_bad_words_match_transformers(noisy, llm):
    import transformers

    oracle = transformers.AutoModelForCausalLM.from_pretrained(noisy)
    allowed, bias = [*byte_ids("wxyz"), ID["ab"]], {ID["ab"]: 50.0, byte_ids("w")[0]: -0.7, 7: 100.0}
    processors = [
        transformers.SequenceBiasLogitsProcessor({(id_,): value for id_, value in bias.items()}),
        transformers.RepetitionPenaltyLogitsProcessor(1.5),
        transformers.NoBadWordsLogitsProcessor([[ID["ab"]], byte_ids("xx"), byte_ids("zz"), byte_ids("yyy")]),
        transformers.PrefixConstrainedLogitsProcessor(lambda *_: allowed, 1),
    ]
    bad_words = ["ab", "xx", "zz", "yyy"]
    # The tokenizer has no merges, so "ab" is two bytes to it, and the piece "ab" is barred by its id.
    values = {"allowed_token_ids": allowed[:-1], "logit_bias": {str(k): v for k, v in bias.items()}}
    output = reply(llm, temperature=0, max_tokens=40, repetition_penalty=1.5, bad_words=bad_words, **values)
    ids, start = (
        torch.tensor([output["prompt_token_ids"] + output["token_ids"]]),
        len(output["prompt_token_ids"]),
    )
    with torch.no_grad():
        logits = oracle(ids).logits
    for end in range(start, start + 40):
        scores = transformers.LogitsProcessorList(processors)(ids[:, :end], logits[:, end - 1])[0]
        assert scores[ids[0, end]] >= scores.max() - 1e-4


def test_a_bad_word_is_barred_after_a_space_too(script):
    with engine(script) as llm:
        assert reply(llm, prompt="4", temperature=0, max_tokens=1, bad_words=["5"])["text"] == "."
        favoured = {ID["▁"]: 100}
        assert reply(llm, temperature=0, max_tokens=1, logit_bias=favoured, bad_words=["5"])["text"] == " "


def chain(length, last=None):
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(length)}
    return {"$defs": {**links, f"d{length}": last or {"type": "null"}}, "$ref": "#/$defs/d0"}


def nested(depth):
    return '{"items":' * depth + "{}" + "}" * depth


LOOP = {"d0": {"anyOf": [{"$ref": "#/$defs/d1"}]}, "d1": {"allOf": [{"$ref": "#/$defs/d0"}]}}
BAD_FORMS = {
    "a $ref to itself": ({"json": {"$ref": "#"}}, "back to itself"),
    "one further in": ({"json": {"items": {"$ref": "#/$defs/d0"}, "$defs": LOOP}}, "back to itself"),
    "a chain of $refs": ({"json": chain(2000)}, "levels deep"),
    "a circle of $refs": ({"json": chain(2000, {"items": {"$ref": "#"}})}, "levels deep"),
    "a chain inside a grammar": ({"grammar": f"start: %json {json.dumps(chain(2000))}"}, "levels deep"),
    "a chain of rules": (
        {"grammar": "start: " + "".join(f'("a" r{i})?\nr{i}: ' for i in range(9000)) + '"b"'},
        "levels deep",
    ),
    "too many properties": ({"json": {"required": list(map(str, range(60_000)))}}, "10,000 properties"),
    "a $ref to nothing": ({"json": {"$ref": "#/$defs/absent"}}, "absent"),
    "a keyword that is not enforced": ({"json": {"type": "array", "contains": {}}}, "contains"),
    "leave to ignore it": ({"json": {"not": {"const": 1}, "x-guidance": {"lenient": True}}}, "not"),
    "an unknown type": ({"json": {"type": "text"}}, "text"),
    "no valid reply": ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
    "look-ahead": ({"regex": "(?=a)a"}, "look-a"),
    "an open bracket": ({"regex": "[a"}, "unclosed"),
    "an unknown rule": ({"grammar": "start: other"}, "other"),
    "an unknown token": ({"grammar": "start: <absent>"}, "absent"),
}


@pytest.mark.parametrize(("form", "cause"), BAD_FORMS.values(), ids=BAD_FORMS)
def test_a_bad_form_fails_alone_with_its_cause(llm, form, cause):
    both = [params(form), params(YES_OR_NO)]
    bad, good = llm.generate(["Hi"] * 2, both, use_tqdm=False, skip_invalid=True)["outputs"]
    assert bad["finish_reason"] == "error" and cause in bad["error"]
    assert good["text"] in ("yes", "no")


def test_sizes_and_depths_are_limited(llm):
    for form, cause in [
        ({"json": nested(101)}, "100 deep"),
        ({"json": nested(30_000)}, "100 deep"),
        ({"regex": "a" * 500_001}, "at most 500000"),
        ({"choice": ["a" * 1000] * 501}, "at most 500000"),
    ]:
        with pytest.raises(ValueError, match=cause):
            params(form)
    assert reply(llm, {"json": chain(250)})["text"] == "null"


@pytest.mark.parametrize(
    ("form", "seconds", "fails"),
    [
        ({"grammar": 'start: "a"+'}, [0.1], True),
        ({"grammar": 'start: "a"+'}, [0.2, 0], True),
        ({"grammar": 'start: "a"+'}, [0.2] + [0] * 9, False),  # now and then
        ({"grammar": 'start: "a"+'}, [0], False),
        ({"json": {"type": "string", "minLength": 999}}, [9], False),
        ({"regex": "a+"}, [9], False),
    ],
)
def test_only_a_users_grammar_that_stays_slow_fails(llm, monkeypatch, form, seconds, fails):
    """By the clock every step is slow, as on a busy machine. The masks take `seconds` of CPU in turn."""
    readings = (each for cost in itertools.cycle(seconds) for each in (0, cost))
    clock = SimpleNamespace(perf_counter=itertools.count().__next__, thread_time=readings.__next__)
    monkeypatch.setattr(matcher, "time", clock)
    (output,) = run(llm, "Hi", params(form, min_tokens=60, max_tokens=60))
    assert output["finish_reason"] == ("error" if fails else "length")
    assert not fails or "ambiguous" in output["error"]


def test_text_that_spells_an_added_token_stays_text(llm):
    for form in {"choice": ["x</s>y<note>"]}, {"regex": "x</s>y<note>"}:
        output = reply(llm, form)
        assert (output["text"], output["finish_reason"]) == ("x</s>y<note>", "stop")


def test_an_ordinary_token_that_is_an_eos_ends_only_a_complete_reply(noisy, tmp_path):
    folder = shutil.copytree(noisy, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ID["ab"]}))
    with engine(folder) as llm:
        for schema in {"type": "string", "maxLength": 4}, {"const": "ab"}:
            output = reply(llm, {"json": schema}, logit_bias={ID["ab"]: 100})
            assert output["finish_reason"] == "stop" and validates(schema)(output["text"])


def test_a_set_never_repeats_even_with_drafts(noisy):
    schema = {"type": "array", "uniqueItems": True, "items": {"enum": ["a", "ab", "b", 1, 11]}, "minItems": 5}
    with engine(noisy, speculative_config={"method": "ngram", "adaptive": False}) as llm:
        for output in run(llm, '["a","a","ab",1,1,11,"b"]', params({"json": schema}, n=4)):
            assert output["finish_reason"] == "stop" and validates(schema)(output["text"])


def test_other_requests_run_while_a_grammar_compiles_and_it_compiles_once(llm, monkeypatch):
    started, may_finish, forms, compile_ = threading.Event(), threading.Event(), [], grammar.form_rule

    def slow(form):
        forms.append(form.regex)
        if form.regex == "slow":
            started.set()
            may_finish.wait()
        return compile_(form)

    monkeypatch.setattr(grammar, "form_rule", slow)
    thread = threading.Thread(target=reply, args=(llm, {"regex": "slow"}))
    thread.start()
    started.wait()
    try:
        assert [output["text"] for output in run(llm, ["a", "b"], params({"regex": "quick"}))] == [
            "quick"
        ] * 2
    finally:
        may_finish.set()
        thread.join()
    assert forms == ["slow", "quick"]


def test_what_needs_a_tokenizer_or_a_larger_vocabulary_is_refused(qwen3):
    cases = {"structured_outputs": YES_OR_NO, "bad_words": ["a"], "thinking_token_budget": 0}
    cases |= {"logit_bias": {support.VOCAB: 1}, "allowed_token_ids": [support.VOCAB]}
    with engine(qwen3.folder) as llm:
        for name, value in cases.items():
            with pytest.raises(ValueError, match=name):
                run(llm, [5], SamplingParams(**{name: value}))
        assert ids_of(run(llm, [5], params(allowed_token_ids=[9], max_tokens=2))) == [[9, 9]]
