"""The ops that keep drafts on the device, in PyTorch. kernels/drafting.py has the same four in Triton.

The host plans a step before it knows how much of the last draft was accepted. It assumes that all was, so a
decode's *planned* position is an upper bound. These ops find the true one, and move the step's inputs there.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from nanovllm.ops.edits import NOISE_STRIDE
from nanovllm.ops.tiled import Tiles
from nanovllm.ops.types import Array, Batch, SamplingTensors


class DraftTable(NamedTuple):
    """What passes from one step to the next. All is int32. Row r is at index 1 + r, and 0 is for padding."""

    ids: Tensor  # [1 + rows, 1 + drafts]: the newest token, which no step has computed, and then the draft
    positions: Tensor  # [1 + rows]: of the newest token
    # [4, samples], from `place` to `accept`: each sample's 1 + row, its `column`, its request's length up to
    # and including its input, and `is_drafting`. Padding is all zeros.
    samples: Tensor
    slot_ids: Tensor  # [blocks, block_size]: the token in each slot of the KV cache


class DraftWork(NamedTuple):
    """What a `Batch` has in an engine that drafts."""

    # [chunks, 4]: (column, sample, limit, is_drafting). Unless `column` is 0, the chunk is one token that
    # the host does not know: the one at index column - 1 of its row of `DraftTable.ids`. `sample` is 1 + its
    # index among the samples, or 0. `limit` is the planned position of its last token.
    chunks: Array
    links: Array = None  # only for a head: see `link_tokens`


def place(table: DraftTable, token_ids: Tensor, batch: Batch, sampling: SamplingTensors, lag: int) -> None:
    """Give the unknown tokens their ids, positions, slots and noise, in place, and fill `table.samples`.

    The batch holds each token `lag` positions before its place in the request.
    """
    (rows, tokens, counts, _), (columns, samples, limits, is_drafting) = batch.chunks.T, batch.drafts.chunks.T
    size, is_unknown = table.slot_ids.shape[1], (counts > 0) & (columns > 0)
    positions = torch.where(is_unknown, limits.minimum(table.positions[1 + rows] + columns - 1), limits)
    fields = torch.stack([1 + rows, columns, positions + 1, is_drafting])
    table.samples[:, samples[samples > 0] - 1] = fields[:, samples > 0]

    row, token, column, position = (each[is_unknown] for each in (rows, tokens, columns, positions))
    token_ids[token] = table.ids[1 + row, column - 1].clamp(min=0)  # a failed sample is negative
    table.slot_ids[batch.block_tables[row, position // size], position % size] = token_ids[token]
    at, sample = position - lag, samples[is_unknown] - 1
    noise = torch.stack([sampling.noise_a[sample], sampling.noise_b[sample]], 1)
    noise.view(torch.int64)[:, 0] += (at - batch.positions[token]).long() * NOISE_STRIDE  # it may overflow
    sampling.noise_a[sample], sampling.noise_b[sample] = noise.T
    batch.positions[token], batch.chunks[is_unknown, 3] = at, at + 1
    batch.slots[token] = batch.block_tables[row, at // size] * size + at % size


def trim_tiles(tiles: Tiles, positions: Tensor, window: int | None, block_size: int) -> Tensor:
    """`tiles.decode`, cut to the range that their tokens see. A slot outside it might hold NaN."""
    row, start, end, first, count = tiles.decode.unbind(1)
    edges = torch.stack([first, first + (count - 1).clamp(min=0)])
    lowest, highest = positions[tiles.parts[edges, 0] if len(tiles.parts) else edges]
    if window:
        start = start.maximum((lowest - window + 1) // block_size * block_size)
    return torch.stack([row, start, end.minimum(highest + 1).maximum(start), first, count], 1)


def accept(table: DraftTable, sampled: Tensor, rows: Tensor) -> None:
    """Make each request's last valid sample its newest token. `rows` gets 1 + its row there, and else 0."""
    rows.zero_()
    samples, ids, sampled_ids = table.samples[:, : len(rows)].T.tolist(), table.ids.tolist(), sampled.tolist()
    lasts = []
    for last, (row, column, _, _) in enumerate(samples):
        if not row or column > 1:  # padding, or a drafted token
            continue
        for _, next_column, _, _ in samples[last + 1 : last + table.ids.shape[1]]:
            if next_column < 2 or ids[row][next_column - 1] != sampled_ids[last]:
                break
            last += 1
        lasts.append(last)
    own, lengths = table.samples[0, lasts], table.samples[2, lasts]
    table.ids[own, 0], table.positions[own], rows[lasts] = sampled[lasts], lengths, own


def look_up_ngrams(
    table: DraftTable, rows: Tensor, block_tables: Tensor, shortest: int, longest: int
) -> None:
    """Find each drafting row's last tokens earlier in it, and copy what followed. With no match, write -1.

    The longest match wins, and then the latest. If the tokens after it run out, the draft repeats them.
    """
    size, steps = table.slot_ids.shape[1], torch.arange(table.ids.shape[1] - 1, device=rows.device)
    for row in rows[(rows > 0) & (table.samples[3, : len(rows)] > 0)].tolist():
        newest = int(table.positions[row])
        earlier = table.slot_ids[block_tables[row - 1, : -(-newest // size)]].flatten()[:newest]
        ids = torch.cat([earlier, table.ids[row, :1]])
        grams = pad(ids, (longest - 1, 0), value=-2).unfold(0, longest, 1).flip(1)  # each ends at a position
        lengths = (grams[:-1] == grams[-1]).cumprod(1).sum(1)
        follows = newest - lengths.flip(0).argmax()
        draft = ids[follows + steps % (newest + 1 - follows)]
        table.ids[row, 1:] = draft if lengths.max() >= shortest else -1
