"""The KV cache of attention layers: each request's blocks, and the prefix cache. A block is a number here."""

from collections import OrderedDict
from collections.abc import Container, Iterable
from itertools import takewhile

from nanovllm.engine.caches.cache import Cache
from nanovllm.engine.request import Request, State
from nanovllm.step import Limits, NewBlocks, StepPlan

# A request is admitted with blocks for this many generated tokens, or for 1/32 of the KV cache if that is
# less. Without this headroom, new requests fill the cache and are preempted as soon as they generate.
HEADROOM = 64


class PagedCache(Cache):
    """A request keeps the blocks of all its tokens for as long as it runs, since attention reads them all."""

    def __init__(self, limits: Limits, pool: "BlockPool") -> None:
        self.pool, self.block_size, self._lookahead = pool, limits.block_size, limits.lookahead
        self.tables: dict[Request, list[int]] = {}  # the block table of each running request
        self._headroom = min(HEADROOM, limits.num_blocks * limits.block_size // 32)
        self._num_published: dict[Request, int] = {}  # its leading blocks that are in the prefix cache
        self._growing: set[Request] = set()  # running requests that may need more blocks than they began with

    def match(self, request: Request, limit: int) -> int:
        return len(self.cached_blocks(request, limit)) * self.block_size

    def fits(self, request: Request, start: int, end: int) -> int:
        capacity = len(self.tables.get(request, ())) * self.block_size
        if end <= capacity:
            return end
        # A running request's next token may take any free block. A new request or a draft must leave one
        # for each growing request, or it would soon cause a preemption.
        spare = self.pool.num_free - len(self._growing)
        if request.state is State.RUNNING:
            with_free_blocks = capacity + self.pool.num_free * self.block_size
            with_spare_blocks = capacity + max(spare, 0) * self.block_size
            own_end, draft_end = min(end, request.num_tokens, with_free_blocks), min(end, with_spare_blocks)
            return max(own_end, draft_end)
        return end if self.count_needed(request, start) <= spare else start

    def count_needed(self, request: Request, start: int) -> int:
        """The free blocks that its admission uses up. Cached blocks that nobody uses count as free."""
        cached = self.cached_blocks(request, start)
        return self._first_blocks(request) - len(cached) + self.pool.count_free(cached)

    def extend(self, request: Request, start: int, end: int, plan: StepPlan) -> None:
        if request in self.tables:
            table = self.tables[request]
            first, needed = len(table), self._blocks_for(end)
        else:  # it starts with the blocks of its match, and new ones for all its other tokens
            table = self.tables[request] = self.cached_blocks(request, start)
            self.pool.share(table)
            self._num_published[request] = len(table)
            first, needed = 0, self._first_blocks(request)
            if needed < self._blocks_for(request.max_length - 1):
                self._growing.add(request)
        if needed > first:
            table += self.pool.allocate(needed - len(table))
            plan.new_blocks.append(NewBlocks(request.row, first, table[first:]))

    def commit(self, request: Request) -> None:
        """Publish each full block: enter it in the prefix cache. That happens once its write is *planned*.

        So the write has not run yet. That is safe because the device runs steps in order, and within a step
        a layer stores all keys and values before its attention reads any. So even a request that is admitted
        to this same step may share the block. If the step raises, the whole prefix cache is dropped.
        """
        first = self._num_published[request]
        end = (request.num_committed - self._lookahead) // self.block_size
        if first < end:
            self.pool.publish(request.block_hashes[first:end], self.tables[request][first:end])
            self._num_published[request] = end

    def release(self, request: Request, is_reusable: bool) -> None:
        """Its full blocks stay in the prefix cache, where it finds them again if it was only preempted."""
        if is_reusable:
            self.commit(request)
        else:
            self.pool.withdraw(request.block_hashes)
        self.pool.release(self.tables.pop(request))
        del self._num_published[request]
        self._growing.discard(request)

    def clear(self) -> None:
        self.pool.withdraw_all()

    def cached_blocks(self, request: Request, length: int) -> list[int]:
        return self.pool.lookup(request.block_hashes[: length // self.block_size])

    def _first_blocks(self, request: Request) -> int:
        """How many blocks it is admitted with. The token that reaches max_length is never stored."""
        return self._blocks_for(min(request.num_tokens + self._headroom, request.max_length - 1))

    def _blocks_for(self, num_tokens: int) -> int:
        return (num_tokens + self.block_size - 1) // self.block_size


class BlockPool:
    """Counts the requests that use each block. A block that none uses is free.

    The prefix cache maps a block hash to the block that holds those keys and values. A free block stays in
    it until its memory is needed. So there are three kinds of free block, which are allocated in this order:

    1. `_empty`: not in the prefix cache.
    2. `_cached`: in the prefix cache, least recently used first.
    3. `_wanted_blocks`: in the prefix cache, and skipped by eviction because a waiting request needs them.
    """

    def __init__(self, num_blocks: int, wanted_hashes: Container[bytes] = ()) -> None:
        self._wanted_hashes = wanted_hashes
        self._ref_counts = [0] * num_blocks
        self._block_of: dict[bytes, int] = {}  # the prefix cache
        self._hash_of: dict[int, bytes] = {}  # its inverse
        # A stack, so that the same few blocks are reused and most memory pages are never touched.
        self._empty = list(reversed(range(num_blocks)))
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._wanted_blocks: OrderedDict[int, None] = OrderedDict()

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._cached) + len(self._wanted_blocks)

    def __contains__(self, block_hash: object) -> bool:
        return block_hash in self._block_of

    def lookup(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest prefix that is in the prefix cache."""
        found = takewhile(self._block_of.__contains__, hashes)
        return list(map(self._block_of.__getitem__, found))

    def count_free(self, blocks: list[int]) -> int:
        return [self._ref_counts[block] for block in blocks].count(0)

    def share(self, blocks: list[int]) -> None:
        """One more request uses these cached blocks. They are full, so nobody writes to them again."""
        for block in blocks:
            if self._ref_counts[block] == 0:
                self._unqueue(block)
            self._ref_counts[block] += 1

    def allocate(self, count: int) -> list[int]:
        """Call this only when `num_free` is at least `count`."""
        blocks = [self._empty.pop() if self._empty else self._evict() for _ in range(count)]
        for block in blocks:
            self._ref_counts[block] = 1
        return blocks

    def release(self, blocks: list[int], evict_first: bool = False) -> None:
        # A request's last block is queued first, and so evicted first: lookup() could not reach it anyway
        # once an earlier block is gone.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block] == 0:
                if block in self._hash_of:
                    self._cached[block] = None
                    if evict_first:
                        self._cached.move_to_end(block, last=False)
                else:
                    self._empty.append(block)

    def publish(self, hashes: list[bytes], blocks: list[int]) -> None:
        """Enter full blocks in the prefix cache. If another block has the same hash, that one stays."""
        for block_hash, block in zip(hashes, blocks):
            if self._block_of.setdefault(block_hash, block) == block:
                self._hash_of[block] = block_hash

    def withdraw(self, hashes: Iterable[bytes]) -> None:
        """Remove blocks from the prefix cache. Requests that use them keep them."""
        for block_hash in hashes:
            block = self._block_of.pop(block_hash, None)
            if block is not None:
                del self._hash_of[block]
                if self._ref_counts[block] == 0:
                    self._unqueue(block)
                    self._empty.append(block)

    def withdraw_all(self) -> None:
        self.withdraw(list(self._block_of))

    def _unqueue(self, block: int) -> None:
        del (self._cached if block in self._cached else self._wanted_blocks)[block]

    def _evict(self) -> int:
        while self._cached:
            block, _ = self._cached.popitem(last=False)
            if self._hash_of[block] not in self._wanted_hashes:
                break
            self._wanted_blocks[block] = None
        else:  # only wanted blocks are left
            block, _ = self._wanted_blocks.popitem(last=False)
        del self._block_of[self._hash_of.pop(block)]
        return block
