"""The drafters, the policy and verification, with no model."""

import random
from array import array
from collections import Counter

import pytest

from nanovllm.engine.drafts.draft_model import DraftModel
from nanovllm.engine.drafts.ngram import NgramDrafter, find_match
from nanovllm.engine.drafts.policy import AdaptivePolicy, Policy
from nanovllm.engine.request import Request
from nanovllm.step import NOT_FINITE, StepResult
from tests.engine.simulation import (
    COST,
    PARAMS,
    Device,
    Guesser,
    Simulation,
    limits_of,
    random_limits,
    run_alone,
    simulate,
)


class DraftDevice(Device):
    """The same simulated model, as a draft model's executor."""

    def __init__(self, limits, error_rate):
        super().__init__(limits)
        self.error_rate, self.rng, self.num_tokens = error_rate, random.Random(0), 0

    def forward(self, plan):
        self.num_tokens += len(plan.token_ids)
        token_ids, _ = self.run(plan)
        self.token_ids = [id_ ^ (id_ < 2 and self.rng.random() < self.error_rate) for id_ in token_ids]
        self.sampled = dict(zip(self.sampled, self.token_ids))

    def sample(self, masks):
        return lambda token_ids=self.token_ids: StepResult(token_ids, {}, [])


@pytest.mark.parametrize("error_rate", [0, 0.3])
def test_a_draft_model_keeps_its_own_small_cache_right(error_rate):
    """Any stale key would change a draft of the model that makes no errors."""
    totals = Counter()
    for seed in range(120):
        rng = random.Random(seed)
        limits, num_blocks = random_limits(rng, spare_chunks=250), rng.choice([4, 12, 64])
        size = limits.block_size
        own = limits_of(rng.choice([1, 3, 16]), 16, min(size * num_blocks, 20), size, num_blocks)
        drafter = DraftModel(DraftDevice(own, error_rate), own, COST)
        totals.update(simulate(rng, limits, drafts=(drafter, Policy(rng.randint(1, 5)))))
    drafted, accepted = totals["drafted_tokens"], totals["accepted_tokens"]
    assert accepted > 300 and (drafted == accepted) == (error_rate == 0)


def test_a_draft_model_computes_a_shared_prompt_once():
    limits = limits_of(8, 64, 256, 4, 512, spare_chunks=56)
    device = DraftDevice(limits, 0)
    simulation = Simulation(
        limits, run=Device(limits).run, drafts=(DraftModel(device, limits, COST), Policy(3))
    )
    simulation.complete([[0, 1] * 100] * 8, 12)
    assert simulation.counters.accepted_tokens >= 8 * 6 and device.num_tokens < 200 + 8 * 16


def test_nan_from_a_wrong_draft_does_not_fail_the_request():
    limits = limits_of(2, 64, 64, 2, 64, copies=4, spare_chunks=8)
    device = Device(limits)

    def run(plan):
        token_ids, scores = device.run(plan)
        return [
            NOT_FINITE if plan.rows.count(row) > 1 else id_ for row, id_ in zip(plan.rows, token_ids)
        ], scores

    simulation = Simulation(limits, run=run, drafts=(Guesser(1), Policy(3)))
    for request in simulation.complete([[0, 1, 1], [1, 0]], 20):
        assert request.token_ids.tolist() == run_alone(request)
    assert simulation.counters.drafted_tokens == 6


def test_lookup_finds_the_latest_copy_of_the_longest_suffix():
    rng = random.Random(0)
    for _ in range(2000):
        ids = rng.choices([0, 1, 256, 65_536], k=rng.randint(1, 24))  # their bytes also match out of step
        shortest = rng.randint(1, 3)
        longest = rng.randint(shortest, 6)
        matches = [
            (n, end)
            for n in range(shortest, longest + 1)
            for end in range(n, len(ids))
            if ids[end - n : end] == ids[-n:]
        ]
        assert find_match(array("i", ids), shortest, longest) == max(matches, default=(0, len(ids)))


@pytest.mark.parametrize(
    ("ids", "draft"), [([1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5]), ([7, 8, 7, 8], [7, 8, 7]), ([1, 2, 3, 2], [])]
)
def test_lookup_copies_what_followed(ids, draft):
    assert NgramDrafter(2, 4).propose([Request(array("i", ids), PARAMS, 99)], [3]) == [draft]


def drafts_per_token(drafter, num_requests, num_tokens, policy=None):
    """With a model that always says 0."""
    drafts = drafter, policy or AdaptivePolicy(4, COST)
    simulation = Simulation(limits_of(1024, 8192, 4096, 16, 8192), prefix_caching=False, drafts=drafts)
    simulation.complete([[1] * 8] * num_requests, num_tokens)
    return simulation.counters.drafted_tokens / simulation.counters.generated_tokens


def test_the_policy_drafts_less_as_the_batch_grows_or_acceptance_falls():
    def share(error_rate, num_requests, num_tokens):
        return drafts_per_token(Guesser(error_rate, lambda ids, keys: 0), num_requests, num_tokens)

    assert share(0, 1, 200) > 0.75  # four drafts for five tokens
    assert share(0.3, 4, 100) > 2 * share(0.3, 400, 30)
    assert share(1, 1, 1000) < 0.1


def test_the_policy_tries_a_failed_drafter_again():
    policy = AdaptivePolicy(4, COST)
    drafts_per_token(Guesser(1, lambda ids, keys: 0), 1, 300, policy)
    assert drafts_per_token(Guesser(0, lambda ids, keys: 0), 1, 2000, policy) > 0.5


def test_a_good_drafter_that_starts_with_two_errors_is_not_stopped():
    class Unlucky(Guesser):
        errors_left = 2

        def propose(self, requests, counts):
            self.error_rate, self.errors_left = self.errors_left > 0, self.errors_left - 1
            return super().propose(requests, counts)

        def seconds(self, requests, depth):
            return COST.step(1, 0) / 4  # so it pays only if about half of its tokens are kept

    assert drafts_per_token(Unlucky(0, lambda ids, keys: 0), 1, 100) > 0.6


def test_a_free_drafter_is_judged_without_verifying():
    policy, drafter = AdaptivePolicy(4, COST), Guesser(1, lambda ids, keys: 0)
    drafter.is_free = True
    drafts_per_token(drafter, 1, 100, policy)
    assert drafts_per_token(drafter, 1, 1000, policy) == 0
    drafter.error_rate = 0
    assert drafts_per_token(drafter, 1, 100, policy) > 0.5
