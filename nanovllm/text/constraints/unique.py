"""Keeps the items of a set, or the keys of an object, from repeating. A grammar cannot say that.

The grammar allows MARK right after the opening bracket of such a *collection*. No reply may write it: we only
ask the matcher whether it could. From there we follow the text ourselves, and bar the tokens that would
lead to a repeat.
"""

import functools
import json
import re
import string
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher

from nanovllm.text.constraints.vocabulary import Vocabulary

MARK, _NO_MARK = b"\x01", b"\x02"  # JSON allows neither, and free text allows both
MARK_NAME = "unique_collection"  # follows MARK, and tells that a grammar has one
_ENDS = b",", b":", b"]", b"}", b" ", b"\n", b"\t"  # of an item or a key
_BYTES = [bytes([byte]) for byte in (*string.printable[:95].encode(), *range(0x80, 0xF5))]  # digits first
# Tokens that reach into the next item. They would pass its start unchecked, and shorter ones spell the same.
_REACHES_ON = re.compile(rb',(?!\s*"?\Z)|^(\s\s+|[\n\t])\S')


class Collection(NamedTuple):
    """How far an open array or object has got. For an object, the items are its keys."""

    texts: frozenset[bytes] = frozenset()  # of the finished items
    values: frozenset[str | None] = frozenset()  # the same in one spelling, since 1 and 1.0 are equal
    dead: frozenset[bytes] = frozenset()  # starts of an item that can only become a repeat
    item: bytes = b""  # the text of the item that is being written
    depth: int = 0  # of brackets within it
    in_string: bool = False
    is_escaped: bool = False
    in_value: bool = False  # of an object's key

    def after(self, char: bytes) -> "Collection | None":
        """None once it is closed."""
        if self.in_string:
            in_string, is_escaped = char != b'"' or self.is_escaped, char == b"\\" and not self.is_escaped
            return self._replace(item=self.item + char, in_string=in_string, is_escaped=is_escaped)
        if self.depth or char not in _ENDS:
            depth = self.depth + (char in b"[{") - (char in b"]}")
            return self._replace(item=self.item + char, depth=depth, in_string=char == b'"')
        texts, values = self.texts, self.values
        if self.item and not self.in_value:
            if (value := _value(self.item)) in values:
                raise ValueError("an item or a key that must be unique was repeated")
            texts, values = texts | {self.item}, values | {value}
        in_value = char == b":" or (self.in_value and char != b",")
        return None if char in b"]}" else Collection(texts, values, self.dead, in_value=in_value)

    def with_dead_starts(self, allows: Callable[[bytes], bool]) -> "Collection":
        """`allows` says whether the grammar can go on with a text. A start is dead if all longer ones are."""
        item, dead = self.item, set(self.dead)
        repeats = [text for text in self.texts if text.startswith(item)]
        if item and not (self.in_string or self.depth) and _value(item) in self.values:
            repeats.append(item)
        for text in repeats:
            if allows(text[len(item) :]):
                dead.update([text] if text[-1:] in b'"]}' else [text + end for end in _ENDS])
                for length in range(len(text), len(item), -1):
                    start, ahead = text[:length], text[len(item) : length]
                    if start not in dead and any(start + b not in dead and allows(ahead + b) for b in _BYTES):
                        break
                    dead.add(start)
        return self._replace(dead=frozenset(dead))


Open = tuple[Collection, ...]  # the outermost first


class Uniqueness:
    """For one vocabulary. Each request keeps its own `Open`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        if not {MARK, _NO_MARK} <= vocabulary.ids.keys():
            raise ValueError("uniqueItems and minProperties need a tokenizer that has a token for each byte")
        self._vocabulary, pieces = vocabulary, list(enumerate(vocabulary.pieces))
        self._outside = ~vocabulary.mask(id_ for id_, piece in pieces if MARK in piece)
        self._inside = self._outside & ~vocabulary.mask(
            id_ for id_, piece in pieces if _REACHES_ON.search(piece)
        )

    def read(self, collections: Open, matcher: LLMatcher, token_id: int) -> Open:
        """Call this before `matcher` takes the token."""
        piece, allows = self._vocabulary.pieces[token_id], functools.partial(self._allows, matcher)
        for end in range(1, len(piece) + 1):
            char = piece[end - 1 : end]
            collections = tuple(filter(None, (each.after(char) for each in collections)))
            if char in b"[{" and allows(piece[:end] + MARK) and not allows(piece[:end] + _NO_MARK):
                collections += (Collection(),)
        return collections

    def narrow(self, collections: Open, matcher: LLMatcher, mask: np.ndarray) -> Open:
        """Bar the tokens that lead to a repeat. The result remembers what it cost to find out."""
        mask &= self._inside if collections else self._outside
        allows = functools.partial(self._allows, matcher)
        collections = tuple(each if each.in_value else each.with_dead_starts(allows) for each in collections)
        barred = [
            id_
            for each in collections
            for start in each.dead
            if not each.in_value and start.startswith(each.item)
            for space in ([b""] if each.item else [b"", b" "])
            for id_ in self._vocabulary.starting_with(space + start[len(each.item) :])
        ]
        if barred:
            mask &= ~self._vocabulary.mask(barred)
        return collections

    def _allows(self, matcher: LLMatcher, text: bytes) -> bool:
        return matcher.validate_tokens(self._vocabulary.spell(text)) == len(text)


def _value(item: bytes) -> str | None:
    """None for the start of a number or a word, such as `1.` or `tr`."""
    try:
        value = json.loads(item, parse_float=lambda text: int(x) if (x := float(text)).is_integer() else x)
    except ValueError:
        return None
    return json.dumps(value, sort_keys=True)
