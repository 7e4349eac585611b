"""Each Triton kernel against its PyTorch reference, on ragged shapes."""

from itertools import product

import pytest
import torch
import triton
from torch.nn import functional as F

from nanovllm.ops import flash
from nanovllm.ops.cpu import CpuOps
from nanovllm.ops.kernels.launch import capability, only_compile
from nanovllm.ops.kernels.matmul import dispatch, gemm_tiles, matvec
from nanovllm.ops.kernels.matmul.operands import Tile
from nanovllm.ops.quantize import FP8, TOP_CODE, compact_scales
from nanovllm.ops.tiled import TiledOps
from nanovllm.ops.types import Residual, Weight
from tests.ops import kernel_cases as cases
from tests.ops.kernel_cases import DEVICE, HALF, QUANTIZED, assert_near, kernels, randn, reference

# The interpreter computes masked lanes too, and NumPy remarks on what it finds there.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
INT8, E4M3, E5M2 = QUANTIZED
F16, F32 = torch.float16, torch.float32


def added(ops, op, residual, x, weights, scale):
    stream = Residual(residual.clone())
    getattr(ops, op)(stream, x, weights, scale)
    ops.flush(stream)
    return stream.hidden


def assert_adds_alike(op, residual, x, weights, slack=1):
    """Both the new residual and its norm, whether a flush or the next norm finishes the addition."""
    expected, norm = added(reference, op, residual, x, weights, 0.7), cases.norm(residual.shape[1])
    stream = Residual(residual.clone())
    getattr(kernels, op)(stream, x, weights, 0.7)
    flushed = Residual(stream.hidden.clone(), stream.pending)
    kernels.flush(flushed)
    assert_near(flushed.hidden, expected, x.dtype, slack)
    assert_near(
        kernels.normalize(stream, norm), reference.normalize(Residual(expected), norm), x.dtype, slack
    )
    kernels.flush(stream)  # must not add a second time
    assert_near(stream.hidden, expected, x.dtype, slack)


@pytest.mark.parametrize(  # fp32 has only one tile
    ("tokens", "dtype"), [*product([1, 3, 40, 130, 260], [HALF]), *product([1, 3, 40, 260], [F32])]
)
@pytest.mark.parametrize("fp8", [False, True])
def test_matmuls(tokens, dtype, fp8, monkeypatch):
    monkeypatch.setattr(matvec, "MOST_ROWS", 0)  # so that a short matrix takes the kernels of a real one
    width = 2200 if tokens == 1 else 200
    x, norm = randn(tokens, width, dtype=dtype) * 3, cases.norm(width)
    plain, biased = cases.weight(74, width, dtype, fp8), cases.weight(74, width, dtype, fp8, bias=True)
    for arguments in (plain,), (biased, norm), (biased, norm, True):
        assert_near(
            cases.linear(kernels, x, *arguments), cases.linear(reference, x, *arguments), dtype, slack=2
        )
    assert_adds_alike("add_linear", randn(tokens, 74, dtype=dtype), x, biased)


@pytest.mark.parametrize(("dtype", "fp8"), [(HALF, False), (HALF, True), (F32, False)])
def test_a_few_tokens_each_read_a_short_matrix(dtype, fp8):
    x, norm = randn(5, 1100, dtype=dtype) * torch.arange(1, 6, device=DEVICE)[:, None], cases.norm(1100)
    weight = cases.weight(18, 1100, dtype, fp8, bias=True)
    assert dispatch.choose_tile(x, weight).kernel == "matvec"
    for arguments in (weight,), (weight, norm, True):
        assert_near(
            cases.linear(kernels, x, *arguments), cases.linear(reference, x, *arguments), dtype, slack=2
        )
    assert_adds_alike("add_linear", randn(5, 18, dtype=dtype), x, weight)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    ("tokens", "width", "splits"), [(3, 512, 2), (5, 960, 3), (40, 1152, 4), (130, 1024, 4)]
)
def test_split_k_matmuls(tokens, width, splits, fp8, monkeypatch):
    x, weight = randn(tokens, width, dtype=HALF), cases.weight(74, width, HALF, fp8)
    assert_adds_alike("add_linear", randn(tokens, 74, dtype=HALF), x, weight)
    # On SM90, add_linear gives a few 16-bit tokens to the TMA kernel. Other cards give them to this one.
    monkeypatch.setattr(gemm_tiles, "capability", lambda device: 0)  # the same splits on every card
    monkeypatch.setattr(gemm_tiles, "count_sms", lambda device: 132)
    tile, sums = gemm_tiles.choose_tile(x, weight, may_split=True), x.new_empty(tokens, splits, 74, dtype=F32)
    assert tile.splits == splits
    tile = tile._replace(stages=2)  # so that it fits every card's shared memory
    cases.run_tile(sums.flatten(0, 1), x, weight, tile)
    assert_near(sums.sum(1), reference.linear(x, weight), HALF, slack=2)


TMA_TILES = [
    Tile(16, 32, 256, 2, 3, "tma", prefetches=True),
    Tile(16, 64, 128, 4, 6, "tma", prefetches=True),
    Tile(32, 64, 256, 4, 4, "tma"),
]
FP8_TMA_TILES = [
    Tile(128, 128, 128, 8, 4, "tma"),
    Tile(128, 128, 64, 4, 4, "tma"),
    Tile(32, 128, 128, 8, 6, "tma"),
]


@pytest.mark.parametrize(
    ("tile", "tokens", "fp8"),
    [*product(TMA_TILES, [3, 16], [False]), *product(FP8_TMA_TILES, [150], [True])],
    ids=str,
)
def test_tma_matmuls_read_nothing_beyond_their_edges(tile, tokens, fp8):
    if capability(torch.device(DEVICE)) not in (0, 90):
        pytest.skip("only SM90 runs this kernel")

    def amid_nan(tensor):
        return F.pad(tensor.float(), (0, 0, 64, 64), value=torch.nan).to(tensor.dtype)[64:-64]

    width = 592 if fp8 else 600  # a row is a multiple of 16 bytes, but not of 32
    x, weight, norm = (
        amid_nan(randn(tokens, width, dtype=HALF)),
        cases.weight(74, width, HALF, fp8, bias=True),
        cases.norm(width),
    )
    weight = weight._replace(data=amid_nan(weight.data))
    for gated in False, True:
        expected = cases.linear(reference, x, weight, norm, gated)
        cases.run_tile(out := torch.empty_like(expected), x, weight, tile, norm=norm, gated=gated)
        assert_near(out, expected, HALF, slack=2)
    cases.run_tile(out := x.new_ones(tokens, 74), x, weight, tile, add_scale=0.5)
    assert_near(out, 1 + 0.5 * reference.linear(x, weight), HALF)
    weight, sums = weight._replace(bias=None), x.new_empty(tokens, 3, 74, dtype=F32)
    cases.run_tile(sums.flatten(0, 1), x, weight, tile._replace(splits=3))
    assert_near(sums.sum(1), reference.linear(x, weight), HALF)


def test_a_matrix_that_the_copy_engine_cannot_read_takes_the_other_kernel():
    x, weight = randn(3, 204, dtype=HALF), cases.weight(74, 204, HALF)
    assert_adds_alike("add_linear", randn(3, 74, dtype=HALF), x, weight)
    x, shifted = randn(3, 200, dtype=HALF), Weight(weight.data.flatten()[1 : 1 + 74 * 200].view(74, 200))
    assert_adds_alike("add_linear", randn(3, 74, dtype=HALF), x, shifted)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "fp8"), [(HALF, False), (F16, False), (F32, False), (HALF, True)])
@pytest.mark.parametrize(("hidden", "width"), [(2048, 512), (1024, 3072), (2560, 9728), (4096, 12_288)])
def test_a_real_mlp_on_each_side_of_each_change_of_kernel(hidden, width, dtype, fp8):
    gate_up, down = cases.weight(2 * width, hidden, dtype, fp8), cases.weight(hidden, width, dtype, fp8)
    for tokens in 1, 2, 16, 17, 32, 33, 64, 65, 128, 129, 192, 193, 256, 257:
        x, norm = randn(tokens, hidden, dtype=dtype), cases.norm(hidden)
        inner = cases.linear(reference, x, gate_up, norm, gated=True)
        assert_near(cases.linear(kernels, x, gate_up, norm, gated=True), inner, dtype, slack=2)
        assert_adds_alike("add_linear", x, inner, down)


@pytest.mark.parametrize("tokens", [1, 5, 40, 130, 300])
def test_one_scale_for_each_block_gives_what_one_for_each_row_gives(tokens):
    x, by_row = randn(tokens, 256, dtype=HALF), cases.weight(256, 256, HALF, fp8=True)
    by_row.scales[128:] *= 3
    by_block, expected = compact_scales(by_row), reference.linear(x, by_row, gated=True)
    assert by_block.scales.shape == (2, 2)
    assert torch.equal(reference.linear(x, by_block, gated=True), expected)
    assert_near(kernels.linear(x, by_block, gated=True), expected, HALF, slack=2)
    by_row.scales[5] *= 2
    assert compact_scales(by_row) is by_row


def test_kernels_run_and_compile_again_after_an_interrupted_compile(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(triton.AsyncCompileMode, "__exit__", interrupt)  # where it waits for its threads
        only_compile(lambda: None)
    x, norm = randn(3, 40), cases.norm(40)
    only_compile(lambda: kernels.normalize(Residual(x), norm))
    assert_near(kernels.normalize(Residual(x), norm), reference.normalize(Residual(x), norm), F32)


def test_every_fp8_weight_is_dequantized_exactly():
    codes = torch.tensor([c for c in range(256) if c % 128 != 127], dtype=torch.uint8, device=DEVICE).view(
        E4M3
    )
    weight = Weight(codes[:, None].contiguous(), FP8, torch.ones(254, 1, device=DEVICE))
    assert torch.equal(kernels.linear(torch.ones(1, 1, device=DEVICE), weight)[0], codes.float())


@pytest.mark.parametrize(
    ("tokens", "dtype", "fp8"),
    [*product([1, 5, 70, 200], [HALF], [False, True]), *product([1, 5, 70], [F32], [False])],
)
def test_experts(tokens, dtype, fp8):
    experts = cases.experts(6, 3, 136, 24, dtype, fp8, renormalize=dtype == HALF)
    x = randn(tokens, 136, dtype=dtype)
    # The router reads six channels that are far apart in every row, so rounding cannot change its choice.
    experts.router.data.copy_(torch.eye(6, 136))
    x[:, :6] = torch.rand(tokens, 6).argsort() / 2
    assert_adds_alike("add_experts", randn(tokens, 136, dtype=dtype) / 10, x, experts, slack=2)


def test_a_few_tokens_among_many_experts_are_not_grouped():
    experts, x = cases.experts(48, 2, 136, 24, HALF), randn(3, 136, dtype=HALF)
    experts.router.data.copy_(torch.eye(48, 136))
    x[[0, 0, 1, 1, 2, 2], [5, 40, 40, 7, 47, 0]] = torch.tensor([9, 8] * 3).to(x)  # two tokens share one
    assert not kernels.groups(3, experts) and kernels.groups(4, experts)
    assert_adds_alike("add_experts", randn(3, 136, dtype=HALF) / 10, x, experts, slack=2)


def test_a_row_of_nan_leaves_the_other_rows_experts_alone():
    experts, x = cases.experts(6, 3, 136, 24, F32, renormalize=False), randn(5, 136)
    expected = added(reference, "add_experts", torch.zeros_like(x), x, experts, 1.0)
    x[0] = torch.nan
    actual = added(kernels, "add_experts", torch.zeros_like(x), x, experts, 1.0)
    assert actual[0].isnan().all()
    assert_near(actual[1:], expected[1:], F32)


# dtype, the cache's key and value types, heads, KV heads, head_dim, block size
SHAPES = [
    (HALF, HALF, HALF, 4, 2, 128, 16),
    (HALF, HALF, HALF, 9, 3, 64, 16),
    (HALF, HALF, HALF, 5, 1, 80, 7),
    (F16, F16, F16, 16, 1, 16, 256),
    (F32, F32, F32, 2, 2, 32, 16),
    (HALF, INT8, INT8, 6, 1, 128, 16),
    (HALF, E4M3, E4M3, 4, 2, 128, 16),
    (HALF, E5M2, E5M2, 3, 1, 64, 16),
    (HALF, HALF, E4M3, 8, 1, 64, 16),
    (F32, INT8, INT8, 4, 2, 32, 16),
]
each_shape = pytest.mark.parametrize(
    "shape", SHAPES, ids=lambda s: "-".join(map(str, s)).replace("torch.", "")
)
each_attention = pytest.mark.parametrize(
    "ops", [kernels, TiledOps(), reference, CpuOps()], ids=["kernels", "tiled", "reference", "cpu"]
)


def stored_by(ops, qkv, rotary, shape, first_block=1, cache=None):
    _, key_dtype, value_dtype, heads, kv_heads, head_dim, block_size = shape
    chunks = [(300, 1), (13, len(qkv) - 1)]
    tables = cases.block_tables(chunks, block_size, first_block=first_block)
    cache = cache or cases.empty_cache(
        tables.max() + 1, kv_heads, block_size, head_dim, key_dtype, value_dtype
    )
    batch = cases.batch(chunks, tables, cache, heads)
    q = ops.rope_and_store(qkv, rotary, cache, batch)
    return q, *cases.read(cache, batch.slots // block_size, batch.slots % block_size)


@each_shape
def test_rope_and_store(shape):
    dtype, _, value_dtype, heads, kv_heads, head_dim, _ = shape
    qkv = randn(9, (heads + 2 * kv_heads) * head_dim, dtype=dtype)
    rotary = cases.rotary(kv_heads, head_dim, qk_norm=heads % 2 == 0, balance=value_dtype in QUANTIZED)
    results = zip(shape[:3], stored_by(kernels, qkv, rotary, shape), stored_by(reference, qkv, rotary, shape))
    for stored_as, actual, expected in results:
        if stored_as in QUANTIZED:  # a value on a boundary may go to either code
            assert actual.isclose(expected, rtol=1e-4).float().mean() > 0.99
            assert_near(actual, expected, F16, slack=25)
        else:
            assert_near(actual, expected, dtype)


@pytest.mark.parametrize("quantized", QUANTIZED)
def test_every_code_and_midpoint_is_rounded_as_torch_does(quantized):
    top = TOP_CODE[quantized]
    codes = torch.arange(256, device=DEVICE).byte().view(quantized).float()
    codes = codes[codes.abs() <= top].unique()
    values = torch.cat([codes, (codes[1:] + codes[:-1]) / 2, codes * 0.99])
    values = torch.cat([values, values.new_zeros(-len(values) % 127)]).view(-1, 127)
    values = torch.cat([values, values.new_full((len(values), 1), top)], 1)  # so that the scale is 1
    shape = F32, quantized, quantized, 1, 1, 128, 16
    _, _, stored = stored_by(kernels, values.repeat(1, 3), cases.rotary(1, 128, qk_norm=False), shape)
    expected = values.round() if quantized == INT8 else values.to(quantized).float()
    assert torch.equal(stored[:, 0], expected)


@each_attention
@pytest.mark.parametrize("quantized", QUANTIZED)
def test_zeros_and_huge_values_stay_finite_in_an_8_bit_cache(ops, quantized):
    chunks, sizes = [(0, 4), (0, 1)], torch.tensor([0, 1000, 1e30, 1, 0], device=DEVICE)
    tables = cases.block_tables(chunks, 16)
    cache = cases.empty_cache(3, 2, 16, 32, quantized, quantized)
    batch = cases.batch(chunks, tables, cache, 4)
    q = ops.rope_and_store(randn(5, 8 * 32) * sizes[:, None], cases.rotary(2, 32, False, True), cache, batch)
    out = ops.attention(q, cache, batch)
    assert out.isfinite().all()
    assert not out[[0, 4]].any()


@each_shape
@each_attention
def test_attention(ops, shape):
    dtype, key_dtype, value_dtype, heads, kv_heads, head_dim, block_size = shape
    chunks = [(0, 1), (15, 1), (0, 70), (16, 1), (290, 1), (131, 2), (100, 33)]
    tables = cases.block_tables(chunks, block_size)
    cache = cases.empty_cache(tables.max() + 1, kv_heads, block_size, head_dim, key_dtype, value_dtype)
    cases.fill(cache, chunks, tables)
    q = randn(109, heads, head_dim, dtype=dtype) * 2
    batch = cases.batch(chunks, tables, cache, heads)
    assert batch.tiles.merges[:, 2].max() > 1, "the long context is meant to be split"
    # An 8-bit cache is read as fp16, and prefill rounds it twice: once the scale, and once the product.
    precision, slack = (F16, 2) if value_dtype in QUANTIZED and dtype != torch.bfloat16 else (dtype, 1)
    expected = cases.dense_attention(q, cache, chunks, tables)
    assert_near(ops.attention(q, cache, batch), expected, precision, slack)


@pytest.mark.parametrize("dtype", [F32, HALF])
@pytest.mark.parametrize("lead", [-300, 50, 64, 85, 300])
def test_prefill_when_one_early_score_is_far_from_all_others(dtype, lead):
    """exp(lead) is that position's weight if a tile keeps its own highest score. fp32 ends at exp(88.7)."""
    chunks, heads, head_dim = [(0, 200), (150, 40)], 4, 64
    tables = cases.block_tables(chunks, 16)
    cache = cases.empty_cache(tables.max() + 1, 2, 16, head_dim, dtype, dtype)
    cases.fill(cache, chunks, tables)
    cache.keys[..., 0] = 0
    cache.keys[tables[:, 1].tolist(), :, 3, 0] = lead
    cache.values[tables[:, 1].tolist(), :, 3] *= 1000
    q = randn(240, heads, head_dim, dtype=dtype)
    q[::7, 0, 0], q[:, 1:, 0] = head_dim**0.5, 0  # only a few rows of each tile see the lead
    out = kernels.attention(q, cache, cases.batch(chunks, tables, cache, heads))
    assert_near(out, cases.dense_attention(q, cache, chunks, tables), dtype, slack=4 if dtype == F32 else 1)


@pytest.mark.parametrize(("kv_dtype", "heads"), [(HALF, 4), (E4M3, 4), (INT8, 12)])
@each_attention
def test_attention_over_shared_prefixes(ops, kv_dtype, heads):
    chunks = [(500 + 3 * i, 1) for i in range(18)] + [(40, 1), (480, 5)]
    shared = [(range(12), 320), (range(4), 496), ([13, 15, 17, 19], 400)]
    tables = cases.block_tables(chunks, 16, shared)
    cache = cases.empty_cache(tables.max() + 1, 2, 16, 128, kv_dtype, kv_dtype)
    cases.fill(cache, chunks, tables)
    q = randn(24, heads, 128, dtype=HALF) * 2
    batch = cases.batch(chunks, tables, cache, heads)
    assert set(batch.tiles.shared[:, 2].tolist()) >= {320, 496, 400}
    assert_near(ops.attention(q, cache, batch), cases.dense_attention(q, cache, chunks, tables), HALF)


@pytest.mark.parametrize(("kv_dtype", "heads"), [(HALF, 8), (INT8, 6)])
@each_attention
def test_attention_of_drafts_is_causal(ops, kv_dtype, heads, monkeypatch):
    monkeypatch.setattr("nanovllm.runtime.caches.shared_prefixes.MIN_SAVED_TOKENS", 0)
    chunks = [(0, 3), (62, 4), (20, 1), (141, 7), (150, 2)]  # the second crosses the edge of a split
    tables = cases.block_tables(chunks, 16, [([3, 4], 128)])
    cache = cases.empty_cache(tables.max() + 1, 2, 16, 128, kv_dtype, kv_dtype)
    cases.fill(cache, chunks, tables)
    q = randn(17, heads, 128, dtype=HALF) * 2
    batch = cases.batch(chunks, tables, cache, heads, verifies_drafts=True)
    assert [1, 64, 66] in batch.tiles.decode[:, :3].tolist() and batch.tiles.shared[:, 4].max() == 9
    assert_near(ops.attention(q, cache, batch), cases.dense_attention(q, cache, chunks, tables), HALF)


@pytest.mark.gpu
def test_flash_attn_reads_the_same_pages():
    heads, kv_heads, head_dim = 16, 8, 128
    if obstacle := flash.obstacle(torch.device(DEVICE), HALF, head_dim, quantized_cache=False):
        pytest.skip(obstacle)
    for chunks in [(15, 1), (0, 700), (290, 1), (131, 2), (100, 33), (7, 1)], [(0, 50)]:
        tables = cases.block_tables(chunks, 16, first_block=131_200)  # past 2**31 elements
        cache = cases.empty_cache(tables.max() + 1, kv_heads, 16, head_dim, HALF, HALF)
        cases.fill(cache, chunks, tables)
        q = randn(sum(count for _, count in chunks), heads, head_dim, dtype=HALF) * 2
        batch = cases.batch(chunks, tables, cache, heads, uses_flash=True)
        assert not batch.tiles.prefill.any()
        assert_near(kernels.attention(q, cache, batch), cases.dense_attention(q, cache, chunks, tables), HALF)


# temperature, top_p, min_p, top_k
FILTERS = [
    (0, 1, 0, 0), (1, 1, 0, 0), (0.6, 0.95, 0, 20), (2, 0.5, 0, 0), (3, 1, 0, 2), (3, 1, 0.3, 0),
    (5, 0.9, 0.01, 4500), (1e-5, 0.9, 0, 0), (1, 1e-9, 0, 0), (9, 1, 1, 0), (1e20, 1, 0, 5), (0, 0, 0, 0),
]  # fmt: skip


@pytest.mark.parametrize("dtype", [HALF, F32])
@pytest.mark.parametrize("filtered", [False, True])
def test_the_sampler_draws_what_the_reference_draws(dtype, filtered):
    rows = FILTERS * (40 if DEVICE == "cuda" else 2)
    logits, sampling = randn(len(rows), 5003, dtype=dtype) * 2, cases.sampling(rows)
    logits[:, 7] = -torch.inf
    assert (
        kernels.sample(logits, sampling, filtered).tolist()
        == reference.sample(logits, sampling, filtered).tolist()
    )


@pytest.mark.parametrize("ops", [kernels, reference], ids=["kernels", "reference"])
@pytest.mark.parametrize("filtered", [False, True])
def test_the_sampler_flags_rows_that_are_not_finite(ops, filtered):
    logits = randn(5, 5003, dtype=HALF)
    logits[0], logits[1, 4000], logits[2, 5002], logits[3, 0], logits[4, 77] = (
        *[torch.nan] * 2,
        torch.inf,
        torch.nan,
        99,
    )
    sampling = cases.sampling([(1, 0.9, 0.1, 5)] * 3 + [(0, 1, 0, 0), (1, 0.9, 0, 0)])
    assert ops.sample(logits, sampling, filtered).tolist() == [-1, -1, -1, -1, 77]


@pytest.mark.gpu
@pytest.mark.parametrize("kv_dtype", [HALF, *QUANTIZED])
def test_blocks_past_2_to_the_31_elements(kv_dtype):
    cache = cases.empty_cache(131_200, 8, 16, 128, kv_dtype, kv_dtype)
    qkv, rotary = randn(71, 32 * 128, dtype=HALF), cases.rotary(8, 128)

    def prefill_then_decode(first_block):
        tables, results = cases.block_tables([(0, 71)], 16, first_block=first_block), []
        for start, count in (0, 70), (70, 1):
            batch = cases.batch([(start, count)], tables, cache, 16)
            q = kernels.rope_and_store(qkv[start : start + count], rotary, cache, batch)
            results.append(kernels.attention(q, cache, batch))
        return torch.cat(results)

    last = prefill_then_decode(131_195)
    assert last.isfinite().all()
    assert torch.equal(last, prefill_then_decode(1))


@pytest.mark.gpu
def test_logits_past_2_to_the_31_elements():
    logits = torch.empty(14_200, 151_936, dtype=HALF, device=DEVICE).normal_()
    sampling = cases.sampling([(0.8, 0.9, 0, 50)] * len(logits))
    last = type(sampling)(*(column[-4:] for column in sampling))
    for filtered in False, True:
        assert torch.equal(
            kernels.sample(logits, sampling, filtered)[-4:], reference.sample(logits[-4:], last, filtered)
        )


@pytest.mark.gpu
def test_activations_past_2_to_the_31_elements():
    x, norm = torch.empty(66_000, 32_768, dtype=HALF, device=DEVICE).normal_(), cases.norm(32_768)
    assert_near(kernels.normalize(Residual(x), norm)[-4:], reference.normalize(Residual(x[-4:]), norm), HALF)
    x, gate_up = randn(66_000, 64, dtype=HALF), cases.weight(32_768, 64, HALF)
    expected = reference.linear(x[-4:], gate_up, gated=True)
    assert_near(kernels.linear(x, gate_up, gated=True)[-4:], expected, HALF, slack=2)


@pytest.mark.gpu
def test_experts_results_past_2_to_the_31_elements():
    x = randn(66_000, 4096, dtype=HALF)
    experts = cases.experts(8, 8, 4096, 64, HALF)  # every token takes all, so rounding cannot change that
    actual = added(kernels, "add_experts", torch.zeros_like(x), x, experts, 1.0)
    expected = added(reference, "add_experts", torch.zeros_like(x[-4:]), x[-4:], experts, 1.0)
    assert_near(actual[-4:], expected, HALF, slack=2)
