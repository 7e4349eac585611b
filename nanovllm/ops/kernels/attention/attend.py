"""Paged attention. One kernel serves prefill, decode and shared prefixes; only the tiles differ.

ops/tiled.py describes the tiles, and does the same in PyTorch.

A program takes one tile and one KV head. For each token of the tile, it has a row for each query head that
reads that KV head, so keys and values are loaded once for them all. It loops over the context with an
online softmax (as in FlashAttention), in base 2 and fp32.

An online softmax subtracts the highest score so far, so that no weight overflows, and rescales its sums each
time that score rises. That is half of the work between the two matmuls. But bf16 and fp32 have room for
weights far above 1. So a prefill tile starts with its own positions, and keeps their highest score *fixed*
for all earlier ones. If its weights then turn out too large, it starts again with the online softmax.

With a sliding window the range is short and is masked at both ends, so one masked loop takes all of it.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanovllm.ops import flash
from nanovllm.ops.kernels.attention import loops
from nanovllm.ops.kernels.attention.pages import block_starts, page_bytes
from nanovllm.ops.kernels.codes import as_argument, pairs_to_fp16, to_fp16
from nanovllm.ops.kernels.launch import FEW_TOKENS, await_inputs, capability, cdiv, launch, power_of_2
from nanovllm.ops.quantize import KV_LIMIT, TOP_CODE
from nanovllm.ops.tiled import DECODE_ROWS, PREFILL_ROWS, SHARED_ROWS, SPLIT_STEP, UNSPLIT
from nanovllm.ops.types import Batch, KVCache

_KV_LIMIT, _UNSPLIT = tl.constexpr(KV_LIMIT), tl.constexpr(UNSPLIT)
_LOG2_E = tl.constexpr(math.log2(math.e))
_LARGEST_TOTAL = tl.constexpr(2.0**90)  # of a row's weights. With values below 2**37, sums stay within fp32


def attention(
    q: Tensor, cache: KVCache, batch: Batch, window: int | None = None, sinks: Tensor | None = None
) -> Tensor:
    (tokens, heads, head_dim), tiles = q.shape, batch.tiles
    out = flash.prefill(q, cache, batch) if tiles.flash_chunks.shape[0] else torch.empty_like(q)
    partial = q.new_empty(tiles.parts.shape[0], heads, head_dim, dtype=torch.float32)
    lse = partial.new_empty(partial.shape[:2])  # the log-sum-exp of each partial result's scores
    decode_rows = max(power_of_2(heads // cache.keys.shape[1]), DECODE_ROWS)
    attend(q, cache, batch, tiles.prefill, PREFILL_ROWS, window, sinks, out)
    attend(q, cache, batch, tiles.shared, SHARED_ROWS, window, sinks, None, partial, lse)
    attend(q, cache, batch, tiles.decode, decode_rows, window, sinks, out, partial, lse)
    if tiles.merges.shape[0]:
        chunk, step = (128, 8) if tokens <= FEW_TOKENS else (256, 4)  # fewer tokens have more parts each
        grid = tiles.merges.shape[0], cdiv(heads * head_dim, chunk)
        launch(_merge, grid, partial, lse, tiles.merges, sinks, out, heads, head_dim, chunk, step)
    return out.flatten(1)


def attend(
    q: Tensor, cache: KVCache, batch: Batch, tiles: Tensor, rows: int, window: int | None,
    sinks: Tensor | None, out: Tensor | None, partial: Tensor | None = None, lse: Tensor | None = None,
    invariant: bool = False,
) -> None:  # fmt: skip
    """Run one kind of tile, of at most `rows` query vectors. Without `partial`, they are prefill tiles.

    If `invariant`, a token's result has the same bits in any tile.
    """
    if not tiles.shape[0]:
        return
    (tokens, heads, head_dim), (_, kv_heads, block_size, _) = q.shape, cache.keys.shape
    (keys, key_format), (values, value_format) = as_argument(cache.keys), as_argument(cache.values)
    fixed = partial is None and not invariant and value_format == "unquantized" and q.dtype != torch.float16
    fixed = fixed and head_dim <= 256  # with wider heads, the softmax is little of the work
    few_tokens, sm = tokens <= FEW_TOKENS, capability(q.device)
    loop = loops.choose_loop(rows, head_dim, few_tokens, fixed, q.itemsize, keys.itemsize, sm)
    scale_late = value_format != "unquantized" and rows < SHARED_ROWS
    programs = rows // (loop.rows or rows)  # for each tile and KV head
    launch(
        _attend, (tiles.shape[0] * kv_heads * programs,),
        q, keys, values, cache.key_scales, cache.value_scales, tiles,
        None if partial is None else batch.tiles.parts, out, partial, lse,
        batch.positions, batch.block_tables, batch.block_tables.shape[1], sinks,
        kv_heads, heads // kv_heads, head_dim, max(power_of_2(head_dim), 32), block_size, page_bytes(cache),
        math.log2(math.e) / math.sqrt(head_dim),
        key_format, value_format, TOP_CODE[cache.values.dtype] if scale_late else 0.0,
        rows // programs, programs, loop.step, min(loop.step, SPLIT_STEP) % block_size == 0,
        fixed and not window, window,
        num_warps=loop.warps, num_stages=loop.stages, maxnreg=loop.registers,
        # With an 8-bit cache, fusing would let a huge score differ from its own maximum, and overflow.
        # And the compiler might fuse in the masked loop but not in the unmasked one, which is not invariant.
        enable_fp_fusion=not invariant and value_format == "unquantized",
    )  # fmt: skip


@triton.jit
def _load_blocks(table, first, end, BLOCK: tl.constexpr, STEP: tl.constexpr, ALIGNED: tl.constexpr):
    """The block of each of STEP positions. If ALIGNED, `first` is at the edge of a block."""
    row_ptr, ring = table  # a window's row is a ring of that many entries
    steps = tl.arange(0, STEP)
    if ring is not None:
        ptrs = row_ptr + (first + steps) // BLOCK % ring
    else:
        ptrs = row_ptr + first // BLOCK + steps // BLOCK if ALIGNED else row_ptr + (first + steps) // BLOCK
    return tl.load(ptrs, first + steps < end, 0)


@triton.jit
def _load_vectors(cache_ptr, places, WIDTH: tl.constexpr, PADDED: tl.constexpr, VECTORS, PAGE):
    """The load itself is masked: an unwritten slot may hold NaN, and 0 * NaN is NaN."""
    blocks, offsets, written = places
    channels = tl.arange(0, PADDED)[None, :]
    starts = block_starts(cache_ptr, blocks[:, None], VECTORS, WIDTH, PAGE)
    ptrs = cache_ptr + offsets[:, None] * WIDTH + channels + starts
    return tl.load(ptrs, written[:, None] & (channels < WIDTH), 0)


@triton.jit
def _load_scales(scales_ptr, places, VECTORS, PAGE):
    blocks, offsets, written = places
    return tl.load(scales_ptr + offsets + block_starts(scales_ptr, blocks, VECTORS, 1, PAGE), written, 0.0)


@triton.jit
def _attend_range(
    state, blocks, q, last_visible, cache_ptrs, table, head, start, end,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK: tl.constexpr,
    PAGE: tl.constexpr, SCALE: tl.constexpr, KEY_FORMAT: tl.constexpr, VALUE_FORMAT: tl.constexpr,
    LATE_TOP: tl.constexpr, STEP: tl.constexpr, ALIGNED: tl.constexpr, SM: tl.constexpr,
    MASKED: tl.constexpr, FIXED: tl.constexpr, window=None,
):  # fmt: skip
    """Add positions [start, end) to each row's weighted values, total weight and highest score.

    If FIXED, the highest score stays as it is, and so the sums need no rescaling. A sliding `window` is
    the first position that each row sees, and the first that is still in the cache.

    `blocks` holds the block numbers for the first iteration. Each iteration loads the next one's itself:
    if Triton prefetched the block table, that would use half of the pipeline's stages.

    With many rows, a quantized vector is dequantized as it is loaded. With few rows that would be most of
    the work. So the 8-bit codes go into the matmuls unscaled, and the scale is applied late, to the vector's
    one score or weight. LATE_TOP is then the format's TOP_CODE, and otherwise 0.
    """
    weighted, total, highest = state
    keys_ptr, values_ptr, key_scales_ptr, value_scales_ptr = cache_ptrs
    steps = tl.arange(0, STEP)
    VECTORS: tl.constexpr = KV_HEADS * BLOCK
    # If FIXED, a row has 8 partial totals, so that no iteration has to sum across threads.
    totals = tl.zeros((q.shape[0], 8), tl.float32)
    for first in range(start, end, STEP):
        positions = first + steps
        written = positions < end if MASKED else steps < STEP
        if window is not None:
            written &= positions >= window[1]
        offsets = head * BLOCK + (steps if ALIGNED else positions) % BLOCK  # if ALIGNED, never changes
        places = blocks, offsets, written
        blocks = _load_blocks(table, first + STEP, end, BLOCK, STEP, ALIGNED)

        k = _load_vectors(keys_ptr, places, DIM, PADDED_DIM, VECTORS, PAGE)
        if KEY_FORMAT != "unquantized":
            k, key_scales = to_fp16(k, KEY_FORMAT, SM), _load_scales(key_scales_ptr, places, VECTORS, PAGE)
            if LATE_TOP == 0:
                k *= key_scales.to(tl.float16)[:, None]
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if KEY_FORMAT != "unquantized" and LATE_TOP != 0:
            scores *= key_scales[None, :]
        if MASKED:
            scores = tl.where(positions[None, :] <= last_visible[:, None], scores, float("-inf"))
        if window is not None:
            scores = tl.where(positions[None, :] >= window[0][:, None], scores, float("-inf"))
        if FIXED:
            weights, rescale = tl.exp2(scores * SCALE - highest[:, None]), 1.0
            totals += tl.sum(tl.reshape(weights, (q.shape[0], STEP // 8, 8)), 1)
        else:
            new_highest = tl.maximum(highest, tl.max(scores, 1) * SCALE)
            weights = tl.exp2(scores * SCALE - new_highest[:, None])
            rescale = tl.exp2(highest - new_highest)[:, None]
            total, highest = total * rescale + tl.sum(weights, 1, keep_dims=True), new_highest

        if VALUE_FORMAT != "unquantized":
            value_scales = _load_scales(value_scales_ptr, places, VECTORS, PAGE)
        if LATE_TOP == 0:
            v = _load_vectors(values_ptr, places, DIM, PADDED_DIM, VECTORS, PAGE)
            if VALUE_FORMAT != "unquantized":
                v = to_fp16(v, VALUE_FORMAT, SM) * value_scales.to(tl.float16)[:, None]
            weighted = tl.dot(weights.to(v.dtype), v, weighted * rescale, input_precision="ieee")
        else:
            # Only 16-bit elements can be transposed on their way to the tensor cores. So codes are loaded
            # in pairs, and the even and the odd channels are accumulated separately.
            pairs_ptr = values_ptr.to(tl.pointer_type(tl.uint16))
            pairs = _load_vectors(pairs_ptr, places, DIM // 2, PADDED_DIM // 2, VECTORS, PAGE)
            even, odd = pairs_to_fp16(pairs, VALUE_FORMAT, SM)
            # Without the factor LATE_TOP, small weights would underflow in fp16.
            halves = (weights * (value_scales * LATE_TOP)[None, :]).to(tl.float16)
            weighted = tl.dot(halves, even, weighted[0] * rescale), tl.dot(halves, odd, weighted[1] * rescale)
    if FIXED:
        total += tl.sum(totals, 1, keep_dims=True)
    return weighted, total, highest


@triton.jit(do_not_specialize=["table_width"], do_not_specialize_on_alignment=["tables_ptr"])
def _attend(
    q_ptr, keys_ptr, values_ptr, key_scales_ptr, value_scales_ptr, tiles_ptr, parts_ptr,
    out_ptr, partial_ptr, lse_ptr, positions_ptr, tables_ptr, table_width, sinks_ptr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    BLOCK: tl.constexpr, PAGE: tl.constexpr, SCALE: tl.constexpr, KEY_FORMAT: tl.constexpr,
    VALUE_FORMAT: tl.constexpr, LATE_TOP: tl.constexpr, ROWS: tl.constexpr, PROGRAMS: tl.constexpr,
    STEP: tl.constexpr, ALIGNED: tl.constexpr, FIXED: tl.constexpr, WINDOW: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    work, first_row = tl.program_id(0) // PROGRAMS, tl.program_id(0) % PROGRAMS * ROWS
    tile_ptr, head = tiles_ptr + work // KV_HEADS * 5, work % KV_HEADS
    table = tables_ptr + tl.load(tile_ptr).to(tl.int64) * table_width, table_width if WINDOW else None
    start, end = tl.load(tile_ptr + 1), tl.load(tile_ptr + 2)
    first, count = tl.load(tile_ptr + 3), tl.load(tile_ptr + 4)
    # A padding tile has no work. But one program must reach await_inputs: otherwise this kernel could end,
    # and release the next one, before the previous kernel has finished.
    if (count == 0 if PROGRAMS == 1 else count * GROUP <= first_row) & (tl.program_id(0) > 0):
        return
    own_rows = tl.arange(0, ROWS) if PROGRAMS == 1 else first_row + tl.arange(0, ROWS)
    queries, q_heads = own_rows // GROUP, head * GROUP + own_rows % GROUP
    channels, real = tl.arange(0, PADDED_DIM)[None, :], queries < count
    if parts_ptr is None:
        tokens, destinations = first + queries, tl.full((ROWS,), _UNSPLIT, tl.int32)
        positions = end - count + queries
        last_visible = positions
    else:
        tokens = tl.load(parts_ptr + 2 * (first + queries), real, 0)
        destinations = tl.load(parts_ptr + 2 * (first + queries) + 1, real, 0)
        positions = tl.load(positions_ptr + tokens, real, 0)
        last_visible = tl.minimum(positions, end - 1)
    window = (positions - (WINDOW - 1), start) if WINDOW else None
    if WINDOW and parts_ptr is None:  # a token then has the same steps in any tile, as batch invariance needs
        start = start // STEP * STEP
    blocks = _load_blocks(table, start, end, BLOCK, STEP, ALIGNED)
    await_inputs(SM)

    q_rows = tokens.to(tl.int64) * (KV_HEADS * GROUP) + q_heads
    q = tl.load(q_ptr + q_rows[:, None] * DIM + channels, real[:, None] & (channels < DIM), 0.0)
    if KEY_FORMAT != "unquantized":
        q = tl.clamp(q.to(tl.float32), -_KV_LIMIT, _KV_LIMIT, tl.PropagateNan.ALL).to(tl.float16)
    zeros = tl.zeros((ROWS, PADDED_DIM if LATE_TOP == 0 else PADDED_DIM // 2), tl.float32)
    empty = (
        zeros if LATE_TOP == 0 else (zeros, zeros),
        tl.zeros((ROWS, 1), tl.float32),
        tl.full((ROWS,), -1e38, tl.float32),
    )
    state, cache_ptrs = empty, (keys_ptr, values_ptr, key_scales_ptr, value_scales_ptr)
    if parts_ptr is None and not WINDOW:  # all of a tile's queries see most of its context, with no mask
        start, first_blocks = (end - count) // STEP * STEP, blocks
        if not FIXED:
            state = _attend_range(
                state, blocks, q, last_visible, cache_ptrs, table, head, 0, start, KV_HEADS, DIM,
                PADDED_DIM, BLOCK, PAGE, SCALE, KEY_FORMAT, VALUE_FORMAT, LATE_TOP, STEP, ALIGNED, SM,
                MASKED=False, FIXED=False,
            )  # fmt: skip
        blocks = _load_blocks(table, start, end, BLOCK, STEP, ALIGNED)
    state = _attend_range(
        state, blocks, q, last_visible, cache_ptrs, table, head, start, end, KV_HEADS, DIM,
        PADDED_DIM, BLOCK, PAGE, SCALE, KEY_FORMAT, VALUE_FORMAT, LATE_TOP, STEP, ALIGNED, SM,
        MASKED=True, FIXED=False, window=window,
    )  # fmt: skip
    if FIXED:
        state = _attend_range(
            state, first_blocks, q, last_visible, cache_ptrs, table, head, 0, start, KV_HEADS, DIM,
            PADDED_DIM, BLOCK, PAGE, SCALE, KEY_FORMAT, VALUE_FORMAT, LATE_TOP, STEP, ALIGNED, SM,
            MASKED=False, FIXED=True,
        )  # fmt: skip
        if tl.max(state[1]) > _LARGEST_TOTAL:
            blocks = _load_blocks(table, 0, end, BLOCK, STEP, ALIGNED)
            state = _attend_range(
                empty, blocks, q, last_visible, cache_ptrs, table, head, 0, end, KV_HEADS, DIM,
                PADDED_DIM, BLOCK, PAGE, SCALE, KEY_FORMAT, VALUE_FORMAT, LATE_TOP, STEP, ALIGNED, SM,
                MASKED=True, FIXED=False,
            )  # fmt: skip
    weighted, total, highest = state
    if LATE_TOP != 0:
        weighted = tl.interleave(weighted[0], weighted[1]) * (1 / LATE_TOP)
    if sinks_ptr is not None:  # a sink counts once: here, or for a token with several parts in their merge
        sinks = tl.exp2(tl.load(sinks_ptr + q_heads) * _LOG2_E - highest)
        total += tl.where(destinations == _UNSPLIT, sinks, 0.0)[:, None]

    result = weighted * tl.where(total == 0, 0.0, 1 / total)  # a token of a run may see none of the range
    if out_ptr is not None:
        is_final = (real & (destinations == _UNSPLIT))[:, None]
        tl.store(out_ptr + q_rows[:, None] * DIM + channels, result, is_final & (channels < DIM))
    if partial_ptr is not None:
        is_part = (real & (destinations != _UNSPLIT))[:, None]
        rows = (destinations.to(tl.int64) * (KV_HEADS * GROUP) + q_heads)[:, None]
        tl.store(partial_ptr + rows * DIM + channels, result, is_part & (channels < DIM))
        tl.store(lse_ptr + rows, highest[:, None] + tl.log2(total), is_part)


@triton.jit
def _merge(
    partial_ptr, lse_ptr, merges_ptr, sinks_ptr, out_ptr,
    HEADS: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr, STEP: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """Merge a token's parts with an online softmax. A program takes CHUNK of its HEADS * DIM values."""
    merge_ptr = merges_ptr + tl.program_id(0) * 3
    token, first, count = tl.load(merge_ptr).to(tl.int64), tl.load(merge_ptr + 1), tl.load(merge_ptr + 2)
    at = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    await_inputs(SM)
    weighted, total = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.float32)
    highest = tl.full((CHUNK,), -1e38, tl.float32)
    if sinks_ptr is not None:  # it is one more part, whose values are zero
        total, highest = total + 1, tl.load(sinks_ptr + at // DIM, at < HEADS * DIM, 0.0) * _LOG2_E
    for done in range(0, count, STEP):
        for i in tl.static_range(STEP):  # unrolled, so that their loads are in flight together
            row = (first + done + i).to(tl.int64) * HEADS
            real = at < tl.where(done + i < count, HEADS * DIM, 0)
            lse = tl.load(lse_ptr + row + at // DIM, real, float("-inf"))
            partial = tl.load(partial_ptr + row * DIM + at, real, 0.0)
            new_highest = tl.maximum(highest, lse)
            weight, rescale = tl.exp2(lse - new_highest), tl.exp2(highest - new_highest)
            weighted = weighted * rescale + weight * partial
            total, highest = total * rescale + weight, new_highest
    tl.store(out_ptr + token * (HEADS * DIM) + at, weighted / total, at < tl.where(count > 0, HEADS * DIM, 0))
