"""All that stands between a conversation and its reply's message, with a text in place of the model."""

import json
import tempfile
from functools import cache
from pathlib import Path

import pytest

from nanovllm import SamplingParams
from nanovllm.text.chat import Chat, ChatOptions
from nanovllm.text.constraints.constraint import Guide
from nanovllm.text.constraints.rules import RuleFactory
from nanovllm.text.parser import ReplyParser
from nanovllm.text.tokenizer import Tokenizer
from tests.text import tool_models
from tests.text.tool_models import ASK

VOCAB = 288


@cache
def family(form, tags="special"):
    """A tokenizer, and the factory of its rules."""
    with tempfile.TemporaryDirectory() as folder:
        tool_models.save_tokenizer(Path(folder), form, tags)
        tokenizer = Tokenizer(Path(folder))
    return tokenizer, RuleFactory(tokenizer, VOCAB, tokenizer.eos_ids)


def allowed_ids(guide):
    (mask,) = Guide.mask([guide])
    assert not isinstance(mask, str), mask
    return [id_ for id_ in range(VOCAB) if mask[id_ // 32] >> id_ % 32 & 1]


class Request:
    def __init__(self, form, tags="special", messages=ASK, params=None, **options):
        self.tokenizer, factory = family(form, tags)
        chat = Chat(self.tokenizer, ChatOptions(**options))
        self.ids, self.params, self.format = chat.prompt(messages, SamplingParams(**params or {}))
        self.rules = factory.rules(self.ids, self.params, self.format)

    def guide(self):
        return Guide(self.rules, self.tokenizer.eos_ids, 0)

    def allows(self, text):
        """Whether the model may write this reply and stop."""
        guide = self.guide()
        for id_ in [*self.tokenizer.encode(text), min(self.tokenizer.eos_ids)]:
            (mask,) = Guide.mask([guide])
            assert not isinstance(mask, str), mask
            if not mask[id_ // 32] >> id_ % 32 & 1:
                return False
            guide.advance(id_)
        return True

    def message(self, reply):
        """(reasoning, content, calls) of a reply that is text or ids, up to any stop string."""
        detokenizer = self.tokenizer.detokenizer(self.ids, self.params, self.format)
        parser, pieces = ReplyParser(self.format), []
        for id_ in self.tokenizer.encode(reply) if isinstance(reply, str) else reply:
            if detokenizer.push(id_):
                break
            pieces.append(parser.feed(detokenizer.take()[1], None))
        detokenizer.flush()
        reasoning, content, calls = zip(*pieces, parser.feed(detokenizer.take()[1], "stop"))
        return (
            "".join(reasoning),
            "".join(content),
            [(c.name, json.loads(c.arguments, parse_constant=pytest.fail)) for c in sum(calls, ())],
        )
