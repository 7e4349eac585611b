"""Block hashes, eviction and the order of waiting requests."""

import random
from array import array
from itertools import pairwise

import pytest

from nanovllm.engine.caches.paged import BlockPool
from nanovllm.engine.request import Request, extend_block_hashes
from nanovllm.engine.waiting import MAX_OVERTAKES
from tests.engine.simulation import PARAMS, Simulation, limits_of, tokens


def keys_of(*ids):
    extend_block_hashes(keys := [], array("i", ids), 2)
    return keys


def test_a_key_covers_a_full_block_and_its_whole_prefix():
    assert [len(key) for key in keys_of(1, 2, 3, 4, 5)] == [16, 16]
    assert keys_of(1, 2, 3, 4)[0] == keys_of(1, 2, 9, 9)[0]
    assert keys_of(1, 2, 3, 4)[1] != keys_of(9, 9, 3, 4)[1]


def test_eviction_takes_empty_then_old_and_deep_then_wanted_blocks():
    wanted, old, new = keys_of(1, 1, 1, 1), keys_of(2, 2, 2, 2), keys_of(3, 3)
    pool, blocks = BlockPool(6, set(wanted)), []
    for keys in wanted, old, new:
        blocks.append(pool.allocate(len(keys)))
        pool.publish(keys, blocks[-1])
        pool.release(blocks[-1])
    assert pool.allocate(6)[1:] == blocks[1][::-1] + blocks[2] + blocks[0][::-1]
    assert not any(key in pool for key in wanted + old + new)


def distinct_tokens(prompts):
    """The nodes of the prompts' prefix tree: in sorted order, what each adds to the one before."""
    prompts = sorted(prompts)
    shared = (next((i for i, (x, y) in enumerate(zip(a, b)) if x != y), len(a)) for a, b in pairwise(prompts))
    return sum(map(len, prompts)) - sum(shared)


def prefixes_in_turn(rng):
    prefixes = [tokens(rng, 1500) for _ in range(24)]
    return [prefix + tokens(rng, rng.randint(32, 96)) for _ in range(8) for prefix in prefixes]


def tree(rng, *levels):
    prompts = [[]]
    for fan_out, length in levels:
        prompts = [p + tokens(rng, rng.randint(length, 2 * length)) for p in prompts for _ in range(fan_out)]
    return rng.sample(prompts, len(prompts))


@pytest.mark.parametrize("pool_tokens", [4096, 12_288])
@pytest.mark.parametrize("num_generated", [1, 32, 64])
@pytest.mark.parametrize(
    "make",
    [
        prefixes_in_turn,
        lambda rng: tree(rng, (4, 500), (5, 300), (6, 150)),
        lambda rng: tree(rng, *[(2, 150)] * 7),
    ],
    ids=["in turn", "three levels", "seven levels"],
)
def test_a_small_pool_computes_each_shared_prefix_once(make, num_generated, pool_tokens):
    prompts = make(random.Random(0))
    distinct, computed = distinct_tokens(prompts), {}
    assert distinct > 3 * pool_tokens
    for cache_aware in True, False:
        simulation = Simulation(limits_of(256, 2048, 4096, 16, pool_tokens // 16), cache_aware=cache_aware)
        simulation.complete(prompts, num_generated)
        computed[cache_aware] = simulation.counters.computed_tokens - len(prompts) * (num_generated - 1)
    assert distinct <= computed[True] <= 1.05 * distinct
    assert computed[False] > 1.4 * distinct


@pytest.mark.parametrize("system_length", [0, 32])
def test_cached_prefixes_go_first_and_the_rest_keep_their_order(system_length):
    rng = random.Random(0)
    system = tokens(rng, system_length)
    prompts = [system + tokens(rng, 40) for _ in range(6)]
    simulation = Simulation(limits_of(1, 128, 128, 16, 8))
    simulation.complete([prompts[4]])
    requests = simulation.complete(prompts)
    assert simulation.admitted[1:] == [requests[i] for i in (4, 0, 1, 2, 3, 5)]
    assert requests[4].num_cached_tokens == system_length + 32


def test_a_prefix_that_a_waiting_request_needs_outlives_newer_ones():
    rng = random.Random(0)
    prompt = tokens(rng, 33)
    simulation = Simulation(limits_of(1, 64, 64, 16, 8))
    simulation.complete([prompt])
    simulation.engine.add([Request(array("i", tokens(rng, 33)), PARAMS, 34) for _ in range(10)])
    late = simulation.complete([prompt] * (MAX_OVERTAKES + 1))  # too many to be let in front
    assert simulation.admitted[11] in late and simulation.admitted[11].num_cached_tokens == 32


@pytest.mark.parametrize("batch_size", [1, 3, 100])
def test_no_request_starves_while_cached_ones_keep_arriving(batch_size):
    rng = random.Random(0)
    popular = tokens(rng, 32)
    simulation = Simulation(limits_of(1, 64, 64, 16, 8))
    simulation.complete([[*popular, 0]])
    simulation.engine.add([lonely := Request(array("i", tokens(rng, 33)), PARAMS, 34)])
    for _ in range(3 * MAX_OVERTAKES):
        if len(simulation.scheduler.waiting) < 200:
            simulation.engine.add([Request(array("i", [*popular, 0]), PARAMS, 34) for _ in range(batch_size)])
        simulation.engine.step()
    assert 0 < simulation.admitted[1:].index(lonely) <= MAX_OVERTAKES
