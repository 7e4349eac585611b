"""/tokenize and /detokenize, with vLLM's bodies and replies."""

from collections.abc import Collection

from nanovllm.client.client import EngineClient
from nanovllm.options import checks
from nanovllm.serving.apis.bodies import CHAT_OPTIONS, Json, read_chat_options, read_flag, without_nulls
from nanovllm.serving.apis.completion import MIN_CHAR_LIMIT, Api
from nanovllm.text.tokenizer import check_length


class Tokens:
    """Any thread may call it. Whatever is wrong with a body is a ValueError."""

    def __init__(self, client: EngineClient, api: Api) -> None:
        self._api, self._factory, self._tokenizer = api, client.factory, client.tokenizer

    def tokenize(self, body: Json) -> Json:
        """The ids that a request would have. They need not fit in max_model_len."""
        body = without_nulls(body)
        if "messages" in body:
            _check_fields(
                "/tokenize", body, {"messages", "return_token_strs", "reasoning_effort", *CHAT_OPTIONS}
            )
            chat = self._api.chat(read_chat_options(body))
            ids = chat.encode(chat.render(body["messages"]))
        elif "prompt" in body:
            _check_fields("/tokenize", body, {"prompt", "return_token_strs", "add_special_tokens"})
            text = check_length(checks.text("prompt", body["prompt"]), self._api.max_chars)
            ids = self._tokenizer.encode(text, read_flag(body, "add_special_tokens", True))
        else:
            raise ValueError("/tokenize needs 'prompt' or 'messages'")
        names = (
            list(map(self._tokenizer.backend.id_to_token, ids))
            if read_flag(body, "return_token_strs")
            else None
        )
        limit = self._factory.max_model_len
        return {"count": len(ids), "max_model_len": limit, "tokens": ids, "token_strs": names}

    def detokenize(self, body: Json) -> Json:
        _check_fields("/detokenize", without_nulls(body), {"tokens"})
        ids = body.get("tokens")
        if not isinstance(ids, list):
            raise checks.refuse("tokens", "a list of token ids", ids)
        checks.integer("the number of tokens", len(ids), 0, max(self._factory.max_model_len, MIN_CHAR_LIMIT))
        try:
            checked = self._factory.token_ids(ids) if ids else []
        except ValueError as error:
            raise ValueError(f"tokens: {error}") from None
        return {"prompt": self._tokenizer.decode(checked)}


def _check_fields(url: str, body: Json, supported: Collection[str]) -> None:
    if others := sorted(body.keys() - {"model", *supported}):
        raise ValueError(f"the field {others[0][:80]!r} is not supported by {url}")
