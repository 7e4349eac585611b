"""Detokenising, stop strings, EOS, BOS and chat templates, on a model that says what the test needs."""

import json
import random
import shutil
from pathlib import Path

import pytest

from nanovllm import SamplingParams
from nanovllm.text.tokenizer import Tokenizer
from tests import scripted
from tests.scripted import ID, OVERFLOW, PADDING, ids
from tests.support import engine, greedy, ids_of, run

HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return scripted.save(tmp_path_factory.mktemp("scripted"))


@pytest.fixture
def llm(folder):
    with engine(folder) as llm:
        yield llm


def say(llm, prompt, **fields):
    """One output, and its deltas' texts, once generate, generate_iter and stream are seen to agree."""
    params = SamplingParams(**{"temperature": 0, "max_tokens": 16, **fields})
    (output,), deltas = run(llm, [prompt], params), list(llm.stream([prompt], params))
    assert next(llm.generate_iter([prompt], params))[1]["text"] == output["text"]
    assert "".join(delta["text"] for delta in deltas) == output["text"]
    assert [id_ for delta in deltas for id_ in delta["token_ids"]] == output["token_ids"]
    assert [delta["finish_reason"] for delta in deltas] == [None] * len(deltas[1:]) + [
        output["finish_reason"]
    ]
    return output, [delta["text"] for delta in deltas]


def test_split_characters_come_whole(llm):
    assert say(llm, "1")[1] == ["", "", "", "😀", "", "", "中", " big", "", " world", ""]


def test_an_unfinished_character_is_flushed_at_the_end(llm):
    assert say(llm, "1", max_tokens=5)[0]["text"] == "😀\ufffd"


def test_a_continuation_keeps_its_leading_space(llm):
    assert say(llm, "中")[0]["text"] == " big world"
    assert say(llm, ids("ab", "<note>"))[0]["text"] == " world"


def test_special_tokens_show_on_request_but_never_the_closing_one(llm):
    assert say(llm, "中", skip_special_tokens=False)[0]["text"] == " big<note> world"


@pytest.mark.parametrize(
    ("fields", "deltas", "reason"),
    [
        ({"stop": "bcde"}, ["a", "", ""], "stop"),
        ({"stop": "bcde", "max_tokens": 2}, ["a", "bcd"], "length"),
        ({"stop": "bcde", "max_tokens": 3}, ["a", "", ""], "stop"),
        ({"stop": ["d", "c"]}, ["ab", ""], "stop"),
        ({"stop": "bcdx"}, ["a", "", "bcdef", "gh", ""], "stop"),
        ({"stop": "ghi"}, ["ab", "cd", "ef", "", "gh"], "stop"),
        ({"stop": [">", ">a"], "max_tokens": 2}, ["ab", "cd"], "length"),
        ({"stop": ["b", "d", "f"], "min_tokens": 2}, ["ab", "cd", "e"], "stop"),
    ],
)
def test_stop_strings(llm, fields, deltas, reason):
    output, texts = say(llm, ">", **fields)
    assert (texts, output["finish_reason"]) == (deltas, reason)
    assert output["token_ids"] == ids("ab", "cd", "ef", "gh", "</s>")[: len(deltas)]


@pytest.mark.parametrize(
    ("fields", "text", "count"),
    [
        ({"stop": "<note>"}, " big", 2),
        ({"stop": "g<note> w"}, " bi", 3),
        ({"stop": "<note>!"}, " big world", 4),
        ({"stop": "<note>", "min_tokens": 2}, " big world", 4),
        ({"stop": "<note>", "skip_special_tokens": False}, " big", 2),
        ({"stop": "<note>", "include_stop_str_in_output": True}, " big<note>", 2),
        ({"stop": ["wo", "ld"], "include_stop_str_in_output": True}, " big wo", 3),
        ({"stop_token_ids": ids("▁world"), "include_stop_str_in_output": True}, " big world", 3),
    ],
)
def test_a_stop_string_may_hold_a_special_token_and_stay_in_the_text(llm, fields, text, count):
    output, _ = say(llm, "中", **fields)
    assert (output["text"], len(output["token_ids"]), output["finish_reason"]) == (text, count, "stop")


def test_an_id_that_the_tokenizer_lacks_adds_no_text(llm):
    output, _ = say(llm, "2")
    assert (output["token_ids"][0], output["text"]) == (PADDING, "3")
    assert say(llm, [PADDING])[0]["text"] == "3"


@pytest.mark.parametrize(
    ("prompt", "word", "end"),
    [("ef", "gh", "</s>"), ("▁again", "!", "<config_end>"), ("<config_end>", "?", "<generation_end>")],
)
def test_each_files_eos_stops_unless_ignored_or_barred(llm, prompt, word, end):
    output, _ = say(llm, ids(prompt), skip_special_tokens=False)
    assert (output["token_ids"], output["text"], output["finish_reason"]) == (ids(word, end), word, "stop")
    assert say(llm, ids(prompt), min_tokens=1)[0]["token_ids"] == ids(word, end)
    assert say(llm, ids(prompt), min_tokens=2, max_tokens=2)[0]["token_ids"] == ids(word, ".")
    output, _ = say(llm, ids(prompt), ignore_eos=True, max_tokens=3)
    assert (output["token_ids"][:2], output["finish_reason"]) == (ids(word, end), "length")


def test_ignore_eos_obeys_stop_token_ids(llm):
    output, _ = say(llm, ">", ignore_eos=True, stop_token_ids=ids("?"))
    assert (output["text"], output["finish_reason"]) == ("abcdefgh again!", "stop")
    assert say(llm, ">", stop_token_ids=ids("ab"), min_tokens=1, max_tokens=1)[0]["text"] == "."


def test_text_gets_one_bos_and_ids_are_left_alone(llm):
    outputs = run(llm, ["x", "<s>x", ids("x"), ids("<s>", "<s>", "x")], greedy(1))
    expected = [ids("<s>", "x"), ids("<s>", "x"), ids("x"), ids("<s>", "<s>", "x")]
    assert [output["prompt_token_ids"] for output in outputs] == expected


def test_chat_is_the_template_with_one_bos(llm):
    expected = llm.tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert expected.count(ID["<s>"]) == 1
    parts = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    outputs = llm.chat(HELLO, use_tqdm=False)["outputs"] + llm.chat([HELLO, parts], use_tqdm=False)["outputs"]
    outputs += [output for _, output in llm.generate_iter([HELLO])]
    assert [(o["prompt_token_ids"], o["text"]) for o in outputs] == [(expected, "abcdefgh")] * 4
    (output,) = llm.chat(HELLO, use_tqdm=False, chat_template_kwargs={"opening": "2"})["outputs"]
    assert output["text"] == "3"


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ([], "non-empty list"),
        ([{"content": "hi"}], "'role'"),
        ([{"role": "user"}], "content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "part"),
        ([{"role": "user", "content": "\ud800"}], "surrogate"),
    ],
)
def test_a_bad_conversation_is_named_or_skipped(llm, bad, cause):
    with pytest.raises(ValueError, match=f"prompt 1: .*{cause}"):
        llm.chat([HELLO, bad])
    outputs = llm.chat([HELLO, bad], use_tqdm=False, skip_invalid=True)["outputs"]
    assert [output["finish_reason"] for output in outputs] == ["stop", "error"]


def test_input_for_the_wrong_method_is_explained(llm):
    with pytest.raises(ValueError, match=r"chat\(\)"):
        llm.generate(HELLO)
    with pytest.raises(ValueError, match="list of messages"):
        llm.chat("hi")
    with pytest.raises(ValueError, match="chat_template_kwargs"):
        llm.chat(HELLO, chat_template_kwargs="opening")
    with pytest.raises(ValueError, match=r"prompt 1: .*surrogate"):
        llm.generate(["x", "\ud800"])


def test_no_chat_template_is_a_clear_error(folder, tmp_path):
    path = shutil.copytree(folder, tmp_path / "plain") / "tokenizer_config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "chat_template": None}))
    with engine(path.parent) as llm, pytest.raises(ValueError, match="no chat template"):
        llm.chat(HELLO)


def test_generation_config_supplies_the_defaults(llm):
    assert llm.default_sampling_params(top_p=0.9) == SamplingParams(temperature=0.25, top_k=1, top_p=0.9)
    # After "." the best token is only a little ahead, so the plain defaults would stray from it.
    assert run(llm, ["."], None)[0]["text"] == "." * 256


def test_float16_overflow_fails_that_request_alone(folder):
    with engine(folder, dtype="float16", max_num_batched_tokens=8) as llm:
        for _ in range(2):
            outputs = run(llm, ["4", [OVERFLOW] * 40, ">"], greedy(4, prompt_logprobs=0))
            assert [output["finish_reason"] for output in outputs] == ["error", "error", "length"]
            assert ids_of(outputs) == [[*ids("5"), OVERFLOW], [], ids("ab", "cd", "ef", "gh")]
            assert "bfloat16" in outputs[0]["error"]
            json.dumps(outputs, allow_nan=False)
        assert "bfloat16" in list(llm.stream("4", greedy()))[-1]["error"]


def test_scores_in_flight_stay_out_of_a_failed_request(folder):
    with engine(folder, dtype="float16", max_num_batched_tokens=8) as llm:
        outputs = llm.generate_iter([ids(">"), [OVERFLOW] * 40], greedy(1, prompt_logprobs=0))
        next(outputs)
        run(llm, [">"], greedy())  # steps on after the failure, before its output is made
        assert next(outputs)[1]["prompt_logprobs"] == [None]


def test_random_bytes_decode_as_the_tokenizer_decodes_them(smollm):
    tokenizer, rng = Tokenizer(Path(smollm)), random.Random(0)
    decode = tokenizer.transformers.backend_tokenizer.decode
    fragments = [[id_] for id_ in range(17, 49_152) if "\ufffd" in decode([id_])]
    words = [tokenizer.encode(text) for text in ("😀", "中文", " naïve", "\ufffd", " a .", "𠜎𠜱")]
    for _ in range(300):
        share = rng.choice([0, 0.5, 0.97])
        token_ids = [
            id_ for _ in range(50) for id_ in rng.choice(fragments if rng.random() < share else words)
        ]
        one_by_one, at_once = (tokenizer.detokenizer([], SamplingParams()) for _ in range(2))
        for id_ in token_ids:
            one_by_one.push(id_)
            assert decode(token_ids).startswith(one_by_one.text)
        at_once.push_all(token_ids)
        one_by_one.flush()
        at_once.flush()
        assert one_by_one.take()[0] == at_once.text == decode(token_ids)


def test_sentencepiece_decodes_as_the_tokenizer_does_and_loses_only_broken_bytes(folder):
    tokenizer, rng = Tokenizer(folder), random.Random(0)
    words = [[PADDING], *map(ids, ["▁", "▁big", "ab", "<note>", "😀", " ", "\ufffd"])]
    for skips in [True, False] * 100:
        token_ids = [id_ for word in rng.choices(words, k=4) for id_ in word]
        num_broken = rng.choice([0, 1, 99])
        detokenizer = tokenizer.detokenizer([], SamplingParams(skip_special_tokens=skips))
        detokenizer.push_all(token_ids + [ID["<0x80>"]] * num_broken + ids("中"))
        assert detokenizer.text == tokenizer.backend.decode(token_ids, skips) + "\ufffd" * num_broken + "中"
