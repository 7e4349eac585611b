"""Orders each request's retrieved documents so that requests share long prefixes.

The idea is ContextPilot's. docs/context-planning.md works through an example of this method.
"""

from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from nanovllm import checks

# Among a document's holders, each is compared with only this many that follow it, so the work is linear.
NEIGHBOURS = 3

_Trie = dict[int, "_Trie"]


@dataclass(frozen=True)
class ContextPlan:
    documents: list[list[Any]]  # for each request, a permutation of what it retrieved
    order: list[int]  # the requests, so that those with a common prefix are neighbours


def plan_contexts(
    retrieved: Iterable[Iterable[Hashable]],
    lengths: Mapping[Any, int] | Sequence[int] | None = None,
    *,
    cached: Iterable[Iterable[Hashable]] | None = None,
) -> ContextPlan:
    """Move shared documents to the front. Those that a request shares with nobody keep their ranking.

    `lengths[id]` is a document's tokens; without it they count alike. `cached` is an earlier plan's
    `.documents`, whose prefixes are worth matching.
    """
    given = _as_lists("retrieved", retrieved)
    numbers: dict[tuple[Hashable, int], int] = {}  # from here on a document is a small int
    requests = [[numbers.setdefault(key, len(numbers)) for key in _keys(ids)] for ids in given]
    weights = [1 if lengths is None else _length(lengths, id_) for id_, _ in numbers]
    trie: _Trie = {}
    for ids in _as_lists("cached", () if cached is None else cached):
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

    A group's common documents become a prefix of all its members. So a join saves their tokens once more,
    and the tokens that a plan saves are the sum over its joins.
    """

    def __init__(self, requests: list[list[int]], weights: list[int]) -> None:
        self._requests, self._weights = requests, weights
        self._common = [frozenset(documents) for documents in requests]
        self._first = list(range(len(requests)))  # a group's earliest request, whose ranking it follows
        self._halves: dict[int, tuple[int, int]] = {}
        self._joined_to = list(range(len(requests)))  # union-find
        self._join_greedily(self._candidates())

    def _tokens(self, documents: Iterable[int]) -> int:
        return sum(map(self._weights.__getitem__, documents))

    def _candidates(self) -> Iterable[tuple[int, int]]:
        """Pairs of requests that may be worth joining, from an index of who holds each document."""
        counts = Counter(document for documents in self._requests for document in documents)
        rank = {document: place for place, (document, _) in enumerate(counts.most_common())}
        # Sorted as words whose letters are their documents, commonest first, similar requests lie close.
        words = [sorted(map(rank.__getitem__, documents)) for documents in self._requests]
        holders = defaultdict(list)
        for index in sorted(range(len(words)), key=words.__getitem__):
            for letter in words[index]:
                holders[letter].append(index)
        pairs: list[tuple[int, int]] = []
        for indices in holders.values():
            for distance in range(1, min(NEIGHBOURS + 1, len(indices))):
                pairs += zip(indices, indices[distance:])
        return dict.fromkeys(pairs)

    def _join_greedily(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Keep joining the two groups that have the most tokens in common.

        A join only shrinks what is common, so a pair is never queued too low. If one of its groups has
        been joined by the time that its turn comes, it is queued again for what it is worth now.
        """
        common, tokens, find = self._common, self._tokens, self._find
        queues = defaultdict(list)  # by tokens in common; a heap of all the pairs would be slower
        for pair in pairs:
            queues[tokens(common[pair[0]] & common[pair[1]])].append(pair)
        levels = sorted(queues)
        seen = set()
        while levels:
            for a, b in queues[levels[-1]]:  # it may grow meanwhile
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
        joined_to = self._joined_to
        while (above := joined_to[group]) != group:
            joined_to[group] = joined_to[above]  # halves the path for the next search
            group = joined_to[above]
        return group

    def _join(self, a: int, b: int) -> None:
        group = self._joined_to[a] = self._joined_to[b] = len(self._common)
        self._joined_to.append(group)
        self._halves[group] = (a, b) if self._first[a] < self._first[b] else (b, a)
        self._first.append(min(self._first[a], self._first[b]))
        self._common.append(self._common[a] & self._common[b])

    def lay_out(self, cached: _Trie) -> Iterable[tuple[int, list[int]]]:
        """Each request and its documents in order, depth first."""
        openings = self._openings(cached)
        roots = [group for group, above in enumerate(self._joined_to) if above == group]
        roots.sort(key=self._first.__getitem__, reverse=True)
        stack: list[tuple[int, dict[int, None] | None]] = [(root, None) for root in roots]
        while stack:
            group, prefix = stack.pop()
            if prefix is None and group in openings:
                prefix = dict.fromkeys(openings[group])
            if prefix is not None:  # a dict is an ordered set: what is there already keeps its place
                ranking = self._requests[self._first[group]]
                prefix = prefix | dict.fromkeys(filter(self._common[group].__contains__, ranking))
            if group in self._halves:
                stack += [(half, prefix) for half in reversed(self._halves[group])]
            else:
                yield group, list(prefix or ())

    def _openings(self, cached: _Trie) -> dict[int, tuple[int, ...]]:
        """The cached prefix that each group starts with, leaving out groups whose halves do better apart."""
        openings = {}
        by_joins: list[int] = []  # for each group, the tokens that the joins within it save
        at_best: list[int] = []  # the same with the cache's help, and any joins undone
        for group, common in enumerate(self._common):
            joins = apart = 0
            if group in self._halves:
                a, b = self._halves[group]
                joins, apart = by_joins[a] + by_joins[b] + self._tokens(common), at_best[a] + at_best[b]
            tokens, opening = self._longest_prefix(cached, common) if cached else (0, ())
            if joins + tokens >= apart:
                openings[group] = opening
            by_joins.append(joins)
            at_best.append(max(joins + tokens, apart))
        return openings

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
    """A document's second copy in one request is another document, shared with those who have two too."""
    copies: dict[Hashable, int] = {}
    keys = []
    for id_ in ids:
        try:
            copies[id_] = count = copies.get(id_, 0) + 1
        except TypeError:
            raise checks.refuse("a document id", "hashable", id_) from None
        keys.append((id_, count))
    return keys


def _as_lists(name: str, requests: Any) -> list[list[Any]]:
    def as_list(name: str, values: Any, expected: str) -> list[Any]:
        if isinstance(values, str | bytes | Mapping | Set) or not isinstance(values, Iterable):
            raise checks.refuse(name, expected, values)
        return list(values)

    return [
        as_list(f"{name}[{index}]", ids, "a list of document ids")
        for index, ids in enumerate(as_list(name, requests, "a list of lists of document ids"))
    ]


def _length(lengths: Any, id_: Hashable) -> int:
    try:
        length = lengths[id_]
    except (LookupError, TypeError):
        raise ValueError(f"lengths has no entry for the document {id_!r}") from None
    return checks.integer("each of lengths", length, 0)
