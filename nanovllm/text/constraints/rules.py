"""Turns the fields of SamplingParams that bar tokens into the Rules that the engine follows."""

import functools
import math
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from nanovllm.options import checks
from nanovllm.options.sampling_params import SamplingParams
from nanovllm.options.structured_outputs import StructuredOutputsParams
from nanovllm.text.constraints.constraint import Grammar, Rules
from nanovllm.text.thinking import CLOSE, OPEN, Phase, Tags, Thinking, reasoning
from nanovllm.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from nanovllm.text.constraints.grammar import GrammarCompiler


class RuleFactory:
    """Any thread may call it. Nothing is set up until a request needs it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size, self._eos_ids = tokenizer, vocab_size, eos_ids
        self._compiler: GrammarCompiler | None = None
        self._lock = threading.Lock()
        # The prompts of a batch mostly share their parameters.
        self._token_rules = functools.lru_cache(16)(functools.partial(_token_rules, tokenizer, vocab_size))

    def rules(self, prompt_ids: Sequence[int], params: SamplingParams) -> Rules | None:
        """None if the request may sample any token. Raises a ValueError if a rule cannot be followed."""
        if params.logit_bias:
            checks.integer("each id of logit_bias", max(params.logit_bias), 0, self._vocab_size - 1)
        form, budget = params.structured_outputs, params.thinking_token_budget
        if not (form or params.allowed_token_ids or params.bad_words) and budget is None:
            return None
        for name in "structured_outputs", "bad_words", "thinking_token_budget":
            if getattr(params, name) not in (None, []) and self._tokenizer.transformers is None:
                raise ValueError(f"{name} needs a tokenizer, and this checkpoint has none")
        rules = self._token_rules(tuple(params.allowed_token_ids or ()), tuple(params.bad_words or ()))
        if isinstance(form, StructuredOutputsParams):
            rules = rules._replace(grammar=self._grammar(form))
        if form or budget is not None:
            thinking = self._thinking(prompt_ids, math.inf if budget is None else budget, bool(form))
            rules = rules._replace(thinking=thinking)
        return rules

    def _grammar(self, form: StructuredOutputsParams) -> Grammar:
        if not self._eos_ids:
            raise ValueError("structured_outputs needs an EOS token, and this checkpoint names none")
        with self._lock:
            if self._compiler is None:
                from nanovllm.text.constraints.grammar import GrammarCompiler

                tokenizer_json = self._tokenizer.backend.to_str()
                self._compiler = GrammarCompiler(tokenizer_json, self._vocab_size, self._eos_ids)
        return self._compiler.compile(form)

    def _thinking(self, prompt_ids: Sequence[int], budget: float, has_grammar: bool) -> Thinking | None:
        """Where the prompt leaves the model: inside its reasoning, about to begin it, or past it."""
        turn = self._tokenizer.last_turn(prompt_ids)
        if turn.rfind(OPEN) > turn.rfind(CLOSE):
            return reasoning(self._tags, budget)
        if not has_grammar:
            return Thinking(self._tags, Phase.START, budget)
        if turn == self._turn_before_reasoning:
            return Thinking(self._tags, Phase.START, budget, optional=self._tags.open)
        return None

    @functools.cached_property
    def _turn_before_reasoning(self) -> str | None:
        """How the chat template ends a prompt after which the model may open the tag itself, if it does."""
        if CLOSE not in str(self._tokenizer.transformers.chat_template):
            return None
        try:
            ids = self._tokenizer.encode_chat([{"role": "user", "content": "?"}], {"enable_thinking": True})
        except ValueError:
            return None
        turn = self._tokenizer.last_turn(ids)
        return None if CLOSE in turn else turn

    @functools.cached_property
    def _tags(self) -> Tags:
        open_, close, bracket, blank_line = map(
            tuple, self._tokenizer.encode_inner([OPEN, CLOSE, ">", "\n\n"])
        )
        text_of = functools.cache(lambda id_: self._tokenizer.decode([id_]))
        return Tags(open_, close, bracket, blank_line, text_of)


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
