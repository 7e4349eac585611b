"""What 8-bit storage costs: the same text and questions under two engines, compared pair by pair."""

import math
import re
import unicodedata
from statistics import fmean
from typing import Any, NamedTuple

from benchmarks.inputs.files import InputFile, field, text_field
from benchmarks.tables import Row
from nanovllm import LLM, SamplingParams
from nanovllm.options import checks
from nanovllm.text.tokenizer import Tokenizer

WINDOW = 1024  # a text is scored in pieces of so many tokens, each without the one before
TOP_K = 20
SMALLEST_REST = 1e-6  # fp32 log-probabilities cannot tell what is left of 1 more finely
# A number, a word of a script that has spaces, or any other single character.
_PIECE = re.compile(r"(?:(?<!\w)-)?\d+(?:[.,]\d+)*|[^\W_\u2e80-\U0010ffff]+|\S")


class Score(NamedTuple):
    """What a model made of one position of a text."""

    own: float  # the log-probability of the token that stands there
    top: dict[int, float]  # those of its TOP_K likeliest tokens, the best first


class Question(NamedTuple):
    id: str | None
    prompt_ids: list[int]
    expected: list[str]  # any of them is right


def read_windows(file: InputFile, tokenizer: Tokenizer, max_model_len: int) -> list[list[int]]:
    """The token ids of plain text, or of the "text" of each line of a JSONL file."""
    if file.path.suffix.lower() in (".jsonl", ".ndjson"):
        texts = list(file.records(lambda record: tokenizer.encode(text_field(record, "text"))).values())
    else:
        texts = [tokenizer.encode(file.text.strip())]
    size = min(WINDOW, max_model_len)
    windows = [ids[start : start + size] for ids in texts for start in range(0, len(ids) - 1, size)]
    if not windows:
        raise ValueError(f"{file.path} is too short to score: that takes two tokens")
    return windows


def first_tokens(windows: list[list[int]], count: int) -> list[list[int]]:
    kept = []
    for window in windows:
        if count > 1:
            kept.append(window[:count])
        count -= len(window)
    return kept


def score_text(llm: LLM, windows: list[list[int]]) -> list[Score]:
    return [
        Score(own, top)
        for output in _generate(llm, windows, SamplingParams(max_tokens=0, prompt_logprobs=TOP_K))
        for own, top in zip(output["prompt_logprobs"][1:], output["top_prompt_logprobs"][1:])
    ]


def compare_scores(baseline: list[Score], scores: list[Score]) -> Row:
    pairs = list(zip(baseline, scores, strict=True))
    return {
        "perplexity": math.exp(-fmean(score.own for score in scores)),
        "drift": math.sqrt(fmean((a.own - b.own) ** 2 for a, b in pairs)),
        "kl_lower_bound": fmean(kl_lower_bound(a.top, b.top) for a, b in pairs),
        "top1_agreement": fmean(next(iter(a.top)) == next(iter(b.top)) for a, b in pairs),
    }


def kl_lower_bound(p: dict[int, float], q: dict[int, float]) -> float:
    """KL(p || q) in nats, over the tokens that both list and one more outcome for all the others.

    Merging outcomes can only lower a KL divergence, so that of the whole vocabulary is at least this.
    """
    shared = sorted(p.keys() & q.keys())
    rest_p, rest_q = (max(1 - sum(math.exp(each[id_]) for id_ in shared), SMALLEST_REST) for each in (p, q))
    listed = sum(math.exp(p[id_]) * (p[id_] - q[id_]) for id_ in shared)
    return max(listed + rest_p * math.log(rest_p / rest_q), 0.0)


def read_questions(file: InputFile, tokenizer: Tokenizer, chat: bool, max_length: int) -> dict[int, Question]:
    """By line number. A prompt may have up to `max_length` tokens."""

    def parse(record: dict[str, Any]) -> Question:
        expected = field(record, "expected", "answer")
        answers = expected if isinstance(expected, list) else [expected]
        if not answers or not all(
            isinstance(each, str | int | float) and str(each).strip() for each in answers
        ):
            raise checks.refuse("'expected'", "text, a number or a list of them", expected)
        messages = record.get("messages")
        prompt = "" if messages else text_field(record, "prompt", "question")
        if messages or chat:
            conversation = messages or [{"role": "user", "content": prompt}]
            ids = tokenizer.encode_chat(conversation, {"enable_thinking": False})
        else:
            ids = tokenizer.encode(prompt)
        if len(ids) > max_length:
            raise ValueError(f"its {len(ids)} tokens leave no room for the answer: raise --max-model-len")
        id_ = record.get("id")
        return Question(None if id_ is None else str(id_), ids, [_as_text(each) for each in answers])

    return file.records(parse)


def answer_questions(llm: LLM, questions: dict[int, Question], max_tokens: int) -> list[str]:
    prompts = [question.prompt_ids for question in questions.values()]
    params = SamplingParams(temperature=0, max_tokens=max_tokens)
    return [output["text"] for output in _generate(llm, prompts, params)]


def is_right(answer: str, expected: list[str]) -> bool:
    """Whether it holds an expected answer as whole words, in any case: 4 is not in 42, -4 or 4.5."""
    return any(_spaced(each) in _spaced(answer) for each in expected)


def compare_answers(questions: dict[int, Question], baseline: list[str], answers: list[str]) -> Row:
    records: list[Row] = [
        {
            "line": line,
            "id": question.id,
            "expected": question.expected,
            "baseline_answer": before,
            "baseline_right": is_right(before, question.expected),
            "answer": after,
            "right": is_right(after, question.expected),
        }
        for (line, question), before, after in zip(questions.items(), baseline, answers, strict=True)
    ]
    return {
        "accuracy": fmean(record["right"] for record in records),
        "turned_right": sum(record["right"] > record["baseline_right"] for record in records),
        "turned_wrong": sum(record["right"] < record["baseline_right"] for record in records),
        "answers": records,
    }


def _as_text(value: str | float) -> str:
    """A spreadsheet or a data frame writes 4 as 4.0."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _spaced(text: str) -> str:
    return f" {' '.join(_PIECE.findall(unicodedata.normalize('NFKC', text).casefold()))} "


def _generate(llm: LLM, prompts: list[list[int]], params: SamplingParams) -> list[Any]:
    outputs = llm.generate(prompts, params, use_tqdm=False)["outputs"]
    for output in outputs:
        if "error" in output:
            raise ValueError(output["error"])
    return outputs
