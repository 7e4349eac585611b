"""Attention cut into tiles, in PyTorch. It does what the attention kernel does, and is that kernel's oracle.

A GPU needs many independent pieces of work of similar size, and a step's chunks are too few and too
uneven. So the runtime cuts them into tiles. A tile is some queries and a range of one request's context.

A GPU uses `TiledOps` when it cannot run Triton: it computes many requests at once, in bounded memory.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nanovllm.ops.reference import SLICE_ELEMENTS, softmax_attention
from nanovllm.ops.torch_ops import TorchOps
from nanovllm.ops.types import Array, Batch, KVCache

# The most query vectors in a tile. A token has one for each query head that reads the tile's KV head.
PREFILL_ROWS = 128
SHARED_ROWS = 64
DECODE_ROWS = 16  # or more, if one token has more
INVARIANT_ROWS = 64  # with batch_invariant=True, for prefill and decode alike
# The cards whose SMs have 100 KB of shared memory and 1,536 threads. Others have at least 164 KB and 2,048.
SMALL_SMS = 86, 89, 120, 121
SPLIT_STEP = 64  # a tile's range starts at the start of a block, plus a multiple of this
UNSPLIT = -1  # in Tiles.parts: this is the token's only part, so its result is final


class Tiles(NamedTuple):
    """A step's attention work. Everything is int32, and padding is all zeros.

    A tile is (row, kv_start, kv_end, first, count): `count` tokens attend to positions [kv_start, kv_end)
    of the request in `row`.

    In a prefill tile the tokens are first, first + 1, ..., and the last of them is at position kv_end - 1.

    A decode token's context may be split over several tiles. Each gives a partial result, called a part,
    and the parts are merged afterwards. In those tiles `first` is an index into `parts`.

    When drafts are verified, a request has several decodes, at consecutive positions. They share decode
    tiles, and each sees only the positions up to its own. A part that sees none has no weight in the merge.

    With a sliding window, a token's first tile starts at the block in which the window of the tile's first
    token starts. Earlier blocks may have been freed. There are no shared tiles then.
    """

    prefill: Array  # [n, 5]
    flash_chunks: Array  # replaces `prefill` when flash-attn is used: Batch.chunks as [4, n + 1], flattened
    decode: Array  # [n, 5]: a request's decode tokens, and a range of its context that no shared tile covers
    shared: Array  # [n, 5]: several decode tokens, and a range of a prefix that they have in common
    parts: Array  # [n, 2]: the token, and the index at which its partial result is stored (or UNSPLIT)
    merges: Array  # [n, 3]: a token with several parts, the index of its first partial result, their count

    @property
    def is_mixed(self) -> bool:
        """Whether the step needs other kernels than those of plain decodes."""
        return len(self.prefill) + len(self.shared) > 0


class TiledOps(TorchOps):
    def attention(
        self, q: Tensor, cache: KVCache, batch: Batch, window: int | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        out = torch.zeros_like(q)
        for tiles in _slices(batch.tiles.prefill, q):
            tokens, real, keys, values, kv_positions = self._gather(tiles, cache, batch)
            q_positions = tokens + (tiles[:, 2] - tiles[:, 3] - tiles[:, 4])[:, None]
            distances = q_positions[:, None, :, None] - kv_positions[:, None, None, :]
            visible = (distances >= 0) & (distances < window) if window else distances >= 0
            result = softmax_attention(q[tokens].transpose(1, 2).float(), keys, values, visible, sinks)
            out[tokens[real]] = result.transpose(1, 2)[real].to(q.dtype)

        # Each part attends as if its range were the whole context. The log-sum-exp (lse) of its scores then
        # gives its weight in the merge.
        partial = q.new_zeros(len(batch.tiles.parts), *q.shape[1:], dtype=torch.float32)
        lse = partial.new_full(partial.shape[:2], -torch.inf)
        for tiles in _slices(batch.tiles.decode, q) + _slices(batch.tiles.shared, q):
            parts, real, keys, values, kv_positions = self._gather(tiles, cache, batch)
            tokens, places = batch.tiles.parts[parts].unbind(-1)
            queries = q[tokens].float().unflatten(2, (keys.shape[1], -1))  # tile, query, head, group, dim
            scores = torch.einsum("tqhgd,thkd->tqhgk", queries, keys) * q.shape[-1] ** -0.5
            last_visible = torch.minimum(batch.positions[tokens], tiles[:, 2:3] - 1)
            hidden = kv_positions[:, None] > last_visible[..., None]
            if window:
                hidden |= kv_positions[:, None] <= batch.positions[tokens][..., None] - window
            hidden = hidden[:, :, None, None]
            weights = scores.masked_fill_(hidden, -torch.inf).softmax(-1).masked_fill_(hidden, 0)
            result = torch.einsum("tqhgk,thkd->tqhgd", weights, values).flatten(2, 3)
            final, split = real & (places == UNSPLIT), real & (places != UNSPLIT)
            own_lse = scores.logsumexp(-1).flatten(2)
            out[tokens[final]] = _with_sinks(result[final], own_lse[final], sinks).to(q.dtype)
            partial[places[split]], lse[places[split]] = result[split], own_lse[split]
        if len(merges := batch.tiles.merges[batch.tiles.merges[:, 2] > 0]):
            places, real = _ranges(merges[:, 1], merges[:, 2])
            lse = lse[places].masked_fill(~real[..., None], -torch.inf)
            merged = (lse.softmax(1)[..., None] * partial[places]).sum(1)
            out[merges[:, 0]] = _with_sinks(merged, lse.logsumexp(1), sinks).to(q.dtype)
        return out.flatten(1)

    def _gather(self, tiles: Tensor, cache: KVCache, batch: Batch) -> tuple[Tensor, ...]:
        """The tiles' query indices, which of those are not padding, the keys, the values and their positions.

        Keys and values are [tile, KV head, position, dim] in fp32. A padding key's position is kv_end.
        """
        rows, kv_start, kv_end, first, count = tiles.unbind(1)
        positions, written = _ranges(kv_start, kv_end - kv_start)  # a slot beyond kv_end might hold NaN
        block_size, tables = cache.keys.shape[2], batch.block_tables
        places = tables[rows[:, None], positions // block_size % tables.shape[1]], positions % block_size
        keys = self.read_cache(cache.keys, cache.key_scales, *places).transpose(1, 2)
        values = self.read_cache(cache.values, cache.value_scales, *places).transpose(1, 2)
        return *_ranges(first, count), keys, values, positions + ~written


def _with_sinks(result: Tensor, lse: Tensor, sinks: Tensor | None) -> Tensor:
    """A sink only takes a share of the softmax. So it is applied last, to the result of the whole context."""
    return result if sinks is None else result * (lse - sinks).sigmoid()[..., None]


def _slices(tiles: Tensor, q: Tensor) -> list[Tensor]:
    """Groups of tiles to compute together. Each is padded to its longest, so tiles are sorted by length."""
    if not len(tiles):
        return []
    tiles = tiles[tiles[:, 2] > tiles[:, 1]]  # not padding, nor a range that rejected drafts have emptied
    by_length = (tiles[:, 2] - tiles[:, 1]).sort(descending=True, stable=True)
    tiles, lengths = tiles[by_length.indices], by_length.values.tolist()
    slices, start = [], 0
    while start < len(tiles):
        count = max(1, SLICE_ELEMENTS // (lengths[start] * q[0].numel()))
        slices.append(tiles[start : start + count])
        start += count
    return slices


def _ranges(first: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """Rows of first, first + 1, ..., each padded with its last value; and which entries are not padding."""
    steps = torch.arange(int(count.max()), device=first.device)
    return first[:, None] + torch.minimum(steps, count[:, None] - 1), steps < count[:, None]
