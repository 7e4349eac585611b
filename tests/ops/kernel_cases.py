"""Random inputs for the ops. Kernels run on the GPU if there is one, and in Triton's interpreter if not."""

import numpy as np
import torch
from torch.nn import functional as F

from nanovllm.ops import int4, mxfp4
from nanovllm.ops.kernels.matmul import dispatch
from nanovllm.ops.kernels.matmul.operands import Matmul
from nanovllm.ops.kernels.triton_ops import TritonOps
from nanovllm.ops.quantize import W8A8, compact_scales, quantize_heads, quantize_matrix, quantize_rows
from nanovllm.ops.torch_ops import TorchOps
from nanovllm.ops.types import Batch, Experts, KVCache, Norm, Residual, Rotary, SamplingTensors, Weight
from nanovllm.runtime.caches.tiles import Tiler

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16  # the interpreter's bf16 matmuls are wrong
QUANTIZED = torch.int8, torch.float8_e4m3fn, torch.float8_e5m2
kernels, reference = TritonOps(), TorchOps()


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def assert_near(actual, expected, dtype, slack=1):
    """Each row on its own, so that one wrong row cannot hide among many."""
    assert actual.shape == expected.shape
    actual, expected = actual.float().flatten(1), expected.float().flatten(1)
    error = (actual - expected).norm(dim=1) / (expected.norm(dim=1) + 1e-9)
    assert error.max() < slack * {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}[dtype]


def linear(ops, x, weight, norm=None, gated=False):
    return ops.norm_linear(Residual(x), norm, weight, gated) if norm else ops.linear(x, weight, gated=gated)


def run_tile(out, x, weight, tile, **options):
    dispatch.run(Matmul(out, Residual(x), weight, tile, **options))


def norm(width):
    return Norm(torch.rand(width, device=DEVICE) + 0.5, 1e-5)


def weight(height, width, dtype, fp8=False, bias=False):
    # Columns differ in size, so that the blocks' scales do.
    matrix = randn(height, width) * torch.linspace(0.3, 2, width, device=DEVICE) * width**-0.5
    made = quantize_matrix(matrix) if fp8 else Weight(matrix.to(dtype))
    return made._replace(bias=randn(height, dtype=dtype) if bias else None)


def experts(count, top_k, hidden, width, dtype, fp8=False, renormalize=True):
    def stacked(*shape):
        each = [weight(*shape, dtype, fp8) for _ in range(count)]
        scales = torch.stack([w.scales for w in each]) if fp8 else None
        return Weight(torch.stack([w.data for w in each]), each[0].format, scales)

    return Experts(
        weight(count, hidden, dtype), stacked(2 * width, hidden), stacked(hidden, width), top_k, renormalize
    )


def int4_weight(height, width, dtype, group=32, bias=False):
    codes, zeros = (
        torch.randint(low, high, (height, n), dtype=torch.uint8, device=DEVICE)
        for low, high, n in ((0, 16, width), (5, 11, width // group))
    )
    scales = ((torch.rand(zeros.shape, device=DEVICE) + 0.3) * width**-0.5 / 4).half()
    return int4.pack(codes, zeros, scales)._replace(bias=randn(height, dtype=dtype) if bias else None)


def mxfp4_weight(height, width, dtype):
    blocks = torch.randint(256, (height, width // 32, 16), dtype=torch.uint8, device=DEVICE)
    middle = 125 - width.bit_length() // 2
    return mxfp4.pack(blocks, torch.randint_like(blocks[..., 0], middle - 2, middle + 2))


def w8a8_weight(height, width, dtype, by_row=True, bias=False):
    plain = weight(height, width, dtype, bias=bias)
    made = quantize_rows(plain.data) if by_row else compact_scales(quantize_matrix(plain.data))
    return made._replace(bias=plain.bias, format=W8A8)


def experts_of(make, count, top_k, hidden, width, dtype, **options):
    """`make` is int4_weight, mxfp4_weight or w8a8_weight."""

    def stacked(*shape):
        each = [make(*shape, dtype, **options) for _ in range(count)]
        data, scales = torch.stack([w.data for w in each]), torch.stack([w.scales for w in each])
        return each[0]._replace(data=data, scales=scales)

    return Experts(
        weight(count, hidden, dtype), stacked(2 * width, hidden), stacked(hidden, width), top_k, True
    )


def with_extras(experts, activation, dtype):
    """Biases that are large enough to be clamped, and a scale for each expert."""
    gate_up, down = (w._replace(bias=randn(*w.shape[:2], dtype=dtype) * 4) for w in experts[1:3])
    scales = torch.rand(len(down.data), device=DEVICE) + 0.5
    return experts._replace(gate_up=gate_up._replace(activation=activation), down=down, expert_scales=scales)


def rotary(kv_heads, head_dim, qk_norm=True, balance=False, rotated=None):
    angles = randn(512, (rotated or head_dim) // 2)
    norms = (norm(head_dim), norm(head_dim)) if qk_norm else (None, None)
    factors = torch.rand(kv_heads, head_dim, device=DEVICE) + 0.5 if balance else None
    return Rotary(*norms, torch.cat([angles.cos(), angles.sin()], 1), factors)


def empty_cache(num_blocks, kv_heads, block_size, head_dim, key_dtype, value_dtype):
    """Every byte is 0xFF, which is NaN in each floating-point type."""

    def poisoned(dtype, *tail):
        shape = num_blocks, kv_heads, block_size, *tail
        size = int(np.prod(shape)) * dtype.itemsize
        return torch.full((size,), 255, dtype=torch.uint8, device=DEVICE).view(dtype).view(shape)

    dtypes = key_dtype, value_dtype
    scales = [poisoned(torch.float32) if dtype in QUANTIZED else None for dtype in dtypes]
    return KVCache(*(poisoned(dtype, head_dim) for dtype in dtypes), *scales)


def in_pages(cache):
    """A copy whose blocks lie in pages, with NaN around each."""
    tensors = [each.view(torch.uint8).flatten(1) for each in cache[:4] if each is not None]
    padded = [F.pad(each, (0, 48 + -each.shape[1] % 16), value=255) for each in tensors]
    parts = iter(torch.cat(padded, 1).split([each.shape[1] for each in padded], 1))

    def place(x):
        return next(parts)[:, : x[0].nbytes].view(x.dtype).view(x.shape)

    return KVCache(*(None if each is None else place(each) for each in cache[:4]))


def block_tables(chunks, block_size, shared=(), first_block=1):
    """Scattered blocks for each (start, count). `shared` lists (requests, tokens in common)."""
    width = max(start + count for start, count in chunks) // block_size + 1
    tables = np.random.default_rng(0).permutation(len(chunks) * width).reshape(-1, width) + first_block
    for requests, tokens in shared:
        tables[list(requests), : tokens // block_size] = tables[requests[0], : tokens // block_size]
    return tables.astype(np.int32)


def batch(chunks, tables, cache, heads, num_sms=8, padding=3, tiler=Tiler, **options):
    """With `verifies_drafts`, each token becomes a chunk of its own."""
    _, kv_heads, block_size, _ = cache.keys.shape
    starts, counts = np.array(chunks, np.int32).T
    rows = np.arange(len(chunks), dtype=np.int32)
    positions = np.concatenate([np.arange(start, start + count) for start, count in chunks])
    slots = tables[rows.repeat(counts), positions // block_size] * block_size + positions % block_size
    chunk_array = np.array([rows, counts.cumsum() - counts, counts, starts + counts]).T
    if options.get("verifies_drafts"):
        ones = np.ones_like(positions)
        chunk_array = np.array([rows.repeat(counts), ones.cumsum() - 1, ones, positions + 1]).T
    sizes = kv_heads, heads // kv_heads, block_size, num_sms
    tiles = tiler(*sizes, False, "window" not in options, **options).tiles(chunk_array, tables)

    def tensor(array):
        return torch.tensor(np.ascontiguousarray(array, np.int32), device=DEVICE)

    def padded(array):  # flash_chunks, the only flat one, is never in a graph
        return tensor(np.pad(array, ((0, padding), (0, 0))) if array.ndim == 2 else array)

    tiles = tiles._make(map(padded, tiles))
    return Batch(tensor(positions), tensor(slots), padded(chunk_array), tensor(tables), tiles)


def fill(cache, chunks, tables):
    """Write random keys and values to the slots that the chunks can see, and to no others."""
    _, kv_heads, block_size, head_dim = cache.keys.shape
    for table, (start, count) in zip(tables, chunks):
        blocks, places = _where(table, start + count, block_size)
        for stored, scales in (cache.keys, cache.key_scales), (cache.values, cache.value_scales):
            x = randn(len(blocks), kv_heads, head_dim) * (
                0.5 + torch.rand(len(blocks), kv_heads, 1, device=DEVICE)
            )
            if scales is not None:
                x, scales[blocks, :, places] = quantize_heads(x, stored.dtype)
            stored.view(torch.uint8)[blocks, :, places] = x.to(stored.dtype).view(torch.uint8)


def read(cache, blocks, places):
    """Keys and values as [tokens, kv_heads, head_dim] fp32."""
    return [
        stored.view(torch.uint8)[blocks, :, places].view(stored.dtype).float()
        * (1 if scales is None else scales[blocks, :, places][..., None])
        for stored, scales in ((cache.keys, cache.key_scales), (cache.values, cache.value_scales))
    ]


def dense_attention(q, cache, chunks, tables, window=None, sinks=None):
    """The textbook formula, a request at a time in fp64. It knows nothing of tiles."""
    results = []
    for table, (start, count), queries in zip(tables, chunks, q.split([count for _, count in chunks])):
        k, v = read(cache, *_where(table, start + count, cache.keys.shape[2]))
        k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", queries.double(), k) / q.shape[2] ** 0.5
        future = torch.ones(count, start + count, dtype=torch.bool, device=DEVICE).triu(start + 1)
        past = torch.ones_like(future).tril(start - (window or start + count))
        scores = F.pad(scores.masked_fill(future | past, -torch.inf), (0, 1), value=-torch.inf)
        if sinks is not None:
            scores[..., -1] = sinks[:, None]
        results.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :-1], v))
    return torch.cat(results).flatten(1)


def sampling(rows):
    """From (temperature, top_p, min_p, top_k) for each row."""
    *floats, top_k = (torch.tensor(column, device=DEVICE) for column in zip(*rows))
    noise = [torch.randint(-(2**31), 2**31, (len(rows),), device=DEVICE).int() for _ in "ab"]
    return SamplingTensors(*(column.float() for column in floats), top_k.int(), *noise)


def _where(table, length, block_size):
    positions = torch.arange(length, device=DEVICE)
    return torch.tensor(table, device=DEVICE).long()[positions // block_size], positions % block_size
