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

MAX_ROOM = 15  # with more characters left, llguidance is quick enough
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
        matches = (re.fullmatch(rb'([ !#-\[\]-~]+)(".*)', piece, re.DOTALL) for piece in vocabulary.pieces)
        self._closers = [
            (id_, len(match[1]), vocabulary.ids[match[2]])
            for id_, match in enumerate(matches)
            if match and match[2] in vocabulary.ids
        ]
        self.mask = functools.lru_cache(512)(self._mask)

    def room(self, matcher: LLMatcher) -> int:
        """The characters that are left, or 0 where this shortcut does not apply."""
        room = matcher.validate_tokens(self.fillers)
        return room if 0 < room <= MAX_ROOM and matcher.validate_tokens(self._quote) else 0

    def _mask(self, room: int, when_full: bytes) -> np.ndarray:
        alone = LLMatcher(
            self._vocabulary.tokenizer, "start: " + json_rule({"type": "string", "maxLength": room})
        )
        alone.consume_tokens(self._quote)
        closes = np.unpackbits(np.frombuffer(when_full, np.uint8), bitorder="little")
        closers = self._vocabulary.mask(
            id_ for id_, length, rest in self._closers if length <= room and closes[rest]
        )
        inside = np.frombuffer(alone.compute_bitmask(), np.int32, len(closers))
        return inside | np.frombuffer(when_full, np.int32) | closers
