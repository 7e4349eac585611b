"""The requests that wait for their first step, in arrival order or in cache-aware order."""

import itertools
from bisect import bisect_left
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Container, Hashable, Iterable, Iterator

from nanovllm.engine.request import Request

MAX_OVERTAKES = 256  # a request is overtaken by at most this many that arrived after it


class WaitingQueue:
    """An order, from which a request that has to wait is set aside so that others can pass it."""

    def __init__(self, order: "ArrivalOrder | PrefixOrder") -> None:
        self._order = order
        # By caller, since a caller's requests mostly wait for the same reason. They come before `_order`.
        self._set_aside: dict[Hashable, OrderedDict[Request, None]] = {}
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Request]:
        """In the order in which they are likely to start."""
        return itertools.chain(*self._set_aside.values(), self._order)

    def add(self, batch: list[Request]) -> None:
        self._order.add(batch)
        self._length += len(batch)

    def first(self, should_wait: Callable[[Request], bool]) -> Request | None:
        for requests in self._set_aside.values():
            if not should_wait(request := next(iter(requests))):
                return request
        while self._order:
            if not should_wait(request := self._order.first()):
                return request
            self._order.remove(request)
            self._set_aside.setdefault(request.caller, OrderedDict())[request] = None
        return None

    def remove(self, request: Request) -> None:
        self._length -= 1
        if request not in self._set_aside.get(request.caller, ()):
            self._order.remove(request)
            return
        del self._set_aside[request.caller][request]
        if not self._set_aside[request.caller]:
            del self._set_aside[request.caller]


class CountingQueue(WaitingQueue):
    """Also counts the demand for each prefix. That takes time for every block, so only some caches ask."""

    def __init__(self, order: "ArrivalOrder | PrefixOrder", block_size: int) -> None:
        super().__init__(order)
        self.demand: Counter[bytes] = Counter()  # for each block hash, the requests that could start after it
        self._block_size = block_size

    def add(self, batch: list[Request]) -> None:
        super().add(batch)
        for request in batch:
            self.demand.update(self._reusable_hashes(request))

    def remove(self, request: Request) -> None:
        super().remove(request)
        _subtract(self.demand, self._reusable_hashes(request))

    def _reusable_hashes(self, request: Request) -> list[bytes]:
        return request.block_hashes[: request.first_needed // self._block_size]


class ArrivalOrder:
    """First come, first served."""

    def __init__(self) -> None:
        self._requests: OrderedDict[Request, None] = OrderedDict()  # used as an ordered set

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests)

    def add(self, batch: list[Request]) -> None:
        self._requests.update(dict.fromkeys(batch))

    def first(self) -> Request:
        return next(iter(self._requests))

    def remove(self, request: Request) -> None:
        del self._requests[request]


class PrefixOrder:
    """Walks the waiting prompts' prefix tree depth first, so that a prefix is used while it is cached.

    With a single tree, a popular prefix could keep another request waiting for ever. So a tree takes only
    MAX_OVERTAKES requests after its first batch. Later ones start a new tree, and trees are emptied in turn.
    """

    def __init__(self, cached: Container[object], wanted: Counter[bytes]) -> None:
        """`cached` holds the block hashes that are in the prefix cache.

        We count in `wanted` the trees that have each block hash. The cache evicts those blocks last.
        """
        self._cached, self._wanted = cached, wanted
        self._trees: deque[_Node] = deque()
        self._tree_of: dict[Request, _Node] = {}
        self._places_left = 0  # in the newest tree

    def __len__(self) -> int:
        return len(self._tree_of)

    def __iter__(self) -> Iterator[Request]:
        path: list[Iterator[_Node | Request]] = [iter(self._trees)]
        while path:
            if (node := next(path[-1], None)) is None:
                path.pop()
            elif isinstance(node, _Node):
                path.append(iter(node.children.values()))
            else:
                yield node

    def add(self, batch: list[Request]) -> None:
        self._places_left -= len(batch)
        if self._places_left < 0 or not self._trees:
            self._trees.append(_Node([]))
            self._places_left = MAX_OVERTAKES
        tree = self._trees[-1]
        for request in batch:
            self._tree_of[request] = tree
            num_shared = tree.insert(request, self._cached)
            self._wanted.update(request.block_hashes[num_shared:])

    def first(self) -> Request:
        while not self._trees[0].children:
            self._trees.popleft()
        node: _Node | Request = self._trees[0]
        while isinstance(node, _Node):
            node = next(iter(node.children.values()))
        return node

    def remove(self, request: Request) -> None:
        num_shared = self._tree_of.pop(request).remove(request)
        _subtract(self._wanted, request.block_hashes[num_shared:])
        if not self._tree_of:
            self._trees.clear()


class _Node:
    """An inner node of a radix tree. All prompts under it start with `block_hashes`. Leaves are requests."""

    __slots__ = "block_hashes", "children"

    def __init__(self, block_hashes: list[bytes]) -> None:
        self.block_hashes = block_hashes
        self.children: OrderedDict[Hashable, _Node | Request] = OrderedDict()

    def label(self, below: "_Node | Request") -> Hashable:
        """The edge that leads to `below`: its next block hash. A prompt that ends here is its own label."""
        depth = len(self.block_hashes)
        return below.block_hashes[depth] if len(below.block_hashes) > depth else below

    def insert(self, request: Request, cached: Container[object]) -> int:
        """Returns how many of its block hashes the tree had already. A cached branch moves to the front."""
        node = self
        while True:
            label = node.label(request)
            child = node.children.setdefault(label, request)
            if label in cached:
                node.children.move_to_end(label, last=False)
            if child is request:
                depth = len(node.block_hashes)
                request.block_hashes[:depth] = node.block_hashes  # equal already: keep one copy in memory
                return depth
            shared = _count_shared(child.block_hashes, request.block_hashes)
            if isinstance(child, Request) or shared < len(child.block_hashes):
                fork = _Node(child.block_hashes[:shared])
                fork.children[fork.label(child)] = child
                node.children[label] = child = fork
            node = child

    def remove(self, request: Request) -> int:
        """Returns how many of its block hashes the tree still has."""
        path = [self]
        while isinstance(child := path[-1].children[path[-1].label(request)], _Node):
            path.append(child)
        for node in reversed(path):
            del node.children[node.label(request)]
            if node.children:
                break
        return len(node.block_hashes)


def _count_shared(a: list[bytes], b: list[bytes]) -> int:
    """A hash covers its whole prefix, so two lists that differ once never agree again, and we can bisect."""
    return bisect_left(range(min(len(a), len(b))), True, key=lambda i: a[i] != b[i])


def _subtract(counts: Counter[bytes], hashes: Iterable[bytes]) -> None:
    """Unlike Counter.subtract, it leaves no key whose count is 0."""
    for block_hash in hashes:
        if (count := counts.pop(block_hash)) > 1:
            counts[block_hash] = count - 1
