"""Allocates the blocks of the KV cache, and keeps the prefix cache. A block is only a number here."""

from array import array
from collections import OrderedDict
from collections.abc import Container, Iterable

from xxhash import xxh3_128_digest


def extend_block_hashes(hashes: list[bytes], token_ids: "array[int]", block_size: int) -> None:
    """Append a hash for each full block of `token_ids` that has none yet.

    A block's keys and values depend on all earlier tokens, so its hash covers its own ids and the hash
    before it. Equal hashes therefore mean equal prefixes. At 128 bits, we need not compare the tokens too.
    """
    data = token_ids[len(hashes) * block_size :].tobytes()
    size = block_size * token_ids.itemsize
    block_hash = hashes[-1] if hashes else b""
    for end in range(size, len(data) + 1, size):
        block_hash = xxh3_128_digest(block_hash + data[end - size : end])
        hashes.append(block_hash)


class BlockManager:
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
        blocks = []
        for block_hash in hashes:
            block = self._block_of.get(block_hash)
            if block is None:
                break
            blocks.append(block)
        return blocks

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

    def release(self, blocks: list[int]) -> None:
        # A request's last block is queued first, and so evicted first: lookup() could not reach it anyway
        # once an earlier block is gone.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block] == 0:
                if block in self._hash_of:
                    self._cached[block] = None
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
