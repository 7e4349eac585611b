"""The figures of quality, against transformers' whole distributions and against cases worked by hand."""

import math
from pathlib import Path

import pytest
import torch

from bench_kv_quant import PASSAGE
from benchmarks import quality
from benchmarks.inputs.files import InputFile
from nanovllm.text.tokenizer import Tokenizer
from tests import support


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return Tokenizer(Path(smollm))


def saved(path, text):
    path.write_text(text, encoding="utf-8")
    return InputFile.read(path)


@pytest.mark.parametrize("top_k", [20, support.VOCAB])
def test_the_comparison_of_two_models_is_that_of_their_distributions(qwen3, llama, monkeypatch, top_k):
    monkeypatch.setattr(quality, "TOP_K", top_k)
    windows, scores, full = support.random_prompts(40, 9), [], []
    for model in qwen3, llama:
        with support.engine(model.folder) as llm:
            scores.append(quality.score_text(llm, windows))
        full.append(torch.cat([support.oracle_logprobs(model.oracle, ids)[:-1] for ids in windows]))
    p, q = full
    own = range(len(p)), [id_ for ids in windows for id_ in ids[1:]]
    kl = (p.exp() * (p - q)).sum(-1).mean().item()

    row = quality.compare_scores(*scores)
    assert row["perplexity"] == pytest.approx(math.exp(-q[own].mean()), rel=1e-3)
    assert row["drift"] == pytest.approx((p[own] - q[own]).square().mean().sqrt().item(), rel=1e-3)
    assert row["top1_agreement"] == pytest.approx((p.argmax(-1) == q.argmax(-1)).float().mean().item())
    assert 0 < row["kl_lower_bound"] < kl * 1.001
    assert (row["kl_lower_bound"] == pytest.approx(kl, rel=1e-3)) == (top_k == support.VOCAB)


def test_tokens_that_only_one_list_has_join_the_rest():
    p, q = {1: math.log(0.5), 2: math.log(0.3)}, {3: math.log(0.6), 1: math.log(0.25)}
    assert quality.kl_lower_bound(p, q) == pytest.approx(
        0.5 * math.log(0.5 / 0.25) + 0.5 * math.log(0.5 / 0.75)
    )


@pytest.mark.parametrize(
    ("expected", "right", "wrong"),
    [
        ("4", ["2+2=4.", "**4**", "8-4", "是4"], ["42", "-4", "4.5", "0.4", ""]),
        ("New York", ["It's NEW\nyork!"], ["New Yorker", "York"]),
        ("北京", ["首都是北京。"], ["南京"]),
        ("café", ["a cafe\u0301"], ["cafés"]),
        ("C++", ["in c++."], ["in C."]),
    ],
)
def test_an_answer_is_right_if_it_holds_the_expected_words(expected, right, wrong):
    assert [answer for answer in right + wrong if quality.is_right(answer, ["zebra", expected])] == right


def test_answers_are_paired():
    questions = {line: quality.Question(None, [], ["yes"]) for line in (1, 2, 4, 5, 6)}
    row = quality.compare_answers(
        questions, ["yes", "yes", "yes", "no", "no"], ["yes", "no", "no", "yes", "no"]
    )
    assert (row["accuracy"], row["turned_right"], row["turned_wrong"]) == (0.4, 1, 2)
    assert row["answers"][2] == {
        "line": 4, "id": None, "expected": ["yes"],
        "baseline_answer": "yes", "baseline_right": True, "answer": "no", "right": False,
    }  # fmt: skip


def test_a_text_is_cut_into_windows(tokenizer, tmp_path):
    ids = tokenizer.encode(PASSAGE.read_text(encoding="utf-8").strip())
    assert len(ids) >= 1100
    windows = quality.read_windows(InputFile.read(PASSAGE), tokenizer, 8192)
    assert windows == [ids[:1024], ids[1024:]]
    assert quality.first_tokens(windows, 1030) == [ids[:1024], ids[1024:1030]]
    assert quality.first_tokens(windows, 1025) == [ids[:1024]]  # a lone token has nothing to score
    lines = saved(tmp_path / "t.jsonl", '{"text": "one two"}\n{"text": "three four"}')
    assert quality.read_windows(lines, tokenizer, 8192) == tokenizer.encode_batch(["one two", "three four"])
    with pytest.raises(ValueError, match="too short"):
        quality.read_windows(saved(tmp_path / "t.txt", "a"), tokenizer, 8192)


def test_questions_are_read(tokenizer, tmp_path):
    file = saved(
        tmp_path / "q.jsonl",
        '{"id": 7, "question": "Hi", "answer": 0}\n\n'
        '{"messages": [{"role": "user", "content": "Hi"}], "expected": [4.0, "four"]}',
    )
    chat = tokenizer.encode_chat([{"role": "user", "content": "Hi"}], {})
    assert quality.read_questions(file, tokenizer, True, 99) == {
        1: ("7", chat, ["0"]),
        3: (None, chat, ["4", "four"]),
    }
    assert quality.read_questions(file, tokenizer, False, 99)[1].prompt_ids == tokenizer.encode("Hi")
    with pytest.raises(ValueError, match=r"line 3: .* leave no room"):
        quality.read_questions(file, tokenizer, False, 5)
    for expected in "[]", '" "', "{}", "[null]", "null":
        file = saved(tmp_path / "q.jsonl", f'{{"prompt": "Hi", "expected": {expected}}}')
        with pytest.raises(ValueError, match=r"line 1: .*'expected'"):
            quality.read_questions(file, tokenizer, True, 99)
