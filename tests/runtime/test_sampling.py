"""Sampling through the whole engine, against softmax and transformers' logits processors."""

import math
import random
from collections import Counter
from dataclasses import fields

import numpy as np
import pytest
import torch

from nanovllm import SamplingParams
from tests.support import VOCAB, engine, greedy, ids_of, oracle_logprobs, random_prompts, run


@pytest.fixture
def llm(qwen3):
    with engine(qwen3.folder) as llm:
        yield llm


def sampled(max_tokens=12, **values):
    return greedy(max_tokens, **{"temperature": 1, "seed": 0, "logprobs": None, **values})


def test_extreme_values_are_greedy_beside_sampled_rows(llm):
    extremes = [{"temperature": t} for t in (0, 1e-300, 1e-5, 1e-4)]
    extremes += [{"top_p": 0}, {"top_p": 1e-9}, {"top_p": 1e-300}, {"top_k": 1}, {"min_p": 1.0}]
    extremes += [{"top_k": 1, "temperature": 1e300}, {"temperature": 0, "top_p": 0.5, "min_p": 0.5}]
    params = [
        greedy(12),
        sampled(),
        sampled(top_k=10**7),
        sampled(top_k=-1),
        *(sampled(**e) for e in extremes),
    ]
    best, free, huge_k, no_k, *others = ids_of(run(llm, random_prompts(9) * len(params), params))
    assert others == [best] * len(extremes)
    assert free == huge_k == no_k != best


@pytest.mark.parametrize(
    "values",
    [
        {"temperature": 1.0},
        {"temperature": 0.5},
        {"temperature": 2.0, "top_k": 5},
        {"temperature": 0.7, "top_p": 0.5},
        {"temperature": 0.7, "min_p": 0.2},
        {"temperature": 1.3, "top_k": 30, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 2.0},
    ],
    ids=str,
)
def test_samples_follow_transformers_distribution(llm, qwen3, values):
    import transformers

    (prompt,), params = random_prompts(3), sampled(1, n=3000, **values)
    scores = qwen3.oracle(torch.tensor([prompt])).logits[:, -1]
    for processor in (
        transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty),
        transformers.TemperatureLogitsWarper(params.temperature),
        transformers.TopKLogitsWarper(params.top_k or VOCAB),
        transformers.TopPLogitsWarper(params.top_p),
        transformers.MinPLogitsWarper(params.min_p),
    ):
        scores = processor(torch.tensor([prompt]), scores)
    expected = scores[0].softmax(-1) * params.n
    seen = torch.tensor(ids_of(run(llm, prompt, params)))[:, 0].bincount(minlength=VOCAB)
    common = expected >= 10
    assert not seen[expected == 0].any() and seen[common].all()
    cells = [*zip(seen[common], expected[common]), (seen[~common].sum(), expected[~common].sum())]
    chi_square = sum((count - mean) ** 2 / mean for count, mean in cells if mean > 0)
    assert chi_square < len(cells) + 4 * math.sqrt(2 * len(cells))


def test_processed_logprobs_are_of_the_distribution_that_was_sampled(qwen3):
    import transformers

    values = {"temperature": 0.7, "top_k": 9, "top_p": 0.9, "repetition_penalty": 1.5}
    processors = transformers.LogitsProcessorList([
        transformers.SequenceBiasLogitsProcessor([[[7], 3.0]]),
        transformers.RepetitionPenaltyLogitsProcessor(1.5),
        transformers.TemperatureLogitsWarper(0.7),
        transformers.TopKLogitsWarper(9),
        transformers.TopPLogitsWarper(0.9),
    ])  # fmt: skip
    (prompt,), params = (
        random_prompts(6),
        sampled(logprobs=12, prompt_logprobs=0, logit_bias={7: 3}, **values),
    )
    with engine(qwen3.folder, logprobs_mode="processed_logprobs") as llm:
        (output,) = run(llm, prompt, params)
    for i, token in enumerate(output["token_ids"]):
        ids = torch.tensor([prompt + output["token_ids"][:i]])
        expected = processors(ids, qwen3.oracle(ids).logits[:, -1])[0].log_softmax(-1).tolist()
        assert output["logprobs"][i] == pytest.approx(expected[token], abs=2e-3)
        possible = {id_: value for id_, value in enumerate(expected) if value > -math.inf}
        assert output["top_logprobs"][i] == pytest.approx(possible, abs=2e-3)
    raw = oracle_logprobs(qwen3.oracle, prompt)[range(5), prompt[1:]]
    assert output["prompt_logprobs"][1:] == pytest.approx(raw.tolist(), abs=2e-3)


@pytest.mark.parametrize("options", [{}, {"num_kvcache_blocks": 8, "max_num_batched_tokens": 7}], ids=str)
def test_penalties_match_their_definitions(qwen3, options):
    from transformers import RepetitionPenaltyLogitsProcessor

    names = "repetition_penalty", "presence_penalty", "frequency_penalty"
    cases = [(1.8, 0, 0), (0.6, 0, 0), (1, 1.5, 0), (1, -1, 0), (1, 0, -0.3), (1.3, -2, 0.4), (1, 0, 0)]
    params = [greedy(40, **dict(zip(names, case))) for case in cases]
    with engine(qwen3.folder, **options) as llm:
        outputs = run(llm, random_prompts(20) * len(cases), params)
        assert bool(llm.stats()["preemptions"]) == bool(options)
    for output, (repetition, presence, frequency) in zip(outputs, cases):
        ids = torch.tensor([output["prompt_token_ids"] + output["token_ids"]])
        logits = qwen3.oracle(ids).logits
        for end in range(20, 60):
            scores = RepetitionPenaltyLogitsProcessor(float(repetition))(ids[:, :end], logits[:, end - 1])[0]
            counts = ids[0, 20:end].bincount(minlength=VOCAB)
            scores = scores - presence * (counts > 0) - frequency * counts
            assert scores[ids[0, end]] >= scores.max() - 1e-4
        own = oracle_logprobs(qwen3.oracle, ids[0].tolist())[range(19, 59), output["token_ids"]]
        assert output["logprobs"] == pytest.approx(own.tolist(), abs=2e-3)


def test_a_seed_gives_the_same_ids_alone_batched_chunked_and_preempted(llm, qwen3):
    prompts = random_prompts(*[20] * 6)
    alone = [ids_of(run(llm, prompt, sampled(40)))[0] for prompt in prompts]
    assert ids_of(run(llm, prompts, sampled(40, logprobs=1))) == alone
    for options in {"max_num_batched_tokens": 7}, {"num_kvcache_blocks": 8, "seed": 5}:
        with engine(qwen3.folder, **options) as other:
            assert ids_of(run(other, prompts, sampled(40))) == alone
            assert bool(other.stats()["preemptions"]) == ("seed" in options)


def test_samples_and_seeds_differ_and_repeat(llm):
    params = [sampled(n=4, seed=seed) for seed in (0, 1, -1, 2**64, 10**5000)]
    first, second = (ids_of(run(llm, [[5, 6]] * 5, params)) for _ in range(2))
    assert first == second and len(set(map(tuple, first))) == 20


def test_the_noise_changes_with_the_position(llm):
    (ids,) = ids_of(run(llm, [5], sampled(100, temperature=1000)))
    assert max(Counter(ids).values()) < 6


def test_the_engines_seed_makes_unseeded_requests_repeatable(qwen3):
    def four_samples(seed):
        with engine(qwen3.folder, seed=seed) as llm:
            return [tuple(ids) for _ in range(2) for ids in ids_of(run(llm, [[5]] * 2, sampled(seed=None)))]

    assert four_samples(0) == four_samples(0)
    assert len({ids for seed in (0, 1, None, None) for ids in four_samples(seed)}) == 16


BAD_VALUES = {
    "temperature": [-1, math.nan, math.inf, "1", None, True, 10**400],
    "top_p": [-0.1, 1.5], "top_k": [0.5, -2], "min_p": [-0.1, 1.1], "n": [0, 1.0], "seed": [0.5],
    "max_tokens": [-1, 1.5, 0], "min_tokens": [-1, 257], "stop": ["", ["a", ""], [1], 5],
    "stop_token_ids": [[-1], 3, ["a"]], "ignore_eos": ["no"], "include_stop_str_in_output": [1],
    "presence_penalty": [math.nan],
    "frequency_penalty": [-math.inf], "repetition_penalty": [0, -1], "logprobs": [-1, True],
    "prompt_logprobs": [-1], "skip_special_tokens": [None], "truncate_prompt_tokens": [0, -2],
    "cache_salt": ["", 5],
    "structured_outputs": ["{}", {}, {"regex": "a", "choice": ["a"]}, {"schema": {}}, {"json": "{"},
                           {"json": [1]}, {"json": {"const": math.nan}}, {"choice": []}, {"choice": "ab"},
                           {"regex": 5}, {"grammar": "\ud800"}, {"json_object": False}],
    "logit_bias": [[1], {-1: 1}, {"a": 1}, {1: math.nan}, {1: "1"}, dict.fromkeys(range(1025), 1)],
    "allowed_token_ids": [[], [-1], 3], "bad_words": ["a", [""], [1]], "thinking_token_budget": [-1, 0.5],
}  # fmt: skip


@pytest.mark.parametrize("name", [field.name for field in fields(SamplingParams)])
def test_a_bad_value_is_named_even_if_set_later(llm, name):
    for value in BAD_VALUES[name]:
        with pytest.raises(ValueError, match=name):
            SamplingParams(**{name: value})
        setattr(params := SamplingParams(), name, value)
        with pytest.raises(ValueError, match=name):
            run(llm, [5], params)


def test_stop_ids_must_be_in_the_vocabulary_and_leave_something_to_say(llm):
    with pytest.raises(ValueError, match="stop_token_ids"):
        run(llm, [5], greedy(stop_token_ids=[VOCAB]))
    with pytest.raises(ValueError, match="min_tokens"):
        run(llm, [5], greedy(stop_token_ids=range(VOCAB), min_tokens=1))
    assert ids_of(run(llm, [5], sampled(3, stop_token_ids=range(1, VOCAB), min_tokens=3))) == [[0, 0, 0]]


@pytest.mark.filterwarnings("error")
def test_odd_values_are_refused_by_name_or_run_cleanly(qwen3):
    odd = [None, True, 0, 1, -1, 3, 0.5, 1e-320, 1e-30, 1e30, -1e30, 1.7e308, 2**31, 2**63, 10**5000]
    odd += [math.nan, math.inf, np.float32(0.5), np.int8(2), "", "1", b"1", [], [3], [10**5000], {}, 1j]
    rng, names, num_run = random.Random(0), list(BAD_VALUES), 0
    with engine(qwen3.folder, max_model_len=8) as llm:
        for _ in range(3000):
            values = {name: rng.choice(odd) for name in rng.sample(names, rng.randint(1, 3))}
            try:
                outputs = run(llm, [5, 6, 7, 5, 6], SamplingParams(**values))
            except ValueError as error:
                assert any(name in str(error) for name in values), error
                continue
            num_run += 1
            for output in outputs:
                assert output["finish_reason"] in ("stop", "length"), values
                assert all(0 <= id_ < VOCAB for id_ in output["token_ids"])
    assert num_run > 200
