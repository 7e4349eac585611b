"""The prefix cache of recurrent layers: which prefix each copy of a state belongs to. A copy is a number."""

from collections import OrderedDict
from collections.abc import Container, Iterable


class StateCopies:
    """Maps the hash of a prefix's last block to the copy that holds the state after that prefix.

    A *guess* is a copy that nothing is known to need. Guesses may evict other copies only until they are a
    quarter of all, and a guess that is used becomes an ordinary copy. Otherwise the least recently used
    copy is evicted. A copy whose hash is `wanted`, by a waiting request, gives way only to another such.
    """

    def __init__(self, copies: range, wanted: Container[bytes]) -> None:
        self.size, self._wanted, self._empty = len(copies), wanted, list(reversed(copies))
        self._ordinary: OrderedDict[bytes, int] = OrderedDict()
        self._guesses: OrderedDict[bytes, int] = OrderedDict()
        self._pinned: dict[bytes, int] = {}  # they are never evicted
        # The copies that the step being planned writes, and those that it reads or writes. Its chunks run
        # together, so none may read a copy that another writes.
        self.written: set[int] = set()
        self.busy: set[int] = set()

    @property
    def num_pinned(self) -> int:
        return len(self._pinned)

    def find(self, block_hash: bytes) -> int | None:
        return self._ordinary.get(block_hash) or self._guesses.get(block_hash) or self._pinned.get(block_hash)

    def are_all_taken(self) -> bool:
        """Whether this step can write no more copies, though a later step could."""
        if not self.busy or len(self.busy) + len(self._pinned) < self.size:
            return False
        return len(self.busy.union(self._pinned.values())) == self.size

    def begin_step(self) -> None:
        self.written.clear()
        self.busy.clear()

    def read(self, block_hash: bytes) -> int:
        """This step starts a request from the copy."""
        copy = self._pinned.get(block_hash)
        if copy is None:
            copy = self._ordinary[block_hash] = self._pop(block_hash)
        self.busy.add(copy)
        return copy

    def write(self, block_hash: bytes, guess: bool = False, pin: bool = False) -> int | None:
        """The copy that this step must fill. None if the prefix has one, or if there is no room."""
        is_wanted = not guess and block_hash in self._wanted
        if self.find(block_hash):
            return None
        if not (is_wanted or pin) and 2 * len(self.busy) >= self.size:
            return None  # the step's later chunks may need the rest for copies that are wanted
        is_free = self._empty and self._empty[-1] not in self.busy  # this step may have used and dropped it
        if not (copy := self._empty.pop() if is_free else self._evict(is_wanted)):
            return None
        (self._pinned if pin else self._guesses if guess else self._ordinary)[block_hash] = copy
        self.written.add(copy)
        self.busy.add(copy)
        return copy

    def write_again(self, name: bytes) -> int:
        """This step may fill a pinned copy that an earlier one may not have filled."""
        self.written.add(copy := self._pinned[name])
        self.busy.add(copy)
        return copy

    def rename(self, name: bytes, block_hash: bytes) -> bool:
        """Give a pinned copy its hash. If the prefix has a copy already, drop this one and return False."""
        if self.find(block_hash):
            self.drop_pinned(name)
            return False
        self._pinned[block_hash] = self._pinned.pop(name)
        return True

    def unpin(self, block_hash: bytes) -> None:
        if block_hash in self._pinned:
            self._ordinary[block_hash] = self._pinned.pop(block_hash)

    def drop_pinned(self, block_hash: bytes) -> None:
        if block_hash in self._pinned:
            self._empty.insert(0, self._pinned.pop(block_hash))

    def withdraw(self, hashes: Iterable[bytes]) -> None:
        """Call this only between two plans."""
        self._empty += [self._pop(block_hash) for block_hash in hashes if self.find(block_hash)]

    def withdraw_all(self) -> None:
        self.withdraw([*self._ordinary, *self._guesses, *self._pinned])

    def _pop(self, block_hash: bytes) -> int:
        kinds = self._ordinary, self._guesses, self._pinned
        return next(kind for kind in kinds if block_hash in kind).pop(block_hash)

    def _evict(self, even_if_wanted: bool) -> int | None:
        kinds = [self._ordinary, self._guesses]
        if 4 * len(self._guesses) >= self.size:
            kinds.reverse()
        for spared in (self._wanted, ()) if even_if_wanted else (self._wanted,):
            for kind in kinds:
                for block_hash, copy in kind.items():
                    if copy not in self.busy and block_hash not in spared:
                        return kind.pop(block_hash)
        return None
