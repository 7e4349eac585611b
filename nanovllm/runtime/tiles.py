"""Cuts a step's attention into tiles of work: see `Batch` for what they mean."""

import math
from dataclasses import dataclass

import numpy as np

from nanovllm.ops.interface import PIECE_STEP, PREFILL_ROWS, SHARED_ROWS, WHOLE
from nanovllm.runtime.shared_prefixes import MAX_LEVELS, Group, find_groups

MIN_SHARED_PIECE = 256
OWN_PROGRAMS_PER_SM = 4  # twice as many for an 8-bit cache, whose programs are half the size
SHARED_PROGRAMS_PER_SM = 2
_NO_TILES, _NO_CHUNKS = np.zeros((0, 5), np.int32), np.zeros(0, np.int32)


@dataclass(frozen=True)
class Tiler:
    """A tile is one program for each KV head. Contexts are split until there are enough to fill the GPU."""

    num_kv_heads: int
    group_size: int  # query heads for each KV head
    block_size: int
    num_sms: int  # 0 on a CPU, where splitting gains nothing
    share_prefixes: bool
    quantized_cache: bool = False
    flash_from: float = math.inf  # in a step of so many tokens, flash-attn takes the chunks whole

    def tiles(
        self, rows: np.ndarray, counts: np.ndarray, ends: np.ndarray, lasts: np.ndarray, tables: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Chunk i is counts[i] tokens up to position ends[i], the last of them the step's token lasts[i].

        A chunk of one token counts as a decode.
        """
        prefill = {"prefill_tiles": _NO_TILES, "chunks": _NO_CHUNKS}
        if len(rows) and (num_tokens := lasts[-1] + 1) > len(rows):
            long = counts > 1
            chunks = np.array([rows, lasts + 1 - counts, counts, ends])[:, long]
            if num_tokens >= self.flash_from:
                prefill["chunks"] = np.column_stack([chunks, [0, num_tokens, 0, 0]]).ravel()
            else:
                prefill["prefill_tiles"] = self._prefill(*chunks)
            rows, ends, lasts = rows[~long], ends[~long], lasts[~long]
        return prefill | self._decode(rows, ends, lasts, tables)

    def capacity(self, num_tokens: int, max_num_seqs: int, mixed: bool) -> dict[str, int]:
        """The lengths of `tiles()`'s arrays in a CUDA graph. The odd step that needs more runs eagerly."""
        decodes = min(num_tokens, max_num_seqs)
        own = decodes + self._own_lanes(decodes)
        prefill = shared = shared_parts = 0
        if mixed:
            prefill = num_tokens // self._queries(PREFILL_ROWS) + min(decodes, 8 + num_tokens // 32)
        if mixed and self.share_prefixes:
            lanes = self._lanes(SHARED_PROGRAMS_PER_SM)
            shared = min(decodes, 256) + lanes
            shared_parts = MAX_LEVELS * decodes + lanes * min(decodes, self._queries(SHARED_ROWS))
        return {
            "prefill_tiles": prefill,
            "chunks": 0,
            "own_tiles": own,
            "shared_tiles": shared,
            "parts": own + shared_parts,
            "merges": decodes if mixed else min(decodes, self._own_lanes(decodes)),
        }

    def _queries(self, rows: int) -> int:
        return max(rows // self.group_size, 1)

    def _lanes(self, programs_per_sm: int) -> int:
        """How many tiles the GPU runs at once."""
        return max(programs_per_sm * self.num_sms // self.num_kv_heads, 1)

    def _own_lanes(self, num_decodes: int) -> int:
        # A graph launches the empty tiles too, which a step of one or two requests would feel.
        return self._lanes(min(OWN_PROGRAMS_PER_SM * (1 + self.quantized_cache), 2 * num_decodes))

    def _prefill(
        self, rows: np.ndarray, firsts: np.ndarray, counts: np.ndarray, ends: np.ndarray
    ) -> np.ndarray:
        chunk, offset, count = _cut(counts, self._queries(PREFILL_ROWS))
        kv_end = (ends - counts)[chunk] + offset + count
        return _tiles(rows[chunk], 0, kv_end, firsts[chunk] + offset, count)

    def _decode(
        self, rows: np.ndarray, ends: np.ndarray, tokens: np.ndarray, tables: np.ndarray
    ) -> dict[str, np.ndarray]:
        groups = find_groups(tables, rows, ends, self.block_size) if self.share_prefixes else []
        starts = np.zeros(len(ends), np.int64)
        for group in groups:  # outer groups come first, so the innermost has the last word
            starts[group.members] = group.end
        owner, offset, length = _split(ends - starts, self._own_lanes(len(rows)))
        places = np.arange(len(owner))
        own_tiles = _tiles(rows[owner], starts[owner] + offset, length, places, 1)
        shared_tiles = _NO_TILES
        if groups:
            shared_tiles, members = self._shared(groups, rows, first_part=len(owner))
            owner = np.concatenate([owner, members])
            places = owner.argsort(kind="stable").argsort()  # so that a token's results lie side by side
        num_parts = np.bincount(owner, minlength=len(rows))
        is_cut = num_parts > 1
        return {
            "own_tiles": own_tiles,
            "shared_tiles": shared_tiles,
            "parts": np.array([tokens[owner], np.where(is_cut[owner], places, WHOLE)]).T,
            "merges": np.array([tokens, num_parts.cumsum() - num_parts, num_parts]).T[is_cut],
        }

    def _shared(
        self, groups: list[Group], rows: np.ndarray, first_part: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The groups' tiles, and the request that each of their parts belongs to."""
        size = self._queries(SHARED_ROWS)
        teams = [
            g._replace(members=g.members[i : i + size])
            for g in groups
            for i in range(0, len(g.members), size)
        ]
        fields = [(rows[team.members[0]], team.start, team.end, len(team.members)) for team in teams]
        row, start, end, count = np.array(fields).T
        lanes = self._lanes(SHARED_PROGRAMS_PER_SM)
        team, offset, length = _split(end - start, lanes, MIN_SHARED_PIECE)
        start, count = start[team] + offset, count[team]
        tiles = _tiles(row[team], start, length, first_part + count.cumsum() - count, count)
        return tiles, np.concatenate([teams[i].members for i in team])


def _cut(lengths: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Into pieces of at most `size`, in order: each one's index into `lengths`, its offset and its length."""
    counts = (lengths + (size - 1)) // size
    owner = np.arange(len(lengths)).repeat(counts)
    offset = (np.arange(len(owner)) - (counts.cumsum() - counts)[owner]) * size
    return owner, offset, np.minimum(lengths[owner] - offset, size)


def _split(
    lengths: np.ndarray, lanes: int, min_size: int = PIECE_STEP
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cut so that no piece is longer than a lane's share of the work. That makes at most `lanes` cuts."""
    share = -(-int(lengths.sum()) // (lanes * PIECE_STEP)) * PIECE_STEP
    return _cut(lengths, max(share, min_size))


def _tiles(
    row: np.ndarray, start: np.ndarray | int, length: np.ndarray, first: np.ndarray, count: np.ndarray | int
) -> np.ndarray:
    """Longest first. The GPU starts programs in order, so its SMs then finish at about the same time."""
    fields = np.empty((5, len(row)), np.int32)
    fields[0], fields[1], fields[2], fields[3], fields[4] = row, start, start + length, first, count
    return fields.take((-length).argsort(kind="stable"), axis=1).T
