"""Compiles `structured_outputs` with llguidance, a library that says which tokens a grammar allows next."""

import functools
import itertools
import json
import os
import secrets
from collections.abc import Callable, Iterator
from typing import Any

from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from nanovllm.options.structured_outputs import StructuredOutputsParams
from nanovllm.text.constraints import string_ends
from nanovllm.text.constraints.depth import check_lark
from nanovllm.text.constraints.json_grammar import json_rule
from nanovllm.text.constraints.matcher import Grammar
from nanovllm.text.constraints.strings import choice_rule
from nanovllm.text.constraints.unique import MARK_NAME, Uniqueness
from nanovllm.text.constraints.vocabulary import Vocabulary

CACHED_GRAMMARS = 64
MAX_THREADS = 8  # that compute a step's masks
# Copies of a matcher share a lock, so their masks are computed one after the other. A grammar that is much
# used is therefore compiled again after this many prompts, until there is one for each thread.
PROMPTS_IN_TURN = 16
# Sets of tokens that llguidance can allow all at once: white space, and a JSON string's characters up to
# each length. It has fewer lengths by default, which makes a string with a maxLength slower.
_SLICES = [r"[\x20\x0A\x0D\x09]+", *(rf'[^"\\\x00-\x1F\x7F]{{1,{most}}}' for most in (5, 10, 16, 30, ""))]
# Where only one text can follow, llguidance would allow only the tokenizer's first token for it. That may be
# a special token which the text merely spells, or one that another rule bars.
_ANY_TOKENS = '%llguidance {"no_forcing": true}\n'
# Starts a grammar that was written from schemas alone. It is random, so that a request cannot claim that.
FROM_SCHEMAS = f"// {secrets.token_hex(16)}\n"
_NOTES = {"$schema", "$id", "$comment", "$defs", "definitions", "title", "description", "default", "examples"}
# The default counts end a reply midway if an object has some hundred optional properties, or if a string has
# several look-aheads and a maxLength.
_LIMITS = LLParserLimits(
    max_items_in_row=20_000, step_max_items=500_000, step_lexer_fuel=2_000_000, verbose_errors=False
)


class GrammarCompiler:
    """For one tokenizer. Any thread may call it: it waits without the GIL, so the engine keeps running."""

    def __init__(self, tokenizer_json: str, vocab_size: int, eos_ids: frozenset[int]) -> None:
        try:
            self._tokenizer = LLTokenizer(
                tokenizer_json, n_vocab=vocab_size, eos_token=sorted(eos_ids), slices=_SLICES
            )
        except ValueError as error:
            raise ValueError(f"structured_outputs cannot use this tokenizer: {error}") from None
        # An EOS that is an ordinary token is also allowed as text, so the Guide must bar it there.
        self._eos_ids = frozenset(filter(self._tokenizer.is_special_token, eos_ids))
        self._num_threads = min(os.cpu_count() or 1, MAX_THREADS)
        self._threads = LLExecutor(self._num_threads)
        # For each form, a counter of its uses, and what it was compiled to.
        self._entry: Callable[[Any], tuple[Iterator[int], dict[int, Grammar | str]]]
        self._entry = functools.lru_cache(CACHED_GRAMMARS)(lambda form: (itertools.count(), {}))

    def compile(self, form: StructuredOutputsParams) -> Grammar:
        uses, grammars = self._entry(form)
        turn = next(uses) // PROMPTS_IN_TURN % self._num_threads
        if turn not in grammars:
            try:
                grammars[turn] = self._compile(form)
            except (ValueError, RecursionError) as error:  # a failure is cached too
                grammars[turn] = str(error)
        if isinstance(grammar := grammars[turn], str):
            raise ValueError(f"structured_outputs is invalid or not supported: {grammar[:1000]}")
        return grammar

    def _compile(self, form: StructuredOutputsParams) -> Grammar:
        lark = f"start: {form_rule(form)}" if form.grammar is None else _as_lark(form.grammar)
        check_lark(lark)
        source = LLMatcher.grammar_from_lark(_ANY_TOKENS + lark)
        start = LLMatcher(self._tokenizer, source, log_level=0, limits=_LIMITS)
        if not start.is_error():
            start.compute_bitmask()  # some faults show only now, such as a schema that is a $ref to itself
        # A warning means that a part of the grammar is not enforced.
        if cause := start.get_error() or "; ".join(start.get_grammar_warnings()):
            raise ValueError(cause)
        uniqueness = self._uniqueness if MARK_NAME in lark else None
        ends = self._string_ends if string_ends.suits(form.json or "") else None
        may_be_ambiguous = form.grammar is not None and not form.grammar.startswith(FROM_SCHEMAS)
        return Grammar(start, self._threads, self._eos_ids, may_be_ambiguous, uniqueness, ends)

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._tokenizer)

    @functools.cached_property
    def _uniqueness(self) -> Uniqueness:
        return Uniqueness(self._vocabulary)

    @functools.cached_property
    def _string_ends(self) -> string_ends.StringEnds:
        return string_ends.StringEnds(self._vocabulary)


def form_rule(form: StructuredOutputsParams) -> str:
    """A Lark expression that needs no other rule."""
    if form.grammar is not None:
        return f"%lark {{\n{_as_lark(form.grammar)}\n}}"
    if form.regex is not None:
        return f"/{regex_to_lark(form.regex, '') or 'a{0}'}/"
    if form.choice is not None:  # as one terminal, since the lexer takes many more options than the parser
        return f"%lark {{\nstart: CHOICE\nCHOICE: {choice_rule(form.choice)}\n}}"
    schema, spaces = json.loads(form.json or '{"type":"object"}'), not form.disable_any_whitespace
    rule = json_rule(schema, spaces)
    if schema.keys() - _NOTES and rule == json_rule({}, spaces):  # such as a sample reply
        raise ValueError("the schema has no keyword that restricts the reply, such as 'type' or 'properties'")
    return rule


def _as_lark(grammar: str) -> str:
    if grammar.startswith(FROM_SCHEMAS):
        return grammar
    try:
        return any_to_lark(grammar)
    except Exception as error:  # its errors share no base class
        raise ValueError(f"it is neither Lark nor GBNF: {error}") from None
