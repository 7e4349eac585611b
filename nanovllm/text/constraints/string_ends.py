"""Quick masks for the last characters of a string that has a `maxLength`.

There llguidance tries every token, which takes a millisecond. Other masks take some 30 microseconds.
But the tokens that stay inside the string depend only on the room that is left. And those that close it are
the tokens that the matcher allows once the string is full, which is a quick mask.
"""

import functools
import re

import numpy as np
from llguidance import LLMatcher

from nanovllm.text.constraints.json_grammar import json_rule
from nanovllm.text.constraints.vocabulary import Vocabulary

MAX_ROOM = 63  # with more characters left, nearly every token fits, and llguidance is quick
_FILLER = "^"  # no format allows it


def suits(schema: str) -> bool:
    """Whether a string that can take the filler can take any text, and can end wherever it is not empty."""
    others = rf'{re.escape(_FILLER)}|"pattern|"propertyNames"|"minLength":(?![01]\b)'
    return '"maxLength"' in schema and not re.search(others, schema)


class StringEnds:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._quote, self.fillers = (
            vocabulary.spell(b'"'),
            vocabulary.spell(_FILLER.encode()) * (MAX_ROOM + 1),
        )
        # For tokens such as `.",`: the id, the characters before the quote, and the id of the rest.
        texts = (piece.decode(errors="ignore") for piece in vocabulary.pieces)
        matches = (re.fullmatch(r'([^"\\\x00-\x1F\x7F]+)(".*)', text, re.DOTALL) for text in texts)
        self._closers = [
            (id_, len(match[1]), vocabulary.ids[match[2].encode()])
            for id_, match in enumerate(matches)
            if match and match[0].encode() == vocabulary.pieces[id_] and match[2].encode() in vocabulary.ids
        ]
        self.mask, self._inside = functools.lru_cache(1024)(self._mask), functools.cache(self._mask_alone)

    def room(self, matcher: LLMatcher) -> int:
        """The characters that are left, or 0 where this shortcut does not apply."""
        room = matcher.validate_tokens(self.fillers)
        return room if 0 < room <= MAX_ROOM and matcher.validate_tokens(self._quote) else 0

    def _mask(self, room: int, when_full: bytes) -> np.ndarray:
        closes = np.unpackbits(np.frombuffer(when_full, np.uint8), bitorder="little")
        closers = self._vocabulary.mask(
            id_ for id_, length, rest in self._closers if length <= room and closes[rest]
        )
        return self._inside(room)[: len(closers)] | np.frombuffer(when_full, np.int32) | closers

    def _mask_alone(self, room: int) -> np.ndarray:
        """Within a string that nothing follows."""
        rule = json_rule({"type": "string", "maxLength": room})
        matcher = LLMatcher(self._vocabulary.tokenizer, f"start: {rule}")
        matcher.consume_tokens(self._quote)
        return np.frombuffer(matcher.compute_bitmask(), np.int32)
