"""The images of running requests: when each is decoded, when the tower runs, and where its rows are kept.

    waiting request -> pixels, made by threads -> rows, in the runner's table -> keys and values

Only a few steps' worth of images exist as pixels or as rows at any time, however many are waiting.
"""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from nanovllm.engine.caches.cache import Cache
from nanovllm.engine.caches.paged import BlockPool
from nanovllm.engine.request import Request, State
from nanovllm.step import ImageChunk, Limits, NewImage, StepPlan

LOOK_AHEAD = 512  # requests
NUM_THREADS = min(os.cpu_count() or 1, 16)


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


class _Tails:
    """The hashes of the blocks that hold an image's last rows."""

    def __contains__(self, block_hash: object) -> bool:
        return isinstance(block_hash, bytes) and block_hash.startswith(b"tail")


class ImageRows(Cache):
    """The table is cut into blocks, as the KV cache is. A step holds those that it reads, and no longer.

    A prefix hit ends at a block's edge, so a second question on an image needs the image's last rows, its
    *tail*. An image's blocks are therefore numbered from its end. So the pool evicts an image from its start,
    and it evicts tails only when nothing else is left.
    """

    def __init__(self, limits: Limits, waiting: Iterable[Request], kv_pool: BlockPool) -> None:
        self._waiting, self._kv_pool = waiting, kv_pool
        self._size, self._block_size = limits.image_rows, limits.block_size
        # A recurrent model resumes where a state was saved, which may be a few blocks earlier.
        self._tail_blocks = 4 if "state" in limits.cache_sizes else 1
        self._pool = BlockPool(self._size // self._block_size, _Tails())
        self._held: list[list[int]] = []  # by the step that is being planned
        self._running: dict[Request, None] = {}
        self._pixels: dict[bytes, Future[Any]] = {}  # by the image's key
        self._asked: dict[bytes, PromptImage] = {}  # the images whose pixels this plan could use at once
        self._threads: ThreadPoolExecutor | None = None  # only while images are coming
        self._failed: list[Request] = []

    def begin_step(self) -> None:
        for blocks in self._held:
            self._pool.release(blocks)
        if self._threads and (self._held or self._asked or not self._running):  # not after a step of text
            self._read_ahead()
        self._held, self._asked = [], {}

    def fits(self, request: Request, start: int, end: int) -> int:
        room = self._pool.num_free
        for image in _between(request, start, end):
            if image.is_whole and end < image.end:
                if start >= image.start and self._running.keys() <= {request}:  # it has all that there is
                    self._fail(request, "an image does not fit: raise max_num_batched_tokens or the KV cache")
                return max(image.start, start)
            blocks, num_new = self._look_up(image, start)
            room -= self._pool.count_free(blocks) + num_new
            if room < 0:
                return max(image.start, start)
            if num_new and not self._has_pixels(request, image):
                return start
        return end

    def extend(self, request: Request, start: int, end: int, plan: StepPlan) -> None:
        is_new = request not in self._running
        self._running[request] = None
        if not (request.images and (is_new or start < request.images[-1].end)):
            return
        first, end = len(plan.token_ids), request.num_planned  # without the room for drafts
        images, size = list(_between(request, start, end)), self._block_size
        chunk = ImageChunk(request.row, first, [], [], [], *_rope_positions(request, start, end))
        for image in images:  # before any block is allocated, which could evict one of these
            self._hold(self._look_up(image, start)[0], 0)
        for image in images:
            blocks, num_new = self._look_up(image, start)  # again, since a prompt may have an image twice
            blocks = self._hold(blocks, num_new)
            rows = np.add.outer(np.array(blocks[::-1]) * size, range(size)).ravel()[-len(image.offsets) :]
            if num_new:
                self._pool.publish(list(self._hashes(image)), blocks)
                self._asked.pop(image.key, None)
                chunk.new.append(NewImage(self._pixels.pop(image.key).result(), rows.tolist()))
            low, high, missing = image.before(start), image.before(end), len(image.offsets) - len(rows)
            chunk.tokens.extend((image.offsets[low:high] + (image.start - start + first)).tolist())
            chunk.rows.extend(rows[low - missing : high - missing].tolist())
        plan.image_chunks.append(chunk)

    def release(self, request: Request, is_reusable: bool) -> None:
        del self._running[request]

    def take_failed(self) -> list[Request]:
        failed, self._failed = self._failed, []
        return failed

    def clear(self) -> None:
        self._pool.withdraw_all()

    def _hashes(self, image: PromptImage) -> Iterator[bytes]:
        for number in range(-(-len(image.offsets) // self._block_size)):
            yield (b"tail" if number < self._tail_blocks else b"body") + image.key + b"%d" % number

    def _look_up(self, image: PromptImage, start: int) -> tuple[list[int], int]:
        """Its blocks in the table. If they lack a row from position `start` on, also how many it lacks."""
        blocks = self._pool.lookup(self._hashes(image))
        missing = len(image.offsets) - len(blocks) * self._block_size  # its first rows
        return blocks, 0 if missing <= image.before(start) else -(-missing // self._block_size)

    def _hold(self, blocks: list[int], num_new: int) -> list[int]:
        self._pool.share(blocks)
        self._held.append(blocks + self._pool.allocate(num_new))
        return self._held[-1]

    def _has_pixels(self, request: Request, image: PromptImage) -> bool:
        """A new request lets the running ones go on while its image is decoded. Otherwise we wait for it."""
        self._asked[image.key] = image
        if image.key not in self._pixels:
            self._read_ahead()
        future = self._pixels[image.key]
        if request.state is not State.RUNNING and self._running and not future.done():
            return False
        if error := future.exception():
            self._fail(request, str(error))
        return not error

    def _fail(self, request: Request, cause: str) -> None:
        request.error = cause
        self._failed.append(request)

    def _read_ahead(self) -> None:
        """Start on the images that will be needed next, as many as the table holds, and drop the others."""
        wanted, room = dict(self._asked), self._size
        for image in self._to_encode():
            room -= 0 if image.key in wanted else len(image.offsets)
            if room < 0:
                break
            wanted.setdefault(image.key, image)
        for key in self._pixels.keys() - wanted.keys():  # as of a request that was cancelled
            self._pixels.pop(key).cancel()
        self._threads = self._threads or ThreadPoolExecutor(NUM_THREADS, "nanovllm-images")
        for key, image in wanted.items():
            if key not in self._pixels:
                self._pixels[key] = self._threads.submit(image.load, image.picture)
        if not wanted:
            self._threads.shutdown(wait=False)
            self._threads = None

    def _to_encode(self) -> Iterator[PromptImage]:
        """A guess: it leaves out the images whose rows, or whose keys and values, are there now."""
        for request in itertools.chain(self._running, itertools.islice(self._waiting, LOOK_AHEAD)):
            if request.images and request.num_planned < request.prompt_length:
                num_cached = len(self._kv_pool.lookup(request.block_hashes)) * self._block_size
                start = request.num_planned or num_cached
                images = _between(request, start, request.prompt_length)
                yield from (image for image in images if self._look_up(image, start)[1])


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
