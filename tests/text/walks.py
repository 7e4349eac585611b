"""Random replies under a grammar, with no model, and whether a grammar allows a given reply."""

import functools
from pathlib import Path
from random import Random

import numpy as np
from tokenizers import Tokenizer

from nanovllm import StructuredOutputsParams
from nanovllm.text.constraints.grammar import GrammarCompiler
from nanovllm.text.constraints.matcher import Matcher


class Walker:
    def __init__(self, folder, eos="<|im_end|>"):
        self.tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
        self.eos, size = self.tokenizer.token_to_id(eos), self.tokenizer.get_vocab_size()
        self._compiler = GrammarCompiler(self.tokenizer.to_str(), size, frozenset([self.eos]))
        self._masks = np.zeros((1, -(-size // 32)), np.int32)
        pieces = self.tokenizer.decode_batch([[id_] for id_ in range(size)])
        # Punctuation and digits are likelier, so that replies end soon and often try to repeat themselves.
        self._weights = np.array(
            [1000 if set(piece) <= set('",:]}@.01') else 30 if len(piece) == 1 else 0.01 for piece in pieces]
        )

    def allowed(self, matcher):
        matcher.fill([(matcher, 0)], self._masks)
        assert not matcher.error()
        return np.flatnonzero(np.unpackbits(self._masks.view(np.uint8), bitorder="little").view(bool))

    def start(self, **form):
        return Matcher(self._compiler.compile(StructuredOutputsParams(**form)))

    def reply(self, seed, max_tokens=400, **form):
        """None if it does not end in time."""
        matcher, rng, ids = self.start(**form), Random(seed), []
        for _ in range(max_tokens):
            allowed = self.allowed(matcher)
            sums = self._weights[allowed].cumsum()
            token = int(allowed[sums.searchsorted(rng.random() * sums[-1])])
            if token == self.eos:
                return self.tokenizer.decode(ids)
            matcher.advance(token)
            ids.append(token)
        return None

    def allows(self, text, **form):
        """Token by token. Where the tokenizer's own token is barred, its characters are tried."""
        matcher, encode = (
            self.start(**form),
            functools.partial(self.tokenizer.encode, add_special_tokens=False),
        )
        tokens = [self.eos, *reversed(encode(text).ids)]
        while tokens:
            if (token := tokens.pop()) in self.allowed(matcher):
                matcher.advance(token)
            elif len(piece := self.tokenizer.decode([token])) > 1:
                tokens += [id_ for char in reversed(piece) for id_ in reversed(encode(char).ids)]
            else:
                return False
        return True
