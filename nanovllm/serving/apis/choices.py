"""A request's update as an entry of OpenAI's `choices`. A plain reply has one update for all its tokens."""

from collections.abc import Sequence
from dataclasses import replace

from nanovllm.client.outputs import alternatives, make_message, make_message_delta
from nanovllm.client.requests import RequestSpec
from nanovllm.client.updates import Update
from nanovllm.serving.apis.bodies import Json
from nanovllm.serving.apis.openai_bodies import ChatBody, TextBody
from nanovllm.step import Logprobs
from nanovllm.text.parser import Parsed
from nanovllm.text.spelling import Spelling

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class ChoiceWriter:
    def __init__(self, body: ChatBody | TextBody, spelling: Spelling) -> None:
        self._body, self._spelling = body, spelling
        self._echo_lengths: dict[int, int] = {}  # by a request's number

    def write(self, spec: RequestSpec, update: Update, streamed: bool = False) -> Json:
        body = self._body
        choice: Json = {"index": update.number, "finish_reason": update.finish_reason, "logprobs": None}
        if body.return_token_ids:
            choice["token_ids"] = list(update.token_ids)
            if update.is_first and not body.is_chat:  # a chat's one prompt is at the reply's top
                choice["prompt_token_ids"] = list(spec.prompt_ids)
        if body.prompt_logprobs is not None and update.is_first:  # nothing predicts the first token
            entries = map(self._prompt_entry, spec.prompt_ids[1:], update.prompt_logprobs)
            choice["prompt_logprobs"] = [None, *entries]
        if isinstance(body, ChatBody):
            return choice | self._chat_fields(body, update, streamed)
        return choice | self._completion_fields(body, spec, update)

    def _chat_fields(self, body: ChatBody, update: Update, streamed: bool) -> Json:
        parsed, ids, scores = update.parsed or Parsed(), update.token_ids, update.logprobs
        if not body.include_reasoning:
            parsed = parsed._replace(reasoning="")
        message = make_message_delta(parsed) if streamed else {**make_message(parsed), "refusal": None}
        if parsed.reasoning:  # vLLM's clients read "reasoning", and DeepSeek's and SGLang's read this
            message["reasoning_content"] = parsed.reasoning
        fields: Json = {"delta" if streamed else "message": message}
        if body.params.logprobs is not None:
            fields["logprobs"] = {"content": list(map(self._chat_entry, ids, scores)), "refusal": None}
        return fields

    def _completion_fields(self, body: TextBody, spec: RequestSpec, update: Update) -> Json:
        ids = update.token_ids
        scores: Sequence[Logprobs | None] = update.logprobs
        echoes = body.echo and update.is_first
        echo, echo_offsets = self._echo(body, spec, update.number) if echoes else ("", [])
        fields: Json = {"text": echo + update.text}
        if body.params.logprobs is not None:
            if echo_offsets:
                ids, scores = [*spec.prompt_ids, *ids], [None, *update.prompt_logprobs, *scores]
            start = self._echo_lengths.setdefault(update.number, len(echo))
            fields["logprobs"] = {
                "tokens": [self._spelling[id_][0] for id_ in ids],
                "token_logprobs": [score and _finite(score.own) for score in scores],
                "top_logprobs": [score and self._by_name(id_, score) for id_, score in zip(ids, scores)],
                "text_offset": echo_offsets + [start + offset for offset in update.offsets],
            }
        return fields

    def _echo(self, body: TextBody, spec: RequestSpec, number: int) -> tuple[str, list[int]]:
        """The prompt as text, and where each of its tokens starts if log-probabilities need that."""
        params = body.params
        typed = body.prompts[number // params.n]
        as_typed = isinstance(typed, str) and not params.truncate_prompt_tokens
        hide = params.skip_special_tokens and isinstance(typed, str) and not as_typed
        settings = replace(params, stop=None, skip_special_tokens=hide)
        detokenizer = self._spelling.tokenizer.detokenizer((), settings)
        offsets = []
        if params.logprobs is None:
            detokenizer.push_all(spec.prompt_ids)
        else:
            for id_ in spec.prompt_ids:
                offsets.append(len(detokenizer.text))
                detokenizer.push(id_)
        detokenizer.flush()
        text = typed if as_typed else detokenizer.text
        added = len(detokenizer.text) - len(text)  # the text of a BOS that the tokenizer added
        return text, [max(offset - added, 0) for offset in offsets]

    def _by_name(self, own_id: int, score: Logprobs) -> dict[str, float]:
        named: dict[str, float] = {}
        for id_, value in {**_top(score, self._body.params.logprobs), own_id: _finite(score.own)}.items():
            named.setdefault(self._spelling[id_][0], value)  # of two that are spelt alike, the likelier
        return named

    def _chat_entry(self, own_id: int, score: Logprobs) -> Json:
        def entry(id_: int, value: float) -> Json:
            name, raw = self._spelling[id_]
            return {"token": name, "logprob": value, "bytes": list(raw)}

        top = [entry(*each) for each in _top(score, self._body.params.logprobs).items()]
        return {**entry(own_id, _finite(score.own)), "top_logprobs": top}

    def _prompt_entry(self, own_id: int, score: Logprobs) -> Json:
        """In vLLM's form, since OpenAI has no such field."""
        top = _top(score, self._body.prompt_logprobs)
        ranks = {own_id: score.rank, **{id_: rank for rank, id_ in enumerate(top, 1)}}
        return {
            str(id_): {"logprob": value, "rank": ranks[id_], "decoded_token": self._spelling[id_][0]}
            for id_, value in {own_id: _finite(score.own), **top}.items()
        }


def _top(score: Logprobs, count: int | None) -> dict[int, float]:
    return {id_: _finite(value) for id_, value in alternatives(score, count or 0).items()}


def _finite(logprob: float) -> float:
    return logprob if logprob > LEAST_LOGPROB else LEAST_LOGPROB
