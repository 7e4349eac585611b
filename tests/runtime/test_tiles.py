"""How decode attention is cut up, against plain counting and a simulated GPU."""

import heapq

import numpy as np
import pytest

from nanovllm.ops.tiled import SPLIT_STEP, UNSPLIT
from nanovllm.runtime.caches.tiles import Tiler


def decode_step(tiler, rows, ends):
    chunks = np.array([rows, np.arange(len(ends)), np.ones_like(ends), ends]).T
    return tiler.tiles(chunks, np.zeros((0, 0), np.int32))


def random_lengths(rng):
    """Alike or very unlike, and often at the edge of a step."""
    count, longest = rng.integers(1, 120), rng.choice([1, 70, 2000])
    lengths = rng.integers(1, longest + 1, count) * rng.choice([1, 1, 1, SPLIT_STEP], count)
    return lengths.clip(max=8000)


@pytest.mark.parametrize("seed", range(40))
def test_tiles_cover_each_context_once_and_fit_their_graph(seed):
    rng = np.random.default_rng(seed)
    ends = random_lengths(rng)
    rows, tokens = rng.permutation(len(ends)), np.arange(len(ends))
    num_sms = int(rng.choice([0, 28, 132]))
    tiler = Tiler(8, 2, 16, num_sms, num_sms == 28, share_prefixes=False, quantized_cache=seed % 4 == 0)
    tiles = decode_step(tiler, rows, ends)

    reads, places = [np.zeros(end, int) for end in ends], [[] for _ in ends]
    for row, start, end, part, count in tiles.decode:
        token, place = tiles.parts[part]
        assert (row, count, start % SPLIT_STEP) == (rows[token], 1, 0)
        assert start < end <= ends[token]
        reads[token][start:end] += 1
        places[token].append(place)
    assert all((each == 1).all() for each in reads)
    merged = {token: list(range(first, first + count)) for token, first, count in tiles.merges}
    assert [sorted(each) for each in places] == [merged.get(token, [UNSPLIT]) for token in tokens]
    room = tiler.capacity(len(ends), 1024, mixed=False)
    assert [name for name, array, most in zip(tiles._fields, tiles, room) if len(array) > most] == []


@pytest.mark.parametrize("seed", range(40))
def test_drafts_share_their_tiles_and_fit_their_graph(seed):
    rng = np.random.default_rng(seed)
    lengths = random_lengths(rng)[: rng.choice([1, 100])]
    counts = rng.integers(1, 7, len(lengths))
    rows = np.arange(len(lengths)).repeat(counts)
    ends = np.concatenate([length + np.arange(count) for length, count in zip(lengths, counts)])
    tiler = Tiler(8, 4, 16, 132, False, share_prefixes=False, verifies_drafts=True)  # four tokens fit a tile
    tiles = decode_step(tiler, rows, ends)

    reads = [np.zeros(end, int) for end in ends]
    for row, start, end, first, count in tiles.decode:
        for token in tiles.parts[first : first + count, 0]:
            assert rows[token] == row
            reads[token][start:end] += 1
    assert all((each == 1).all() for each in reads)
    assert np.count_nonzero(tiles.decode[:, 1] == 0) == ((counts + 3) // 4).sum()
    room = tiler.capacity(len(ends), 1024, mixed=False)
    assert [name for name, array, most in zip(tiles._fields, tiles, room) if len(array) > most] == []


@pytest.mark.parametrize("seed", range(40))
def test_tiles_keep_a_simulated_gpu_busy(seed):
    rng = np.random.default_rng(seed)
    ends, num_sms = random_lengths(rng), int(rng.choice([28, 132]))
    ends = np.append(ends, 8000)  # uncut, it would outlast the rest
    rows = np.arange(len(ends))
    tiler = Tiler(8, 2, 16, num_sms, has_small_sms=num_sms == 28, share_prefixes=False)
    tiles = decode_step(tiler, rows, ends).decode

    lengths = (tiles[:, 2] - tiles[:, 1]).tolist()
    assert lengths == sorted(lengths, reverse=True)
    free_at = [0] * {28: 7, 132: 66}[num_sms]  # two or four programs on an SM, and eight for a tile
    assert len(tiles) <= len(ends) + len(free_at)
    for length in lengths:
        heapq.heapreplace(free_at, free_at[0] + length)
    assert max(free_at) <= 2 * ends.sum() / len(free_at) + SPLIT_STEP
