"""Cache-aware order: waiting requests that share a prefix are admitted one after another."""

from bisect import bisect_left
from collections import Counter, OrderedDict, deque
from collections.abc import Container, Hashable

from nanovllm.engine.request import Request, WaitingQueue

MAX_OVERTAKES = 256  # a request is overtaken by at most this many that arrived after it


class PrefixOrder(WaitingQueue):
    """Walks the waiting prompts' prefix tree depth first, so that a prefix is used while it is cached.

    With a single tree, a popular prefix could keep another request waiting for ever. So a tree takes only
    MAX_OVERTAKES requests after its first batch. Later ones start a new tree, and trees are emptied in turn.
    """

    wanted: Counter[bytes]  # for each block hash, the number of trees that have it

    def __init__(self) -> None:
        self.wanted = Counter()
        self._trees: deque[_Node] = deque()
        self._tree_of: dict[Request, _Node] = {}
        self._places_left = 0  # in the newest tree

    def __len__(self) -> int:
        return len(self._tree_of)

    def add(self, batch: list[Request], cached: Container[object]) -> None:
        self._places_left -= len(batch)
        if self._places_left < 0 or not self._trees:
            self._trees.append(_Node([]))
            self._places_left = MAX_OVERTAKES
        tree = self._trees[-1]
        for request in batch:
            self._tree_of[request] = tree
            num_shared = tree.insert(request, cached)
            self.wanted.update(request.block_hashes[num_shared:])

    def first(self) -> Request:
        while not self._trees[0].children:
            self._trees.popleft()
        node: _Node | Request = self._trees[0]
        while isinstance(node, _Node):
            node = next(iter(node.children.values()))
        return node

    def remove(self, request: Request) -> None:
        num_shared = self._tree_of.pop(request).remove(request)
        for block_hash in request.block_hashes[num_shared:]:
            if (count := self.wanted.pop(block_hash)) > 1:
                self.wanted[block_hash] = count - 1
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
