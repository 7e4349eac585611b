"""Incremental detokenization: turns token ids into text as they arrive, and finds stop strings."""

from collections.abc import Callable, Mapping, Sequence

from nanovllm.text.reasoning import Phase, Tracker, start_of_unfinished

UNFINISHED = "\ufffd"  # how a decoder shows bytes that are not, or not yet, a character
MAX_PENDING = 16  # tokens: without a limit, a run of invalid UTF-8 would take quadratic time


class Detokenizer:
    """The text of one request.

    A token's text depends on its neighbours: it may hold part of a character, and SentencePiece drops the
    leading space of the first token. So new tokens are decoded together with a few earlier ones, called
    the context, and the context's text is then removed from the result.

    `tags` are special tokens that callers do not see, but that a stop string or a parser must.
    So `text` holds them, and `take` leaves them out. With a `tracker`, stop strings apply only to the answer.
    """

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        is_visible: Callable[[int], bool],
        prompt_ids: Sequence[int],
        stop: Sequence[str],
        tags: Mapping[int, str] | None = None,
        includes_stop: bool = False,
        tracker: Tracker | None = None,
    ) -> None:
        self.text = ""
        self.stop_string: str | None = None  # the one that ended the text
        self._decode, self._is_visible, self._stop = decode, is_visible, stop
        self._tags, self._includes_stop = tags or {}, includes_stop
        self._hidden: set[int] = set()  # the positions of the tags' characters in `text`
        self._tracker = tracker if stop else None  # None once the answer has begun
        self._answer_start = 0  # in `text`. Until the answer begins, the earliest place where it could
        self._num_taken = 0  # characters of `text` that take() has returned
        self._pending: list[int] = []  # tokens that end in an unfinished character
        self._num_pending_shown = 0  # characters of the pending tokens that are already in `text`
        self._continue_from(prompt_ids)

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
        elif self._is_visible(token_id):
            self._append(token_id)
        if self._tracker:
            tracker, _, answer = self._tracker.read(self.text[old_length:])
            unsure = 0 if tracker.phase is Phase.REASONING else len(tracker.held)
            self._answer_start = old_length = len(self.text) - len(answer) - unsure
            self._tracker = None if answer else tracker
        return may_stop and bool(self._stop) and not self._tracker and self._cut_at_stop(old_length)

    def _append(self, token_id: int) -> None:
        self._pending.append(token_id)
        piece = self._decode_pending()
        whole = piece.rstrip(UNFINISHED)
        if overlong := whole != piece and len(self._pending) > MAX_PENDING:
            whole = piece[:-1]  # only the last character can still be finished
        self.text += whole[self._num_pending_shown :]
        if whole == piece:
            self._set_context(self._pending)
            self._pending, self._num_pending_shown = [], 0
        elif overlong:
            self._set_context([])
            self._pending = self._pending[-4:]  # a character has at most four bytes
            self._num_pending_shown = len(self._decode_pending()) - 1
        else:
            self._num_pending_shown = max(self._num_pending_shown, len(whole))

    def _cut_at_stop(self, old_length: int) -> bool:
        first = self._answer_start
        found = [
            (self.text.find(stop, max(old_length - len(stop) + 1, first)), len(stop)) for stop in self._stop
        ]
        if max(found)[0] < 0:
            return False
        start, length = min(each for each in found if each[0] >= 0)
        self.stop_string = self.text[start : start + length]
        self.text, self._pending = self.text[: start + length if self._includes_stop else start], []
        self._hidden = {position for position in self._hidden if position < start}
        return True

    def push_all(self, token_ids: Sequence[int]) -> None:
        """The same as pushing each token, for a request with no stop strings, in one decoder call."""
        earlier = self._pending
        self._pending = earlier + [id_ for id_ in token_ids if self._is_visible(id_)]
        has_tags = self._tags and not self._tags.keys().isdisjoint(token_ids)
        # With one invalid byte, some decoders also replace the valid characters next to it.
        if has_tags or UNFINISHED in (piece := self._decode_pending()):
            self._pending = earlier
            for id_ in token_ids:
                self.push(id_)
        elif self._pending:
            self.text += piece[self._num_pending_shown :]
            self._continue_from(self._pending)
            self._pending, self._num_pending_shown = [], 0

    def flush(self) -> None:
        """Call this when the request ends. An unfinished character is added to the text as UNFINISHED."""
        self._end_character()
        self._stop, self._tracker = (), None

    def _end_character(self) -> None:
        if self._pending:
            self.text += self._decode_pending()[self._num_pending_shown :]
            self._pending, self._num_pending_shown = [], 0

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

    def _continue_from(self, token_ids: Sequence[int]) -> None:
        """Set the context to the shortest suffix of `token_ids` that decodes to complete characters."""
        tail = [id_ for id_ in token_ids[-8:] if self._is_visible(id_)]
        for length in range(1, len(tail) + 1):
            self._set_context(tail[-length:])
            if UNFINISHED not in self._context_text:
                return
        self._set_context([])

    def _set_context(self, token_ids: list[int]) -> None:
        self._context, self._context_text = token_ids, self._decode(token_ids)

    def _decode_pending(self) -> str:
        text = self._decode(self._context + self._pending)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        return self._decode(self._pending)
