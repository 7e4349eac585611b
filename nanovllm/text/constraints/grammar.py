"""Compiles `structured_outputs` with llguidance, a library that says which tokens a grammar allows next."""

import functools
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import llguidance
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from nanovllm.options.structured_outputs import StructuredOutputsParams
from nanovllm.text.constraints.constraint import Grammar
from nanovllm.text.constraints.depth import check_lark, check_schema

CACHED_GRAMMARS = 64
MAX_THREADS = 8  # that compute a step's masks
# Copies of a matcher share a lock, so their masks are computed one after the other. A grammar that is much
# used is therefore compiled again after this many prompts, until there is one for each thread.
PROMPTS_IN_TURN = 16
# Sets of tokens that llguidance can allow all at once: white space, and a JSON string's characters up to
# each length. It has fewer lengths by default, which makes a string with a maxLength slower.
_SLICES = [r"[\x20\x0A\x0D\x09]+", *(rf'[^"\\\x00-\x1F\x7F]{{1,{most}}}' for most in (5, 10, 16, 30, ""))]
JSON_OPTIONS: Any = {
    # One space, or a line break and its indentation. With no limit, a model may write spaces for ever.
    "whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,32}",
    # A schema's "x-guidance" could turn these on, and keywords would then be ignored.
    "lenient": False,
    "coerce_one_of": False,
}


class GrammarCompiler:
    """For one tokenizer. Any thread may call it: it waits without the GIL, so the engine keeps running."""

    def __init__(self, tokenizer_json: str, vocab_size: int, eos_ids: frozenset[int]) -> None:
        try:
            tokenizer = LLTokenizer(
                tokenizer_json, n_vocab=vocab_size, eos_token=sorted(eos_ids), slices=_SLICES
            )
        except ValueError as error:
            raise ValueError(f"structured_outputs cannot use this tokenizer: {error}") from None
        self._tokenizer, self._eos_ids = tokenizer, eos_ids
        self._num_threads = min(os.cpu_count() or 1, MAX_THREADS)
        self._threads = LLExecutor(self._num_threads)
        # For each form, a counter of its uses, and what it was compiled to.
        self._entry: Callable[[Any], tuple[Iterator[int], dict[int, LLMatcher | str]]]
        self._entry = functools.lru_cache(CACHED_GRAMMARS)(lambda form: (itertools.count(), {}))

    def compile(self, form: StructuredOutputsParams) -> Grammar:
        uses, matchers = self._entry(form)
        turn = next(uses) // PROMPTS_IN_TURN % self._num_threads
        if turn not in matchers:
            matchers[turn] = _compile(self._tokenizer, form)
        if isinstance(matcher := matchers[turn], str):
            raise ValueError(f"structured_outputs is invalid or not supported: {matcher[:1000]}")
        return Grammar(matcher, self._threads, self._eos_ids)


def _compile(tokenizer: LLTokenizer, form: StructuredOutputsParams) -> LLMatcher | str:
    """A matcher, or the cause of the failure. It is returned and not raised, so that it is cached too."""
    try:
        source = _source(form)
    except Exception as error:  # llguidance's reader of GBNF raises errors of many kinds
        return str(error)
    matcher = LLMatcher(tokenizer, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
    if not matcher.is_error():
        matcher.compute_bitmask()  # some faults show only now, such as a schema that is a $ref to itself
    # A warning means that a part of the grammar is not enforced.
    return matcher.get_error() or "; ".join(matcher.get_grammar_warnings()) or matcher


def _source(form: StructuredOutputsParams) -> str:
    if form.regex is not None:
        return llguidance.grammar_from("regex", form.regex)
    if form.choice is not None:
        return llguidance.grammar_from("lark", "start: " + choice_rule(form.choice))
    if form.grammar is not None:
        check_lark(lark := any_to_lark(form.grammar))
        return llguidance.grammar_from("lark", lark)
    check_schema(json.loads(form.json or "{}"))
    return LLMatcher.grammar_from_json_schema(form.json or '{"type":"object"}', overrides=JSON_OPTIONS)


def choice_rule(texts: Iterable[str]) -> str:
    """In Lark, exactly one of these texts."""
    return " | ".join(json.dumps(text, ensure_ascii=False) for text in texts)
