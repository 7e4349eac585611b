"""The ops that keep drafts on the device. ops/drafts.py says what each does, and does the same in PyTorch.

Each is one kernel. As torch calls they would be dozens, which takes a fifth as long as a small model's step.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanovllm.ops.drafts import DraftTable
from nanovllm.ops.edits import NOISE_STRIDE
from nanovllm.ops.kernels.launch import await_inputs, cdiv, launch, power_of_2
from nanovllm.ops.tiled import Tiles
from nanovllm.ops.types import Batch, SamplingTensors

_NOISE_STRIDE = tl.constexpr(NOISE_STRIDE)
_TILES, _POSITIONS = 128, 1024  # that a program takes at a time


def place(table: DraftTable, token_ids: Tensor, batch: Batch, sampling: SamplingTensors, lag: int) -> None:
    launch(
        _place, (batch.chunks.shape[0],), *table, token_ids, batch.positions, batch.slots, batch.chunks,
        batch.drafts.chunks, sampling.noise_a, sampling.noise_b, batch.block_tables,
        batch.block_tables.shape[1], table.samples.shape[1], table.ids.shape[1], table.slot_ids.shape[1], lag,
        num_warps=1,
    )  # fmt: skip


def trim_tiles(tiles: Tiles, positions: Tensor, window: int | None, block_size: int) -> Tensor:
    out, count = torch.empty_like(tiles.decode), tiles.decode.shape[0]
    parts = tiles.parts if tiles.parts.shape[0] else None
    grid = (cdiv(count, _TILES),)
    launch(_trim, grid, tiles.decode, out, parts, positions, count, window or 0, block_size, _TILES)
    return out


def accept(table: DraftTable, sampled: Tensor, rows: Tensor) -> None:
    width = table.ids.shape[1]
    launch(
        _accept, (len(rows),), *table[:3], sampled, rows, table.samples.shape[1], width, power_of_2(width),
        num_warps=1,
    )  # fmt: skip


def look_up_ngrams(
    table: DraftTable, rows: Tensor, block_tables: Tensor, shortest: int, longest: int
) -> None:
    width = table.ids.shape[1]
    launch(
        _look_up_ngrams, (len(rows),), *table, rows, block_tables, block_tables.shape[1],
        table.samples.shape[1], width, power_of_2(width), table.slot_ids.shape[1], shortest, longest,
        _POSITIONS, num_warps=8,
    )  # fmt: skip


@triton.jit
def _slot(table_ptr, positions, mask, BLOCK: tl.constexpr):
    return tl.load(table_ptr + positions // BLOCK, mask, 0).to(tl.int64) * BLOCK + positions % BLOCK


@triton.jit(do_not_specialize=["table_width", "max_samples"])
def _place(
    ids_ptr, newest_ptr, samples_ptr, slot_ids_ptr, token_ids_ptr, positions_ptr, slots_ptr, chunks_ptr,
    work_ptr, noise_a_ptr, noise_b_ptr, tables_ptr, table_width, max_samples,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, LAG: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """One chunk."""
    await_inputs(SM)
    chunk_ptr, work_ptr = chunks_ptr + 4 * tl.program_id(0), work_ptr + 4 * tl.program_id(0)
    row, token, count = tl.load(chunk_ptr), tl.load(chunk_ptr + 1), tl.load(chunk_ptr + 2)
    column, sample, position = tl.load(work_ptr), tl.load(work_ptr + 1) - 1, tl.load(work_ptr + 2)
    if (count > 0) & (column > 0):
        table_ptr = tables_ptr + row.to(tl.int64) * table_width
        position = tl.minimum(tl.load(newest_ptr + 1 + row) + column - 1, position)
        token_id, at = tl.maximum(tl.load(ids_ptr + (1 + row) * WIDTH + column - 1), 0), position - LAG
        seed = tl.load(noise_b_ptr + sample).to(tl.int64) << 32
        seed += tl.load(noise_a_ptr + sample).to(tl.uint32).to(tl.int64)
        seed += (at - tl.load(positions_ptr + token)).to(tl.int64) * _NOISE_STRIDE
        tl.store(noise_a_ptr + sample, seed.to(tl.int32))
        tl.store(noise_b_ptr + sample, (seed >> 32).to(tl.int32))
        tl.store(token_ids_ptr + token, token_id)
        tl.store(slot_ids_ptr + _slot(table_ptr, position, count > 0, BLOCK), token_id)
        tl.store(slots_ptr + token, _slot(table_ptr, at, count > 0, BLOCK).to(tl.int32))
        tl.store(positions_ptr + token, at)
        tl.store(chunk_ptr + 3, at + 1)
    if sample >= 0:
        tl.store(samples_ptr + sample, 1 + row)
        tl.store(samples_ptr + max_samples + sample, column)
        tl.store(samples_ptr + 2 * max_samples + sample, position + 1)
        tl.store(samples_ptr + 3 * max_samples + sample, tl.load(work_ptr + 3))


@triton.jit(do_not_specialize=["num_tiles"])
def _trim(
    tiles_ptr, out_ptr, parts_ptr, positions_ptr, num_tiles,
    WINDOW: tl.constexpr, BLOCK: tl.constexpr, TILES: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    await_inputs(SM)
    at = (tl.program_id(0) * TILES + tl.arange(0, TILES)) * 5
    exists = at < num_tiles * 5
    for field in tl.static_range(5):
        if field != 1 and field != 2:
            tl.store(out_ptr + at + field, tl.load(tiles_ptr + at + field, exists), exists)
    start, end = tl.load(tiles_ptr + at + 1, exists, 0), tl.load(tiles_ptr + at + 2, exists, 0)
    first = tl.load(tiles_ptr + at + 3, exists, 0)
    last = first + tl.maximum(tl.load(tiles_ptr + at + 4, exists, 0) - 1, 0)
    if parts_ptr is not None:
        first, last = tl.load(parts_ptr + 2 * first), tl.load(parts_ptr + 2 * last)
    if WINDOW > 0:
        start = tl.maximum(start, tl.maximum(tl.load(positions_ptr + first) - WINDOW + 1, 0) // BLOCK * BLOCK)
    tl.store(out_ptr + at + 1, start, exists)
    tl.store(out_ptr + at + 2, tl.maximum(tl.minimum(end, tl.load(positions_ptr + last) + 1), start), exists)


@triton.jit(do_not_specialize=["max_samples"])
def _accept(
    ids_ptr, newest_ptr, samples_ptr, sampled_ptr, rows_ptr, max_samples,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """One sample. It is its request's last valid one if the first wrong token of the draft comes after it."""
    await_inputs(SM)
    sample, depths = tl.program_id(0), tl.arange(0, PADDED)
    row, depth = tl.load(samples_ptr + sample), tl.maximum(tl.load(samples_ptr + max_samples + sample) - 1, 0)
    own = sample - depth + depths  # the samples of this request, and perhaps those of the next ones
    has_next = (own + 1 < max_samples) & (depths + 1 < WIDTH)
    has_next &= tl.load(samples_ptr + max_samples + own + 1, has_next, 0) == depths + 2
    drafted = tl.load(ids_ptr + row * WIDTH + depths + 1, has_next, 0)
    is_right = has_next & (drafted == tl.load(sampled_ptr + own, has_next, 0))
    is_last = (tl.min(tl.where(is_right, PADDED, depths)) == depth) & (row > 0)
    tl.store(rows_ptr + sample, tl.where(is_last, row, 0))
    if is_last:
        tl.store(ids_ptr + row * WIDTH, tl.load(sampled_ptr + sample))
        tl.store(newest_ptr + row, tl.load(samples_ptr + 2 * max_samples + sample))


@triton.jit(do_not_specialize=["table_width", "max_samples"])
def _look_up_ngrams(
    ids_ptr, newest_ptr, samples_ptr, slot_ids_ptr, rows_ptr, tables_ptr, table_width, max_samples,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr, SHORTEST: tl.constexpr,
    LONGEST: tl.constexpr, STEP: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """One request. A match's score is its length, and then the position after it."""
    await_inputs(SM)
    row = tl.load(rows_ptr + tl.program_id(0))
    if (row == 0) | (tl.load(samples_ptr + 3 * max_samples + tl.program_id(0)) == 0):
        return
    table_ptr = tables_ptr + (row - 1).to(tl.int64) * table_width
    newest, newest_id = tl.load(newest_ptr + row), tl.load(ids_ptr + row * WIDTH)
    scores = tl.zeros((STEP,), tl.int64)
    for first in range(0, newest, STEP):
        ends = first + tl.arange(0, STEP)
        matches = ends < newest
        lengths = tl.zeros((STEP,), tl.int64)
        for back in range(LONGEST):
            is_earlier = (back > 0) & (newest >= back)
            wanted = tl.load(slot_ids_ptr + _slot(table_ptr, newest - back, is_earlier, BLOCK), is_earlier, 0)
            matches &= ends >= back
            found = tl.load(slot_ids_ptr + _slot(table_ptr, ends - back, matches, BLOCK), matches, 0)
            matches &= found == tl.where(is_earlier, wanted, newest_id)
            lengths += matches.to(tl.int64)
        scores = tl.maximum(scores, tl.where(lengths >= SHORTEST, (lengths << 32) + ends + 1, 0))
    follows, steps = tl.max(scores).to(tl.int32), tl.arange(0, PADDED)
    sources = follows + steps % (newest + 1 - follows)
    copied = tl.load(slot_ids_ptr + _slot(table_ptr, sources, sources < newest, BLOCK), sources < newest, 0)
    draft = tl.where(follows > 0, tl.where(sources < newest, copied, newest_id), -1)
    tl.store(ids_ptr + row * WIDTH + 1 + steps, draft, steps + 1 < WIDTH)
