"""Conversations, prompts and bodies as clients send them, and scoring and choosing."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from openai.types.chat import ChatCompletionMessage

from nanovllm.serving.apis.bodies import CHAT, COMPLETIONS
from tests import scripted
from tests.serving.processes import serving
from tests.support import engine, greedy, oracle_logprobs, run
from tests.text import tool_models
from tests.text.tool_models import ASK, WEATHER

CALL = {"id": "a", "type": "function", "function": {"name": "get_weather", "arguments": {"city": "Århus"}}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tool_models.random_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def llm(folder):
    with engine(folder) as llm:
        yield llm


@pytest.fixture(scope="module")
def oracle(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = scripted.save(tmp_path_factory.mktemp("scripted"))
    flags = "--served-model-name", "m"
    with serving(model, tmp_path_factory.mktemp("server"), *flags, key="sesame") as server:
        yield server


def post(server, url, **body):
    status, text = server.fetch(url, body)
    assert status == 200, text
    return json.loads(text)


def prompts_of(llm, messages, **options):
    return [
        o["prompt_token_ids"] for o in llm.chat(messages, greedy(1), use_tqdm=False, **options)["outputs"]
    ]


def template_ids(llm, messages, **options):
    return llm.tokenizer.apply_chat_template(messages, **{"add_generation_prompt": True, **options})[
        "input_ids"
    ]


def test_a_reply_that_is_sent_back_is_written_as_transformers_writes_it(llm):
    as_text = {
        **CALL,
        "index": 0,
        "function": {"name": "get_weather", "arguments": '{"city": "\\u00c5rhus"}'},
    }
    sent = {"role": "assistant", "content": None, "tool_calls": [as_text], "reasoning": "Hm."}
    expected = {"role": "assistant", "content": "", "tool_calls": [CALL], "reasoning_content": "Hm."}
    empty = {"role": "assistant", "content": None, "tool_calls": [], "reasoning": "", "refusal": None}
    no_arguments = {**sent, "tool_calls": [{"function": {"name": "now", "arguments": ""}}]}
    for given, plain in [
        (sent, expected),
        (ChatCompletionMessage(**sent), expected),
        (empty, {"role": "assistant", "content": ""}),
        (no_arguments, {**expected, "tool_calls": [{"function": {"name": "now", "arguments": {}}}]}),
    ]:
        ids = template_ids(llm, [*ASK, plain], tools=[WEATHER])
        assert prompts_of(llm, [*ASK, given], tools=[WEATHER]) == [ids]
    broken = {**sent, "tool_calls": [{"function": {"name": "now", "arguments": '{"note": "cut sh'}}]}
    (ids,) = prompts_of(llm, [*ASK, broken])
    assert json.dumps('{"note": "cut sh') in llm.tokenizer.decode(ids)
    with pytest.raises(ValueError, match="the arguments of 'now' must be a JSON object"):
        llm.chat([*ASK, {**sent, "tool_calls": [{"function": {"name": "now", "arguments": [1]}}]}])


def test_a_turn_can_be_continued_or_left_closed(llm):
    messages = [*ASK, {"role": "assistant", "content": "It is"}]
    closed = {"add_generation_prompt": False}
    assert prompts_of(llm, messages, **closed) == [template_ids(llm, messages, **closed)]
    expected = template_ids(llm, messages, **closed, continue_final_message=True)
    assert prompts_of(llm, messages, continue_final_message=True) == [expected]


def test_conversations_from_a_data_frame(llm):
    conversations = [ASK, [{"role": "user", "content": "Hi"}]]
    expected = [template_ids(llm, each) for each in conversations]
    frame = pd.DataFrame({"lists": conversations, "arrays": map(np.array, conversations)}, index=[7, 3])
    for given in frame["lists"], frame["arrays"], iter(conversations):  # a parquet file gives arrays
        assert prompts_of(llm, given) == expected
    assert dict(llm.generate_iter(frame["arrays"], greedy(1)))[1]["prompt_token_ids"] == expected[1]
    for method in llm.chat, llm.generate:
        with pytest.raises(ValueError, match="one column"):
            method(frame)


def test_generate_takes_what_a_tokenizer_returns(llm):
    tokenizer, expected = llm.tokenizer, template_ids(llm, ASK)
    for tensors in None, "pt", "np":
        encoded = tokenizer.apply_chat_template(ASK, add_generation_prompt=True, return_tensors=tensors)
        for prompts in encoded, [encoded], [encoded["input_ids"]]:
            assert [output["prompt_token_ids"] for output in run(llm, prompts, greedy(1))] == [expected]
    tokenizer.pad_token = "<end>"
    padded = tokenizer(["a", "abc"], padding=True, truncation=True, max_length=3, return_tensors="pt")
    # The user's padding and truncation must not reach the engine's own tokenizing.
    outputs = run(llm, padded, greedy(1)) + run(llm, ["a", "abcdef"], greedy(1))
    assert [tokenizer.decode(o["prompt_token_ids"]) for o in outputs] == ["a", "abc", "a", "abcdef"]


@pytest.mark.parametrize("ids", [[5, True], [False, 5], [5, 1.0], [5, np.True_]])
def test_a_flag_or_a_float_is_not_a_token_id(llm, ids):
    with pytest.raises(ValueError, match="must be an integer"):
        run(llm, [ids], greedy(1))


def test_a_stream_has_the_log_probabilities_of_generate(llm):
    params = greedy(4, logprobs=2, prompt_logprobs=1)
    (output,), deltas = run(llm, "Hi", params), list(llm.stream("Hi", params))
    for key in "logprobs", "top_logprobs", "prompt_logprobs", "top_prompt_logprobs":
        assert [each for delta in deltas for each in delta.get(key, ())] == output[key]


def test_choose_and_score_match_transformers(llm, oracle):
    choices = ["yes", "no", "not sure"]
    for prompt, context in (ASK, template_ids(llm, ASK)), ("Say: ", llm.tokenizer.encode("Say: ")):
        expected = []
        for ids in map(llm.tokenizer.encode, choices):
            rows = oracle_logprobs(oracle, context + ids)[len(context) - 1 : -1]
            expected.append(rows[range(len(ids)), ids].sum().item())
        (chosen,) = llm.choose(prompt, choices, chat_template_kwargs={"enable_thinking": True})
        assert chosen["logprobs"] == pytest.approx(expected, abs=1e-3)
        assert [s["logprob"] for s in llm.score([prompt] * 3, choices)] == pytest.approx(expected, abs=1e-3)
        total = sum(map(math.exp, expected))
        assert chosen["probabilities"] == pytest.approx(
            [math.exp(each) / total for each in expected], rel=1e-2
        )
        assert chosen["choice"] == choices[chosen["index"]] == choices[np.argmax(expected)]
    first, second = llm.choose(["a", ASK], [["x"], choices])
    assert (first["probabilities"], len(second["probabilities"])) == ([1.0], 3)
    assert llm.choose([], choices) == []


def test_a_choice_does_not_count_the_replies_that_start_with_a_longer_one(llm, oracle):
    context, choices = llm.tokenizer.encode("Say: "), ["123", "1", "2", "12", "14"]
    starts = {}
    for choice, ids in zip(choices, map(llm.tokenizer.encode, choices)):
        rows = oracle_logprobs(oracle, context + ids)[len(context) - 1 : -1]
        starts[choice] = rows[range(len(ids)), ids].sum().exp().item()
    own = {**starts, "1": starts["1"] - starts["12"] - starts["14"], "12": starts["12"] - starts["123"]}
    (chosen,) = llm.choose("Say: ", choices)
    assert chosen["logprobs"] == pytest.approx([math.log(own[choice]) for choice in choices], abs=1e-4)


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        ("?{{ '<think></think>' if enable_thinking is false }}", "<think></think>"),
        ("?{{ '<think>\n' }}", "<think>\n</think>\n\n"),
        ("{# <|channel|> #}?<|start|>assistant", "<|start|>assistant<|channel|>final<|message|>"),
        ("?", ""),
    ],
)
def test_choices_are_scored_where_a_reasoning_model_answers(llm, template, ending):
    (chosen,), (plain,) = (
        llm.choose(ASK, ["y", "n"], chat_template="{{ '' }}" + template),
        llm.choose("?" + ending, ["y", "n"]),
    )
    assert chosen["logprobs"] == pytest.approx(plain["logprobs"], abs=1e-4)


def test_ten_follows_nine(smollm):
    with engine(smollm) as llm:
        (chosen,) = llm.choose("Count: 5, 6, 7, 8, 9, ", [str(number) for number in range(1, 11)])
    assert chosen["choice"] == "10" and chosen["probabilities"][-1] > 0.8


def test_a_bad_row_may_be_skipped_and_a_bar_shown(llm, capsys):
    prompts, options = pd.Series([None, "a", "a"]), {"skip_invalid": True, "use_tqdm": True}
    no_prompt, good, no_choices = llm.choose(prompts, [["x", "y"], ["x", "y"], None], **options)
    assert good["logprobs"] == pytest.approx(llm.choose("a", ["x", "y"])[0]["logprobs"], abs=1e-4)
    assert no_prompt["choice"] is no_choices["choice"] is None
    assert "context" in no_prompt["error"] and "choices" in no_choices["error"]
    assert ["error" in each for each in llm.score(prompts, ["x", "x", ""], **options)] == [True, False, True]
    assert capsys.readouterr().err.count("100%") >= 2
    with pytest.raises(ValueError, match="prompt 0"):
        llm.choose(prompts, ["x", "y"])
    with pytest.raises(ValueError, match="all different"):  # a mistake in what all rows share
        llm.choose(prompts, ["x", "x"], **options)


def test_choose_computes_a_context_once(llm):
    before = llm.stats()["computed_tokens"]
    llm.choose(["0123456789" * 32 + "?", "abcdefghij" * 32 + "?"], list("abcdefgh"))
    assert llm.stats()["computed_tokens"] - before == 2 * (320 + 8 * 2)


@pytest.mark.parametrize("choices", ["ab", [], ["a", ""], ["a", "a"], ["a", 1], [["a"]] * 3])
def test_bad_choices_are_refused(llm, choices):
    with pytest.raises(ValueError, match="choices"):
        llm.choose(["x", "y"], choices)


def test_tokenize_gives_a_requests_ids_and_detokenize_its_text(server):
    answer = post(server, "/tokenize", model="m", prompt="a b", return_token_strs=True)
    names = ["<s>", "<0x61>", "▁", "<0x62>"]
    assert answer == {"count": 4, "max_model_len": 1024, "tokens": scripted.ids(*names), "token_strs": names}
    assert post(server, "/detokenize", tokens=answer["tokens"]) == {"prompt": "<s>a b"}
    assert post(server, "/detokenize", tokens=[]) == {"prompt": ""}
    for url, body, text in [
        (COMPLETIONS, {"prompt": "a", "add_special_tokens": False}, "a"),
        (CHAT, {"messages": ASK, "add_special_tokens": True}, "<s>user: Is it cold in Oslo?\n>"),
        (CHAT, {"messages": ASK, "add_generation_prompt": False}, "<s>user: Is it cold in Oslo?\n"),
        (CHAT, {"messages": ASK, "continue_final_message": True}, "<s>user: Is it cold in Oslo?"),
    ]:
        ids = post(server, "/tokenize", **body)["tokens"]
        assert post(server, "/detokenize", tokens=ids)["prompt"] == text
        assert post(server, url, **body, max_tokens=1)["usage"]["prompt_tokens"] == len(ids)


@pytest.mark.parametrize(
    ("url", "body", "cause"),
    [
        ("/tokenize", {}, "prompt: Field required"),
        ("/tokenize", {"prompt": [1]}, "must be text"),
        ("/tokenize", {"prompt": "x" * 300_000}, "characters"),
        ("/tokenize", {"prompt": "x", "messages": ASK}, "'prompt'"),
        ("/detokenize", {"tokens": [-1]}, "position 0"),
        ("/detokenize", {"tokens": "x"}, "tokens must be a list"),
        (CHAT, {"messages": ASK, "n": 2, "best_of": 3}, "best_of"),
        (CHAT, {"messages": ASK, "reasoning_effort": "some"}, "reasoning_effort"),
        (CHAT, {"messages": ASK, "guided_json": {}}, "use structured_outputs"),
    ],
)
def test_a_bad_body_gets_400_and_its_cause(server, url, body, cause):
    status, text = server.fetch(url, body)
    assert status == 400 and cause in json.loads(text)["error"]["message"]


def test_tokenize_needs_the_key(server, monkeypatch):
    monkeypatch.setattr(server, "key", "wrong")
    assert [server.fetch(url, {})[0] for url in ("/tokenize", "/detokenize")] == [401, 401]


def test_vllms_fields(server):
    body = {"n": 2, "best_of": 2, "top_p": 0, "stop": "de", "include_stop_str_in_output": True}
    answer = post(server, CHAT, messages=ASK, prompt_logprobs=1, **body)
    assert [choice["message"]["content"] for choice in answer["choices"]] == ["abcde"] * 2
    assert answer["prompt_logprobs"] == answer["choices"][0]["prompt_logprobs"]
    assert {entry["decoded_token"]: entry["rank"] for entry in answer["prompt_logprobs"][1].values()} == {
        ".": 1,
        "u": 2,
    }
    (choice,) = post(server, COMPLETIONS, prompt=scripted.ids("<s>", "<note>", ">"), echo=True)["choices"]
    assert choice["text"] == "<s><note>>abcdefgh"


def test_the_openai_package_counts_each_streamed_token_once(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    fields = {"model": "m", "messages": ASK, "n": 2, "logprobs": True, "stream_options": options}
    with server.client() as client, client.chat.completions.stream(**fields) as stream:
        counts = [event.chunk.usage.completion_tokens for event in stream if event.type == "chunk"]
        choices = stream.get_final_completion().choices
    assert counts == sorted(counts) and counts[-1] == 10
    for choice in choices:
        assert [entry.token for entry in choice.logprobs.content] == ["ab", "cd", "ef", "gh", "</s>"]
