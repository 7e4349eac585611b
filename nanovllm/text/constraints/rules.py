"""Turns the fields of SamplingParams that bar tokens into the Rules that the engine follows."""

import contextlib
import functools
import math
import threading
from collections.abc import Sequence

import numpy as np

from nanovllm.options import checks
from nanovllm.options.sampling_params import SamplingParams
from nanovllm.options.structured_outputs import StructuredOutputsParams
from nanovllm.text.constraints.constraint import Rules
from nanovllm.text.constraints.grammar import GrammarCompiler
from nanovllm.text.constraints.matcher import Grammar
from nanovllm.text.constraints.thinking import Thinking
from nanovllm.text.parser import ReplyFormat
from nanovllm.text.reasoning import Tracker
from nanovllm.text.tokenizer import Tokenizer


class RuleFactory:
    """Any thread may call it. Nothing is set up until a request needs it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size, self._eos_ids = tokenizer, vocab_size, eos_ids
        self._compiler: GrammarCompiler | None = None
        self._lock = threading.Lock()
        # The prompts of a batch mostly share their parameters.
        self._token_rules = functools.lru_cache(16)(functools.partial(_token_rules, tokenizer, vocab_size))
        self._text_of = functools.cache(lambda id_: tokenizer.decode([id_]))
        self._encode = functools.cache(lambda marker: tokenizer.encode_inner([marker])[0])

    def rules(
        self, prompt_ids: Sequence[int], params: SamplingParams, reply: ReplyFormat | None = None
    ) -> Rules | None:
        """None if the request may sample any token. Raises a ValueError if a rule cannot be followed."""
        if params.logit_bias:
            checks.integer("each id of logit_bias", max(params.logit_bias), 0, self._vocab_size - 1)
        form, budget = reply.grammar if reply else params.structured_outputs, params.thinking_token_budget
        if not (form or params.allowed_token_ids or params.bad_words) and budget is None:
            return None
        for name in "structured_outputs", "bad_words", "thinking_token_budget":
            if getattr(params, name) not in (None, []) and self._tokenizer.transformers is None:
                raise ValueError(f"{name} needs a tokenizer, and this checkpoint has none")
        rules = self._token_rules(tuple(params.allowed_token_ids or ()), tuple(params.bad_words or ()))
        if isinstance(form, StructuredOutputsParams):
            rules = rules._replace(grammar=self._grammar(form))
        if form or budget is not None:
            tracker = reply.tracker if reply else self._tracker(prompt_ids, bool(form))
            most = math.inf if budget is None else budget
            marker = reply.tools.dialect.marker if form and reply and reply.tools else ""
            barred = (self._tokenizer.tag_ids[marker],) if marker in self._tokenizer.tag_ids else ()
            thinking = Thinking(tracker, most, bool(form), self._text_of, self._encode, barred)
            rules = rules._replace(thinking=thinking)
        return rules

    def _grammar(self, form: StructuredOutputsParams) -> Grammar:
        if not self._eos_ids:
            raise ValueError("structured_outputs needs an EOS token, and this checkpoint names none")
        with self._lock:
            if self._compiler is None:
                tokenizer_json = self._tokenizer.backend.to_str()
                self._compiler = GrammarCompiler(tokenizer_json, self._vocab_size, self._eos_ids)
        return self._compiler.compile(form)

    def _tracker(self, prompt_ids: Sequence[int], has_grammar: bool) -> Tracker:
        """For a plain prompt. A grammar waits for reasoning only if the prompt ends as a chat's would."""
        turn = self._tokenizer.last_turn(prompt_ids)
        may_open = not has_grammar or turn == self._turn_before_reasoning
        return Tracker.after_prompt(self._tokenizer.template().markers, turn, may_open)

    @functools.cached_property
    def _turn_before_reasoning(self) -> str | None:
        tokenizer, kwargs = self._tokenizer, {"enable_thinking": True}
        with contextlib.suppress(ValueError):  # a template may refuse this conversation
            if tokenizer.template().may_reason(kwargs):
                return tokenizer.last_turn(tokenizer.encode_chat([{"role": "user", "content": "?"}], kwargs))
        return None


def _token_rules(
    tokenizer: Tokenizer, vocab_size: int, allowed_ids: tuple[int, ...], bad_words: tuple[str, ...]
) -> Rules:
    checks.integer("each of allowed_token_ids", max(allowed_ids, default=0), 0, vocab_size - 1)
    allowed = np.zeros(-(-vocab_size // 32) * 32, bool)
    allowed[list(allowed_ids) or slice(vocab_size)] = True
    endings: dict[int, dict[tuple[int, ...], list[int]]] = {}
    # A word has other tokens after a space than at the start of a line.
    spellings = [space + word.lstrip() for word in bad_words for space in ("", " ")]
    for ids in filter(None, tokenizer.encode_inner(spellings)):
        checks.integer("each token of bad_words", max(ids), 0, vocab_size - 1)
        if len(ids) == 1:
            allowed[ids[0]] = False
        else:
            endings.setdefault(len(ids) - 1, {}).setdefault(tuple(ids[:-1]), []).append(ids[-1])
    if not allowed.any():
        raise ValueError("bad_words bars every one of allowed_token_ids")
    mask = np.packbits(allowed, bitorder="little").view(np.int32)
    return Rules(mask, bool(allowed[:vocab_size].all()), endings)
