"""Incremental detokenization: turns token ids into text as they arrive, and finds stop strings."""

from collections.abc import Callable, Sequence

UNFINISHED = "\ufffd"  # how a decoder shows bytes that are not, or not yet, a character
MAX_PENDING = 16  # tokens: without a limit, a run of invalid UTF-8 would take quadratic time


class Detokenizer:
    """The text of one request.

    A token's text depends on its neighbours: it may hold part of a character, and SentencePiece drops the
    leading space of the first token. So new tokens are decoded together with a few earlier ones, called
    the context, and the context's text is then removed from the result.
    """

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        is_visible: Callable[[int], bool],
        prompt_ids: Sequence[int],
        stop: Sequence[str],
    ) -> None:
        self.text = ""
        self._decode, self._is_visible, self._stop = decode, is_visible, stop
        self._longest_stop = max(map(len, stop), default=0)
        self._num_taken = 0  # characters of `text` that take() has returned
        self._pending: list[int] = []  # tokens that end in an unfinished character
        self._num_pending_shown = 0  # characters of the pending tokens that are already in `text`
        self._continue_from(prompt_ids)

    def push(self, token_id: int, may_stop: bool = True) -> bool:
        """Add a token. If it completes a stop string, cut the text where that begins and return True."""
        if not self._is_visible(token_id):
            return False
        self._pending.append(token_id)
        piece = self._decode_pending()
        whole = piece.rstrip(UNFINISHED)
        if overlong := whole != piece and len(self._pending) > MAX_PENDING:
            whole = piece[:-1]  # only the last character can still be finished
        old_length = len(self.text)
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
        if not (may_stop and self._stop):
            return False
        starts = [self.text.find(stop, max(old_length - len(stop) + 1, 0)) for stop in self._stop]
        if max(starts) < 0:
            return False
        self.text, self._pending = self.text[: min(start for start in starts if start >= 0)], []
        return True

    def push_all(self, token_ids: Sequence[int]) -> None:
        """The same as pushing each token, for a request with no stop strings, in one decoder call."""
        earlier = self._pending
        self._pending = earlier + [id_ for id_ in token_ids if self._is_visible(id_)]
        if UNFINISHED in (piece := self._decode_pending()):
            # With one invalid byte, some decoders also replace the valid characters next to it.
            self._pending = earlier
            for id_ in token_ids:
                self.push(id_)
        elif self._pending:
            self.text += piece[self._num_pending_shown :]
            self._continue_from(self._pending)
            self._pending, self._num_pending_shown = [], 0

    def flush(self) -> None:
        """Call this when the request ends. An unfinished character is added to the text as UNFINISHED."""
        if self._pending:
            self.text += self._decode_pending()[self._num_pending_shown :]
            self._pending = []
        self._stop = ()

    def take(self) -> str:
        """Return the new text since the last call, holding back a suffix that may start a stop string."""
        end = len(self.text)
        for start in range(max(self._num_taken, end - self._longest_stop + 1), end):
            ending = self.text[start:]
            if any(stop.startswith(ending) for stop in self._stop):
                end = start
                break
        delta, self._num_taken = self.text[self._num_taken : end], end
        return delta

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
