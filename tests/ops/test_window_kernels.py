"""What the kernels have for Gemma and gpt-oss: windows, sinks, wide heads, post-norms and MXFP4."""

import numpy as np
import pytest
import torch

from nanovllm.models.gemma import HostTable
from nanovllm.ops import mxfp4
from nanovllm.ops.kernels.invariant import InvariantOps
from nanovllm.ops.kernels.matmul.operands import Tile
from nanovllm.ops.types import Residual
from nanovllm.runtime.caches.invariant_tiles import InvariantTiler
from tests.ops import kernel_cases as cases
from tests.ops.kernel_cases import DEVICE, HALF, QUANTIZED, assert_near, kernels, randn, reference
from tests.ops.test_kernels import E4M3, F16, F32, INT8, pytestmark, stored_by  # noqa: F401
from tests.ops.test_quantized_kernels import check_experts

gpu = pytest.mark.gpu


def attend(ops, q, chunks, shape, window=None, sinks=None, shared=(), **options):
    """The result, the textbook's, and the tiles. With a window, the blocks behind it hold NaN."""
    kv_dtype, kv_heads, block_size = shape
    tables = cases.block_tables(chunks, block_size, shared)
    cache = cases.empty_cache(tables.max() + 1, kv_heads, block_size, q.shape[2], kv_dtype, kv_dtype)
    cases.fill(cache, chunks, tables)
    expected = cases.dense_attention(q, cache, chunks, tables, window, sinks)
    batch = cases.batch(chunks, tables, cache, q.shape[1], **options, **{"window": window} if window else {})
    if window:
        rings = np.zeros(
            (len(chunks), (window + max(count for _, count in chunks)) // block_size + 3), np.int32
        )
        for ring, table, (start, count) in zip(rings, tables, chunks):
            kept = np.arange(max(start - window + 1, 0) // block_size, (start + count - 1) // block_size + 1)
            ring[kept % len(ring)] = table[kept]  # the other entries name block 0, which was never written
        batch = batch._replace(block_tables=torch.tensor(rings, device=DEVICE))
    return ops.attention(q, cases.in_pages(cache), batch, window, sinks), expected, batch.tiles


def check_attention(chunks, heads, head_dim, shape, window=None, has_sinks=True, dtype=HALF, **options):
    q = randn(sum(count for _, count in chunks), heads, head_dim, dtype=dtype) * 2
    sinks = randn(heads) * 2 + 4 if has_sinks else None
    found, expected, tiles = attend(kernels, q, chunks, shape, window, sinks, **options)
    assert_near(found, expected, dtype, 2 if shape[0] in QUANTIZED and dtype == F16 else 1)
    return tiles


@pytest.mark.parametrize(
    ("heads", "head_dim", "shape", "window", "has_sinks", "dtype"),
    [
        (8, 64, (HALF, 1, 16), 128, True, HALF), (3, 32, (F32, 1, 7), 8, True, F32),
        (4, 256, (HALF, 2, 16), 100, False, HALF), (4, 64, (INT8, 2, 16), 130, True, HALF),
        (2, 32, (HALF, 1, 32), 1, False, HALF), (2, 64, (F32, 1, 16), None, True, F32),
        (8, 512, (HALF, 1, 16), None, False, HALF), (3, 512, (E4M3, 1, 16), None, True, HALF),
    ],
    ids=str,
)  # fmt: skip
def test_windows_sinks_and_wide_heads(heads, head_dim, shape, window, has_sinks, dtype):
    chunks = [(0, 1), (0, 37), (127, 1), (290, 1), (251, 21)]
    tiles = check_attention(chunks, heads, head_dim, shape, window, has_sinks, dtype, padding=1)
    assert tiles.merges.any() == (not window or window >= 100)


def test_a_sink_counts_once_with_a_shared_prefix(monkeypatch):
    monkeypatch.setattr("nanovllm.runtime.caches.shared_prefixes.MIN_SAVED_TOKENS", 0)
    chunks = [(128 + i, 1) for i in range(4)]
    tiles = check_attention(chunks, 12, 512, (INT8, 1, 16), shared=[(range(3), 128)], num_sms=0, padding=0)
    assert tiles.shared[:, 4].max() == 3


def test_each_draft_has_its_own_window():
    chunks = [(0, 3), (78, 4), (141, 7)]  # the second has a token that sees nothing of its first block
    tiles = check_attention(chunks, 4, 32, (HALF, 2, 16), window=64, verifies_drafts=True)
    assert tiles.decode[:, 4].max() == 7 and tiles.merges.any()


def test_with_batch_invariance_a_window_gives_the_same_bits_in_any_chunk():
    q, sinks, results = randn(50, 2, 32, dtype=HALF), randn(2), []
    for count in 50, 13, 1:
        torch.manual_seed(1)  # for the same cache
        arguments = q[-count:], [(230 - count, count)], (HALF, 1, 16), 100, sinks
        found, expected, _ = attend(InvariantOps(), *arguments, tiler=InvariantTiler)
        assert_near(found, expected, HALF)
        results.append(found)
    assert all(torch.equal(found, results[0][-len(found) :]) for found in results)


@pytest.mark.parametrize("kv_dtype", [HALF, INT8])
@pytest.mark.parametrize("only_queries", [False, True])
def test_rope_with_normalized_values_or_only_queries(kv_dtype, only_queries):
    shape, rotary = (HALF, kv_dtype, kv_dtype, 4, 2, 512, 16), cases.rotary(2, 512, rotated=128)
    rotary = rotary._replace(normalizes_values=True, only_queries=only_queries)
    rotary = rotary._replace(k_norm=None) if only_queries else rotary
    qkv, empty = (
        randn(3, (4 if only_queries else 8) * 512, dtype=HALF) * 3,
        cases.empty_cache(40, 2, 16, 512, kv_dtype, kv_dtype),
    )
    found, expected = (
        stored_by(ops, qkv, rotary, shape, cache=cases.in_pages(empty)) for ops in (kernels, reference)
    )
    assert_near(found[0], expected[0], HALF)
    for stored, wanted in zip(found[1:], expected[1:]):
        if only_queries:
            assert stored.isnan().all()
        else:
            assert_near(stored, wanted, HALF, 5 if kv_dtype == INT8 else 1)


@pytest.mark.parametrize("activation", ["gelu", "clamped"])
@pytest.mark.parametrize("tokens", [1, 3, 65])
def test_activations(tokens, activation, monkeypatch):
    monkeypatch.setattr("nanovllm.ops.kernels.matmul.gemm_tiles.MANY_TOKENS", 0)  # then 65 go to cuBLAS
    weight = cases.weight(24, 64, HALF, bias=True)._replace(activation=activation)
    x, plain = randn(tokens, 64, dtype=HALF) * 5, weight._replace(bias=weight.bias.float())
    assert_near(
        kernels.linear(x, weight, gated=True), reference.linear(x.float(), plain, gated=True), HALF, 2
    )


def test_gelu_gate_soft_cap_and_look_up():
    x, gate = randn(3, 4, 1100)[:, 2], randn(3, 1100) * 4
    assert_near(kernels.gelu_gate(x, gate), reference.gelu_gate(x, gate), F32)
    gate[0, :2] = torch.tensor([1e30, -1e30])
    assert_near(kernels.soft_cap(gate.clone(), 3.0), reference.soft_cap(gate, 3.0), F32)
    table, ids = HostTable(torch.randn(9, 1100), x.device), torch.tensor([8, 0, 3], device=DEVICE).int()
    assert torch.equal(kernels.look_up(table.values, ids), reference.look_up(table.values, ids))


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("depth", [1, 2, 3])
def test_post_norms(tokens, depth):
    """Each term is added to the next, and the last to the stream. Five tokens leave split-K pending."""
    inputs, hidden = randn(tokens, 512, dtype=HALF), randn(tokens, 72, dtype=HALF)
    weights, norms = [cases.weight(72, 512, HALF) for _ in range(depth)], [cases.norm(72) for _ in range(4)]
    results = []
    for ops in kernels, reference:
        term, *others = (ops.project(inputs, weight) for weight in weights)
        for other, norm in zip(others, norms):
            ops.add_normalized(other, term, norm)
            term = other
        ops.add_normalized(
            x := Residual(hidden.clone()), term, norms[2], torch.full((1,), 0.7, device=DEVICE)
        )
        results.append(torch.cat([ops.normalize(x, norms[3]), x.hidden]))
    assert_near(*results, HALF, 2)


@pytest.mark.parametrize(
    ("ops", "tokens", "count"), [(kernels, 1, 3), (kernels, 2, 3), (kernels, 2, 32), (InvariantOps(), 1, 3)]
)
def test_experts_whose_router_reads_another_norm(ops, tokens, count):
    experts = cases.with_extras(cases.experts(count, 2, 32, 16, F32), "gelu", F32)
    x, norms, results = randn(tokens, 32) * 3, [cases.norm(32) for _ in range(3)], []
    for each in ops, reference:
        results.append(each.normalize(each.project_experts(Residual(x), *norms[:2], experts), norms[2]))
    assert_near(*results, F32)


@pytest.mark.parametrize("width", [96, 256])
def test_every_mxfp4_code_is_exact_at_any_scale(width):
    blocks = torch.randint(256, (1, 8, width // 32, 16), dtype=torch.uint8, device=DEVICE)
    scales = torch.randint_like(blocks[..., 0], 90, 150)
    codes = torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2).int()
    exponent, mantissa = codes >> 1 & 3, (codes & 1) / 2  # the format is e2m1
    values = torch.where(exponent > 0, (1 + mantissa) * 2.0 ** (exponent - 1), mantissa) * (
        1 - codes // 8 * 2
    )
    expected = (values * 2.0 ** (scales[..., None] - 127.0)).view(8, width)
    weight = mxfp4.pack(blocks, scales)
    assert torch.equal(weight.of_expert(0).values(F32), expected)
    dtype = torch.bfloat16 if DEVICE == "cuda" else F32
    x, members = torch.eye(width, dtype=dtype, device=DEVICE), torch.arange(width, device=DEVICE).int()[None]
    out, tile = x.new_empty(width, 8), Tile(128, 16, 128, 4, 2, "int4")
    cases.run_tile(out, x, weight, tile, counts=members[:, -1] + 1, members=members)
    assert torch.equal(out.T.float(), expected)


@pytest.mark.parametrize(
    ("make", "tokens"),
    [
        (cases.mxfp4_weight, 1), (cases.mxfp4_weight, 5), (cases.mxfp4_weight, 40), (cases.int4_weight, 1),
        (cases.w8a8_weight, 5),
    ],
)  # fmt: skip
def test_experts_with_biases_and_scales(make, tokens):
    experts = cases.with_extras(cases.experts_of(make, 3, 2, 160, 32, HALF), "clamped", HALF)
    check_experts(experts, tokens, HALF, slack=2)


@gpu
@pytest.mark.parametrize("kv_dtype", [HALF, INT8])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window"),
    [(64, 8, 64, 128), (64, 8, 64, None), (16, 8, 256, 1024), (16, 2, 512, None), (16, 1, 512, None)],
)
def test_real_heads(heads, kv_heads, head_dim, window, kv_dtype):
    chunks = [(1500 + i, 1) for i in range(20)] + [(0, 1300), (1400, 300), (3, 1)]
    shape, options = (kv_dtype, kv_heads, 16), {"num_sms": 132, "shared": [(range(12), 1024)]}
    check_attention(chunks, heads, head_dim, shape, window, head_dim == 64, **options)
    check_attention(chunks[:1], heads, head_dim, shape, window, head_dim == 64, num_sms=132)


@gpu
def test_real_experts_of_gpt_oss_and_gemma():
    gpt_oss = cases.with_extras(cases.experts_of(cases.mxfp4_weight, 8, 4, 2880, 2880, HALF), "clamped", HALF)
    for experts in gpt_oss, cases.with_extras(cases.experts(16, 8, 2816, 704, HALF), "gelu", HALF):
        for tokens in 1, 4, 16, 40, 80, 600:
            check_experts(experts, tokens, HALF, slack=2)
