"""Tokenises text in pieces whose ids are joined afterwards, so that a piece is the same in every prompt."""

from nanovllm.tokenizer import Tokenizer


def encode_inner(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    """The ids of texts that stand in the middle of a prompt.

    Some tokenizers put a space before whatever they are given. A line break in front takes that space, and
    is dropped with it, unless it has merged with the text.
    """
    if not texts:
        return []
    lead, *batch = tokenizer.encode_batch(["\n", *("\n" + text for text in texts)], False)
    return [
        ids[len(lead) :] if ids[: len(lead)] == lead else tokenizer.encode(text, False)
        for text, ids in zip(texts, batch)
    ]


def split_pair(tokenizer: Tokenizer, context: str, continuation: str) -> tuple[list[int], list[int]]:
    """The ids of a context and of its continuation, as in the joined text if a token ends between them.

    Space at the context's end may go to the continuation, as in "Answer: " + "yes". Inside any other token
    the two are tokenised apart: the context's characters must not be scored.
    """
    joined = tokenizer.encode(context + continuation)
    for head in dict.fromkeys([context, context.rstrip(" "), context.rstrip()]):
        ids = tokenizer.encode(head)
        if 0 < len(ids) < len(joined) and joined[: len(ids)] == ids:
            return ids, joined[len(ids) :]
    return tokenizer.encode(context), encode_inner(tokenizer, [continuation])[0]
