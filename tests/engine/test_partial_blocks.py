"""Prompts that start from a copy of another prompt's block give what they would have given without it."""

import random

import pytest
import torch

from nanovllm.engine.caches import partial_blocks
from tests.engine.simulation import Simulation, limits_of, tokens
from tests.runtime.test_graphs import graphed
from tests.support import assert_matches, engine, greedy, ids_of, random_prompts, run, tiny_model

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
FLOOD = {"max_num_seqs": 96, "max_num_batched_tokens": 512, "num_kvcache_blocks": 400}


def table_rows():
    """An instruction of one block and 11 tokens, and rows that differ from their first token on."""
    (instruction,) = random_prompts(27)
    rows = random_prompts(*[1, 5, 6, 7] * 40, seed=1)
    return [[*instruction, 3 + i, *row] for i, row in enumerate(reversed(rows))]


def num_copies(outputs):
    return [output["num_cached_tokens"] for output in outputs].count(27)


@pytest.mark.parametrize(("shared", "reused"), [(300, 300), (291, 288), (9, 9)])
def test_a_flood_reuses_an_instruction_to_its_end_if_that_is_worth_a_copy(shared, reused):
    rng = random.Random(0)
    instruction = tokens(rng, shared)
    simulation = Simulation(limits_of(256, 4096, 1024, 16, 4096))
    requests = simulation.complete([instruction + tokens(rng, 40) for _ in range(500)])
    assert {request.num_cached_tokens for request in requests[220:]} == {reused}
    counters = simulation.counters
    assert counters.cached_prompt_tokens == sum(request.num_cached_tokens for request in requests)
    assert counters.computed_tokens + counters.cached_prompt_tokens == 500 * (shared + 40)


def test_prompts_that_come_one_by_one_copy_nothing():
    rng = random.Random(0)
    instruction = tokens(rng, 300)
    simulation = Simulation(limits_of(1, 4096, 1024, 16, 4096))
    requests = simulation.complete([instruction + tokens(rng, 40) for _ in range(50)])
    assert {request.num_cached_tokens for request in requests[1:]} == {288}


@pytest.fixture
def small_floods(monkeypatch):
    monkeypatch.setattr(partial_blocks, "MIN_ADMITTED", 8)


@pytest.mark.parametrize("device", ["cpu-tiled", DEVICES[1]])
def test_the_results_are_those_of_transformers(qwen3, device, small_floods):
    with graphed(qwen3.folder, device, **FLOOD) as llm:
        outputs = run(llm, table_rows(), greedy(3))
    assert num_copies(outputs) > 30
    assert_matches(qwen3.oracle, outputs)


def test_nan_in_one_prompt_is_not_copied_to_the_others(tmp_path):
    model = tiny_model(tmp_path, "Qwen3")
    model.oracle.model.embed_tokens.weight[2] = torch.nan
    model.oracle.save_pretrained(tmp_path)
    (header,) = random_prompts(9)
    prompts = [header + row for row in random_prompts(*[7] * 200, seed=1)]
    prompts[31][12] = 2  # the last prompt of the first step
    with engine(tmp_path, **FLOOD) as llm:
        outputs = run(llm, prompts, greedy(1))
    assert [i for i, output in enumerate(outputs) if "error" in output] == [31]
    assert outputs[-1]["num_cached_tokens"] >= 9


def test_every_rank_copies_its_own_heads(qwen3, small_floods):
    with engine(qwen3.folder, tensor_parallel_size=2, **FLOOD) as llm:
        outputs = run(llm, table_rows(), greedy(2))
    assert num_copies(outputs) > 30
    assert_matches(qwen3.oracle, outputs)


@pytest.mark.parametrize("device", DEVICES)
def test_scales_and_the_ids_for_penalties_are_copied_too(qwen3, device, small_floods):
    options, params = {"kv_cache_quant": "int8", "batch_invariant": True}, greedy(3, repetition_penalty=3)
    with engine(qwen3.folder, device=device, **options, **FLOOD) as llm:
        copied = [output for output in run(llm, table_rows(), params) if num_copies([output])][:8]
        llm.reset_prefix_cache()
        plain = run(llm, [output["prompt_token_ids"] for output in copied], params)
    assert (num_copies(copied), num_copies(plain)) == (8, 0)
    assert ids_of(copied) == ids_of(plain)
    assert [output["logprobs"] for output in copied] == [output["logprobs"] for output in plain]


def test_requests_with_different_salts_share_nothing(qwen3, small_floods):
    rows = table_rows()
    params = [greedy(1, cache_salt=str(i % 40)) for i in range(len(rows))]
    with engine(qwen3.folder, cache_aware=False, **FLOOD) as llm:
        cached = [output["num_cached_tokens"] for output in run(llm, rows, params)]
    assert set(cached[:40]) == {0} and min(cached[40:]) >= 16
