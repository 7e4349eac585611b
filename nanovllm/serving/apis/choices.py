"""One request's tokens as an entry of a reply's `choices`. A plain reply is a stream of one piece."""

from collections.abc import Sequence
from dataclasses import replace

from nanovllm.client.outputs import alternatives, make_message, make_message_delta
from nanovllm.client.requests import RequestSpec
from nanovllm.client.updates import Update, merge
from nanovllm.serving.apis.bodies import Json
from nanovllm.serving.apis.openai_bodies import ChatBody, TextBody
from nanovllm.step import Logprobs
from nanovllm.text.parser import Parsed
from nanovllm.text.spelling import Spelling

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Choice:
    """Keeps the updates that it receives until they are taken."""

    def __init__(self, index: int, spec: RequestSpec, body: ChatBody | TextBody, spelling: Spelling) -> None:
        self.index, self.spec = index, spec
        self.latest = Update(index)
        self.num_tokens = 0  # received so far
        self.is_closed = False  # its last piece has been taken
        self._body, self._spelling = body, spelling
        self._inbox: list[Update] = []
        self.has_begun = False  # its first piece has been taken
        self._echo_length = 0

    def receive(self, update: Update) -> None:
        self.latest = update
        self.num_tokens += len(update.token_ids)
        self._inbox.append(update)

    def has_news(self) -> bool:
        return bool(self._inbox)

    def take(self, streamed: bool) -> Json | None:
        """What has been received since the last call. None if there is nothing to show for it yet."""
        body, update, self._inbox = self._body, merge(self._inbox), []
        if update.error:
            return None
        is_first, self.has_begun = not self.has_begun, True
        self.is_closed = update.finish_reason is not None
        shows_tokens = body.return_token_ids or body.params.logprobs is not None
        has_text = any(update.parsed) if update.parsed else update.text
        if not (is_first or has_text or self.is_closed or shows_tokens):
            return None

        choice: Json = {"index": self.index, "finish_reason": update.finish_reason, "logprobs": None}
        if body.return_token_ids:
            choice["token_ids"] = list(update.token_ids)
            if is_first and not body.is_chat:  # a chat has one prompt, whose ids are at the reply's top
                choice["prompt_token_ids"] = list(self.spec.prompt_ids)
        if body.prompt_logprobs is not None and is_first:
            choice["prompt_logprobs"] = self._prompt_logprobs(update)
        if isinstance(body, ChatBody):
            return choice | self._chat_fields(body, update, streamed)
        return choice | self._completion_fields(body, update, is_first)

    def empty_piece(self, **delta: str | None) -> Json:
        nothing = {"delta": {"content": "", **delta}} if self._body.is_chat else {"text": ""}
        return {"index": self.index, "finish_reason": None, "logprobs": None, **nothing}

    def _chat_fields(self, body: ChatBody, update: Update, streamed: bool) -> Json:
        parsed, ids, scores = update.parsed or Parsed(), update.token_ids, update.logprobs
        if not body.include_reasoning:
            parsed = parsed._replace(reasoning="")
        message = make_message_delta(parsed) if streamed else {**make_message(parsed), "refusal": None}
        if parsed.reasoning:  # vLLM's clients read "reasoning", and DeepSeek's and SGLang's read this
            message["reasoning_content"] = parsed.reasoning
        fields: Json = {"delta" if streamed else "message": message}
        if self._body.params.logprobs is not None:
            fields["logprobs"] = {"content": list(map(self._chat_entry, ids, scores)), "refusal": None}
        return fields

    def _completion_fields(self, body: TextBody, update: Update, is_first: bool) -> Json:
        ids = update.token_ids
        scores: Sequence[Logprobs | None] = update.logprobs
        echo, echo_offsets = self._echo(body) if body.echo and is_first else ("", [])
        fields: Json = {"text": echo + update.text}
        if self._body.params.logprobs is not None:
            if echo_offsets:
                ids = [*self.spec.prompt_ids, *ids]
                scores = [None, *update.prompt_logprobs, *scores]  # nothing predicts the first token
            fields["logprobs"] = {
                "tokens": [self._spelling[id_][0] for id_ in ids],
                "token_logprobs": [score and _finite(score.own) for score in scores],
                "top_logprobs": [score and self._by_name(id_, score) for id_, score in zip(ids, scores)],
                "text_offset": echo_offsets + [self._echo_length + offset for offset in update.offsets],
            }
        return fields

    def _echo(self, body: TextBody) -> tuple[str, list[int]]:
        """The prompt as text, and where each of its tokens starts if log-probabilities need that."""
        params = body.params
        typed = body.prompts[self.index // params.n]
        as_typed = isinstance(typed, str) and not params.truncate_prompt_tokens
        hide = params.skip_special_tokens and isinstance(typed, str) and not as_typed
        settings = replace(params, stop=None, skip_special_tokens=hide)
        detokenizer = self._spelling.tokenizer.detokenizer((), settings)
        offsets = []
        if params.logprobs is None:
            detokenizer.push_all(self.spec.prompt_ids)
        else:
            for id_ in self.spec.prompt_ids:
                offsets.append(len(detokenizer.text))
                detokenizer.push(id_)
        detokenizer.flush()
        text = typed if as_typed else detokenizer.text
        added = len(detokenizer.text) - len(text)  # the text of a BOS that the tokenizer added
        self._echo_length = len(text)
        return text, [max(offset - added, 0) for offset in offsets]

    def _top(self, score: Logprobs, count: int | None) -> dict[int, float]:
        return {id_: _finite(value) for id_, value in alternatives(score, count or 0).items()}

    def _by_name(self, own_id: int, score: Logprobs) -> dict[str, float]:
        named: dict[str, float] = {}
        values = {**self._top(score, self._body.params.logprobs), own_id: _finite(score.own)}
        for id_, value in values.items():
            named.setdefault(self._spelling[id_][0], value)  # of two that are spelt alike, the likelier
        return named

    def _chat_entry(self, own_id: int, score: Logprobs) -> Json:
        def entry(id_: int, value: float) -> Json:
            name, raw = self._spelling[id_]
            return {"token": name, "logprob": value, "bytes": list(raw)}

        top = [entry(*each) for each in self._top(score, self._body.params.logprobs).items()]
        return {**entry(own_id, _finite(score.own)), "top_logprobs": top}

    def _prompt_logprobs(self, update: Update) -> list[Json | None]:
        """In vLLM's form, since OpenAI has no such field."""
        entries: list[Json | None] = [None]
        for own_id, score in zip(self.spec.prompt_ids[1:], update.prompt_logprobs):
            top = self._top(score, self._body.prompt_logprobs)
            values = {own_id: _finite(score.own), **top}
            ranks = {own_id: score.rank, **{id_: rank for rank, id_ in enumerate(top, 1)}}
            entry = {
                str(id_): {"logprob": value, "rank": ranks[id_], "decoded_token": self._spelling[id_][0]}
                for id_, value in values.items()
            }
            entries.append(entry)
        return entries


def _finite(logprob: float) -> float:
    return logprob if logprob > LEAST_LOGPROB else LEAST_LOGPROB
