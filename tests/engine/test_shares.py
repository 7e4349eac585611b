"""On a server, a small request does not wait for another caller's large one."""

from array import array

import pytest

from nanovllm.engine.request import Request
from tests.engine.simulation import PARAMS, Simulation, limits_of


def requests_of(caller, count, length, num_generated):
    ids = (array("i", [ord(caller or "-"), i] * (length // 2)) for i in range(count))
    return [Request(each, PARAMS, length + num_generated, caller=caller) for each in ids]


def steps_until_done(simulation, requests):
    simulation.engine.add(requests)
    steps = 0
    while not all(request.finish_reason for request in requests):
        simulation.engine.step()
        steps += 1
    return steps


@pytest.mark.parametrize(
    ("callers", "count", "length"),
    [("a", 64, 8), ("a", 1, 20_000), ("a", 100, 600), ("abc", 64, 8)],
    ids=["many samples", "a long prompt", "many prompts", "three callers"],
)
def test_a_small_request_takes_as_many_steps_as_alone(callers, count, length):
    simulation = Simulation(limits_of(64, 1024, 32_768, 16, 16_384))
    alone = steps_until_done(simulation, requests_of("x", 1, 20, 4))
    for caller in callers:
        simulation.engine.add(requests_of(caller, count, length, 500))
    for _ in range(3):
        simulation.engine.step()
    assert steps_until_done(simulation, requests_of("y", 1, 20, 4)) == alone


def test_offline_requests_take_every_row_and_the_whole_budget():
    simulation = Simulation(limits_of(64, 1024, 4096, 16, 4096))
    simulation.engine.add(requests_of(None, 100, 16, 5))
    simulation.engine.step()
    assert (len(simulation.scheduler.running), simulation.counters.computed_tokens) == (64, 1024)
