"""The bytes that each token stands for. A tokenizer gives only text, and loses parts of characters."""

import re
from typing import Any

import tokenizers

# A byte-level vocabulary writes a printable byte as itself, and the others as the characters from 256 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + i): byte for i, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}


class TokenBytes(dict[int, bytes]):
    """By id, in the middle of a text. An id that the tokenizer lacks has none: vocabularies are padded."""

    def __init__(self, backend: Any) -> None:
        self.has_text = backend is not None
        self._backend: Any = backend or tokenizers.Tokenizer(tokenizers.models.BPE())  # one with no tokens
        self._lead_length = len(self._backend.decode([0], False))  # each token is decoded after id 0

    def __missing__(self, id_: int) -> bytes:
        text = self._backend.decode([0, id_], False)[self._lead_length :]
        return self.setdefault(id_, self._bytes(id_, text))

    def at_start(self, id_: int) -> bytes:
        """SentencePiece drops the leading space of a text's first token."""
        return self._bytes(id_, self._backend.decode([id_], False))

    def _bytes(self, id_: int, text: str) -> bytes:
        if "\ufffd" in text:  # how a decoder shows bytes that are not a whole character
            piece = self._backend.id_to_token(id_)
            if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
                return bytes.fromhex(byte[1])
            if set(piece) <= _BYTE_OF.keys():
                return bytes(map(_BYTE_OF.__getitem__, piece))
        return text.encode()
