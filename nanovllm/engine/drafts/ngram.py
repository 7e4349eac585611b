"""Drafts by n-gram lookup: find the request's last few tokens earlier in it, and copy what followed them."""

from array import array
from itertools import cycle, islice
from typing import NamedTuple

from nanovllm.engine.drafts.drafter import Drafter
from nanovllm.engine.request import Request


class Match(NamedTuple):
    length: int  # 0 if there is none
    end: int  # the position after the earlier copy; without a match, the number of tokens


def find_match(token_ids: "array[int]", shortest: int, longest: int) -> Match:
    """The longest suffix that also occurs earlier, and its latest such copy.

    There is no index to keep up to date: searching a thousand tokens as bytes takes a few microseconds.
    """
    data, size = token_ids.tobytes(), token_ids.itemsize
    found, end, limit = 0, len(token_ids), len(data) - size
    for length in range(shortest, min(longest + 1, len(token_ids))):
        suffix = data[-length * size :]
        start = data.rfind(suffix, 0, limit)
        while start > 0 and start % size:  # these bytes begin in the middle of a token
            start = data.rfind(suffix, 0, start + len(suffix) - 1)
        if start < 0:
            break
        limit = start + len(suffix)  # a longer match cannot end later than this one
        found, end = length, limit // size
    return Match(found, end)


class NgramDrafter(Drafter):
    is_free = True

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest, self._longest = shortest, longest
        self.reset()

    def reset(self) -> None:
        self._matches: dict[Request, tuple[int, Match]] = {}  # the last one, and the request's length then

    def forget(self, request: Request) -> None:
        self._matches.pop(request, None)

    def streak(self, request: Request) -> int | None:
        return self._match(request).length or None

    def propose(self, requests: list[Request], counts: list[int]) -> list[list[int]]:
        drafts = []
        for request, count in zip(requests, counts):
            end = self._match(request).end
            # If fewer than `count` tokens follow the match, the text is repeating them. So does the draft.
            drafts.append(list(islice(cycle(request.token_ids[end : end + count]), count)))
        return drafts

    def _match(self, request: Request) -> Match:
        known = self._matches.get(request)
        if known is None or known[0] != len(request.token_ids):
            match = find_match(request.token_ids, self._shortest, self._longest)
            known = self._matches[request] = len(request.token_ids), match
        return known[1]
