"""How a single token is written in a reply's log-probabilities."""

from nanovllm.text.tokenizer import Tokenizer


class Spelling(dict[int, tuple[str, bytes]]):
    """For a token id, its name in log-probabilities and the bytes that it stands for."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    def __missing__(self, id_: int) -> tuple[str, bytes]:
        raw = self.tokenizer.token_bytes[id_]
        try:
            name = raw.decode() or f"token_id:{id_}"
        except UnicodeDecodeError:
            name = "bytes:" + "".join(f"\\x{each:02x}" for each in raw)
        return self.setdefault(id_, (name, raw))
