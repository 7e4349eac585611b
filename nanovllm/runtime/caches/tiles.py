"""Cuts a step's attention into tiles. `Tiles` in ops/tiled.py says what they mean."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from nanovllm.ops.tiled import DECODE_ROWS, PREFILL_ROWS, SHARED_ROWS, SPLIT_STEP, UNSPLIT, Tiles
from nanovllm.runtime.caches.shared_prefixes import MAX_LEVELS, PrefixGroup, find_groups

MIN_SHARED_SPLIT = 256  # tokens: a shared prefix is not split into shorter ranges
DECODE_PROGRAMS_PER_SM = 4  # twice as many for an 8-bit cache, whose programs are half the size
SHARED_PROGRAMS_PER_SM = 2
_NO_TILES, _NO_CHUNKS = np.zeros((0, 5), np.int32), np.zeros(0, np.int32)
_NO_MERGES = np.zeros((0, 3), np.int32)


class Runs(NamedTuple):
    """A run is consecutive decodes of one request that share their tiles, and so read its context once."""

    lasts: np.ndarray  # the index of each run's last token among the step's decodes
    counts: np.ndarray  # how many tokens each run has

    def expand(self, runs: np.ndarray) -> np.ndarray:
        """The indices of these runs' decodes, concatenated."""
        counts = self.counts[runs]
        return (self.lasts[runs] + 1 - counts.cumsum()).repeat(counts) + np.arange(counts.sum())


@dataclass(frozen=True)
class Tiler:
    """The kernel runs one program for each tile and KV head.

    A *wave* is as many tiles as the GPU runs at once. Contexts are split until their tiles fill a wave.
    """

    num_kv_heads: int
    group_size: int  # query heads for each KV head
    block_size: int
    num_sms: int  # 0 on a CPU, where splitting gains nothing
    has_small_sms: bool  # see SMALL_SMS: half as many programs fit in an SM's shared memory
    share_prefixes: bool
    quantized_cache: bool = False
    uses_flash: bool = False  # flash-attn does the prefill
    verifies_drafts: bool = False  # a request may have several decodes in a step, one after the other
    window: int | None = None  # of the layers that these tiles are for; then no prefixes are shared
    slack: int = 0  # how far before its planned position a decode may turn out to be
    prefill_rows: ClassVar[int] = PREFILL_ROWS

    def tiles(self, chunks: np.ndarray, tables: np.ndarray) -> Tiles:
        """`chunks` and `tables` are as in `Batch`, with no padding. A chunk of one token is a decode."""
        rows, firsts, counts, ends = chunks[:, 0], chunks[:, 1], chunks[:, 2], chunks[:, 3]
        prefill, flash_chunks = _NO_TILES, _NO_CHUNKS
        if len(rows) and (num_tokens := firsts[-1] + counts[-1]) > len(rows):
            is_prefill = counts > 1
            columns = chunks[is_prefill].T
            if self.uses_flash:
                flash_chunks = np.column_stack([columns, [0, num_tokens, 0, 0]]).ravel()
            else:
                prefill = self._prefill(*columns)
            rows, firsts, _, ends = chunks[~is_prefill].T
        return Tiles(prefill, flash_chunks, *self._decode(rows, ends, firsts, tables))

    def capacity(self, num_tokens: int, max_num_seqs: int, mixed: bool) -> Tiles:
        """The length of each array of `tiles()` in a CUDA graph. A rare step that needs more runs eagerly."""
        decodes = min(num_tokens, max_num_seqs)
        splits = self._decode_wave(decodes)  # the most tiles that splitting adds
        split_parts = splits * min(decodes, self._longest_run)
        prefill = shared = shared_parts = 0
        if mixed:
            prefill = num_tokens // self._tokens_per_tile(self.prefill_rows)
            prefill += min(decodes, 8 + num_tokens // 32)  # each chunk's last tile may be only partly full
        if mixed and self.share_prefixes:
            wave = self._shared_wave
            shared = min(decodes, 256) + wave
            shared_parts = MAX_LEVELS * decodes + wave * min(decodes, self._tokens_per_tile(SHARED_ROWS))
        return Tiles(
            prefill=prefill,
            flash_chunks=0,
            decode=decodes + splits,
            shared=shared,
            parts=decodes + split_parts + shared_parts,
            merges=decodes if mixed else min(decodes, split_parts),
        )

    @property
    def _longest_run(self) -> int:
        return self._tokens_per_tile(DECODE_ROWS) if self.verifies_drafts else 1

    def _tokens_per_tile(self, rows: int) -> int:
        return max(rows // self.group_size, 1)

    def _wave(self, programs_per_sm: int) -> int:
        """How many tiles the GPU runs at once."""
        return max(programs_per_sm * self.num_sms // self.num_kv_heads, 1)

    @property
    def _shared_wave(self) -> int:
        return self._wave(SHARED_PROGRAMS_PER_SM // (1 + self.has_small_sms))

    def _decode_wave(self, num_decodes: int) -> int:
        # A graph launches its padding tiles too. A full wave of them would slow a step of one or two
        # requests, so those get a smaller wave.
        most = DECODE_PROGRAMS_PER_SM * (1 + self.quantized_cache) // (1 + self.has_small_sms)
        return self._wave(min(most, 2 * num_decodes))

    def _prefill(
        self, rows: np.ndarray, firsts: np.ndarray, counts: np.ndarray, ends: np.ndarray, slack: int = 0
    ) -> np.ndarray:
        chunk, offset, count = _cut(counts, self._tokens_per_tile(self.prefill_rows))
        kv_end = (ends - counts)[chunk] + offset + count
        start = self._window_start(kv_end - count - slack) if self.window else 0
        return _tiles(rows[chunk], start, kv_end - start, firsts[chunk] + offset, count)

    def _window_start(self, positions: np.ndarray) -> np.ndarray:
        """The start of the first block that a token at each of these positions sees."""
        assert self.window
        return np.maximum(positions - self.window + 1, 0) // self.block_size * self.block_size

    def _decode(
        self, rows: np.ndarray, ends: np.ndarray, tokens: np.ndarray, tables: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The fields decode, shared, parts and merges of `Tiles`."""
        runs = self._runs(rows)
        run_rows = rows
        if runs:  # a run is cut up like its last token, which has the longest context
            run_rows, ends = rows[runs.lasts], ends[runs.lasts]
        groups = find_groups(tables, run_rows, ends, self.block_size) if self.share_prefixes else []
        wave = self._decode_wave(len(rows))
        if groups:  # a request's decode tiles begin where its shared prefix ends
            shared_ends = np.zeros(len(ends), np.int64)
            for group in groups:  # outer groups come first, so the innermost group's end is what remains
                shared_ends[group.members] = group.end
            owner, start, length = _split(ends - shared_ends, wave)
            start += shared_ends[owner]
        elif self.window:
            starts = self._window_start(ends - (runs.counts if runs else 1) - self.slack)
            owner, start, length = _split(ends - starts, wave)
            start += starts[owner]
        else:
            owner, start, length = _split(ends, wave)
        if runs:  # each token of a run has a part in each of the run's tiles
            counts = runs.counts[owner]
            decode_tiles = _tiles(run_rows[owner], start, length, counts.cumsum() - counts, counts)
            owner, groups = runs.expand(owner), [g._replace(members=runs.expand(g.members)) for g in groups]
        else:
            decode_tiles = _tiles(rows[owner], start, length, np.arange(len(owner)), 1)
        shared_tiles, places = _NO_TILES, np.arange(len(owner))
        if groups:
            shared_tiles, members = self._shared(groups, rows, first_part=len(owner))
            owner = np.concatenate([owner, members])
        if groups or runs:
            places = owner.argsort(kind="stable").argsort()  # so that a token's parts are consecutive
        if len(owner) == len(rows):  # nothing is split, as is usual in a large batch
            return decode_tiles, shared_tiles, np.array([tokens, np.full(len(rows), UNSPLIT)]).T, _NO_MERGES
        num_parts = np.bincount(owner, minlength=len(rows))
        is_split = num_parts > 1
        parts = np.array([tokens[owner], np.where(is_split[owner], places, UNSPLIT)]).T
        merges = np.array([tokens, num_parts.cumsum() - num_parts, num_parts]).compress(is_split, axis=1).T
        return decode_tiles, shared_tiles, parts, merges

    def _runs(self, rows: np.ndarray) -> Runs | None:
        """None if each request has one decode, as is usual."""
        if self._longest_run == 1 or not np.count_nonzero(repeated := rows[1:] == rows[:-1]):
            return None
        edges = np.concatenate([[True], ~repeated, [True]]).nonzero()[0]  # where each request's decodes begin
        _, _, counts = _cut(edges[1:] - edges[:-1], self._longest_run)
        return Runs(counts.cumsum() - 1, counts)

    def _shared(
        self, groups: list[PrefixGroup], rows: np.ndarray, first_part: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The groups' tiles, and the request that each of their parts belongs to."""
        size = self._tokens_per_tile(SHARED_ROWS)
        subgroups = [  # each is small enough for one tile
            g._replace(members=g.members[i : i + size])
            for g in groups
            for i in range(0, len(g.members), size)
        ]
        fields = [(rows[g.members[0]], g.start, g.end, len(g.members)) for g in subgroups]
        row, start, end, count = np.array(fields).T
        subgroup, offset, length = _split(end - start, self._shared_wave, MIN_SHARED_SPLIT)
        start, count = start[subgroup] + offset, count[subgroup]
        tiles = _tiles(row[subgroup], start, length, first_part + count.cumsum() - count, count)
        return tiles, np.concatenate([subgroups[i].members for i in subgroup])


def _cut(lengths: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cut each length into pieces of at most `size`. Returns each piece's source index, offset and length."""
    counts = (lengths + (size - 1)) // size
    owner = np.arange(len(lengths)).repeat(counts)
    offset = (np.arange(len(owner)) - (counts.cumsum() - counts)[owner]) * size
    return owner, offset, np.minimum(lengths[owner] - offset, size)


def _split(
    lengths: np.ndarray, wave: int, min_size: int = SPLIT_STEP
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cut so that no piece is longer than the total length / `wave`. That adds at most `wave` pieces."""
    share = -(-int(lengths.sum()) // (wave * SPLIT_STEP)) * SPLIT_STEP
    return _cut(lengths, max(share, min_size))


def _tiles(
    row: np.ndarray, start: np.ndarray | int, length: np.ndarray, first: np.ndarray, count: np.ndarray | int
) -> np.ndarray:
    """Longest first. The GPU starts programs in order, so its SMs then finish at about the same time."""
    fields = np.empty((5, len(row)), np.int32)
    fields[0], fields[1], fields[2], fields[3], fields[4] = row, start, start + length, first, count
    return fields.take((-length).argsort(kind="stable"), axis=1).T
