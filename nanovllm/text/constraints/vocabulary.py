"""The bytes of each token, for the masks that we compute ourselves."""

import functools
from bisect import bisect_left
from collections.abc import Iterable

import numpy as np
from llguidance import LLTokenizer


class Vocabulary:
    def __init__(self, tokenizer: LLTokenizer) -> None:
        self.tokenizer = tokenizer
        self.pieces = [
            b"" if tokenizer.is_special_token(id_) else tokenizer.decode_bytes([id_])
            for id_ in range(tokenizer.vocab_size)
        ]
        self.ids = {piece: id_ for id_, piece in enumerate(self.pieces)}
        self._sorted = sorted(range(len(self.pieces)), key=self.pieces.__getitem__)
        self._bytes = [self.ids.get(bytes([byte]), tokenizer.eos_token) for byte in range(256)]
        self.starting_with = functools.lru_cache(2**16)(self._starting_with)

    def spell(self, text: bytes) -> list[int]:
        """A token for each byte."""
        return [self._bytes[byte] for byte in text]

    def _starting_with(self, text: bytes) -> list[int]:
        first, last = (
            bisect_left(self._sorted, end, key=self.pieces.__getitem__) for end in (text, text + b"\xff")
        )
        return self._sorted[first:last]

    def mask(self, token_ids: Iterable[int]) -> np.ndarray:
        bits = np.zeros(-(-len(self.pieces) // 32) * 32, bool)
        bits[list(token_ids)] = True
        return np.packbits(bits, bitorder="little").view(np.int32)
