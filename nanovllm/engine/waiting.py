"""The order in which waiting requests are admitted: as they arrived, or by shared prefix."""

from bisect import bisect_left
from collections import Counter, OrderedDict, deque
from collections.abc import Container, Hashable

from nanovllm.engine.request import Request

MAX_OVERTAKES = 256  # a request is overtaken by at most this many that arrived after it


class ArrivalOrder:
    def __init__(self) -> None:
        self.wanted: Container[bytes] = ()
        self._requests: OrderedDict[Request, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._requests)

    def add(self, batch: list[Request], cache: Container[object]) -> None:
        self._requests.update(dict.fromkeys(batch))

    def first(self) -> Request:
        return next(iter(self._requests))

    def remove(self, request: Request) -> None:
        del self._requests[request]


class PrefixOrder:
    """A depth-first walk of the waiting prompts' prefix tree, so that a prefix is used while it is cached.

    One tree could starve a request for ever. So a tree takes only MAX_OVERTAKES requests after its first
    batch; later ones start the next tree, and the trees are emptied in turn.
    """

    def __init__(self) -> None:
        self.wanted: Counter[bytes] = Counter()  # for each block key, the trees that have it
        self._trees: deque[_Fork] = deque()
        self._count = 0
        self._places_left = 0  # in the newest tree

    def __len__(self) -> int:
        return self._count

    def add(self, batch: list[Request], cache: Container[object]) -> None:
        self._places_left -= len(batch)
        if self._places_left < 0 or not self._trees:
            self._trees.append(_Fork([]))
            self._places_left = MAX_OVERTAKES
        for request in batch:
            request.tree = self._trees[-1]
            num_shared = request.tree.insert(request, cache)
            self.wanted.update(request.keys[num_shared:])
        self._count += len(batch)

    def first(self) -> Request:
        while not self._trees[0].children:
            self._trees.popleft()
        node: _Fork | Request = self._trees[0]
        while isinstance(node, _Fork):
            node = next(iter(node.children.values()))
        return node

    def remove(self, request: Request) -> None:
        num_shared = request.tree.remove(request)
        request.tree = None
        self._count -= 1
        for key in request.keys[num_shared:]:
            if (count := self.wanted.pop(key)) > 1:
                self.wanted[key] = count - 1
        if not self._count:
            self._trees.clear()


class _Fork:
    """A node of a radix tree over block keys. All prompts under it start with `keys`; leaves are requests."""

    __slots__ = "children", "keys"

    def __init__(self, keys: list[bytes]) -> None:
        self.keys = keys
        self.children: OrderedDict[Hashable, _Fork | Request] = OrderedDict()

    def label(self, below: "_Fork | Request") -> Hashable:
        """The branch that leads to `below`: its next key. A prompt that ends here is a branch of its own."""
        return below.keys[len(self.keys)] if len(below.keys) > len(self.keys) else below

    def insert(self, request: Request, cache: Container[object]) -> int:
        """Returns how many of its keys the tree had already."""
        node = self
        while True:
            label = node.label(request)
            child = node.children.setdefault(label, request)
            if label in cache:
                node.children.move_to_end(label, last=False)
            if child is request:
                request.keys[: len(node.keys)] = node.keys  # equal already: keep one copy in memory
                return len(node.keys)
            shared = _count_shared(child.keys, request.keys)
            if isinstance(child, Request) or shared < len(child.keys):
                fork = _Fork(child.keys[:shared])
                fork.children[fork.label(child)] = child
                node.children[label] = child = fork
            node = child

    def remove(self, request: Request) -> int:
        """Returns how many of its keys the tree still has."""
        path = [self]
        while isinstance(child := path[-1].children[path[-1].label(request)], _Fork):
            path.append(child)
        for node in reversed(path):
            del node.children[node.label(request)]
            if node.children:
                break
        return len(node.keys)


def _count_shared(a: list[bytes], b: list[bytes]) -> int:
    """Keys cover their whole prefix, so two prompts that have parted never agree again: bisect."""
    return bisect_left(range(min(len(a), len(b))), True, key=lambda i: a[i] != b[i])
