"""The ops of hybrid models: the reference and the kernels, against the delta rule token by token."""

import pytest
import torch

from nanovllm.ops.types import Residual
from tests.ops import deltanet_cases as deltanet
from tests.ops import kernel_cases as cases
from tests.ops.kernel_cases import DEVICE, HALF, assert_near, kernels, randn, reference

SIZES = (2, 6, 128) if DEVICE == "cuda" else (1, 2, 16)  # key heads, value heads, channels in a head
PREFILL = -1
BOTH = pytest.mark.parametrize(
    ("ops", "dtype"),
    [(reference, torch.float32), (kernels, torch.float32), (kernels, HALF)],
    ids=["reference", "kernels", "kernels-16-bit"],
)


@BOTH
def test_chunks_and_copies_of_a_state_change_no_output(ops, dtype):
    """All rows run the same sequence, in different pieces. States start as NaN, and 4 to 7 are copies."""
    rule = deltanet.rule(*SIZES, dtype)
    qkvz, ba = deltanet.inputs(200, rule, dtype)
    expected, states = deltanet.token_by_token(qkvz, ba, rule), deltanet.empty_states(9, rule, dtype)
    steps = [  # chunks as (row, start, count); restored as (row, copy); saved as (row, position, copy)
        ([(1, 0, 1), (2, 0, 65), (3, 0, 2)], [], [(2, 1, 4)]),
        ([(3, 2, 1), (1, 1, 3), (2, 65, 131), (0, 1, 63)], [(0, 4)], [(3, 2, 5), (2, 65, 6), (2, 132, 7)]),
        ([(2, 196, 1), (0, 64, 1), (1, 132, 1), (3, 2, 2)], [(1, 7), (3, 5)], [(2, 196, 4)]),
        ([(0, 196, 4), (1, 133, 64), (2, 65, 1), (3, 4, 1)], [(0, 4), (2, 6)], []),
        ([(2, 66, 2), (3, 0, 1), (0, 0, 5)], [], []),  # rows 3 and 0 have new owners
    ]
    for chunks, restored, saved in steps:
        tokens = [position for _, start, count in chunks for position in range(start, start + count)]
        inputs = torch.cat([qkvz, ba], 1)[tokens].split([qkvz.shape[1], ba.shape[1]], 1)
        batch = deltanet.batch(chunks, restored, saved)
        assert_near(ops.gated_delta_rule(*inputs, rule, states, batch), expected[tokens], dtype, slack=3)
    assert all(part[8].isnan().all() for part in states[:2])


@pytest.mark.parametrize(
    ("ops", "dtype"), [(reference, torch.float32), (kernels, HALF)], ids=["torch", "ours"]
)
def test_drafts_that_come_and_go_change_no_output(ops, dtype):
    """Wrong tokens have other inputs. Row 1 starts from copies that row 0 saves while it replays."""
    rule = deltanet.rule(*SIZES, dtype)
    qkvz, ba = deltanet.inputs(30, rule, dtype)
    expected, states = deltanet.token_by_token(qkvz, ba, rule), deltanet.empty_states(4, rule, dtype, 3)
    right, wrong = torch.cat([qkvz, ba], 1), torch.cat(deltanet.inputs(30, rule, dtype), 1)
    steps = [  # runs as (row, start, right tokens, wrong tokens), and how many of a run's tokens are kept
        ([(0, 0, 4, 0)], 1, [], []),
        ([(0, 4, 2, 2)], 1, [], [(0, 2, 2)]),
        ([(0, 6, 1, 3), (1, 2, 3, 1)], 1, [(1, 2)], [(0, 6, 3)]),
        ([(1, 5, 1, 0), (0, 7, 4, 0)], 1, [], [(0, 99, 2)]),
        ([(0, 11, 1, 0), (1, 6, 1, 0)], 0, [], []),  # as a draft model drafts, after it has followed a step
        ([(0, 12, 1, 0)], 0, [], []),
        ([(0, 13, 0, 1)], 0, [], []),
        ([(0, 11, 4, 0), (1, 6, 2, 1)], 1, [(1, 3)], [(0, 8, 2)]),
        ([(1, 8, 1, 0), (0, 15, 1, 0)], 1, [(1, 2)], []),
        ([(1, 9, 5, 0)], PREFILL, [], []),
        ([(1, 14, 1, 0)], 1, [], []),
    ]
    for runs, kept, restored, saved in steps:
        tokens = [(row, start + i, i < good) for row, start, good, bad in runs for i in range(good + bad)]
        inputs = torch.stack([(right if is_right else wrong)[position] for _, position, is_right in tokens])
        chunks = [runs[0][:3]] if kept == PREFILL else [(row, position, 1) for row, position, _ in tokens]
        batch = deltanet.batch(chunks, restored, saved)
        batch.segments.decode[:, 2] = kept
        out = ops.gated_delta_rule(*inputs.split([qkvz.shape[1], ba.shape[1]], 1), rule, states, batch)
        if checked := [i for i, (_, _, is_right) in enumerate(tokens) if is_right]:
            assert_near(out[checked], expected[[tokens[i][1] for i in checked]], dtype, slack=3)


@BOTH
def test_a_run_of_one_repeated_token_stays_accurate(ops, dtype):
    """Equal keys with beta near 1 are the worst case for inverting the chunked form's triangular matrix."""
    rule = deltanet.rule(*SIZES, dtype)
    rule.log_rate.fill_(-9)
    qkvz, ba = (x[:1].repeat(100, 1) for x in deltanet.inputs(1, rule, dtype))
    ba[:, : ba.shape[1] // 2] = 5
    out = ops.gated_delta_rule(
        qkvz, ba, rule, deltanet.empty_states(1, rule, dtype), deltanet.batch([(0, 0, 100)])
    )
    assert_near(out, deltanet.token_by_token(qkvz, ba, rule), dtype, slack=5)


@pytest.mark.parametrize("tokens", [1, 5])
def test_a_biased_sigmoid_router_in_fp32(tokens):
    experts = cases.experts(6, 3, 64, 32, HALF)
    experts = experts._replace(router=cases.weight(6, 64, torch.float32), choice_bias=randn(6) / 3)
    inputs, results = randn(tokens, 64, dtype=HALF), []
    for ops in kernels, reference:
        ops.add_experts(x := Residual(torch.zeros_like(inputs)), inputs, experts, 1.0)
        ops.flush(x)
        results.append(x.hidden)
    assert_near(*results, HALF, slack=2)


@pytest.mark.parametrize("gate_width", [1, 1100])
def test_sigmoid_gate(gate_width):
    x, gate = randn(3, 1100, dtype=HALF), randn(3, 1200, dtype=HALF)[:, -gate_width:]
    assert_near(kernels.sigmoid_gate(x, gate), x.float() / (1 + (-gate.float()).exp()), HALF)


@pytest.mark.parametrize("kv_dtype", [HALF, torch.int8])
def test_heads_of_256_with_partial_rope(kv_dtype):
    chunks = [(300, 1), (310, 1), (0, 1), (20, 40)]
    tables = cases.block_tables(chunks, 16)
    caches = [cases.empty_cache(tables.max() + 1, 1, 16, 256, kv_dtype, kv_dtype) for _ in "ab"]
    batch, rotary = cases.batch(chunks, tables, caches[0], 6), cases.rotary(1, 256, balance=True, rotated=64)
    qkv = randn(43, 14 * 256, dtype=HALF)[:, : 8 * 256]
    cases.fill(caches[0], chunks, tables)
    q, expected = (ops.rope_and_store(qkv, rotary, c, batch) for ops, c in zip((kernels, reference), caches))
    assert_near(q, expected, HALF)
    slots = batch.slots.long()
    for stored, expected in zip(*(cases.read(cache, slots // 16, slots % 16) for cache in caches)):
        assert_near(stored, expected, HALF, slack=2)
    expected = cases.dense_attention(q, caches[0], chunks, tables)
    assert_near(kernels.attention(q, caches[0], batch), expected, HALF, slack=2)
