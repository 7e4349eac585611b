"""Orders each request's retrieved documents so that requests share long prefixes.

The idea is ContextPilot's. docs/context-planning.md works through an example of this method.
"""

from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nanovllm.options import checks

# Of the requests that contain a document, each is compared with only this many of the next ones.
# That keeps the work linear in the number of requests.
NEIGHBOURS = 3

_Trie = dict[int, "_Trie"]
_Requests = list[list[Any]]


@dataclass(frozen=True)
class ContextPlan:
    documents: list[list[Any]]  # for each request, a permutation of what it retrieved
    order: list[int]  # request indices, ordered so that requests with a common prefix are adjacent


def plan_contexts(
    retrieved: Iterable[Iterable[Hashable]],
    lengths: Mapping[Any, int] | Sequence[int] | None = None,
    *,
    cached: Iterable[Iterable[Hashable]] | None = None,
) -> ContextPlan:
    """Move shared documents to the front. Documents that no other request has keep their ranking.

    `lengths[id]` is a document's length in tokens; without it, all documents count as equally long.
    `cached` is an earlier plan's `.documents`: the new plan reuses its prefixes where that saves tokens.
    """
    given = checks.parse("retrieved", retrieved, _Requests)
    numbers: dict[tuple[Hashable, int], int] = {}  # from here on a document is a small int
    requests = [[numbers.setdefault(key, len(numbers)) for key in _keys(ids)] for ids in given]
    weights = [1 if lengths is None else _length(lengths, id_) for id_, _ in numbers]
    trie: _Trie = {}
    for ids in checks.parse("cached", () if cached is None else cached, _Requests):
        node = trie
        for key in _keys(ids):
            if key not in numbers:
                break
            node = node.setdefault(numbers[key], {})

    documents, order = list(given), []
    forest = _Forest(requests, weights)
    for index, planned in forest.lay_out(trie):
        id_of = dict(zip(requests[index], given[index]))
        documents[index] = [id_of[number] for number in planned]
        order.append(index)
    return ContextPlan(documents, order)


class _Forest:
    """Groups of requests. Group i is request i, and each later group joins two earlier ones.

    The documents common to a group become a prefix of all its requests. So each join saves computing
    those documents once, and a plan's total saving is the sum over its joins.
    """

    def __init__(self, requests: list[list[int]], weights: list[int]) -> None:
        self._requests, self._weights = requests, weights
        self._common = [frozenset(documents) for documents in requests]
        self._first = list(range(len(requests)))  # a group's earliest request, whose ranking it follows
        self._children: dict[int, tuple[int, int]] = {}
        self._parent = list(range(len(requests)))  # union-find
        self._join_greedily(self._candidates())

    def _tokens(self, documents: Iterable[int]) -> int:
        return sum(map(self._weights.__getitem__, documents))

    def _candidates(self) -> Iterable[tuple[int, int]]:
        """Pairs of requests that may be worth joining, from an index of each document's requests."""
        counts = Counter(document for documents in self._requests for document in documents)
        rank = {document: place for place, (document, _) in enumerate(counts.most_common())}
        # List each request's documents, most frequent first. Sorting the lists puts similar requests close.
        ranked = [sorted(map(rank.__getitem__, documents)) for documents in self._requests]
        holders = defaultdict(list)
        for index in sorted(range(len(ranked)), key=ranked.__getitem__):
            for document_rank in ranked[index]:
                holders[document_rank].append(index)
        pairs: list[tuple[int, int]] = []
        for indices in holders.values():
            for distance in range(1, min(NEIGHBOURS + 1, len(indices))):
                pairs += zip(indices, indices[distance:])
        return dict.fromkeys(pairs)

    def _join_greedily(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Keep joining the two groups that have the most tokens in common.

        A join can only shrink the set of common documents, so a pair's queued value is an upper bound.
        If one of its groups has been joined since, the pair is queued again with its current value.
        """
        common, tokens, find = self._common, self._tokens, self._find
        queues = defaultdict(list)  # by tokens in common; a heap of all the pairs would be slower
        for pair in pairs:
            queues[tokens(common[pair[0]] & common[pair[1]])].append(pair)
        levels = sorted(queues)
        seen = set()
        while levels:
            for a, b in queues[levels[-1]]:  # this list may grow during the loop
                x, y = find(a), find(b)
                if x == a and y == b:
                    self._join(a, b)
                elif x != y and (pair := (x, y) if x < y else (y, x)) not in seen:
                    seen.add(pair)
                    if level := tokens(common[x] & common[y]):
                        if level not in queues:
                            insort(levels, level)
                        queues[level].append(pair)
            del queues[levels.pop()]

    def _find(self, group: int) -> int:
        """The largest group that this one has become part of."""
        parent = self._parent
        while (above := parent[group]) != group:
            parent[group] = parent[above]  # halves the path for the next search
            group = parent[above]
        return group

    def _join(self, a: int, b: int) -> None:
        group = self._parent[a] = self._parent[b] = len(self._common)
        self._parent.append(group)
        self._children[group] = (a, b) if self._first[a] < self._first[b] else (b, a)
        self._first.append(min(self._first[a], self._first[b]))
        self._common.append(self._common[a] & self._common[b])

    def lay_out(self, cached: _Trie) -> Iterable[tuple[int, list[int]]]:
        """Yield each request's index and its reordered documents, walking the groups depth first."""
        cached_prefixes = self._cached_prefixes(cached)
        roots = [group for group, above in enumerate(self._parent) if above == group]
        roots.sort(key=self._first.__getitem__, reverse=True)
        stack: list[tuple[int, dict[int, None] | None]] = [(root, None) for root in roots]
        while stack:
            group, prefix = stack.pop()
            if prefix is None and group in cached_prefixes:
                prefix = dict.fromkeys(cached_prefixes[group])
            if prefix is not None:  # a dict is an ordered set: what is there already keeps its place
                ranking = self._requests[self._first[group]]
                prefix = prefix | dict.fromkeys(filter(self._common[group].__contains__, ranking))
            if group in self._children:
                stack += [(child, prefix) for child in reversed(self._children[group])]
            else:
                yield group, list(prefix or ())

    def _cached_prefixes(self, cached: _Trie) -> dict[int, tuple[int, ...]]:
        """The cached prefix that each group starts with. Omits groups whose children save more separately."""
        cached_prefixes = {}
        saved_by_joins: list[int] = []  # for each group, the tokens that the joins within it save
        saved_at_best: list[int] = []  # the most it can save with cached prefixes, undoing joins if needed
        for group, common in enumerate(self._common):
            joins = apart = 0
            if group in self._children:
                a, b = self._children[group]
                joins = saved_by_joins[a] + saved_by_joins[b] + self._tokens(common)
                apart = saved_at_best[a] + saved_at_best[b]
            tokens, cached_prefix = self._longest_prefix(cached, common) if cached else (0, ())
            if joins + tokens >= apart:
                cached_prefixes[group] = cached_prefix
            saved_by_joins.append(joins)
            saved_at_best.append(max(joins + tokens, apart))
        return cached_prefixes

    def _longest_prefix(self, trie: _Trie, documents: frozenset[int]) -> tuple[int, tuple[int, ...]]:
        """The path through `trie` that has the most tokens and only these documents."""
        best: tuple[int, tuple[int, ...]] = 0, ()
        stack = [(trie, *best)]
        while stack:
            node, tokens, path = stack.pop()
            best = max(best, (tokens, path))
            for document in node.keys() & documents:
                stack.append((node[document], tokens + self._weights[document], (*path, document)))
        return best


def _keys(ids: list[Hashable]) -> list[tuple[Hashable, int]]:
    """(id, occurrence) for each document, so that a second copy matches only other second copies."""
    copies: dict[Hashable, int] = {}
    keys = []
    for id_ in ids:
        try:
            copies[id_] = count = copies.get(id_, 0) + 1
        except TypeError:
            raise checks.refuse("a document id", "hashable", id_) from None
        keys.append((id_, count))
    return keys


def _length(lengths: Any, id_: Hashable) -> int:
    try:
        length = lengths[id_]
    except (LookupError, TypeError):
        raise ValueError(f"lengths has no entry for the document {id_!r}") from None
    return checks.integer("each of lengths", length, 0)
