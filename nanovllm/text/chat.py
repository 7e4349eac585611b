"""Turns conversations into prompts, with their tools, and says how the replies are to be parsed."""

import functools
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from nanovllm.options import checks
from nanovllm.options.chat_template import TemplateSource
from nanovllm.options.checks import Flag
from nanovllm.options.sampling_params import SamplingParams
from nanovllm.options.structured_outputs import StructuredOutputsParams
from nanovllm.text.messages import Json, choose_functions, is_conversation, plain_conversation, plain_tools
from nanovllm.text.parser import ReplyFormat, Tools
from nanovllm.text.reasoning import Tracker
from nanovllm.text.template import SAMPLE, ChatTemplate
from nanovllm.text.tokenizer import Tokenizer, check_length
from nanovllm.text.tools.call_grammar import CallGrammar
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
        is_remote: bool = False,
    ) -> None:
        self.is_remote = is_remote  # the conversations come from a request's body
        self._tokenizer, self._options = tokenizer, options
        self._tool_call_parser, self._max_chars = tool_call_parser, max_chars
        self._kwargs: Json = {"add_generation_prompt": options.add_generation_prompt}
        self._kwargs |= {"continue_final_message": True} if options.continue_final_message else {}
        self._kwargs |= options.chat_template_kwargs or {}
        tools = [] if options.tools is None else plain_tools(options.tools)
        self._functions, self._must_call = choose_functions(tools, options.tool_choice)
        self._bars_some = len(self._functions) < len(tools)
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
        """The ids, `params` with the grammar for the calls if they are required, and the reply's format."""
        text, encode = self.render(messages)
        ids, template, grammar = encode(text), self._template, self._grammar(params)
        # With `structured_outputs`, "stop" promises a whole match. A grammar that allows any text makes none.
        if self._must_call or params.structured_outputs:
            params = replace(params, structured_outputs=grammar)
        markers, is_new = template.markers, not self._kwargs.get("continue_final_message")
        markup = markers.markup + (self.tools.dialect.markup if self.tools else "")
        if self.tools and markers.header:  # the last header may be a call's, so a grammar writes it
            markers = markers._replace(gap=markers.gap[:-1])
        # A grammar binds from the first token, unless the model is asked to reason.
        is_asked = self._kwargs["add_generation_prompt"] and template.may_reason(self._kwargs)
        turn, tags = self._tokenizer.last_turn(ids), self._tokenizer.special_tokens_in(markup)
        tracker = Tracker.after_prompt(markers, turn, may_open=is_new and (is_asked or not grammar))
        # SentencePiece drops a text's first space. Under `structured_outputs` that is a part of the match.
        is_new_text = is_new and not params.structured_outputs
        return ids, params, ReplyFormat(tracker, self.tools, tags, is_new_text, grammar)

    def render(self, messages: Any) -> tuple[str, Callable[[str], list[int]]]:
        """A conversation's text, and a function that gives its ids, also with a continuation added."""
        conversation, tokenizer = plain_conversation(messages), self._tokenizer
        rollouts = [(i, each["rollout"]) for i, each in enumerate(conversation) if "rollout" in each]
        if not rollouts:
            adds = self._options.add_special_tokens
            return self._text_of(conversation), lambda text: tokenizer.encode_rendered(text, adds)
        # Encoding a reply again could give other ids, and a template may drop or rewrite earlier turns.
        index, (ids, was_cut) = rollouts[-1]
        after, last = self._text_after(conversation, index), tokenizer.decode(ids[-1:])
        # A reply that was stopped at a tag such as </tool_call> has not ended its turn.
        is_inner = last in self._template.markers.markup + self._call_markup and not after.startswith(last)
        skipped = int(not was_cut and last in tokenizer.tag_ids and not is_inner)
        return after, lambda text: ids + tokenizer.encode_cut([text])[0][skipped:]

    def before_answer(self, text: str) -> str:
        """`text` is from `render`. This adds what a model writes before an answer with no reasoning."""
        markers = self._template.markers
        if self._kwargs.get("continue_final_message") or not self._kwargs["add_generation_prompt"]:
            return text
        if markers.header:
            return text + markers.gap[-1]
        is_open = text.rstrip().endswith(markers.opening)  # some templates open the reasoning in any case
        return text + markers.closing + "".join(markers.gap) if is_open else text

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        """Not before it is needed: a checkpoint with no tokenizer still takes plain prompts."""
        return self._tokenizer.template(self._kwargs.get("chat_template", self._options.chat_template))

    @property
    def _call_markup(self) -> str:
        return dialect.markup if (dialect := self._template.dialect(self._tool_call_parser)) else ""

    def _text_of(self, conversation: list[Json]) -> str:
        text = self._template.render(conversation, self._kwargs, self._tool_call_parser)
        return check_length(text, self._max_chars)

    def _text_after(self, conversation: list[Json], index: int) -> str:
        """What the template writes from the token that ends the reply at `index` on.

        That is the first added token after the reply's text, or after its calls.
        """
        stand_in: Json = {"role": "assistant", "content": SAMPLE}
        if calls := conversation[index].get("tool_calls"):
            calls = [
                {**each, "function": each["function"] | {"arguments": {"KEY": SAMPLE}}} for each in calls
            ]
            stand_in |= {"content": "", "tool_calls": calls}
        markup = self._call_markup if calls else ""
        text = self._text_of([*conversation[:index], stand_in, *conversation[index + 1 :]])
        endings = "|".join(re.escape(tag) for tag in self._tokenizer.tag_ids if tag not in markup)
        if SAMPLE not in text or not (end := re.compile(endings or "(?!)").search(text, text.rfind(SAMPLE))):
            raise ValueError("this chat template ends a reply with no token, so append messages, not outputs")
        return text[end.start() :]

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
        return Tools(dialect, schemas, self._options.parallel_tool_calls and not is_named)

    def _grammar(self, params: SamplingParams) -> StructuredOutputsParams | None:
        """For the whole answer, if anything about it or about its calls must be enforced."""
        answer, tools = params.structured_outputs, self.tools
        assert isinstance(answer, StructuredOutputsParams | None)
        if not tools:
            return answer
        is_strict = self._must_call or any(each.get("strict") for each in self._functions)
        bars_second = tools.dialect.allows_many and not tools.allows_many
        if not (answer or is_strict or self._bars_some or bars_second):
            return None
        if answer not in self._grammars:
            self._grammars[answer] = self._write_grammar(tools, answer)
        return self._grammars[answer]

    def _write_grammar(self, tools: Tools, answer: StructuredOutputsParams | None) -> StructuredOutputsParams:
        # Unless a call is required, only the arguments of a strict tool are held to its schema.
        strict = {each["name"] for each in self._functions if self._must_call or each.get("strict")}
        schemas = {name: schema if name in strict else {} for name, schema in tools.schemas.items()}
        grammar = CallGrammar(tools._replace(schemas=schemas), self._tokenizer.tag_ids)
        if self._must_call:
            return grammar.only_calls()
        markers = self._template.markers
        header = markers.gap[-1] if markers.header else ""
        return grammar.calls_or(answer, header) if answer or header else grammar.calls_in_text()
