"""What the window cache holds and reuses. test_every_mix.py checks that it never gives a wrong block."""

import random
from array import array

from nanovllm.engine.request import Request
from tests.engine.simulation import PARAMS, Simulation, limits_of, tokens

GROUPS, TAIL = 4, 4  # in blocks of 16, so the window is 64 or 65 tokens


def simulation(blocks, rows=8, budget=128):
    return Simulation(limits_of(rows, budget, 4096, 16, blocks, groups=GROUPS, tail=TAIL))


def cached(requests):
    return [request.num_cached_tokens for request in requests]


def test_a_long_request_holds_only_its_window():
    sim, held = simulation(2000), []
    sim.engine.add([request := Request(array("i", tokens(random.Random(0), 3000)), PARAMS, 3200)])
    while not sim.engine.is_idle:
        sim.engine.step()
        if len(request.token_ids) > 3000:
            held.append(2000 - sim.pool.num_free)
    assert 3000 // 16 < max(held) <= 3200 // 16 + GROUPS * (TAIL + 2)


def test_prompts_that_part_anywhere_reuse_their_start_while_there_is_room():
    rng, sim = random.Random(0), simulation(2000)
    sim.complete([stem := tokens(rng, 1000)])
    for length in 15, 16, 50, 333, 999:
        assert cached(sim.complete([stem[:length] + tokens(rng, 40)])) == [length // 16 * 16]


def test_prompts_that_wait_together_keep_the_tail_where_they_part():
    rng, sim = random.Random(0), simulation(170, rows=1)  # each prompt takes 375 blocks as it goes
    stem = tokens(rng, 600)
    assert sorted(cached(sim.complete([stem + tokens(rng, 600) for _ in range(4)]))) == [0, 592, 592, 592]


def test_prompts_that_come_one_by_one_show_where_they_part():
    rng, sim = random.Random(0), simulation(260)
    sim.complete([tokens(rng, 50) for _ in range(20)])  # no block is empty after these
    stem = tokens(rng, 600)
    assert [cached(sim.complete([stem + tokens(rng, 600)]))[0] for _ in range(4)][2:] == [592, 592]


def test_a_next_turn_resumes_after_other_traffic():
    rng, sim = random.Random(0), simulation(330)
    (first,) = sim.complete([prompt := tokens(rng, 802)], num_generated=200)
    sim.complete([tokens(rng, 1500)])  # its window blocks alone are more than the whole pool
    assert cached(sim.complete([first.token_ids.tolist() + tokens(rng, 30)])) == [992]
    # The template has dropped the reply's reasoning, and the end of the prompt with it.
    assert cached(sim.complete([prompt[:-3] + tokens(rng, 60)])) == [784]
