"""Text and conversations to token ids, through the checkpoint's transformers tokenizer."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from nanovllm.options import checks
from nanovllm.options.sampling_params import SamplingParams
from nanovllm.text.detokenizer import Detokenizer
from nanovllm.text.messages import plain_conversation
from nanovllm.text.parser import ReplyFormat
from nanovllm.text.reasoning import MARKERS
from nanovllm.text.template import CUT, ChatTemplate, is_tag
from nanovllm.text.token_bytes import TokenBytes
from nanovllm.text.tokenizer_files import load_tokenizer


class Tokenizer:
    """A checkpoint need not have a tokenizer. Then prompts must be ids, and every text is empty.

    Any number of threads may use it at once.
    """

    def __init__(
        self, folder: Path, *, chat_needs_bos: bool = False, chat_template: str | None = None
    ) -> None:
        self.transformers: Any = load_tokenizer(folder)
        self.backend: Any = None  # the tokenizers library's own object, which encodes and decodes
        self.eos_ids: frozenset[int] = frozenset()
        self.special_tokens: dict[int, str] = {}  # skip_special_tokens hides these
        self.tag_ids: dict[str, int] = {}  # those, and the other added tokens that look like <tag>
        self._chat_needs_bos = chat_needs_bos
        self._bos: list[int] = []
        self._templates = functools.lru_cache(16)(functools.partial(ChatTemplate, self.transformers))
        if self.transformers is not None:
            self.backend = _without_padding(self.transformers.backend_tokenizer)
            self.transformers.chat_template = chat_template or self.transformers.chat_template
            self._bos = [] if self.transformers.bos_token is None else [self.transformers.bos_token_id]
            for id_, token in self.transformers.added_tokens_decoder.items():
                if token.special:
                    self.special_tokens[id_] = token.content
                if token.special or is_tag(token.content):
                    self.tag_ids[token.content] = id_
            ends = self.transformers.eos_token_id, *map(self.tag_ids.get, self.template().markers.ends)
            self.eos_ids = frozenset(id_ for id_ in ends if id_ is not None)
        self.token_bytes = TokenBytes(self.backend)
        in_markers = "".join(each.opening + each.closing for each in MARKERS.values())
        self._turn_starts = {id_ for tag, id_ in self.tag_ids.items() if tag not in in_markers}
        self.special_tokens_in = functools.lru_cache(64)(functools.partial(_tokens_in, self.special_tokens))

    @functools.cached_property
    def public(self) -> Any:
        """`transformers`, for a user. A call that truncates changes its backend, so we keep a copy."""
        if self.backend is not None:
            own = _without_padding(copy.deepcopy(self.backend))
            own.encode_special_tokens = self.backend.encode_special_tokens
            self.backend, self.token_bytes = own, TokenBytes(own)
        return self.transformers

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.encode_batch([text], add_special_tokens)[0]

    def encode_batch(self, texts: list[str], add_special_tokens: bool = True) -> list[list[int]]:
        """As `tokenizer(texts)`, on all cores, except that a text that opens with BOS gets no second one."""
        self._require()
        for text in texts:
            checks.text("the text", text)
        batch = [each.ids for each in self.backend.encode_batch_fast(texts, False, add_special_tokens)]
        added_bos = add_special_tokens and self._bos and self.backend.encode("").ids[:1] == self._bos
        return [ids[1:] if ids[1:2] == self._bos else ids for ids in batch] if added_bos else batch

    def decode(self, token_ids: Sequence[int]) -> str:
        """With special tokens."""
        self._require()
        return self.backend.decode(list(token_ids), skip_special_tokens=False)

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

    def encode_cut(self, texts: list[str]) -> list[list[int]]:
        """As `encode_inner`, but no token spans a CUT, which ChatTemplate puts into special tokens."""
        cut = [text.split(CUT) for text in texts]
        distinct = list(dict.fromkeys(chain.from_iterable(cut)))
        ids = dict(zip(distinct, self.encode_inner(distinct)))
        return [list(chain.from_iterable(map(ids.__getitem__, pieces))) for pieces in cut]

    def encode_rendered(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """The ids of a prompt that a ChatTemplate wrote."""
        first, is_cut, rest = text.partition(CUT)
        ids = self.encode(first, add_special_tokens)
        if is_cut:
            added = self.encode("", add_special_tokens)
            # What is added is a BOS, or comes last.
            end = len(ids) - len(added) + (added[:1] == self._bos != [])
            ids[end:end] = self.encode_cut([rest])[0]
        # Some models expect a BOS although their template leaves it out.
        return self._bos + ids if self._chat_needs_bos and ids[:1] != self._bos else ids

    def encode_pair(
        self, context: str, continuation: str, encode: Callable[[str], list[int]] | None = None
    ) -> tuple[list[int], list[int]]:
        """The ids of a context and of its continuation, as in the joined text if a token ends between them.

        Space at the context's end may go to the continuation, as in "Answer: " + "yes". Inside any other
        token the two are tokenised apart: the context's characters must not be scored.
        """
        encode = encode or self.encode
        joined = encode(context + continuation)
        for head in dict.fromkeys([context, context.rstrip(" "), context.rstrip()]):
            ids = encode(head)
            if 0 < len(ids) < len(joined) and joined[: len(ids)] == ids:
                return ids, joined[len(ids) :]
        return encode(context), self.encode_inner([continuation])[0]

    def template(self, source: str | None = None) -> ChatTemplate:
        """The checkpoint's chat template, or the one with this text."""
        self._require()
        return self._templates(checks.parse("chat_template", source, str | None))

    def encode_chat(self, messages: Any, template_kwargs: Mapping[str, Any]) -> list[int]:
        """For a conversation with no tools. Chat takes all the options."""
        return self.encode_rendered(self.template().render(plain_conversation(messages), template_kwargs))

    def last_turn(self, ids: Sequence[int]) -> str:
        """The text from the last added token on, so that a <think> in a user's message does not count."""
        start = len(ids) - 1
        while start > 0 and ids[start] not in self._turn_starts:
            start -= 1
        return self.decode(ids[start:])

    def detokenizer(
        self, prompt_ids: Sequence[int], params: SamplingParams, reply: ReplyFormat | None = None
    ) -> Detokenizer:
        """`reply` is given if the prompt is a conversation."""
        skipped = self.special_tokens if params.skip_special_tokens else ()
        tags = reply.tags if reply else {}
        if params.stop:
            tags = {**tags, **self.special_tokens_in("\0".join(params.stop_strings))}
        return Detokenizer(
            self.token_bytes,
            skipped,
            () if reply and reply.is_new_text else prompt_ids,
            params.stop_strings,
            tags if skipped else {},
            params.include_stop_str_in_output,
            reply.tracker if reply else None,
        )

    def _require(self) -> None:
        if self.transformers is None:
            raise ValueError("this checkpoint has no tokenizer files, so prompts must be token ids")


def check_length(text: str, max_chars: float) -> str:
    """Tokenizing a huge text takes seconds, so a server refuses it beforehand."""
    if len(text) > max_chars:
        raise ValueError(f"its {len(text)} characters are beyond the limit of {max_chars}")
    return text


def _without_padding(backend: Any) -> Any:
    """A trainer may leave its padding and truncation in tokenizer.json."""
    backend.no_padding()
    backend.no_truncation()
    return backend


def _tokens_in(tokens: Mapping[int, str], text: str) -> Mapping[int, str]:
    return {id_: token for id_, token in tokens.items() if token in text}
