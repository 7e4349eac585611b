"""Where copies of recurrent states are saved, when there are few of them."""

from tests.engine.simulation import Simulation, limits_of


def test_a_few_copies_serve_many_prefixes_in_cache_aware_order():
    prompts = [[prefix] * 500 + [100 + tail] * 40 for tail in range(8) for prefix in range(32)]
    simulation = Simulation(limits_of(16, 2048, 1024, 16, 1024, copies=8))
    simulation.complete(prompts, num_generated=20)
    assert simulation.counters.prefilled_tokens <= 1.15 * (32 * 500 + len(prompts) * 40)


def test_a_step_starts_no_more_shared_prompts_than_there_are_copies():
    simulation = Simulation(limits_of(128, 16_384, 1024, 16, 4096, copies=4))
    simulation.complete([[prompt] * 321 for prompt in range(16) for _ in range(8)], num_generated=40)
    assert simulation.counters.prefilled_tokens == 16 * (321 + 7)
