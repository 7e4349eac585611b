"""Questions and their retrieved documents become chat prompts that share as long prefixes as they can."""

import re
import secrets
from array import array
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, takewhile
from typing import Any

from xxhash import xxh3_128_digest

from nanovllm.engine.request import extend_block_hashes
from nanovllm.options import checks
from nanovllm.retrieval.planner import plan_contexts
from nanovllm.text.tokenizer import Tokenizer

DEFAULT_TEMPLATE = "{documents}\n\nQuestion: {question}"
MAX_REMEMBERED = 2048  # prompts of earlier calls, whose orders a later call may follow

_DOCUMENTS = secrets.token_hex(16)  # stands where the documents go. No user's text can contain it


@dataclass
class RetrievalPrompt:
    head: str = ""  # the chat template's text before the documents
    tail: str = ""  # and after them
    titles: Sequence[str] | None = None
    digests: list[bytes] = field(default_factory=list)  # of the documents, as retrieved
    order: list[int] = field(default_factory=list)  # indices into `digests`
    ends: list[int] = field(default_factory=list)  # where each document ends in `ids`, in that order
    ids: list[int] = field(default_factory=list)
    error: str | None = None  # not the exception, whose traceback would keep the caller's LLM alive

    def token_ids(self) -> list[int]:
        if self.error:
            raise ValueError(self.error)
        return self.ids


class PromptBuilder:
    """For one call. A prompt is a head, the documents and a tail; each distinct piece is tokenised once."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        system: str | None,
        template: str,
        annotate_order: bool,
        chat_template_kwargs: Mapping[str, Any] | None,
    ) -> None:
        self._tokenizer, self._chat_template_kwargs = tokenizer, chat_template_kwargs or {}
        checks.parse("chat_template_kwargs", chat_template_kwargs, dict[str, Any] | None)
        self._annotate_order = checks.flag("annotate_order", annotate_order)
        if checks.text("template", template).count("{documents}") != 1 or "{question}" not in template:
            raise checks.refuse("template", "text with {documents} once, and {question}", template)
        # Each document brings its own blank line, so that it ends alike wherever it stands.
        self._template = re.sub(r"\{documents\}(\r?\n){0,2}", _DOCUMENTS, template)
        self._system = (
            [] if system is None else [{"role": "system", "content": checks.text("system", system)}]
        )
        self._texts: dict[bytes, str] = {}  # of the distinct documents, by digest
        if tokenizer.transformers is None:
            raise ValueError("this checkpoint has no tokenizer files: order ids with plan_contexts() instead")
        self._chat_template = tokenizer.template(self._chat_template_kwargs.get("chat_template"))
        self._render("?")  # raise now if the template fails for every question

    def build(
        self, questions: Any, documents: Any, titles: Any, reorder: bool, memory: "OrderMemory"
    ) -> tuple[list[RetrievalPrompt], list[int]]:
        """The prompts, and the order in which to run them."""
        if isinstance(questions, str):
            questions, documents, titles = [questions], [documents], None if titles is None else [titles]
        count = len(_list("questions", questions))
        _list("documents", documents, count, "question")
        titles = [None] * count if titles is None else _list("titles", titles, count, "question")

        prompts = list(map(self._read, questions, documents, titles))
        texts = self._chat_template.escape(list(self._texts.values()))
        document_ids = dict(zip(self._texts, self._tokenizer.encode_cut(texts)))
        run_order = list(range(count))
        if reorder:
            lengths = {digest: len(ids) for digest, ids in document_ids.items()}
            plan = plan_contexts([prompt.digests for prompt in prompts], lengths, cached=memory.recall())
            run_order = plan.order
            for prompt, planned in zip(prompts, plan.documents):
                prompt.order = _positions(prompt.digests, planned)
        self._splice(prompts, document_ids)
        return prompts, run_order

    def _read(self, question: Any, documents: Any, titles: Any) -> RetrievalPrompt:
        """Check one question and its documents. An error is stored, not raised: it may be skipped."""
        try:
            texts = _document_texts(documents, titles)
            head, tail = self._render(checks.text("the question", question))
        except ValueError as error:
            return RetrievalPrompt(error=str(error))
        # Hash the preceding text too: a different prefix cannot share KV blocks.
        digests = [xxh3_128_digest(text.encode(), seed=hash(head) % 2**64) for text in texts]
        self._texts.update(zip(digests, texts))
        return RetrievalPrompt(head, tail, titles, digests, order=list(range(len(digests))))

    def _splice(self, prompts: list[RetrievalPrompt], document_ids: dict[bytes, list[int]]) -> None:
        """Give each prompt its `ids` and `ends`, now that its order is settled."""
        head_ids = {
            head: self._tokenizer.encode_rendered(head) for head in {prompt.head for prompt in prompts}
        }
        tails = [prompt.tail for prompt in prompts]
        if self._annotate_order:
            tails = [
                self._chat_template.escape(_ranking(prompt.order, prompt.titles)) + prompt.tail
                for prompt in prompts
            ]
        for prompt, tail_ids in zip(prompts, self._tokenizer.encode_cut(tails)):
            body = [document_ids[prompt.digests[position]] for position in prompt.order]
            prompt.ends = list(accumulate(map(len, body), initial=len(head_ids[prompt.head])))[1:]
            prompt.ids = list(chain(head_ids[prompt.head], *body, tail_ids))

    def _render(self, question: str) -> tuple[str, str]:
        """The chat template's text before the documents, and after them."""
        user = {"role": "user", "content": self._template.replace("{question}", question)}
        text = self._chat_template.render([*self._system, user], self._chat_template_kwargs)
        parts = text.split(_DOCUMENTS)
        if len(parts) != 2:
            raise ValueError("the chat template must write the user's message exactly once")
        return parts[0], parts[1]


class OrderMemory:
    """The document orders of recent prompts. It keeps digests and block hashes, never text."""

    def __init__(self, block_size: int, is_cached: Callable[[bytes], bool], lookahead: int = 0) -> None:
        self._block_size, self._is_cached, self._lookahead = block_size, is_cached, lookahead
        # For each of a prompt's documents in order, its digest and the hash of its last full block.
        self._prompts: deque[list[tuple[bytes, bytes]]] = deque(maxlen=MAX_REMEMBERED)

    def remember(self, prompt: RetrievalPrompt, token_ids: "array[int]") -> None:
        """`token_ids` are the prompt's as it ran, after any truncation."""
        hashes: list[bytes] = []
        extend_block_hashes(hashes, token_ids, self._block_size, lookahead=self._lookahead)
        blocks = [max(end // self._block_size - 1, 0) for end in prompt.ends]
        documents = [
            (prompt.digests[position], hashes[block])
            for position, block in zip(prompt.order, blocks)
            if block < len(hashes)
        ]
        if documents:
            self._prompts.append(documents)

    def recall(self) -> list[list[bytes]]:
        """Each order, as far as the cache still holds it."""
        return [
            [digest for digest, _ in takewhile(lambda entry: self._is_cached(entry[1]), documents)]
            for documents in self._prompts.copy()  # another thread may be adding to it
        ]

    def clear(self) -> None:
        self._prompts.clear()


def _document_texts(documents: Any, titles: Any) -> list[str]:
    texts = [f"{checks.text('a document', text)}\n\n" for text in _list("its documents", documents)]
    if titles is None:
        return texts
    titles = _list("its titles", titles, len(texts), "document")
    return [f"[{checks.text('a title', title)}]\n{text}" for title, text in zip(titles, texts)]


def _positions(retrieved: list[bytes], planned: list[bytes]) -> list[int]:
    """Where each planned document stood. Copies of one document keep their order."""
    places: dict[bytes, list[int]] = {}
    for position in reversed(range(len(retrieved))):
        places.setdefault(retrieved[position], []).append(position)
    return [places[digest].pop() for digest in planned]


def _ranking(order: list[int], titles: Sequence[str] | None) -> str:
    """The line that gives the retriever's ranking. It follows the documents, so it spoils no prefix."""
    if not order:
        return ""
    if titles is not None:
        return f"The documents above, most relevant first: {', '.join(f'[{title}]' for title in titles)}.\n\n"
    places = ", ".join(str(place + 1) for place in sorted(range(len(order)), key=order.__getitem__))
    return f"The documents above, counted from the top, most relevant first: {places}.\n\n"


def _list(name: str, values: Any, count: int | None = None, each: str = "") -> Sequence[Any]:
    if not isinstance(values, list | tuple):  # a set has no order to match the others by
        raise checks.refuse(name, "a list", values)
    if count is not None and len(values) != count:
        raise ValueError(f"{name} must have one entry for each {each}: got {len(values)} for {count} {each}s")
    return values
