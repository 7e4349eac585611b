"""The policy and verification, with no model."""

import random
from array import array
from itertools import count

from nanovllm import SamplingParams
from nanovllm.engine.drafts.policy import AdaptivePolicy, Policy
from nanovllm.engine.request import Request
from nanovllm.step import NOT_FINITE, StepResult
from tests.engine.simulation import COST, HEAD_COST, PARAMS, Device, Simulation, cost_of, limits_of, run_alone


def test_no_step_waits_for_the_one_before(monkeypatch):
    monkeypatch.setattr("tests.engine.simulation.PARAMS", SamplingParams(min_tokens=50, max_tokens=200))
    limits = limits_of(4, 64, 256, 4, 256, copies=8, spare_chunks=12)._replace(max_drafts=3, lookahead=1)
    simulation, events = Simulation(limits, device=Device(limits, 0.3), drafts=Policy(3, HEAD_COST)), []
    sample = simulation.sample

    def logged(masks):
        wait = sample(masks)
        events.append("launch")
        return lambda: events.append("wait") or wait()

    simulation.sample = logged
    for request in simulation.complete([[0, 1, 1], [1, 0]], 200):
        assert request.token_ids.tolist() == run_alone(request)
    assert events[:120] == ["launch"] + ["launch", "wait"] * 59 + ["launch"]
    assert 150 < simulation.counters.accepted_tokens < 0.7 * simulation.counters.drafted_tokens


def test_nan_from_a_wrong_draft_does_not_fail_the_request():
    limits = limits_of(2, 64, 64, 2, 64, copies=4, spare_chunks=8)._replace(max_drafts=3)
    device = Device(limits, 1)

    def run(plan):
        token_ids, scores = device.run(plan)
        return [
            NOT_FINITE if plan.rows.count(row) > 1 else id_ for row, id_ in zip(plan.rows, token_ids)
        ], scores

    simulation = Simulation(limits, run=run, device=device, drafts=Policy(3))
    for request in simulation.complete([[0, 1, 1], [1, 0]], 20):
        assert request.token_ids.tolist() == run_alone(request)
    assert simulation.counters.preemptions == 2


def drafts_per_token(error_rate, num_requests, num_tokens, policy=None):
    """With a model that always says 0. `error_rate` may be a function of the number of drafts so far."""
    limits = limits_of(1024, 8192, 4096, 16, 8192)
    simulation = Simulation(limits, prefix_caching=False, drafts=policy or AdaptivePolicy(4, COST, HEAD_COST))
    rng, made = random.Random(0), count()

    def sample(masks):
        plan = simulation.results
        rates = [error_rate(next(made)) if callable(error_rate) else error_rate for _ in plan.drafting]
        drafts = [[int(rng.random() < rate) for _ in range(4)] for rate in rates]
        return lambda: StepResult([0] * len(plan.sampled), {}, [], drafts)

    simulation.run, simulation.sample = lambda plan: plan, sample
    simulation.complete([[1] * 8] * num_requests, num_tokens)
    return simulation.counters.drafted_tokens / simulation.counters.generated_tokens


def test_the_policy_drafts_less_as_the_batch_grows_or_acceptance_falls():
    assert drafts_per_token(0, 1, 200) > 0.75  # four drafts for five tokens
    assert drafts_per_token(0.3, 4, 100) > 2 * drafts_per_token(0.3, 400, 30)
    assert drafts_per_token(1, 1, 1000) < 0.1


def test_a_draft_model_computes_nothing_until_the_batch_is_small():
    own = limits_of(64, 1024, 4096, 16, 512)._replace(max_drafts=4)
    limits = limits_of(1024, 8192, 4096, 16, 8192)._replace(max_drafts=4, draft_model=own)
    small, steps = cost_of(28, 0.6e9), []
    simulation = Simulation(limits, drafts=AdaptivePolicy(4, COST, small))

    def sample(masks):
        plan = steps[-1]
        return lambda: StepResult([0] * len(plan.sampled), {}, [], [[0] * 4] * len(plan.drafting))

    simulation.run, simulation.sample = steps.append, sample
    simulation.engine.add([Request(array("i", [2] * 8), PARAMS, max_length=200)])
    simulation.complete([[1] * 8] * 500, 20)
    own_steps = [(len(set(plan.rows)), plan.draft_model) for plan in steps if plan.draft_model]
    assert {size for size, _ in own_steps} == {1} and simulation.counters.accepted_tokens > 100
    assert sum(len(plan.token_ids) for _, plan in own_steps) < 100  # it catches up once


def test_the_policy_tries_a_failed_drafter_again():
    policy = AdaptivePolicy(4, COST, HEAD_COST)
    drafts_per_token(1, 1, 300, policy)
    assert drafts_per_token(0, 1, 2000, policy) > 0.5


def test_a_good_drafter_that_starts_with_two_errors_is_not_stopped():
    slow = cost_of(9, 1.9e9)  # half its tokens must be kept
    assert drafts_per_token(lambda made: made < 2, 1, 100, AdaptivePolicy(4, COST, slow)) > 0.6


def test_a_free_drafter_is_judged_without_verifying():
    policy = AdaptivePolicy(4, COST)
    drafts_per_token(1, 1, 100, policy)
    assert drafts_per_token(1, 1, 1000, policy) == 0
    assert drafts_per_token(0, 1, 100, policy) > 0.5
