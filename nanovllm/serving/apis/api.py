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
from nanovllm.serving.apis.completion import Completion, Prepared, most_logprobs, openai_error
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

    def __init__(
        self, client: Client, model_name: str, check_cancelled: Callable[[], None] = lambda: None
    ) -> None:
        self._client, self._model_name, self._check_cancelled = client, model_name, check_cancelled
        self._factory, self._tokenizer = client.factory, client.tokenizer
        self._spelling = Spelling(client.tokenizer)
        self._max_chars = max(MAX_CHARS_PER_TOKEN * client.limits.max_model_len, MIN_CHAR_LIMIT)

    def prepare(self, url: str, fields: Json) -> Completion:
        """Check and tokenize a request."""
        fields = plain_fields(fields)
        if url == EMBEDDINGS:
            return self._embeddings(EmbeddingsBody.read(fields))
        if url == MESSAGES:
            return MessagesReply(self._prepare(ChatBody, MessagesBody.read(fields).chat_fields()))
        if url == RESPONSES:
            request = ResponsesBody.read(fields)
            return ResponsesReply(self._prepare(ChatBody, request.chat_fields()), request, fields)
        return Completion(self._prepare(ChatBody if url == CHAT else TextBody, fields))

    def convert(self, url: str, fields: Json) -> Json:
        """The reply to a request that needs only the tokenizer."""
        if url.startswith(MESSAGES):
            return {"input_tokens": self._tokenize(MessagesBody.read(fields).chat_fields())["count"]}
        return self._tokenize(plain_fields(fields)) if url == "/tokenize" else self._detokenize(fields)

    @staticmethod
    def error_body(url: str, status: int, message: str) -> Json:
        return (anthropic_error if url.startswith(MESSAGES) else openai_error)(status, message)

    def _prepare(self, body_type: type[ChatBody | TextBody], fields: Json) -> Prepared:
        body = body_type.read({**self._client.checkpoint.sampling_defaults, **plain_fields(fields)})
        params, chat = body.params, self._chat(body) if isinstance(body, ChatBody) else None
        specs: list[RequestSpec] = []
        num_scores = 0
        for index, prompt in enumerate(body.prompts if isinstance(body, TextBody) else [body.messages]):
            self._check_cancelled()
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
        return Prepared(body, specs, self._model_name, self._spelling)

    def _embeddings(self, request: EmbeddingsBody) -> Completion:
        embedder = Embedder(self._factory, request.dimensions, request.truncate_prompt_tokens)
        body = TextBody.read({"prompt": request.input})
        for text in body.prompts:
            check_length(text, self._max_chars)
        prepared = Prepared(body, embedder.requests(body.prompts), self._model_name, self._spelling)
        return EmbeddingsReply(prepared, embedder, request.encoding_format)

    def _chat(self, body: ChatBody) -> Chat:
        parser = self._client.config.tool_call_parser
        return Chat(self._tokenizer, body.chat_options(), parser, self._max_chars, is_remote=True)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self._tokenizer.encode(check_length(text, self._max_chars), add_special_tokens)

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
