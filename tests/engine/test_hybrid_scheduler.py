"""The recurrent scheduler under random traffic, with a record of the tokens that each state has seen."""

from functools import partial

import pytest

from nanovllm.engine.caches.state import RecurrentScheduler
from nanovllm.step import Limits
from tests.engine.test_scheduler import Simulation, simulate


class Checked(RecurrentScheduler):
    """A state is recorded as (request, length): it has seen that many of the request's tokens."""

    def __init__(self, limits, *args, num_copies):
        super().__init__(limits._replace(num_states=limits.max_num_seqs + num_copies), *args)
        self.states = {}

    def plan(self):
        if not (step := super().plan()):
            return None
        plan, by_row = step.plan, {request.row: request for request in self.running}
        sources, written = dict(plan.restored), [copy for _, _, copy in plan.saved]
        assert len(set(written)) == len(written) and not set(written) & set(sources.values())
        assert all(self.limits.max_num_seqs <= copy < self.limits.num_states for copy in written)
        for chunk, (row, start, count) in enumerate(zip(plan.rows, plan.starts, plan.counts)):
            if start:
                owner, length = self.states[sources.get(chunk, row)]
                assert length == start and owner.token_ids[:start] == by_row[row].token_ids[:start]
            self.states[row] = by_row[row], start + count
        for chunk, offset, copy in plan.saved:
            assert 0 <= offset < plan.counts[chunk]
            self.states[copy] = by_row[plan.rows[chunk]], plan.starts[chunk] + offset
        return step


@pytest.mark.parametrize("cache_aware", [True, False])
@pytest.mark.parametrize("num_copies", [1, 4, 50])
def test_every_chunk_starts_from_the_state_of_its_own_prefix(num_copies, cache_aware):
    kind = partial(Checked, num_copies=num_copies)
    counters = [simulate(seed, True, cache_aware, kind) for seed in range(100)]
    assert sum(each.preemptions for each in counters) > 30
    assert sum(each.cached_prompt_tokens for each in counters) > 100


def test_a_few_copies_serve_many_prefixes_in_cache_aware_order():
    prompts = [[prefix] * 500 + [100 + tail] * 40 for tail in range(8) for prefix in range(32)]
    simulation = Simulation(Limits(16, 2048, 1024, 16, 1024), kind=partial(Checked, num_copies=8))
    simulation.complete(prompts, num_generated=20)
    assert simulation.counters.prefilled_tokens <= 1.15 * (32 * 500 + len(prompts) * 40)


def test_a_step_starts_no_more_shared_prompts_than_there_are_copies():
    simulation = Simulation(Limits(128, 16_384, 1024, 16, 4096), kind=partial(Checked, num_copies=4))
    simulation.complete([[prompt] * 321 for prompt in range(16) for _ in range(8)], num_generated=40)
    assert simulation.counters.prefilled_tokens == 16 * (321 + 7)
