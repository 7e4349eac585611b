"""Incremental detokenization: turns token ids into text as they arrive, and finds stop strings."""

import codecs
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import filterfalse

from nanovllm.text.reasoning import Phase, Tracker, start_of_unfinished
from nanovllm.text.token_bytes import TokenBytes


class Detokenizer:
    """The text of one request. It continues the text of `prompt_ids`, and leaves out the `skipped` tokens.

    `tags` are skipped tokens that a stop string or a parser must see. So `text` holds them, and `take`
    leaves them out. With a `tracker`, stop strings apply only to the answer.
    """

    def __init__(
        self,
        token_bytes: TokenBytes,
        skipped: Collection[int],
        prompt_ids: Sequence[int],
        stop: Sequence[str],
        tags: Mapping[int, str],
        includes_stop: bool,
        tracker: Tracker | None,
    ) -> None:
        self.text = ""
        self.stop_string: str | None = None  # the one that ended the text
        self._bytes, self._skipped, self._tags = token_bytes, skipped, tags
        self._stop, self._includes_stop = stop, includes_stop
        # A token may hold a part of a character, which waits in here for the rest.
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        # Without a tokenizer no token has bytes, and this search would read the whole prompt.
        self._is_at_start = token_bytes.has_text and not any(self._pieces(reversed(prompt_ids)))
        self._hidden: set[int] = set()  # the positions of the tags' characters in `text`
        self._tracker = tracker if stop else None  # None once the answer has begun
        self._answer_start = 0  # in `text`. Until the answer begins, the earliest place where it could
        self._num_taken = 0  # characters of `text` that take() has returned

    @property
    def num_visible(self) -> int:
        """The length of the text without its tags."""
        return len(self.text) - len(self._hidden)

    def push(self, token_id: int, may_stop: bool = True) -> bool:
        """Add a token. If it completes a stop string, cut the text there and return True."""
        old_length = len(self.text)
        if token_id in self._tags:
            self._end_character()
            self._hidden.update(range(len(self.text), len(self.text) + len(self._tags[token_id])))
            self.text += self._tags[token_id]
        elif token_id not in self._skipped and (piece := self._bytes[token_id]):
            self.text += self._utf8.decode(self._bytes.at_start(token_id) if self._is_at_start else piece)
            self._is_at_start = False
        if self._tracker:
            tracker, _, answer = self._tracker.read(self.text[old_length:])
            unsure = 0 if tracker.phase is Phase.REASONING else len(tracker.held)
            self._answer_start = old_length = len(self.text) - len(answer) - unsure
            self._tracker = None if answer else tracker
        return may_stop and bool(self._stop) and not self._tracker and self._cut_at_stop(old_length)

    def _cut_at_stop(self, old_length: int) -> bool:
        first = self._answer_start
        found = [
            (self.text.find(stop, max(old_length - len(stop) + 1, first)), len(stop)) for stop in self._stop
        ]
        if max(found)[0] < 0:
            return False
        start, length = min(each for each in found if each[0] >= 0)
        self.stop_string = self.text[start : start + length]
        self.text = self.text[: start + length if self._includes_stop else start]
        self._utf8.reset()
        self._hidden = {position for position in self._hidden if position < start}
        return True

    def push_all(self, token_ids: Sequence[int]) -> None:
        """The same as pushing each token, for a request with no stop strings, but quicker."""
        has_tags = not self._tags.keys().isdisjoint(token_ids)
        for index, id_ in enumerate(token_ids):
            if not (has_tags or self._is_at_start):
                self.text += self._utf8.decode(b"".join(self._pieces(token_ids[index:])))
                return
            self.push(id_)

    def _pieces(self, token_ids: Iterable[int]) -> Iterator[bytes]:
        return map(self._bytes.__getitem__, filterfalse(self._skipped.__contains__, token_ids))

    def flush(self) -> None:
        """Call this when the request ends."""
        self._end_character()
        self._stop, self._tracker = (), None

    def _end_character(self) -> None:
        """An unfinished character is added to the text as U+FFFD."""
        self.text += self._utf8.decode(b"", final=True)

    def take(self) -> tuple[str, str]:
        """The new text since the last call, without its tags and with them.

        It holds back a suffix that may start a stop string.
        """
        end = min((start_of_unfinished(self.text, stop) for stop in self._stop), default=len(self.text))
        end = self._answer_start if self._tracker else max(end, self._num_taken, self._answer_start)
        start, self._num_taken = self._num_taken, end
        delta = self.text[start:end]
        if not self._hidden:
            return delta, delta
        return "".join(each for at, each in enumerate(delta, start) if at not in self._hidden), delta
