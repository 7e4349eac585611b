"""Cuts contexts into pieces that keep a GPU busy. `lanes` is how many pieces the GPU runs at once."""

from typing import NamedTuple

import numpy as np

from nanovllm.ops.interface import PIECE_STEP


class Pieces(NamedTuple):
    """Of a list of lengths. Each length's pieces lie side by side."""

    owner: np.ndarray  # an index into the lengths
    offset: np.ndarray
    length: np.ndarray
    order: np.ndarray  # in which to run them


def cut(lengths: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Into pieces of at most `size`: their owners, offsets and lengths."""
    counts = (lengths + (size - 1)) // size
    owner = np.arange(len(lengths)).repeat(counts)
    offset = (np.arange(len(owner)) - (counts.cumsum() - counts)[owner]) * size
    return owner, offset, np.minimum(lengths[owner] - offset, size)


def split(lengths: np.ndarray, lanes: int, min_size: int = PIECE_STEP) -> Pieces:
    """So that no piece is longer than a lane's share of the work. That makes at most `lanes` cuts."""
    share = -(-int(lengths.sum()) // (lanes * PIECE_STEP)) * PIECE_STEP
    owner, offset, length = cut(lengths, max(share, min_size))
    return Pieces(owner, offset, length, longest_first(length))


def deal(lengths: np.ndarray, lanes: int) -> Pieces:
    """The same, but every lane gets exactly its share, so that none idles while the last pieces run.

    Lay the lengths end to end, and cut that line into `lanes` equal stretches. The GPU gives the next piece
    to the first lane that is free, so pieces are ordered by how far into its stretch each begins.
    """
    steps = -(-lengths // PIECE_STEP)
    ends = steps.cumsum()
    starts, share = ends - steps, -(-ends[-1] // lanes)
    cuts = np.union1d(starts, np.arange(0, ends[-1], share))
    owner = ends.searchsorted(cuts, "right")
    offset = (cuts - starts[owner]) * PIECE_STEP
    length = np.minimum(np.diff(cuts, append=ends[-1]) * PIECE_STEP, lengths[owner] - offset)
    return Pieces(owner, offset, length, (cuts % share).argsort(kind="stable"))


def longest_first(lengths: np.ndarray) -> np.ndarray:
    """The GPU starts programs in order. With the short ones last, its SMs finish at about the same time."""
    return (-lengths).argsort(kind="stable")
