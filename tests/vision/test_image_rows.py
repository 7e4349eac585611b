"""The scheduling of images, with a runner that only checks which row each placeholder gets."""

import random
from array import array

import numpy as np
import pytest

from nanovllm import SamplingParams
from nanovllm.engine.assembly import Assembly
from nanovllm.engine.caches.image_rows import PromptImage
from nanovllm.engine.loop import Engine
from nanovllm.engine.request import Request
from nanovllm.step import Limits, StepResult

FIRST_ID = 1000  # the placeholder for row j of image i has the id FIRST_ID * (i + 1) + j here


class Runner:
    def __init__(self, limits, whole):
        self.table, self.whole = [None] * limits.image_rows, whole

    def forward(self, plan):
        self.plan = plan
        for new in (new for chunk in plan.image_chunks for new in chunk.new):
            for row, id_ in zip(new.rows, new.pixels, strict=True):
                self.table[row] = id_
        placed = {i: self.table[row] for each in plan.image_chunks for i, row in zip(each.tokens, each.rows)}
        assert placed == {i: id_ for i, id_ in enumerate(plan.token_ids) if id_ >= FIRST_ID}
        assert not self.whole & {plan.token_ids[end - 1] for end in np.cumsum(plan.counts)}

    def sample(self, masks):
        result = StepResult([1] * len(self.plan.sampled), {}, [])
        return lambda: result


def load(rows):
    if rows[0] == FIRST_ID:
        raise ValueError("broken")
    return rows


def test_a_second_question_needs_no_pixels_after_the_table_has_turned_over():
    limits, loaded = Limits(4, 16, 160, 4, {"paged": 400}, max_image_tokens=16), []  # a table of 64 rows
    engine = Engine(Runner(limits, set()), Assembly(limits))
    for question in 2, 3:
        for first in range(FIRST_ID, 9 * FIRST_ID, FIRST_ID):
            rows = list(range(first, first + 15))
            image = PromptImage(
                b"%d" % first, 0, np.arange(15), None, False, rows, lambda x: loaded.append(x) or x
            )
            engine.add([Request(array("i", [*rows, question]), SamplingParams(), 17, images=[image])])
        while not engine.is_idle:
            engine.step()
    assert len(loaded) == 8


@pytest.mark.parametrize("seed", range(24))
def test_every_placeholder_gets_its_row_and_every_request_ends(seed):
    rng, is_whole = random.Random(seed), seed % 3 == 0
    sizes = {"paged": rng.choice([40, 400]), **({"state": 12} if seed % 4 == 1 else {})}
    budget = rng.choice([24, 60] if is_whole else [4, 9, 60])
    limits = Limits(4, budget, 160, 4, sizes, max_image_tokens=rng.choice([8, 16]))
    pictures = [[FIRST_ID * (i + 1) + j for j in range(rng.randint(1, 16))] for i in range(12)]
    requests = []
    for _ in range(40):
        ids, images = [], []
        for rows in rng.choices(pictures, k=rng.randint(0, 4)):
            ids += [rng.randrange(2)] * rng.randint(0, 5)
            offsets = np.arange(len(rows)) * (1 if is_whole else 1 + rows[0] // FIRST_ID % 2)
            images.append(PromptImage(b"%d" % rows[0], len(ids), offsets, None, is_whole, rows, load))
            ids += [dict(zip(offsets.tolist(), rows)).get(i, 2) for i in range(offsets[-1] + 1)]
        ids.append(3)
        request = Request(array("i", ids), SamplingParams(), len(ids) + rng.randint(1, 25), images=images)
        request.caller = rng.choice([None, "a", "b"])
        requests.append(request)

    inside = {id_ for rows in pictures for id_ in rows[:-1]} if is_whole else set()
    engine, unsent, cancelled = Engine(Runner(limits, inside), Assembly(limits)), requests[:], set()
    while unsent or not engine.is_idle:
        if unsent and (engine.is_idle or rng.random() < 0.2):
            engine.add([unsent.pop() for _ in range(min(rng.randint(1, 9), len(unsent)))])
        if (event := rng.random()) < 0.02:
            cancelled.add(request := rng.choice(requests))
            engine.cancel([request])
        elif event < 0.03:
            rng.choice([engine.drop_cache, engine.scheduler.clear_prefix_cache])()
        engine.step()
    for request in set(requests) - cancelled:
        is_broken = FIRST_ID in request.token_ids
        assert (request.finish_reason, request.error) == (
            ("error", "broken") if is_broken else ("length", None)
        )
