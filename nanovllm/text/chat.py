"""Turns conversations into prompts, with their tools, and says how the replies are to be parsed."""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from nanovllm.options import checks
from nanovllm.options.chat_template import TemplateSource
from nanovllm.options.checks import Flag
from nanovllm.options.sampling_params import SamplingParams
from nanovllm.options.structured_outputs import StructuredOutputsParams
from nanovllm.text.messages import (
    Json,
    Rollout,
    choose_functions,
    is_conversation,
    plain_conversation,
    plain_tools,
)
from nanovllm.text.parser import ReplyFormat, Tools
from nanovllm.text.reasoning import Tracker
from nanovllm.text.template import SAMPLE, ChatTemplate
from nanovllm.text.tokenizer import Tokenizer, check_length
from nanovllm.text.tools.dialects import DIALECTS

_NO_PARAMETERS: Json = {"type": "object", "properties": {}}


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """The keywords of LLM.chat. All but the first are also fields of a request's body. See docs/api.md."""

    chat_template: TemplateSource | None = None
    chat_template_kwargs: Annotated[Mapping[str, Any], checks.parsed_as(dict[str, Any])] | None = None
    tools: Any = None
    tool_choice: Any = "auto"
    parallel_tool_calls: Flag = True
    add_generation_prompt: Flag = True
    continue_final_message: Flag = False
    add_special_tokens: Flag = False

    def __post_init__(self) -> None:
        checks.parse_fields(self, ChatOptions)


class Chat:
    """Checked options, for any number of conversations."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        options: ChatOptions,
        tool_call_parser: str = "auto",
        max_chars: float = math.inf,
    ) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._tool_call_parser, self._max_chars = tool_call_parser, max_chars
        self._kwargs: Json = {"add_generation_prompt": options.add_generation_prompt}
        self._kwargs |= {"continue_final_message": True} if options.continue_final_message else {}
        self._kwargs |= options.chat_template_kwargs or {}
        tools = [] if options.tools is None else plain_tools(options.tools)
        self._functions, self._must_call = choose_functions(tools, options.tool_choice)
        strict = [each for each in self._functions if each.get("strict")]
        self._needs_grammar = self._must_call or bool(strict) or len(self._functions) < len(tools)
        self._grammars: dict[StructuredOutputsParams | None, StructuredOutputsParams] = {}
        self.tools: Tools | None = None
        if self._functions:
            self._kwargs["tools"] = tools  # all of them, so that a prompt is the same whatever the choice
            self.tools = self._read_tools()

    def applies_to(self, prompt: Any) -> bool:
        """For methods that take both conversations and plain prompts."""
        if self.tools and not is_conversation(prompt):
            raise ValueError("with tools it must be a conversation, not a plain prompt")
        return is_conversation(prompt)

    def prompt(self, messages: Any, params: SamplingParams) -> tuple[list[int], SamplingParams, ReplyFormat]:
        """The ids, `params` with the grammar for the calls if they need one, and the reply's format."""
        text, encode = self.render(messages)
        ids, params = encode(text), self.constrain(params)
        template, is_free = self._template, params.structured_outputs is None
        markers, is_new = template.markers, not self._kwargs.get("continue_final_message")
        tags = self._tokenizer.special_tokens_in(
            markers.markup + (self.tools.dialect.markup if self.tools else "")
        )
        if self.tools and markers.header:  # the last header may be a call's, so a grammar writes it
            markers = markers._replace(gap=markers.gap[:-1])
        # A grammar binds from the first token, unless the model is asked to reason.
        is_asked = not is_free and self._kwargs["add_generation_prompt"] and template.may_reason(self._kwargs)
        tracker = Tracker.after_prompt(
            markers, self._tokenizer.last_turn(ids), is_new and (is_free or is_asked)
        )
        # SentencePiece drops a text's first space. Under a grammar that space is a part of the match.
        return ids, params, ReplyFormat(tracker, self.tools, tags, is_new and is_free)

    def render(self, messages: Any) -> tuple[str, Callable[[str], list[int]]]:
        """A conversation's text, and a function that gives its ids, also with a continuation added."""
        conversation = plain_conversation(messages)
        if rollouts := [i for i, each in enumerate(conversation) if isinstance(each.get("rollout"), Rollout)]:
            return self._render_after_rollout(conversation, rollouts[-1])
        encode = functools.partial(
            self._tokenizer.encode_rendered, add_special_tokens=self._options.add_special_tokens
        )
        return self._text_of(conversation), encode

    def before_answer(self, text: str) -> str:
        """`text` is from `render`. This adds what a model writes before an answer with no reasoning."""
        markers = self._template.markers
        if self._kwargs.get("continue_final_message") or not self._kwargs["add_generation_prompt"]:
            return text
        if markers.header:
            return text + markers.gap[-1]
        is_open = text.rstrip().endswith(markers.opening)  # some templates open the reasoning in any case
        return text + markers.closing + "".join(markers.gap) if is_open else text

    def constrain(self, params: SamplingParams) -> SamplingParams:
        answer = params.structured_outputs
        if not (self.tools and (self._needs_grammar or answer)):
            return params
        assert isinstance(answer, StructuredOutputsParams | None)
        if answer not in self._grammars:
            self._grammars[answer] = self._write_grammar(self.tools, answer)
        return replace(params, structured_outputs=self._grammars[answer])

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        """Not before it is needed: a checkpoint with no tokenizer still takes plain prompts."""
        return self._tokenizer.template(self._kwargs.get("chat_template", self._options.chat_template))

    def _text_of(self, conversation: Sequence[Json]) -> str:
        return check_length(
            self._template.render(conversation, self._kwargs, self._tool_call_parser), self._max_chars
        )

    def _render_after_rollout(
        self, conversation: list[Json], index: int
    ) -> tuple[str, Callable[[str], list[int]]]:
        """The message at `index` came with its ids. They are kept, and the template writes only what follows.

        Encoding the message again could give other ids, and a template may drop or rewrite earlier turns.
        The text starts with the token that ends the message's turn, which is the first one after its content.
        """
        message, dialect = conversation[index], self._template.dialect(self._tool_call_parser)
        stand_in: Json = {"role": "assistant", "content": SAMPLE}
        if calls := message.get("tool_calls"):
            calls = [
                {**each, "function": {**each["function"], "arguments": {"KEY": SAMPLE}}} for each in calls
            ]
            stand_in = {"role": "assistant", "content": "", "tool_calls": calls}
        _, found, after = self._text_of(
            [*conversation[:index], stand_in, *conversation[index + 1 :]]
        ).rpartition(SAMPLE)
        markup = dialect.markup if calls and dialect else ""
        endings = "|".join(re.escape(tag) for tag in self._tokenizer.tag_ids if tag not in markup)
        if not (found and endings and (ending := re.search(endings, after))):
            raise ValueError(
                "an output cannot stand for its message here: the template does not end its turn with a token"
            )
        ids, was_cut = message["rollout"]
        has_ending = not was_cut and ids[-1] in self._tokenizer.tag_ids.values()
        return after[ending.start() :], lambda text: [
            *ids,
            *self._tokenizer.encode_cut([text])[0][has_ending:],
        ]

    def _read_tools(self) -> Tools:
        if self._template.ignores_tools:
            raise ValueError("this model's chat template ignores tools, so the model would never see them")
        if not (dialect := self._template.dialect(self._tool_call_parser)):
            self._text_of([{"role": "user", "content": "?"}])  # a template that is missing or fails says so
            names = ", ".join(dict.fromkeys(row.name for row in DIALECTS))
            raise ValueError(
                "this model's chat template writes tool calls in no format that is supported. "
                f"If the model uses one of {names}, name it in the option tool_call_parser"
            )
        choice = self._options.tool_choice
        is_named = isinstance(choice, Mapping) and choice.get("type") != "allowed_tools"
        schemas = {each["name"]: each.get("parameters") or _NO_PARAMETERS for each in self._functions}
        return Tools(
            dialect, schemas, dialect.allows_many and self._options.parallel_tool_calls and not is_named
        )

    def _write_grammar(self, tools: Tools, answer: StructuredOutputsParams | None) -> StructuredOutputsParams:
        from nanovllm.text.tools.call_grammar import CallGrammar  # it imports llguidance

        # Unless a call is required, only the arguments of a strict tool are held to its schema.
        strict = {each["name"] for each in self._functions if self._must_call or each.get("strict")}
        schemas = {name: schema if name in strict else {} for name, schema in tools.schemas.items()}
        grammar = CallGrammar(tools._replace(schemas=schemas), self._tokenizer.tag_ids)
        if self._must_call:
            return grammar.only_calls()
        markers = self._template.markers
        header = markers.gap[-1] if markers.header else ""
        return grammar.calls_or(answer, header) if answer or header else grammar.calls_in_text()
