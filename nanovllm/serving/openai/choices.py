"""One request's tokens as an entry of a reply's `choices`. A plain reply is a stream of one piece."""

from collections.abc import Sequence
from dataclasses import replace

from nanovllm.engine.request import Request
from nanovllm.frontend.detokenizer import Detokenizer
from nanovllm.frontend.outputs import alternatives
from nanovllm.frontend.tokenizer import Tokenizer
from nanovllm.serving.openai.bodies import Json, ParsedBody
from nanovllm.serving.openai.spelling import Spelling
from nanovllm.step import Logprobs

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Choice:
    """It has a detokeniser of its own: the request's, which finds stop strings, is the engine thread's."""

    def __init__(self, request: Request, ask: ParsedBody, tokenizer: Tokenizer, spelling: Spelling) -> None:
        self.request, self.is_closed = request, False
        self._ask, self._tokenizer, self._spelling = ask, tokenizer, spelling
        self._detokenizer = tokenizer.detokenizer(request.token_ids, request.params)
        self._num_taken = request.prompt_length
        self._echo_length = 0

    def has_news(self) -> bool:
        request = self.request
        return not self.is_closed and (
            len(request.token_ids) > self._num_taken or bool(request.finish_reason)
        )

    def take(self, streamed: bool) -> Json | None:
        """What the engine has added since the last time. None if there is nothing to show for it yet."""
        request, ask, params = self.request, self._ask, self._ask.params
        reason = request.finish_reason  # read first: once it is set, the tokens are all there
        if request.error:
            return None
        ids = request.token_ids[self._num_taken :].tolist()
        num_before = self._num_taken - request.prompt_length
        is_first = num_before == 0
        self._num_taken += len(ids)
        offsets = self._push(ids, num_before)
        if reason:
            self._detokenizer.flush()
            self.is_closed = True
        text = self._detokenizer.take()
        if not (is_first or text or reason or ask.return_token_ids or params.logprobs is not None):
            return None

        choice: Json = {"index": request.index, "finish_reason": reason, "logprobs": None}
        if ask.return_token_ids:
            choice["token_ids"] = ids
        if ask.prompt_logprobs is not None and is_first:
            choice["prompt_logprobs"] = self._prompt_logprobs()
        scores = request.logprobs[num_before : num_before + len(ids)]
        if ask.is_chat:
            return choice | self._chat_fields(text, ids, scores, is_first, streamed)
        return choice | self._completion_fields(text, ids, scores, offsets, is_first)

    def _chat_fields(
        self, text: str, ids: list[int], scores: list[Logprobs], is_first: bool, streamed: bool
    ) -> Json:
        message = {"role": "assistant", "content": text, "refusal": None} if is_first else {"content": text}
        fields: Json = {"delta" if streamed else "message": message}
        if self._ask.params.logprobs is not None:
            fields["logprobs"] = {"content": list(map(self._chat_entry, ids, scores)), "refusal": None}
        return fields

    def _completion_fields(
        self, text: str, ids: list[int], scores: Sequence[Logprobs | None], offsets: list[int], is_first: bool
    ) -> Json:
        request = self.request
        echo, echo_offsets = self._echo() if self._ask.echo and is_first else ("", [])
        fields: Json = {"text": echo + text}
        if self._ask.params.logprobs is not None:
            if echo_offsets:
                ids = request.token_ids[: request.prompt_length].tolist() + ids
                scores = [None, *request.prompt_logprobs, *scores]  # nothing predicts the first token
            fields["logprobs"] = {
                "tokens": [self._spelling[id_][0] for id_ in ids],
                "token_logprobs": [score and _finite(score.own) for score in scores],
                "top_logprobs": [score and self._by_name(id_, score) for id_, score in zip(ids, scores)],
                "text_offset": echo_offsets + [self._echo_length + offset for offset in offsets],
            }
        return fields

    def _push(self, ids: list[int], num_before: int) -> list[int]:
        """Detokenise as the engine would. Returns where each token starts, if log-probabilities need it."""
        params, detokenizer = self._ask.params, self._detokenizer
        shown = ids[:-1] if ids and ids[-1] in self.request.stop_ids else ids
        if not params.stop and params.logprobs is None:
            detokenizer.push_all(shown)
            return []
        return _push_each(detokenizer, shown, params.min_tokens - num_before)[: len(ids)]

    def _echo(self) -> tuple[str, list[int]]:
        """The prompt as text, and where each of its tokens starts if log-probabilities need that."""
        request, params = self.request, self._ask.params
        typed = self._ask.prompts[request.index // params.n]
        as_typed = isinstance(typed, str) and not params.truncate_prompt_tokens
        hide = params.skip_special_tokens and not as_typed
        detokenizer = self._tokenizer.detokenizer((), replace(params, stop=None, skip_special_tokens=hide))
        ids, offsets = request.token_ids[: request.prompt_length], []
        if params.logprobs is None:
            detokenizer.push_all(ids)
        else:
            offsets = _push_each(detokenizer, ids, 0)[:-1]
        detokenizer.flush()
        text = typed if as_typed else detokenizer.text
        added = len(detokenizer.text) - len(text)  # a BOS that nobody typed
        self._echo_length = len(text)
        return text, [max(offset - added, 0) for offset in offsets]

    def _top(self, score: Logprobs, count: int | None) -> dict[int, float]:
        return {id_: _finite(value) for id_, value in alternatives(score, count or 0).items()}

    def _by_name(self, own_id: int, score: Logprobs) -> dict[str, float]:
        named: dict[str, float] = {}
        for id_, value in {**self._top(score, self._ask.params.logprobs), own_id: _finite(score.own)}.items():
            named.setdefault(self._spelling[id_][0], value)  # of two that are spelt alike, the likelier
        return named

    def _chat_entry(self, own_id: int, score: Logprobs) -> Json:
        def entry(id_: int, value: float) -> Json:
            name, raw = self._spelling[id_]
            return {"token": name, "logprob": value, "bytes": list(raw)}

        top = [entry(*each) for each in self._top(score, self._ask.params.logprobs).items()]
        return {**entry(own_id, _finite(score.own)), "top_logprobs": top}

    def _prompt_logprobs(self) -> list[Json | None]:
        """In vLLM's form, since OpenAI has no such field."""
        entries: list[Json | None] = [None]
        for own_id, score in zip(self.request.token_ids[1:], self.request.prompt_logprobs):
            values = {own_id: _finite(score.own), **self._top(score, self._ask.prompt_logprobs)}
            entries.append(
                {
                    str(id_): {"logprob": values[id_], "decoded_token": self._spelling[id_][0]}
                    for id_ in values
                }
            )
        return entries


def _push_each(detokenizer: Detokenizer, ids: Sequence[int], num_unstoppable: int) -> list[int]:
    """Returns the length of the text before each token, and after the last."""
    offsets = [len(detokenizer.text)]
    for position, id_ in enumerate(ids):
        detokenizer.push(id_, position >= num_unstoppable)
        offsets.append(len(detokenizer.text))
    return [min(offset, offsets[-1]) for offset in offsets]  # a stop string cuts the text


def _finite(logprob: float) -> float:
    return logprob if logprob > LEAST_LOGPROB else LEAST_LOGPROB
