"""The ops that keep drafts on the device. Whole engines test the PyTorch ones, which are the oracle here."""

import random
from array import array

import numpy as np
import pytest
import torch

from nanovllm.ops import drafts
from nanovllm.ops.kernels import drafting
from nanovllm.ops.types import Batch, SamplingTensors
from nanovllm.runtime.caches.draft_work import describe_chunks
from nanovllm.runtime.caches.invariant_tiles import InvariantTiler
from nanovllm.runtime.caches.tiles import Tiler
from nanovllm.step import IN_FLIGHT, StepPlan
from tests.ops.kernel_cases import DEVICE


def ints(values, padding=0):
    values = np.array(values, np.int32, order="C")
    return torch.tensor(np.pad(values, [(0, padding)] + [(0, 0)] * (values.ndim - 1)), device=DEVICE)


@pytest.mark.parametrize(("ops", "cases"), [(drafts, 300), (drafting, 12)], ids=["torch", "ours"])
def test_lookup_copies_what_followed_the_latest_longest_match(ops, cases, monkeypatch):
    monkeypatch.setattr(drafting, "_POSITIONS", 16)
    rng, blocks = random.Random(0), [5, 2, 7, 1, 3, 6]
    for _ in range(cases):
        ids, shortest = rng.choices(range(3), k=rng.randint(2, 24)), rng.randint(1, 3)
        longest = rng.randint(shortest, 5)
        matches = [
            (n, end)
            for n in range(shortest, longest + 1)
            for end in range(n, len(ids))
            if ids[end - n : end] == ids[-n:]
        ]
        expected = (ids[max(matches)[1] :] * 4)[:4] if matches else [-1] * 4
        slot_ids = ints(np.zeros((8, 4)))
        slot_ids[blocks] = ints(ids[:-1], 25 - len(ids)).view(6, 4)
        table = drafts.DraftTable(
            ints([[9] * 5, [ids[-1]] * 5]), ints([0, len(ids) - 1]), ints(np.ones((4, 2))), slot_ids
        )
        ops.look_up_ngrams(table, ints([0, 1]), ints([blocks]), shortest, longest)
        assert table.ids.tolist() == [[9] * 5, [ids[-1], *expected]]


@pytest.mark.parametrize(
    ("tiler", "window", "lag"), [(Tiler, None, 0), (Tiler, 70, 1), (InvariantTiler, 70, 0)]
)
def test_the_kernels_place_trim_and_accept_as_the_reference(tiler, window, lag):
    """Row 2 lost 3 drafts, row 0 none, row 3 has a known token and a draft, and row 1 is a prompt."""
    plan = StepPlan(drafting=[(2, 140)])
    for row, start, count, known in (2, 129, 4, []), (0, 40, 2, []), (3, 9, 3, [5]), (1, 0, 1, [1, 2, 3]):
        for depth in range(count):
            plan.add_chunk(row, start + depth, known if known and not depth else [IN_FLIGHT], True)
    counts = np.array(plan.counts)
    chunks = np.array([plan.rows, counts.cumsum() - counts, counts, plan.starts + counts]).T
    tables = np.arange(1, 41, dtype=np.int32).reshape(4, 10)
    options = {"has_small_sms": False, "share_prefixes": False, "verifies_drafts": True}
    tiles = tiler(2, 4, 16, 132, **options, window=window, slack=9).tiles(chunks, tables)
    results = []
    for ops in drafts, drafting:
        ids = ints([[0] * 4, [4, 5, 6, 7], [9] * 4, [-1, 6, 7, 8], [5, 1, 2, 3]])
        table = drafts.DraftTable(
            ids, ints([0, 40, 0, 126, 9]), ints(np.zeros((4, 12))), ints(np.zeros((41, 16)))
        )
        positions, work = (
            ints([*plan.starts, 1, 2], 2),
            drafts.DraftWork(ints(describe_chunks(plan, chunks), 2)),
        )
        own = tiles._make(ints(each, 2 * bool(len(each))) for each in tiles)
        batch = Batch(positions, positions * 0, ints(chunks, 2), ints(tables), own, drafts=work)
        noise = ints(np.random.default_rng(0).integers(-(2**31), 2**31, (2, 12)))
        token_ids, rows = ints(array("i", plan.token_ids), 2), ints([7] * 12)
        ops.place(table, token_ids, batch, SamplingTensors(*[None] * 4, *noise), lag)
        trimmed = ops.trim_tiles(own, positions, window, 16)
        ops.accept(table, ints([6, 7, 0, 8, 5, 6, 3, 2, 3, 9, 0, 0]), rows)
        results.append([each.tolist() for each in (*table, *batch[:3], token_ids, noise, trimmed, rows)])
        assert table.ids[:, 0].tolist() == [0, 6, 9, 0, 3] and table.positions.tolist() == [0, 42, 3, 129, 10]
        assert trimmed[trimmed[:, 0] == 2, 1:3].max() <= 130 - lag
    assert results[0] == results[1]
