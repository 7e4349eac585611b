"""Paged attention. One kernel serves prefill, decode and shared prefixes: only the tiles differ (see Batch).

A program takes one tile and one KV head. Its rows are all the query heads that read that KV head, for each
query of the tile, so keys and values are loaded once for them all. It walks the context with an online
softmax, in base 2 and fp32.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanovllm.ops import flash
from nanovllm.ops.interface import PIECE_STEP, PREFILL_ROWS, SHARED_ROWS, WHOLE, Batch, KVCache
from nanovllm.ops.kernels.codes import as_argument, pairs_to_fp16, to_fp16
from nanovllm.ops.kernels.launch import FEW_TOKENS, await_inputs, capability, cdiv, launch, power_of_2
from nanovllm.ops.quantize import KV_LIMIT, TOP_CODE

_KV_LIMIT, _WHOLE = tl.constexpr(KV_LIMIT), tl.constexpr(WHOLE)


class Walk(NamedTuple):
    step: int  # positions at a time
    warps: int
    stages: int  # of Triton's pipeline, which loads keys and values stages - 1 steps ahead
    registers: int | None = None  # a cap, for each thread


def choose_walk(rows: int, few: bool, q_itemsize: int, kv_itemsize: int, sm: int) -> Walk:
    """SM90 has 227 KB of shared memory for a program; the others make do with SM86's 99 KB."""
    warps = max(rows // 16, 4)
    if q_itemsize == 4:
        return Walk(16, warps, 1)
    if rows >= SHARED_ROWS:
        return Walk(64, warps, 3 if sm == 90 else 2)
    if kv_itemsize == 1:
        return Walk(64, 2, 3) if few else Walk(32, 1, 3)
    # The cap fits four programs on an SM. A third stage gains nothing, and slows the `matvec`s that follow
    # by 7%. The likely cause: shared memory, once taken from L1, stays taken while kernels overlap.
    return Walk(64, 4, 2, 128 if rows == 16 else None)


def attention(q: Tensor, cache: KVCache, batch: Batch) -> Tensor:
    _, heads, head_dim = q.shape
    _, kv_heads, block_size, _ = cache.keys.shape
    (keys, key_format), (values, value_format) = as_argument(cache.keys), as_argument(cache.values)
    out = flash.prefill(q, cache, batch) if batch.chunks.shape[0] else torch.empty_like(q)
    partial = q.new_empty(batch.parts.shape[0], heads, head_dim, dtype=torch.float32)
    lse = partial.new_empty(partial.shape[:2])
    group, padded_dim, few = heads // kv_heads, max(power_of_2(head_dim), 32), q.shape[0] <= FEW_TOKENS
    for tiles, rows, destinations in (
        (batch.prefill_tiles, PREFILL_ROWS, (None, out, None, None)),
        (batch.shared_tiles, SHARED_ROWS, (batch.parts, None, partial, lse)),
        (batch.own_tiles, max(power_of_2(group), 16), (batch.parts, out, partial, lse)),
    ):
        if tiles.shape[0]:
            walk = choose_walk(rows, few, q.itemsize, keys.itemsize, capability(q.device))
            scale_late = value_format != "unquantized" and rows < SHARED_ROWS
            launch(
                _attend, (tiles.shape[0] * kv_heads,),
                q, keys, values, cache.key_scales, cache.value_scales, tiles, *destinations,
                batch.block_tables, batch.block_tables.shape[1],
                kv_heads, group, head_dim, padded_dim, block_size, math.log2(math.e) / math.sqrt(head_dim),
                key_format, value_format, TOP_CODE[cache.values.dtype] if scale_late else 0.0,
                rows, walk.step, min(walk.step, PIECE_STEP) % block_size == 0,
                num_warps=walk.warps, num_stages=walk.stages, maxnreg=walk.registers,
                # A fused multiply-add would let a huge score differ from its own maximum, and overflow.
                enable_fp_fusion=value_format == "unquantized",
            )  # fmt: skip
    if batch.merges.shape[0]:
        chunk, step = (128, 8) if few else (256, 4)  # few tokens have many parts each
        grid = batch.merges.shape[0], cdiv(heads * head_dim, chunk)
        launch(_merge, grid, partial, lse, batch.merges, out, heads, head_dim, chunk, step)
    return out.flatten(1)


@triton.jit
def _load_blocks(table_ptr, first, end, BLOCK: tl.constexpr, STEP: tl.constexpr, ALIGNED: tl.constexpr):
    """The block of each of STEP positions. If ALIGNED, `first` is at the edge of a block."""
    steps = tl.arange(0, STEP)
    ptrs = table_ptr + first // BLOCK + steps // BLOCK if ALIGNED else table_ptr + (first + steps) // BLOCK
    return tl.load(ptrs, first + steps < end, 0)


@triton.jit
def _load_vectors(pool_ptr, pages, places, written, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    """The load itself is masked: an unwritten slot may hold NaN, and 0 * NaN is NaN."""
    channels = tl.arange(0, PADDED)[None, :]
    ptrs = pool_ptr + places[:, None] * WIDTH + channels + pages[:, None] * WIDTH
    return tl.load(ptrs, written[:, None] & (channels < WIDTH), 0)


@triton.jit
def _walk(
    state, blocks, q, last_visible, pools, table_ptr, head, start, end,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK: tl.constexpr,
    SCALE: tl.constexpr, KEY_FORMAT: tl.constexpr, VALUE_FORMAT: tl.constexpr, LATE_TOP: tl.constexpr,
    STEP: tl.constexpr, ALIGNED: tl.constexpr, MASKED: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """Add positions [start, end) to each row's weighted values, total weight and highest score.

    `blocks` are those of the first step. Each step loads the next one's by hand: left to Triton, the table
    would take half of the pipeline's stages.

    With many rows, an 8-bit vector is scaled as it is loaded. With few, that would be most of the work, so
    the codes enter the products as they are, and the scale is applied late, to the vector's one score or
    weight. LATE_TOP is then the format's top code, and otherwise 0.
    """
    weighted, total, highest = state
    keys_ptr, values_ptr, key_scales_ptr, value_scales_ptr = pools
    steps = tl.arange(0, STEP)
    for first in range(start, end, STEP):
        positions = first + steps
        written = positions < end if MASKED else steps < STEP
        places = head * BLOCK + (steps if ALIGNED else positions) % BLOCK  # if ALIGNED, never changes
        pages = blocks.to(tl.int64) * (KV_HEADS * BLOCK)
        blocks = _load_blocks(table_ptr, first + STEP, end, BLOCK, STEP, ALIGNED)

        k = _load_vectors(keys_ptr, pages, places, written, DIM, PADDED_DIM)
        if KEY_FORMAT != "unquantized":
            k, key_scales = to_fp16(k, KEY_FORMAT, SM), tl.load(key_scales_ptr + places + pages, written, 0.0)
            if LATE_TOP == 0:
                k *= key_scales.to(tl.float16)[:, None]
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if KEY_FORMAT != "unquantized" and LATE_TOP != 0:
            scores *= key_scales[None, :]
        if MASKED:
            scores = tl.where(positions[None, :] <= last_visible[:, None], scores, float("-inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_highest[:, None])
        fade = tl.exp2(highest - new_highest)[:, None]
        total, highest = total * fade + tl.sum(weights, 1, keep_dims=True), new_highest

        if VALUE_FORMAT != "unquantized":
            value_scales = tl.load(value_scales_ptr + places + pages, written, 0.0)
        if LATE_TOP == 0:
            v = _load_vectors(values_ptr, pages, places, written, DIM, PADDED_DIM)
            if VALUE_FORMAT != "unquantized":
                v = to_fp16(v, VALUE_FORMAT, SM) * value_scales.to(tl.float16)[:, None]
            weighted = tl.dot(weights.to(v.dtype), v, weighted * fade, input_precision="ieee")
        else:
            # Only 16-bit elements can be transposed on their way to the tensor cores. So codes go in pairs,
            # and the even and the odd channels are summed apart.
            pairs_ptr = values_ptr.to(tl.pointer_type(tl.uint16))
            pairs = _load_vectors(pairs_ptr, pages, places, written, DIM // 2, PADDED_DIM // 2)
            even, odd = pairs_to_fp16(pairs, VALUE_FORMAT, SM)
            halves = (weights * (value_scales * LATE_TOP)[None, :]).to(tl.float16)  # or small ones vanish
            weighted = tl.dot(halves, even, weighted[0] * fade), tl.dot(halves, odd, weighted[1] * fade)
    return weighted, total, highest


@triton.jit(do_not_specialize=["table_width"])
def _attend(
    q_ptr, keys_ptr, values_ptr, key_scales_ptr, value_scales_ptr, tiles_ptr, parts_ptr,
    out_ptr, partial_ptr, lse_ptr, tables_ptr, table_width,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    BLOCK: tl.constexpr, SCALE: tl.constexpr, KEY_FORMAT: tl.constexpr, VALUE_FORMAT: tl.constexpr,
    LATE_TOP: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr, ALIGNED: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    tile_ptr, head = tiles_ptr + tl.program_id(0) // KV_HEADS * 5, tl.program_id(0) % KV_HEADS
    table_ptr = tables_ptr + tl.load(tile_ptr).to(tl.int64) * table_width
    start, end = tl.load(tile_ptr + 1), tl.load(tile_ptr + 2)
    first, count = tl.load(tile_ptr + 3), tl.load(tile_ptr + 4)
    if (count == 0) & (tl.program_id(0) > 0):  # one program stays, or the next kernel's wait would end early
        return
    queries, q_heads = tl.arange(0, ROWS) // GROUP, head * GROUP + tl.arange(0, ROWS) % GROUP
    channels, real = tl.arange(0, PADDED_DIM)[None, :], queries < count
    if parts_ptr is None:
        tokens, destinations = first + queries, tl.full((ROWS,), _WHOLE, tl.int32)
        last_visible = end - count + queries
    else:
        tokens = tl.load(parts_ptr + 2 * (first + queries), real, 0)
        destinations = tl.load(parts_ptr + 2 * (first + queries) + 1, real, 0)
        last_visible = tl.full((ROWS,), -1, tl.int32) + end
    blocks = _load_blocks(table_ptr, start, end, BLOCK, STEP, ALIGNED)
    await_inputs(SM)

    q_rows = tokens.to(tl.int64) * (KV_HEADS * GROUP) + q_heads
    q = tl.load(q_ptr + q_rows[:, None] * DIM + channels, real[:, None] & (channels < DIM), 0.0)
    if KEY_FORMAT != "unquantized":
        q = tl.clamp(q.to(tl.float32), -_KV_LIMIT, _KV_LIMIT, tl.PropagateNan.ALL).to(tl.float16)
    zeros = tl.zeros((ROWS, PADDED_DIM if LATE_TOP == 0 else PADDED_DIM // 2), tl.float32)
    state = (
        zeros if LATE_TOP == 0 else (zeros, zeros),
        tl.zeros((ROWS, 1), tl.float32),
        tl.full((ROWS,), -1e38, tl.float32),
    )
    pools = keys_ptr, values_ptr, key_scales_ptr, value_scales_ptr
    if parts_ptr is None:  # most of a prompt's context is seen by all of a tile's queries, and needs no mask
        start = (end - count) // STEP * STEP
        state = _walk(
            state, blocks, q, last_visible, pools, table_ptr, head, 0, start, KV_HEADS, DIM, PADDED_DIM,
            BLOCK, SCALE, KEY_FORMAT, VALUE_FORMAT, LATE_TOP, STEP, ALIGNED, False, SM,
        )  # fmt: skip
        blocks = _load_blocks(table_ptr, start, end, BLOCK, STEP, ALIGNED)
    weighted, total, highest = _walk(
        state, blocks, q, last_visible, pools, table_ptr, head, start, end, KV_HEADS, DIM, PADDED_DIM,
        BLOCK, SCALE, KEY_FORMAT, VALUE_FORMAT, LATE_TOP, STEP, ALIGNED, True, SM,
    )  # fmt: skip
    if LATE_TOP != 0:
        weighted = tl.interleave(weighted[0], weighted[1]) * (1 / LATE_TOP)

    result = weighted * (1 / total)
    if out_ptr is not None:
        is_whole = (real & (destinations == _WHOLE))[:, None]
        tl.store(out_ptr + q_rows[:, None] * DIM + channels, result, is_whole & (channels < DIM))
    if partial_ptr is not None:
        is_part = (real & (destinations != _WHOLE))[:, None]
        rows = (destinations.to(tl.int64) * (KV_HEADS * GROUP) + q_heads)[:, None]
        tl.store(partial_ptr + rows * DIM + channels, result, is_part & (channels < DIM))
        tl.store(lse_ptr + rows, highest[:, None] + tl.log2(total), is_part)


@triton.jit
def _merge(
    partial_ptr, lse_ptr, merges_ptr, out_ptr,
    HEADS: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr, STEP: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """The same online softmax again, over a token's parts, for CHUNK of its heads * channels."""
    merge_ptr = merges_ptr + tl.program_id(0) * 3
    token, first, count = tl.load(merge_ptr).to(tl.int64), tl.load(merge_ptr + 1), tl.load(merge_ptr + 2)
    at = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    await_inputs(SM)
    weighted, total = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.float32)
    highest = tl.full((CHUNK,), -1e38, tl.float32)
    for done in range(0, count, STEP):
        for i in tl.static_range(STEP):  # unrolled, so that their loads are in flight together
            row = (first + done + i).to(tl.int64) * HEADS
            real = at < tl.where(done + i < count, HEADS * DIM, 0)
            lse = tl.load(lse_ptr + row + at // DIM, real, float("-inf"))
            partial = tl.load(partial_ptr + row * DIM + at, real, 0.0)
            new_highest = tl.maximum(highest, lse)
            weight, fade = tl.exp2(lse - new_highest), tl.exp2(highest - new_highest)
            weighted, total, highest = weighted * fade + weight * partial, total * fade + weight, new_highest
    tl.store(out_ptr + token * (HEADS * DIM) + at, weighted / total, at < tl.where(count > 0, HEADS * DIM, 0))
