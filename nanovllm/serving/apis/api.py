"""What each URL does with a body. The server, run-batch and the terminal chat share it."""

from collections.abc import Callable

from nanovllm.client.client import Client
from nanovllm.client.requests import RequestSpec
from nanovllm.client.vectors import Embedder
from nanovllm.options import checks
from nanovllm.serving.apis.anthropic_body import MessagesBody
from nanovllm.serving.apis.anthropic_reply import MessagesReply, anthropic_error
from nanovllm.serving.apis.bodies import (
    CHAT,
    COMPLETIONS,
    EMBEDDINGS,
    MESSAGES,
    RESPONSES,
    Json,
    plain_fields,
)
from nanovllm.serving.apis.choices import Choice
from nanovllm.serving.apis.completion import Completion, most_logprobs, openai_error
from nanovllm.serving.apis.embeddings import EmbeddingsBody, EmbeddingsReply
from nanovllm.serving.apis.openai_bodies import ChatBody, DetokenizeBody, TextBody, TokenizeBody
from nanovllm.serving.apis.responses_body import ResponsesBody
from nanovllm.serving.apis.responses_reply import ResponsesReply
from nanovllm.text.chat import Chat
from nanovllm.text.spelling import Spelling
from nanovllm.text.tokenizer import check_length

# A text is refused without being tokenized if it has more characters than this for each token that fits.
MAX_CHARS_PER_TOKEN, MIN_CHAR_LIMIT = 32, 1 << 18
MAX_LOGPROBS = 1 << 22  # values in one reply


class Api:
    """Any thread may call it. Whatever is wrong with a body is a ValueError."""

    GENERATING = CHAT, COMPLETIONS, RESPONSES, MESSAGES, EMBEDDINGS  # the URLs of `prepare`
    CONVERTING = "/tokenize", "/detokenize", f"{MESSAGES}/count_tokens"  # those of `convert`

    def __init__(self, client: Client, model_name: str) -> None:
        self._client, self._model_name = client, model_name
        self._factory, self._tokenizer = client.factory, client.tokenizer
        self._spelling = Spelling(client.tokenizer)
        self._max_chars = max(MAX_CHARS_PER_TOKEN * client.limits.max_model_len, MIN_CHAR_LIMIT)

    def prepare(
        self, url: str, fields: Json, check_cancelled: Callable[[], None] = lambda: None
    ) -> Completion:
        """Check and tokenize a request."""
        if url == EMBEDDINGS:
            return self._embeddings(EmbeddingsBody.read(plain_fields(fields)))
        request = ResponsesBody.read(fields) if url == RESPONSES else None
        translated = MessagesBody.read(fields) if url == MESSAGES else request
        given = plain_fields(translated.chat_fields() if translated else fields)
        body_type: type[ChatBody | TextBody] = TextBody if url == COMPLETIONS else ChatBody
        body = body_type.read({**self._client.checkpoint.sampling_defaults, **given})
        choices = self._choices(body, check_cancelled)
        if request:
            return ResponsesReply(body, self._model_name, choices, request, plain_fields(fields), self._count)
        return (MessagesReply if translated else Completion)(body, self._model_name, choices)

    def convert(self, url: str, fields: Json) -> Json:
        """The reply to a request that needs only the tokenizer."""
        if url.startswith(MESSAGES):
            return {"input_tokens": self._tokenize(MessagesBody.read(fields).chat_fields())["count"]}
        return self._tokenize(plain_fields(fields)) if url == "/tokenize" else self._detokenize(fields)

    @staticmethod
    def error_body(url: str, status: int, message: str) -> Json:
        return (anthropic_error if url.startswith(MESSAGES) else openai_error)(status, message)

    def _choices(self, body: ChatBody | TextBody, check_cancelled: Callable[[], None]) -> list[Choice]:
        params, chat = body.params, self._chat(body) if isinstance(body, ChatBody) else None
        specs: list[RequestSpec] = []
        num_scores = 0
        for index, prompt in enumerate(body.prompts if isinstance(body, TextBody) else [body.messages]):
            check_cancelled()
            try:
                if isinstance(body, TextBody) and isinstance(prompt, str):
                    prompt = self._encode(prompt, body.add_special_tokens)
                if chat:
                    specs += self._factory.chat_requests(prompt, params, chat)
                else:
                    specs += self._factory.requests(prompt, params)
            except ValueError as error:
                raise ValueError(f"{'messages' if chat else f'prompt {index}'}: {error}") from None
            if (num_scores := num_scores + most_logprobs(specs[-1]) * params.n) > MAX_LOGPROBS:
                raise ValueError(
                    f"the reply could hold more than {MAX_LOGPROBS} log-probabilities: "
                    "lower max_tokens, n, the number of prompts or the number of alternatives"
                )
        return [Choice(index, spec, body, self._spelling) for index, spec in enumerate(specs)]

    def _embeddings(self, request: EmbeddingsBody) -> Completion:
        embedder = Embedder(self._factory, request.dimensions, request.truncate_prompt_tokens)
        body = TextBody.read({"prompt": request.input})
        for text in body.prompts:
            check_length(text, self._max_chars)
        specs = embedder.requests(body.prompts)
        choices = [Choice(index, spec, body, self._spelling) for index, spec in enumerate(specs)]
        return EmbeddingsReply(body, self._model_name, choices, embedder, request.encoding_format == "base64")

    def _chat(self, body: ChatBody) -> Chat:
        parser = self._client.config.tool_call_parser
        return Chat(self._tokenizer, body.chat_options(), parser, self._max_chars, is_remote=True)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self._tokenizer.encode(check_length(text, self._max_chars), add_special_tokens)

    def _count(self, text: str) -> int:
        return len(self._tokenizer.encode(text, False))

    def _tokenize(self, fields: Json) -> Json:
        """The ids that a request would have. They need not fit in max_model_len."""
        wants_names = checks.flag("return_token_strs", fields.pop("return_token_strs", False))
        if "messages" in fields:
            chat = self._chat(chat_body := ChatBody.read(fields))
            _, pictures = self._factory.without_images(chat_body.messages, chat)
            text, encode = chat.render(chat_body.messages)
            ids = self._factory.with_images(encode(text), pictures)[0].tolist() if pictures else encode(text)
        else:
            body = TokenizeBody.read(fields)
            ids = self._encode(body.prompt, body.add_special_tokens)
        names = list(map(self._tokenizer.backend.id_to_token, ids)) if wants_names else None
        limit = self._factory.max_model_len
        return {"count": len(ids), "max_model_len": limit, "tokens": ids, "token_strs": names}

    def _detokenize(self, fields: Json) -> Json:
        ids = DetokenizeBody.read(fields).tokens
        checks.integer("the number of tokens", len(ids), 0, max(self._factory.max_model_len, MIN_CHAR_LIMIT))
        try:
            return {"prompt": self._tokenizer.decode(self._factory.token_ids(ids) if ids else [])}
        except ValueError as error:
            raise ValueError(f"tokens: {error}") from None
