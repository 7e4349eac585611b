"""The scheduler and the block manager, against a device that remembers the prefix behind each slot."""

import random
from array import array
from itertools import groupby, pairwise
from typing import NamedTuple

import pytest

from nanovllm import SamplingParams
from nanovllm.engine.caches.paged import BlockManager, extend_block_hashes
from nanovllm.engine.loop import Engine
from nanovllm.engine.request import Request, WaitingQueue
from nanovllm.engine.scheduler import Scheduler
from nanovllm.engine.waiting import MAX_OVERTAKES, PrefixOrder
from nanovllm.step import IN_FLIGHT, Limits, StepResult

PARAMS = SamplingParams(prompt_logprobs=0)
VOCAB, EOS = 3, 2


def state_after(state, token_id):
    """Stands for a token's keys and values, which depend on its whole prefix."""
    return hash((state, token_id))


def next_token(state):
    return EOS if state % 11 == 0 else state >> 8 & 1


def states_of(ids):
    states = [0]
    for id_ in ids:
        states.append(state_after(states[-1], id_))
    return states[1:]


def run_alone(request):
    ids = request.token_ids[: request.prompt_length].tolist()
    while True:
        ids.append(next_token(states_of(ids)[-1]))
        if len(ids) == request.max_length or ids[-1] in request.stop_ids:
            return ids


class Score(NamedTuple):
    own: int  # in place of a log-probability, the state that it came from
    successor: int


class Device:
    """Knows only what the plans tell it."""

    def __init__(self, limits):
        self.limits, self.slots, self.tables, self.sampled = limits, {}, {}, {}

    def slot(self, row, position):
        return self.tables[row][position // self.limits.block_size], position % self.limits.block_size

    def run(self, plan):
        assert len(plan.token_ids) == sum(plan.counts) <= self.limits.max_num_batched_tokens
        rows = [row for row, _ in groupby(plan.rows)]  # with drafts, a row has several chunks in a row
        assert len(set(rows)) == len(rows) and max(rows) < self.limits.max_num_seqs
        self.tables.update((admission.row, []) for admission in plan.admitted)
        for row, first, blocks in plan.new_blocks:
            assert first == len(self.tables[row]) and max(blocks) < self.limits.num_blocks
            self.tables[row] += blocks
        size = self.limits.block_size
        assert len(plan.copied_blocks) * size <= self.limits.max_num_batched_tokens
        self.slots |= {(new, i): self.slots[old, i] for old, new in plan.copied_blocks for i in range(size)}
        ids, written, states, last = iter(plan.token_ids), set(), [], []
        for row, start, count in zip(plan.rows, plan.starts, plan.counts):
            assert count > 0 and start + count <= self.limits.max_model_len
            state = self.slots[self.slot(row, start - 1)][1] if start else 0
            for position in range(start, start + count):
                id_ = self.sampled[row] if (id_ := next(ids)) == IN_FLIGHT else id_
                state, slot = state_after(state, id_), self.slot(row, position)
                assert slot not in written
                written.add(slot)
                self.slots[slot] = id_, state
                states.append(state)
            last.append(state)
        # Attention comes after all the stores, and must find one unbroken prefix in each row's slots.
        for row, start, count in zip(plan.rows, plan.starts, plan.counts):
            seen_ids, seen_states = zip(*(self.slots[self.slot(row, p)] for p in range(start + count)))
            assert list(seen_states) == states_of(seen_ids)
        token_ids = [next_token(last[chunk]) for chunk in plan.sampled]
        self.sampled = {plan.rows[chunk]: id_ for chunk, id_ in zip(plan.sampled, token_ids)}
        scores = [list(map(Score, states[span.first :], span.successors)) for span in plan.scored]
        return token_ids, scores


class Simulation:
    """The real loop and scheduler. It is their executor, and `run` stands for the device."""

    def __init__(self, limits, prefix_caching=True, cache_aware=True, run=None, kind=Scheduler):
        self.scheduler = kind(limits, prefix_caching, PrefixOrder if cache_aware else WaitingQueue)
        self.counters, self.admitted = self.scheduler.counters, []
        self.engine = Engine(self, self.scheduler)
        self.run = run or (lambda plan: ([0] * len(plan.sampled), []))

    def forward(self, plan):
        by_row = {request.row: request for request in self.scheduler.running}
        self.admitted += [by_row[admission.row] for admission in plan.admitted]
        self.results = self.run(plan)

    def sample(self, masks):
        token_ids, scores = self.results
        return lambda: StepResult(token_ids, {}, scores)

    def complete(self, prompts, num_generated=1):
        requests = [Request(array("i", prompt), PARAMS, len(prompt) + num_generated) for prompt in prompts]
        self.engine.add(requests)
        while not self.engine.is_idle:
            self.engine.step()
        assert self.scheduler.block_manager.num_free == self.scheduler.limits.num_blocks
        return requests


def random_request(rng, earlier, max_model_len):
    length = rng.randint(1, max_model_len - 1)
    stem = rng.choice(earlier).token_ids[: rng.randint(0, length)].tolist() if earlier else []
    ids = array("i", stem + rng.choices(range(VOCAB), k=length - len(stem)))
    return Request(
        ids,
        PARAMS,
        max_length=rng.randint(length + 1, max_model_len),
        stop_ids=frozenset([EOS] if rng.random() < 0.5 else []),
        next_scored=1 if length > 1 and rng.random() < 0.3 else None,
    )


def simulate(seed, prefix_caching, cache_aware, kind=Scheduler):
    rng = random.Random(seed)
    block_size, num_blocks = rng.choice([1, 2, 3]), rng.choice([3, 5, 8, 12, 32])
    max_model_len = min(block_size * num_blocks, rng.choice([8, 24]))
    limits = Limits(rng.randint(1, 6), rng.choice([1, 2, 5, 40]), max_model_len, block_size, num_blocks)
    simulation = Simulation(limits, prefix_caching, cache_aware, Device(limits).run, kind)
    scheduler, requests, scored = simulation.scheduler, [], set()
    for _ in range(3000):
        if len(requests) < 20 and rng.random() < 0.3:
            batch = [random_request(rng, requests, max_model_len) for _ in range(rng.randint(1, 5))]
            scored.update(request for request in batch if request.next_scored)
            simulation.engine.add(batch)
            requests += batch
        unfinished = [request for request in requests if not request.finish_reason]
        if len(requests) >= 20 and not unfinished:
            break
        if unfinished and rng.random() < 0.04:
            victim = rng.choice(unfinished)
            victim.error = rng.choice([None, "NaN"]) if victim in scheduler.running else None
            simulation.engine.cancel([victim])
        if rng.random() < 0.01:
            scheduler.block_manager.withdraw_all()
        simulation.engine.step()
        held = {block for request in scheduler.running for block in request.blocks}
        assert len(held) + scheduler.block_manager.num_free == num_blocks

    assert scheduler.block_manager.num_free == num_blocks and not scheduler.waiting.wanted
    assert sorted(scheduler.block_manager.allocate(num_blocks)) == list(range(num_blocks))
    for request in requests:
        ids, expected = request.token_ids.tolist(), run_alone(request)
        if request.finish_reason == "cancelled":
            assert ids == expected[: len(ids)]
        else:
            assert request.finish_reason and ids == expected
            scores = list(zip(states_of(ids), ids[1 : request.prompt_length]))
            assert request.prompt_logprobs == (scores if request in scored else [])
    return simulation.counters


@pytest.mark.parametrize(("prefix_caching", "cache_aware"), [(True, True), (True, False), (False, False)])
def test_random_traffic_reads_the_right_slots_and_leaks_nothing(prefix_caching, cache_aware):
    counters = [simulate(seed, prefix_caching, cache_aware) for seed in range(300)]
    assert sum(each.preemptions for each in counters) > 100
    assert (sum(each.cached_prompt_tokens for each in counters) > 0) == prefix_caching


def keys_of(*ids):
    extend_block_hashes(keys := [], array("i", ids), 2)
    return keys


def test_a_key_covers_a_full_block_and_its_whole_prefix():
    assert [len(key) for key in keys_of(1, 2, 3, 4, 5)] == [16, 16]
    assert keys_of(1, 2, 3, 4)[0] == keys_of(1, 2, 9, 9)[0]
    assert keys_of(1, 2, 3, 4)[1] != keys_of(9, 9, 3, 4)[1]


def test_eviction_takes_empty_then_old_and_deep_then_wanted_blocks():
    wanted, old, new = keys_of(1, 1, 1, 1), keys_of(2, 2, 2, 2), keys_of(3, 3)
    pool, blocks = BlockManager(6, set(wanted)), []
    for keys in wanted, old, new:
        blocks.append(pool.allocate(len(keys)))
        pool.publish(keys, blocks[-1])
        pool.release(blocks[-1])
    assert pool.allocate(6)[1:] == blocks[1][::-1] + blocks[2] + blocks[0][::-1]
    assert not any(key in pool for key in wanted + old + new)


def tokens(rng, count):
    return rng.choices(range(50_000), k=count)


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
        simulation = Simulation(Limits(256, 2048, 4096, 16, pool_tokens // 16), cache_aware=cache_aware)
        simulation.complete(prompts, num_generated)
        computed[cache_aware] = simulation.counters.computed_tokens - len(prompts) * (num_generated - 1)
    assert distinct <= computed[True] <= 1.05 * distinct
    assert computed[False] > 1.4 * distinct


@pytest.mark.parametrize("system_length", [0, 32])
def test_cached_prefixes_go_first_and_the_rest_keep_their_order(system_length):
    rng = random.Random(0)
    system = tokens(rng, system_length)
    prompts = [system + tokens(rng, 40) for _ in range(6)]
    simulation = Simulation(Limits(1, 128, 128, 16, 8))
    simulation.complete([prompts[4]])
    requests = simulation.complete(prompts)
    assert simulation.admitted[1:] == [requests[i] for i in (4, 0, 1, 2, 3, 5)]
    assert requests[4].num_cached_tokens == system_length + 32


def test_a_prefix_that_a_waiting_request_needs_outlives_newer_ones():
    rng = random.Random(0)
    prompt = tokens(rng, 33)
    simulation = Simulation(Limits(1, 64, 64, 16, 8))
    simulation.complete([prompt])
    simulation.engine.add([Request(array("i", tokens(rng, 33)), PARAMS, 34) for _ in range(10)])
    late = simulation.complete([prompt] * (MAX_OVERTAKES + 1))  # too many to be let in front
    assert simulation.admitted[11] in late and simulation.admitted[11].num_cached_tokens == 32


@pytest.mark.parametrize("batch_size", [1, 3, 100])
def test_no_request_starves_while_cached_ones_keep_arriving(batch_size):
    rng = random.Random(0)
    popular = tokens(rng, 32)
    simulation = Simulation(Limits(1, 64, 64, 16, 8))
    simulation.complete([[*popular, 0]])
    simulation.engine.add([lonely := Request(array("i", tokens(rng, 33)), PARAMS, 34)])
    for _ in range(3 * MAX_OVERTAKES):
        if len(simulation.scheduler.waiting) < 200:
            simulation.engine.add([Request(array("i", [*popular, 0]), PARAMS, 34) for _ in range(batch_size)])
        simulation.engine.step()
    assert 0 < simulation.admitted[1:].index(lonely) <= MAX_OVERTAKES
