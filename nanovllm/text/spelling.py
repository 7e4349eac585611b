"""How a single token is written in a reply's log-probabilities."""

import re
from typing import Any

from nanovllm.text.detokenizer import UNFINISHED
from nanovllm.text.tokenizer import Tokenizer

# A byte-level vocabulary writes a printable byte as itself, and the others as the characters from 256 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + i): byte for i, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}


class Spelling(dict[int, tuple[str, bytes]]):
    """For a token id, its name in log-probabilities and the bytes that it stands for."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._backend: Any = tokenizer.backend
        # Each token is decoded after this one, because SentencePiece drops the first token's leading space.
        self._lead = tokenizer.encode("a", False) if self._backend else []

    def __missing__(self, id_: int) -> tuple[str, bytes]:
        if (piece := self._backend.id_to_token(id_) if self._backend else None) is None:
            return f"token_id:{id_}", b""
        lead, both = (self._backend.decode(ids, False) for ids in (self._lead, [*self._lead, id_]))
        name = both[len(lead) :]
        raw = name.encode()
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            raw = bytes.fromhex(byte[1])
        elif UNFINISHED in name and set(piece) <= _BYTE_OF.keys():
            raw = bytes(_BYTE_OF[character] for character in piece)
        try:
            name = raw.decode()
        except UnicodeDecodeError:
            name = "bytes:" + "".join(f"\\x{each:02x}" for each in raw)
        return self.setdefault(id_, (name, raw))
