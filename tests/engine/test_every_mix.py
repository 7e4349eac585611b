"""Random traffic, with each kind of cache, the order and drafts switched on or off at random.

NANOVLLM_SEEDS sets how many seeds are run.
"""

import os
import random
from collections import Counter

from nanovllm.engine.caches import partial_blocks
from nanovllm.engine.caches.cache import Cache
from nanovllm.engine.drafts.policy import AdaptivePolicy, Policy
from nanovllm.engine.request import State
from tests.engine.simulation import COST, HEAD_COST, random_limits, simulate

SEEDS = int(os.environ.get("NANOVLLM_SEEDS", 700))


def random_mix(rng, monkeypatch, caches=()):
    monkeypatch.setattr(partial_blocks, "MIN_ADMITTED", rng.choice([1, 1, 32]))
    count, pass_cost = rng.randint(1, 7), rng.choice([None, HEAD_COST])
    drafts = rng.choice([Policy(count, pass_cost), AdaptivePolicy(count, COST, pass_cost)])
    drafts.waits = rng.random() < 0.2
    windows = {"groups": rng.randint(1, 3), "tail": rng.randint(0, 3)} if rng.random() < 0.3 else {}
    return simulate(
        rng,
        random_limits(
            rng,
            copies=rng.choice([None, None, None, 0, 1, 4, 50]),
            spare_chunks=rng.choice([0, 3, 40]),
            **windows,
        )._replace(lookahead=int(not windows and rng.random() < 0.3)),
        error_rate=rng.choice([0, 0.3, 0.3, 1]),
        callers=rng.choice([[None], [None], "a", "abc"]),
        prefix_caching=rng.random() < 0.85,
        cache_aware=rng.random() < 0.5,
        drafts=rng.choice([None, drafts, drafts]),
        caches=caches,
    )


def test_every_mix_gives_the_plain_result_and_leaks_nothing(monkeypatch):
    totals = Counter()
    for seed in range(SEEDS):
        totals.update(random_mix(random.Random(seed), monkeypatch))
    print(dict(totals))
    # The traffic must reach what it is meant to test.
    assert totals["drafted_tokens"] > 1.2 * totals["accepted_tokens"] > SEEDS
    for event in (
        "preemptions",
        "copied blocks",
        "restored states",
        "states saved from a draft",
        "reused tails",
        "corrected positions",
        "caught up again",
        "draft model's reuses",
    ):
        assert totals[event] > SEEDS / 25, event


def test_nothing_is_reused_without_prefix_caching():
    for seed in range(20):
        rng = random.Random(seed)
        assert simulate(rng, random_limits(rng, copies=4), prefix_caching=False)["cached_prompt_tokens"] == 0


class ToyCache(Cache):
    """One pool of cells, with a cell for each block of a running request. It reuses only even prefixes."""

    def __init__(self, block_size, num_cells):
        self.block_size, self.free, self.held = block_size, num_cells, {}
        self.prefixes, self.num_refusals = set(), 0

    def match(self, request, limit):
        known = (n for n in range(limit - limit % 2, 0, -2) if tuple(request.token_ids[:n]) in self.prefixes)
        return next(known, 0)

    def fits(self, request, start, end):
        assert (request in self.held) == (request.state is State.RUNNING)
        last = min(end, max((self.held.get(request, 0) + self.free) * self.block_size, start))
        self.num_refusals += last < end
        return last

    def extend(self, request, start, end, plan):
        assert request in self.held or start == self.match(request, start)
        cells = max(-(-end // self.block_size) - self.held.get(request, 0), 0)
        self.held[request] = self.held.get(request, 0) + cells
        self.free -= cells
        assert self.free >= 0

    def commit(self, request):
        self.prefixes.update(tuple(request.token_ids[:n]) for n in range(0, request.num_committed + 1, 2))

    def release(self, request, is_reusable):
        assert request.num_planned <= self.held[request] * self.block_size  # plain decodes stayed inside it
        self.free += self.held.pop(request)


def test_a_toy_cache_works_with_the_scheduler_as_it_is():
    totals, refusals = Counter(), 0
    for seed in range(60):
        rng = random.Random(seed)
        limits = random_limits(rng, spare_chunks=8)
        toy = ToyCache(limits.block_size, cells := -(-limits.max_model_len // limits.block_size))
        totals.update(simulate(rng, limits, error_rate=0.3, drafts=Policy(3), caches=[toy]))
        assert (toy.free, toy.held) == (cells, {})
        refusals += toy.num_refusals
    assert (
        min(refusals, totals["preemptions"], totals["cached_prompt_tokens"], totals["accepted_tokens"]) > 20
    )
