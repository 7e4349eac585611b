"""The KV cache of layers with a sliding window. docs/windows.md gives the reasons at length.

Such a layer reads only a request's newest blocks, so older ones are freed while the request runs. A prefix
can then be reused only if its *tail* is still cached: the blocks of the window that ends with it.
"""

from collections import Counter
from dataclasses import dataclass

from nanovllm.engine.caches.cache import Cache
from nanovllm.engine.caches.paged import PagedCache
from nanovllm.engine.caches.state import TEMPLATE_TAIL
from nanovllm.engine.request import Request, State
from nanovllm.step import Limits, NewBlocks, StepPlan

HEADROOM = 32  # tokens for each running request, which admissions, long chunks and drafts leave free


@dataclass
class _Held:
    """What a running request holds: the blocks from depth `first` up to depth `end`."""

    first: int
    end: int
    blocks: list[int]  # for each depth, one for each group
    num_published: int  # the depth up to which they are in the prefix cache
    resumes: set[int]  # depths at which a later prompt is likely to leave this one


class WindowCache(Cache):
    """It takes blocks from the same pool as `paged`, which must come after it among the scheduler's caches.

    A block has room for only one *group* of window layers. So each *depth*, which is an index into a
    request's block table, takes a block for each group.
    """

    def __init__(self, limits: Limits, paged: PagedCache, demand: Counter[bytes]) -> None:
        """`demand` counts, for each block hash, the waiting requests that could start after that block."""
        self._paged, self._pool, self._demand = paged, paged.pool, demand
        self._block_size = limits.block_size
        self._tail, self._groups = limits.window_tail, limits.window_groups
        self._suffixes = [bytes([group]) for group in range(self._groups)]
        self._headroom = self._groups * max(min(HEADROOM // self._block_size, limits.num_blocks // 256), 1)
        self._running: dict[Request, _Held] = {}
        self._moving: dict[Request, None] = {}  # those whose window may have left a block behind

    def begin_step(self) -> None:
        """No plan has a chunk now, so blocks can be freed."""
        for request in self._moving:
            self.commit(request)
            # Whole tails are kept, since the request may end at any token and a next turn resume there.
            self._free_before(request, request.num_committed // self._block_size - self._tail)
        self._moving = {each: None for each in self._moving if each.num_committed < each.num_planned}

    def match(self, request: Request, limit: int) -> int:
        depth = end = len(self._paged.cached_blocks(request, limit))
        while depth > max(end - self._tail, 0):  # all blocks from `depth` up to `end` are cached
            depth -= 1
            if not all(request.block_hashes[depth] + suffix in self._pool for suffix in self._suffixes):
                end = depth
        return end * self._block_size

    def fits(self, request: Request, start: int, end: int) -> int:
        """It counts the blocks that `paged` will take for the same chunk too."""
        size, free, depth = self._block_size, self._pool.num_free, start // self._block_size
        if request.state is State.RUNNING:
            # Its own next token may take any free block. More than that must leave room for the others.
            own = min(self._reach(request, free), (depth + 1) * size, request.num_tokens)
            return min(end, max(own, self._reach(request, free - self._headroom * (len(self._running) - 1))))
        first = max(depth - self._tail, 0)
        free -= self._headroom * len(self._running) + self._paged.count_needed(request, start)
        free -= self._pool.count_free(self._pool.lookup(self._keys(request, first, depth)))
        last = depth + free // self._groups
        # It starts only if a whole window fits: the tail, the block that is filling up, and the next.
        whole = min(first + self._tail + 2, self._depth(request.num_tokens))
        return min(end, last * size) if last >= whole else start

    def extend(self, request: Request, start: int, end: int, plan: StepPlan) -> None:
        is_new = request not in self._running
        held = self._admit(request, start // self._block_size) if is_new else self._running[request]
        # `paged` has not taken the blocks of a new request's match yet, so they must not be evicted here.
        matched = self._paged.cached_blocks(request, start) if is_new else []
        self._pool.share(matched)
        new = self._pool.allocate(max(self._depth(end) - held.end, 0) * self._groups)
        self._pool.release(matched)
        if is_new:
            plan.new_window_blocks.append(NewBlocks(request.row, held.first, held.blocks + new))
        elif new:
            plan.new_window_blocks.append(NewBlocks(request.row, held.end, new))
        held.blocks += new
        held.end += len(new) // self._groups
        self._moving[request] = None

    def commit(self, request: Request) -> None:
        held = self._running[request]
        end = min(request.num_committed // self._block_size, len(request.block_hashes))
        for depth in range(max(held.num_published, held.first), end):
            keys, at = self._keys(request, depth, depth + 1), (depth - held.first) * self._groups
            if keys[0] in self._pool and self._is_worth_keeping(request, depth):
                self._pool.withdraw(keys)  # the copy that is there may be among the first to be evicted
            self._pool.publish(keys, held.blocks[at : at + self._groups])
            held.num_published = depth + 1

    def release(self, request: Request, is_reusable: bool) -> None:
        if is_reusable:
            self.commit(request)
        else:
            self._pool.withdraw(self._keys(request, 0, len(request.block_hashes)))
        self._pool.release(self._running.pop(request).blocks)
        self._moving.pop(request, None)

    def _admit(self, request: Request, depth: int) -> _Held:
        first, length, size = max(depth - self._tail, 0), request.prompt_length, self._block_size
        tail = self._pool.lookup(self._keys(request, first, depth))
        self._pool.share(tail)
        # Where it resumes itself, where an earlier prompt left it, and where a chat's next turn resumes if
        # the template rewrites this turn's reply.
        known = len(self._paged.cached_blocks(request, request.first_needed))
        resumes = {depth, known, (length - TEMPLATE_TAIL) // size, length // size}
        held = self._running[request] = _Held(first, depth, tail, depth, resumes)
        return held

    def _free_before(self, request: Request, end: int) -> None:
        """A block that is in no likely tail stays cached too, but it is evicted before all others."""
        held, groups = self._running[request], self._groups
        for at, depth in enumerate(range(held.first, end)):
            blocks = held.blocks[at * groups : (at + 1) * groups]
            self._pool.release(blocks, evict_first=not self._is_worth_keeping(request, depth))
        if end > held.first:
            del held.blocks[: (end - held.first) * groups]
            held.first = end

    def _is_worth_keeping(self, request: Request, depth: int) -> bool:
        """Whether the block is in the tail of a prefix that a later prompt, or a waiting one, may reuse."""
        if any(depth < each <= depth + self._tail for each in self._running[request].resumes):
            return True
        hashes = request.block_hashes[depth : depth + self._tail + 1 : self._tail or 1]
        # Waiting requests that have this block, but not the one that is a tail's length further on.
        sharing = [self._demand[each] for each in hashes]
        return bool(sharing) and sharing[0] > sum(sharing[1:])

    def _reach(self, request: Request, free: int) -> int:
        """The position up to which a running request can go with `free` more blocks, for both caches."""
        free, own, paged = max(free, 0), self._running[request].end, len(self._paged.tables[request])
        both = (free + paged + own * self._groups) // (self._groups + 1)
        return min(own + free // self._groups, both) * self._block_size

    def _keys(self, request: Request, first: int, end: int) -> list[bytes]:
        """What the prefix cache calls the blocks of these depths."""
        return [each + suffix for each in request.block_hashes[first:end] for suffix in self._suffixes]

    def _depth(self, num_tokens: int) -> int:
        return -(-num_tokens // self._block_size)
