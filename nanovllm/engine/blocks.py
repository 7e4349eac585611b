"""The pool of KV blocks: who holds each one, and which can be found again by their contents."""

from array import array
from collections import OrderedDict
from collections.abc import Container, Iterable

from xxhash import xxh3_128_digest


def extend_block_hashes(keys: list[bytes], token_ids: "array[int]", block_size: int) -> None:
    """Give each full block of `token_ids` its key: a hash of its ids and of the key before it.

    So a key stands for a whole prefix, and at 128 bits it can be trusted without comparing tokens.
    """
    data = token_ids[len(keys) * block_size :].tobytes()
    size = block_size * token_ids.itemsize
    key = keys[-1] if keys else b""
    for end in range(size, len(data) + 1, size):
        key = xxh3_128_digest(key + data[end - size : end])
        keys.append(key)


class BlockManager:
    """Every block is held by requests, or is free and in exactly one of three queues.

    Free blocks are recycled in this order: those that hold nothing; cached ones, least recently used
    first; and last the cached ones whose keys are in `wanted`, because a waiting request needs them.
    """

    def __init__(self, num_blocks: int, wanted: Container[bytes] = ()) -> None:
        self._wanted = wanted
        self._holders = [0] * num_blocks
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._empty = list(reversed(range(num_blocks)))  # a stack, so that few pages are ever touched
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._spared: OrderedDict[int, None] = OrderedDict()

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._cached) + len(self._spared)

    def __contains__(self, key: object) -> bool:
        return key in self._block_of

    def lookup(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached prefix."""
        blocks = []
        for key in keys:
            block = self._block_of.get(key)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def count_free(self, blocks: list[int]) -> int:
        return [self._holders[block] for block in blocks].count(0)

    def share(self, blocks: list[int]) -> None:
        for block in blocks:
            if self._holders[block] == 0:
                self._unqueue(block)
            self._holders[block] += 1

    def allocate(self, count: int) -> list[int]:
        """The caller has checked `num_free`."""
        blocks = [self._empty.pop() if self._empty else self._evict() for _ in range(count)]
        for block in blocks:
            self._holders[block] = 1
        return blocks

    def release(self, blocks: list[int]) -> None:
        # Deepest first: a block is of no use once one before it has been evicted.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] == 0:
                if block in self._key_of:
                    self._cached[block] = None
                else:
                    self._empty.append(block)

    def publish(self, keys: list[bytes], blocks: list[int]) -> None:
        for key, block in zip(keys, blocks):
            if self._block_of.setdefault(key, block) == block:  # otherwise a twin got there first
                self._key_of[block] = key

    def withdraw(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            block = self._block_of.pop(key, None)
            if block is not None:
                del self._key_of[block]
                if self._holders[block] == 0:
                    self._unqueue(block)
                    self._empty.append(block)

    def withdraw_all(self) -> None:
        self.withdraw(list(self._block_of))

    def _unqueue(self, block: int) -> None:
        del (self._cached if block in self._cached else self._spared)[block]

    def _evict(self) -> int:
        while self._cached:
            block, _ = self._cached.popitem(last=False)
            if self._key_of[block] not in self._wanted:
                break
            self._spared[block] = None
        else:
            block, _ = self._spared.popitem(last=False)
        del self._block_of[self._key_of.pop(block)]
        return block
