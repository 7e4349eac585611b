"""Text and conversations to token ids, through the checkpoint's transformers tokenizer."""

import math
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from nanovllm import checks
from nanovllm.frontend.detokenizer import Detokenizer
from nanovllm.sampling_params import SamplingParams

_TOKENIZER_FILES = "tokenizer.json", "tokenizer.model", "vocab.json"


class Tokenizer:
    """A checkpoint need not have a tokenizer. Then prompts must be ids, and every text is empty."""

    def __init__(self, folder: Path, *, has_remote_code: bool = False, chat_needs_bos: bool = False) -> None:
        self.transformers: Any = None
        self.eos_ids: frozenset[int] = frozenset()
        self.special_tokens: dict[int, str] = {}
        self._chat_needs_bos = chat_needs_bos
        self._lock = threading.Lock()  # transformers reconfigures its backend as it encodes
        if any((folder / name).exists() for name in _TOKENIZER_FILES):
            self.transformers = _load(folder, has_remote_code)
            self.eos_ids = frozenset({self.transformers.eos_token_id} - {None})
            added = self.transformers.added_tokens_decoder
            self.special_tokens = {id_: token.content for id_, token in added.items() if token.special}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.encode_batch([text], add_special_tokens)[0]

    def encode_batch(self, texts: list[str], add_special_tokens: bool = True) -> list[list[int]]:
        """As `tokenizer(texts)`, on all cores, except that a text that opens with BOS gets no second one."""
        tokenizer = self._require()
        for text in texts:
            checks.text("the text", text)
        with self._lock:
            batch = tokenizer(
                texts, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False
            )["input_ids"]
            bos = self._bos()
            added_bos = add_special_tokens and bos and tokenizer("")["input_ids"][:1] == bos
        return [ids[1:] if ids[1:2] == bos else ids for ids in batch] if added_bos else batch

    def encode_inner(self, texts: list[str]) -> list[list[int]]:
        """The ids of texts that will be spliced into the middle of a prompt.

        Some tokenizers put a space before whatever they are given. A line break in front takes that space,
        and is dropped with it, unless it has merged with the text.
        """
        if not texts:
            return []
        lead, *batch = self.encode_batch(["\n", *("\n" + text for text in texts)], add_special_tokens=False)
        return [
            ids[len(lead) :] if ids[: len(lead)] == lead else self.encode(text, add_special_tokens=False)
            for text, ids in zip(texts, batch)
        ]

    def encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """The ids of a context and of its continuation, as in the joined text if a token ends between them.

        Space at the context's end may go to the continuation, as in "Answer: " + "yes". Inside any other
        token the two are tokenised apart: the context's characters must not be scored.
        """
        joined = self.encode(context + continuation)
        for head in dict.fromkeys([context, context.rstrip(" "), context.rstrip()]):
            ids = self.encode(head)
            if 0 < len(ids) < len(joined) and joined[: len(ids)] == ids:
                return ids, joined[len(ids) :]
        return self.encode(context), self.encode_inner([continuation])[0]

    def render_chat(self, messages: Any, template_kwargs: Mapping[str, Any] | None = None) -> str:
        """A conversation as the model's chat template writes it, ready for the assistant's turn."""
        tokenizer = self._require()
        options = {"add_generation_prompt": True, **(template_kwargs or {}), "tokenize": False}
        if not (tokenizer.chat_template or options.get("chat_template")):
            raise ValueError("this checkpoint has no chat template: give it plain prompts, not messages")
        if options.get("continue_final_message"):
            options["add_generation_prompt"] = False
        if not isinstance(messages, list | tuple) or not messages:
            raise checks.refuse("a conversation", "a non-empty list of messages", messages)
        conversation = [plain_message(message) for message in messages]
        try:
            return tokenizer.apply_chat_template(conversation, **options)
        except Exception as error:  # a template may raise whatever it likes
            raise ValueError(f"the chat template refused the conversation: {error}") from None

    def encode_chat(
        self, messages: Any, template_kwargs: Mapping[str, Any] | None = None, max_chars: float = math.inf
    ) -> list[int]:
        text = check_length(self.render_chat(messages, template_kwargs), max_chars)
        return self.with_chat_bos(self.encode(text, add_special_tokens=False))

    def with_chat_bos(self, ids: list[int]) -> list[int]:
        """Add the BOS that some models expect although their template leaves it out."""
        return self._bos() + ids if self._chat_needs_bos and ids[:1] != self._bos() else ids

    def detokenizer(self, prompt_ids: Sequence[int], params: SamplingParams) -> Detokenizer:
        if self.transformers is None:
            return Detokenizer(lambda ids: "", lambda id_: False, (), ())
        backend = self.transformers.backend_tokenizer
        hidden = self.special_tokens if params.skip_special_tokens else ()
        return Detokenizer(
            partial(backend.decode, skip_special_tokens=False),
            # A model's vocabulary may be padded beyond its tokenizer's.
            lambda id_: id_ not in hidden and backend.id_to_token(id_) is not None,
            prompt_ids,
            params.stop_strings,
        )

    def _bos(self) -> list[int]:
        return [] if self.transformers.bos_token is None else [self.transformers.bos_token_id]

    def _require(self) -> Any:
        if self.transformers is None:
            raise ValueError("this checkpoint has no tokenizer files, so prompts must be token ids")
        return self.transformers


def check_length(text: str, max_chars: float) -> str:
    """Tokenizing a huge text would block the tokenizer for seconds, so a server refuses it beforehand."""
    if len(text) > max_chars:
        raise ValueError(f"its {len(text)} characters are beyond the limit of {max_chars}")
    return text


def _load(folder: Path, has_remote_code: bool) -> Any:
    import transformers

    # AutoTokenizer reads config.json, and fails if that names custom code.
    loader = transformers.PreTrainedTokenizerFast if has_remote_code else transformers.AutoTokenizer
    try:
        tokenizer = loader.from_pretrained(str(folder), trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise ValueError(f"cannot load the tokenizer in {folder}: {error}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"{type(tokenizer).__name__} is not supported: {folder} needs a tokenizer.json")
    return tokenizer


def plain_message(message: Any) -> dict[str, Any]:
    """Check a message, and bring it into the form that chat templates expect."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise checks.refuse("a message", "a dict with 'role' and 'content'", message)
    content = message.get("content")
    if isinstance(content, list):  # most templates take only a string
        for part in content:
            if not (isinstance(part, Mapping) and isinstance(part.get("text"), str)):
                raise checks.refuse("a part of a message's content", "text", part)
        content = "\n".join(part["text"] for part in content)
    elif content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise checks.refuse("a message's content", "text", content)
    # "developer" is OpenAI's newer name for "system", and templates know only the older.
    role = "system" if message["role"] == "developer" else message["role"]
    # A reply that is sent back has "tool_calls": null, and Llama's template takes that for a call.
    fields = {name: value for name, value in message.items() if value is not None}
    return {**fields, "role": role, "content": content}
