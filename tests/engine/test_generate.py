"""Greedy output against transformers, through the prefix cache, chunking, preemption and length limits."""

import random

import pytest
import torch

from tests.support import assert_matches, engine, greedy, ids_of, oracle_logprobs, random_prompts, run

SETTINGS = {
    "roomy": {},
    "no cache": {"enable_prefix_caching": False},
    "arrival order": {"cache_aware": False},
    "one token a step": {"max_num_batched_tokens": 1},
    "seven tokens a step": {"max_num_batched_tokens": 7},
    "preempted": {"num_kvcache_blocks": 8},
    "blocks of three": {"kvcache_block_size": 3, "num_kvcache_blocks": 40},
}


def assert_prompt_scores(oracle, output):
    ids = output["prompt_token_ids"]
    expected = oracle_logprobs(oracle, ids)[range(len(ids) - 1), ids[1:]].tolist()
    assert output["prompt_logprobs"][0] is None
    assert output["prompt_logprobs"][1:] == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("family", ["qwen3", "llama"])
def test_greedy_matches_transformers_cold_and_warm(request, family, setting):
    model = request.getfixturevalue(family)
    stem, *tails = random_prompts(35, 1, 13, 30)
    prompts = random_prompts(1, 16, 47, seed=1) + [stem + tail for tail in tails]
    with engine(model.folder, **SETTINGS[setting]) as llm:
        for _ in range(2):
            assert_matches(model.oracle, run(llm, prompts, greedy(20)))


@pytest.mark.parametrize("length", [15, 16, 17, 32, 33])
def test_a_repeated_prompt_reuses_full_blocks_but_computes_its_last_token(qwen3, length):
    with engine(qwen3.folder) as llm:
        outputs = [run(llm, random_prompts(length), greedy())[0] for _ in range(2)]
    assert_matches(qwen3.oracle, outputs)
    assert [output["num_cached_tokens"] for output in outputs] == [0, (length - 1) // 16 * 16]


def test_recycled_blocks_and_a_reset_cache_give_no_hits(qwen3):
    prompt, *others = random_prompts(40, 60, 60, 60)
    with engine(qwen3.folder, num_kvcache_blocks=8) as llm:
        outputs = run(llm, prompt, greedy())
        run(llm, others, greedy())
        outputs += run(llm, prompt, greedy())
        llm.reset_prefix_cache()
        outputs += run(llm, prompt, greedy()) + run(llm, prompt, greedy())
    assert_matches(qwen3.oracle, outputs)
    assert [output["num_cached_tokens"] for output in outputs] == [0, 0, 0, 32]


def test_a_shared_second_block_is_no_hit(qwen3):
    a, b, rest = random_prompts(16, 16, 20)
    with engine(qwen3.folder) as llm:
        outputs = run(llm, a + rest, greedy()) + run(llm, b + rest, greedy())
    assert_matches(qwen3.oracle, outputs)
    assert outputs[1]["num_cached_tokens"] == 0


def test_a_prefix_is_computed_once_within_a_step_and_generated_blocks_are_cached(qwen3):
    with engine(qwen3.folder) as llm:
        outputs = run(llm, random_prompts(33), greedy(20, n=3))
        stats = llm.stats()
        outputs += run(llm, outputs[0]["prompt_token_ids"] + outputs[0]["token_ids"], greedy())
    assert_matches(qwen3.oracle, outputs)
    assert [output["num_cached_tokens"] for output in outputs] == [0, 32, 32, 48]
    assert (stats["prompt_tokens"], stats["cached_prompt_tokens"]) == (99, 64)
    assert stats["computed_tokens"] == 99 - 64 + 3 * 19


@pytest.mark.parametrize("setting", ["roomy", "seven tokens a step", "preempted"])
def test_prompt_logprobs_are_whole_even_when_cached(qwen3, setting):
    with engine(qwen3.folder, **SETTINGS[setting]) as llm:
        for _ in range(2):
            for output in run(llm, random_prompts(33, 1, 2, 20, 70), greedy(30, prompt_logprobs=0)):
                assert_prompt_scores(qwen3.oracle, output)


def test_alternatives_are_each_requests_own_best(qwen3):
    counts = [0, 3, 10**6]
    params = [greedy(3, logprobs=k, prompt_logprobs=k, temperature=0.5, top_k=4) for k in counts]
    with engine(qwen3.folder) as llm:
        *outputs, plain = run(llm, random_prompts(5, 6, 7, 8), [*params, greedy(logprobs=None)])
    assert plain.keys() == {"text", "token_ids", "prompt_token_ids", "finish_reason", "num_cached_tokens"}
    for output, count in zip(outputs, counts):
        ids = output["prompt_token_ids"] + output["token_ids"]
        expected = oracle_logprobs(qwen3.oracle, ids)[:-1]
        first, *tops = output["top_prompt_logprobs"] + output["top_logprobs"]
        assert first is None
        own = output["prompt_logprobs"][1:] + output["logprobs"]
        assert own == pytest.approx(expected[range(len(ids) - 1), ids[1:]].tolist(), abs=2e-3)
        for top, row in zip(tops, expected, strict=True):
            best = row.argsort(descending=True)[:count]
            assert top == pytest.approx(dict(zip(best.tolist(), row[best].tolist())), abs=2e-3)


def test_a_pool_of_four_blocks_sets_the_context_length(qwen3):
    with engine(qwen3.folder, num_kvcache_blocks=4) as llm:
        with pytest.raises(ValueError, match=r"prompt 1: .*100 tokens.*64"):
            run(llm, random_prompts(20, 100), greedy())
        (output,) = run(llm, random_prompts(20), greedy(None))
    assert_matches(qwen3.oracle, [output])
    assert (len(output["token_ids"]), output["finish_reason"]) == (44, "length")
    with (
        pytest.raises(ValueError, match="max_model_len=65"),
        engine(qwen3.folder, num_kvcache_blocks=4, max_model_len=65),
    ):
        pass


@pytest.mark.parametrize("budget", [None, 1, 7])
def test_preemption_changes_nothing(qwen3, budget):
    with engine(qwen3.folder, num_kvcache_blocks=8, max_num_batched_tokens=budget) as llm:
        outputs = run(llm, random_prompts(*[20] * 8), greedy(40))
        assert llm.stats()["preemptions"] > 0 or budget == 1  # which runs one request at a time
    assert_matches(qwen3.oracle, outputs)
    assert {(len(output["token_ids"]), output["num_cached_tokens"]) for output in outputs} == {(40, 0)}


def test_the_context_length_bounds_output_and_prompts(qwen3):
    with engine(qwen3.folder, max_model_len=64, num_kvcache_blocks=4) as llm:
        outputs = run(llm, random_prompts(60, 63), greedy(100))
        assert [(len(o["token_ids"]), o["finish_reason"]) for o in outputs] == [(4, "length"), (1, "length")]
        for length, params in (64, greedy()), (65, greedy()), (65, greedy(0, prompt_logprobs=0)):
            with pytest.raises(ValueError, match="max_model_len=64"):
                run(llm, random_prompts(length), params)
        (scored,) = run(llm, random_prompts(64), greedy(0, prompt_logprobs=0))
        (cut,) = run(llm, random_prompts(100), greedy(truncate_prompt_tokens=10))
    assert_matches(qwen3.oracle, [*outputs, cut])
    assert_prompt_scores(qwen3.oracle, scored)
    assert (scored["token_ids"], scored["finish_reason"]) == ([], "length")
    assert cut["prompt_token_ids"] == random_prompts(100)[0][-10:]


def test_cache_aware_order_computes_less_and_says_the_same(qwen3):
    stems, tails = random_prompts(*[96] * 6), random_prompts(*[5] * 24, seed=1)
    prompts = [stem + tail for stem, tail in zip(stems * 4, tails)]
    outputs, computed = {}, {}
    for cache_aware in True, False:
        with engine(qwen3.folder, num_kvcache_blocks=16, cache_aware=cache_aware) as llm:
            outputs[cache_aware] = run(llm, prompts, greedy(3))
            computed[cache_aware] = llm.stats()["computed_tokens"]
    assert [output["prompt_token_ids"] for output in outputs[True]] == prompts
    assert ids_of(outputs[True]) == ids_of(outputs[False])
    assert computed == {True: 6 * 96 + 24 * 7, False: 24 * (96 + 7)}


@pytest.mark.parametrize("seed", range(2))
def test_random_calls_among_abandoned_streams_match_transformers(qwen3, seed):
    rng = random.Random(seed)
    stems = random_prompts(30, 30, seed=seed)
    options = {"kvcache_block_size": 4, "num_kvcache_blocks": 20, "max_num_batched_tokens": (5, 64)[seed]}

    def prompts():
        return [rng.choice(stems)[: rng.randint(1, 30)] for _ in range(rng.randint(1, 5))]

    with engine(qwen3.folder, **options) as llm:
        for _ in range(6):
            stream = llm.stream(prompts(), greedy(40))
            next(stream)
            stop_ids = rng.sample(range(300), 30)
            outputs = run(llm, prompts(), greedy(25, stop_token_ids=stop_ids))
            stream.close()
            assert_matches(qwen3.oracle, outputs)
            for output in outputs:
                stops = torch.isin(torch.tensor(output["token_ids"]), torch.tensor(stop_ids)).tolist()
                assert not any(stops[:-1]) and stops[-1] == (output["finish_reason"] == "stop")


@pytest.mark.parametrize(("max_tokens", "kept", "generated"), [(8, 56, 8), (None, 63, 1), (100, 32, 32)])
def test_a_prompt_is_cut_to_what_fits(llama, max_tokens, kept, generated):
    prompts = random_prompts(100, 20)
    with engine(llama.folder, max_model_len=64) as llm:
        long, short = run(llm, prompts, greedy(max_tokens, truncate_prompt_tokens=-1))
    assert [long["prompt_token_ids"], short["prompt_token_ids"]] == [prompts[0][-kept:], prompts[1]]
    assert len(long["token_ids"]) == generated
