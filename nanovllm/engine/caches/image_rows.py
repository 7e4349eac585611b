"""The images of running requests: when each is decoded, when the tower runs, and where its rows are kept.

    waiting request -> pixels, made by threads -> rows, in the runner's table -> keys and values

Only a few steps' worth of images exist as pixels or as rows at any time, however many are waiting.
"""

import itertools
import os
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from nanovllm.engine.caches.cache import Cache
from nanovllm.engine.request import Request, State
from nanovllm.step import ImageChunk, Limits, NewImage, StepPlan

LOOK_AHEAD = 512  # requests
MAX_THREADS = 16


class PromptImage(NamedTuple):
    key: bytes  # a hash of its content
    start: int  # the position of its first placeholder
    offsets: np.ndarray  # of all its placeholders, from `start`
    grid: tuple[int, int] | None  # its tokens' rows and columns, if they have three positions (M-RoPE)
    is_whole: bool  # its tokens see each other both ways, so no chunk may end inside it
    picture: Any
    load: Callable[[Any], Any]  # makes the tower's pixels of `picture`

    @property
    def end(self) -> int:
        return self.start + int(self.offsets[-1]) + 1

    def before(self, position: int) -> int:
        """How many of its placeholders come before this position."""
        return int(self.offsets.searchsorted(position - self.start))


class ImageRows(Cache):
    """A prefix hit ends at a block's edge, so a second question on an image needs the image's last rows.

    An image therefore leaves the table in two stages: first all but those rows, its *tail*, and later these.
    """

    def __init__(self, limits: Limits, waiting: Iterable[Request], cached: Container[bytes]) -> None:
        """`cached` holds the block hashes that are in the prefix cache."""
        self._waiting, self._cached, self._block_size = waiting, cached, limits.block_size
        self._size = limits.image_rows
        # A recurrent model resumes where a state was saved, which may be a few blocks earlier.
        self._tail = limits.block_size * (4 if "state" in limits.cache_sizes else 1)
        self._max_tails = max(limits.max_num_batched_tokens // self._tail, 1)
        # By key, the table's rows that hold an image, or its last rows. The oldest entries come first.
        self._used: dict[bytes, list[int]] = {}  # by the step that is being planned, so they must stay
        self._recent: OrderedDict[bytes, list[int]] = OrderedDict()
        self._tails: OrderedDict[bytes, list[int]] = OrderedDict()
        self._free = list(range(self._size))
        self._replaced: list[int] = []  # tails that the step reads, of images that it also encodes again
        self._num_used = 0
        self._running: dict[Request, None] = {}
        self._unplanned: dict[Request, None] = {}  # running requests that are not past their images yet
        self._pixels: dict[bytes, Future[Any]] = {}
        self._asked: set[bytes] = set()  # the images that the last plan needed the pixels of
        self._threads: ThreadPoolExecutor | None = None  # only while images are coming
        self._failed: list[Request] = []

    def begin_step(self) -> None:
        self._end_step()
        if self._threads:
            self._read_ahead()

    def fits(self, request: Request, start: int, end: int) -> int:
        room = self._size - self._num_used
        for image in _between(request, start, end):
            if image.is_whole and end < image.end:
                if start >= image.start and self._running.keys() <= {request}:  # it has all that there is
                    self._fail(request, "an image does not fit: raise max_num_batched_tokens or the KV cache")
                return max(image.start, start)
            kept = self._kept(image, start)
            room -= 0 if kept and image.key in self._used else len(kept or image.offsets)
            if room < 0:
                return max(image.start, start)
            if not (kept or self._has_pixels(request, image)):
                return start
        return end

    def extend(self, request: Request, start: int, end: int, plan: StepPlan) -> None:
        is_new = request not in self._running
        self._running[request] = None
        if not (request.images and (is_new or request in self._unplanned)):
            return
        self._unplanned[request], end = None, request.num_planned  # without the room for drafts
        if end >= request.images[-1].end:
            del self._unplanned[request]
        first, images = len(plan.token_ids), list(_between(request, start, end))
        chunk = ImageChunk(request.row, first, [], [], [], *_rope_positions(request, start, end))
        for image in images:  # before any row is allocated, which could evict one of these
            if self._kept(image, start) and image.key not in self._used:
                self._use(image.key, self._take(image.key))
        for image in images:
            if not self._kept(image, start):
                self._replaced += self._used.pop(image.key, ())
                self._free += self._take(image.key)
                self._use(image.key, self._allocate(len(image.offsets)))
                chunk.new.append(NewImage(self._pixels.pop(image.key).result(), self._used[image.key]))
            rows, low, high = self._used[image.key], image.before(start), image.before(end)
            missing = len(image.offsets) - len(rows)
            chunk.tokens.extend((image.offsets[low:high] + (image.start - start + first)).tolist())
            chunk.rows.extend(rows[low - missing : high - missing])
        plan.image_chunks.append(chunk)

    def release(self, request: Request, is_reusable: bool) -> None:
        del self._running[request]
        self._unplanned.pop(request, None)

    def take_failed(self) -> list[Request]:
        failed, self._failed = self._failed, []
        return failed

    def clear(self) -> None:
        self._end_step()
        self._recent.clear()
        self._tails.clear()
        self._free = list(range(self._size))

    def _end_step(self) -> None:
        self._recent.update(self._used)
        self._free += self._replaced
        self._used, self._replaced, self._num_used = {}, [], 0

    def _kept(self, image: PromptImage, start: int) -> list[int] | None:
        """Its rows in the table, if they include all from position `start` on."""
        rows = self._used.get(image.key) or self._recent.get(image.key) or self._tails.get(image.key)
        return rows if rows and len(rows) >= len(image.offsets) - image.before(start) else None

    def _take(self, key: bytes) -> list[int]:
        return self._recent.pop(key, []) or self._tails.pop(key, [])

    def _use(self, key: bytes, rows: list[int]) -> None:
        self._used[key] = rows
        self._num_used += len(rows)

    def _allocate(self, count: int) -> list[int]:
        while len(self._free) < count:
            if self._recent and len(self._tails) < self._max_tails:
                key, rows = self._recent.popitem(last=False)
                self._tails[key] = rows[-self._tail :]
                self._free += rows[: -self._tail]
            else:
                self._free += self._tails.popitem(last=False)[1]
        rows, self._free[-count:] = self._free[-count:], []
        return rows

    def _has_pixels(self, request: Request, image: PromptImage) -> bool:
        """A new request lets the running ones go on while its image is decoded. Otherwise we wait for it."""
        self._asked.add(image.key)
        if image.key not in self._pixels:
            self._load(image)
            self._read_ahead(drops_others=False)
        future = self._pixels[image.key]
        if request.state is not State.RUNNING and self._running and not future.done():
            return False
        if error := future.exception():
            self._fail(request, str(error))
        return not error

    def _fail(self, request: Request, cause: str) -> None:
        request.error = cause
        self._failed.append(request)

    def _load(self, image: PromptImage) -> None:
        if image.key not in self._pixels:
            count = min(os.cpu_count() or 1, MAX_THREADS)
            self._threads = self._threads or ThreadPoolExecutor(count, "nanovllm-images")
            self._pixels[image.key] = self._threads.submit(image.load, image.picture)

    def _read_ahead(self, drops_others: bool = True) -> None:
        """Start on the images that will be needed next: as many as the table holds."""
        wanted, room = set(self._asked), self._size
        requests = itertools.islice(itertools.chain(self._unplanned, self._waiting), LOOK_AHEAD)
        for image in (each for request in requests for each in self._to_encode(request)):
            room -= 0 if image.key in wanted else len(image.offsets)
            if room < 0:
                break
            wanted.add(image.key)
            self._load(image)
        if not drops_others:
            return
        self._asked = set()
        for key in self._pixels.keys() - wanted:  # as of a request that was cancelled
            self._pixels.pop(key).cancel()
        if self._threads and not self._pixels:
            self._threads.shutdown(wait=False)
            self._threads = None

    def _to_encode(self, request: Request) -> Iterator[PromptImage]:
        """A guess: it leaves out the images whose rows, or whose keys and values, are there now."""
        for image in _between(request, request.num_planned, request.prompt_length):
            depth = (image.end - 1) // self._block_size  # of the block with its last token
            if self._kept(image, depth * self._block_size):
                depth -= 1
            is_cached = any(each in self._cached for each in request.block_hashes[depth : depth + 1])
            if not (is_cached or self._kept(image, request.num_planned)):
                yield image


def _between(request: Request, start: int, end: int) -> Iterator[PromptImage]:
    """The images that have a placeholder in positions [start, end)."""
    for image in request.images:
        if start < image.end and image.before(start) < image.before(end):
            yield image


def _rope_positions(request: Request, start: int, end: int) -> tuple[np.ndarray | None, int]:
    """`ImageChunk.positions` and `shift`.

    A text token's three positions are equal. An image's tokens all have the time of the first one, and add
    their row to y and their column to x. The text behind the image goes on after the largest of those.
    """
    if not request.images[0].grid:
        return None, 0
    positions, shift = np.arange(start, end)[:, None].repeat(3, 1), 0
    for image in request.images:
        index = np.arange(image.before(start), image.before(end))
        own = np.stack([0 * index, *np.divmod(index, image.grid[1])], 1)
        positions[image.start - start + index] = image.start + shift + own
        change = max(image.grid) - len(image.offsets)
        positions[max(image.end - start, 0) :] += change
        shift += change
    return positions, shift
