"""Turns conversations into prompts, with their tools, and says how the replies are to be parsed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nanovllm.options import checks
from nanovllm.options.sampling_params import SamplingParams
from nanovllm.options.structured_outputs import StructuredOutputsParams
from nanovllm.text.constraints.constraint import Rules
from nanovllm.text.messages import Json, is_conversation, plain_tools
from nanovllm.text.parser import ReplyFormat, Tools
from nanovllm.text.thinking import CLOSE, OPEN, Phase
from nanovllm.text.tokenizer import Tokenizer, check_length
from nanovllm.text.tools.dialects import CDATA_CLOSE, CDATA_OPEN, FORMATS, Format, without_spaces

_NO_PARAMETERS: Json = {"type": "object", "properties": {}}
# A conversation with one call, which shows how a template writes calls.
_PROBE = {"name": "probe_tool", "description": "A probe.", "parameters": _NO_PARAMETERS}
_PROBE_CALL = {"id": "call00000", "function": {"name": "probe_tool", "arguments": {"key": "text"}}}
_PROBE_MESSAGES = [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": [_PROBE_CALL]}]


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """The keywords of LLM.chat, which are also fields of a request's body. See docs/api.md."""

    chat_template_kwargs: Mapping[str, Any] | None = None
    tools: Sequence[Any] | None = None
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.chat_template_kwargs, Mapping | None):
            raise checks.refuse("chat_template_kwargs", "a dict", self.chat_template_kwargs)
        for name in "parallel_tool_calls", "add_generation_prompt", "continue_final_message":
            checks.flag(name, getattr(self, name))
        checks.flag("add_special_tokens", self.add_special_tokens)


class Chat:
    """Checked options, for any number of conversations. Without `splits_reasoning`, that stays content."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        options: ChatOptions,
        tool_call_parser: str = "auto",
        splits_reasoning: bool = True,
        max_chars: float = math.inf,
    ) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._splits_reasoning, self._max_chars = splits_reasoning, max_chars
        self._template_kwargs: Json = {"add_generation_prompt": options.add_generation_prompt}
        self._template_kwargs |= {"continue_final_message": True} if options.continue_final_message else {}
        self._template_kwargs |= options.chat_template_kwargs or {}
        tools = [] if options.tools is None else plain_tools(options.tools)
        self._functions = _choose_functions([tool["function"] for tool in tools], options.tool_choice)
        self._must_call = options.tool_choice not in ("auto", "none")
        self._forms: dict[StructuredOutputsParams | None, StructuredOutputsParams] = {}
        self.tools: Tools | None = None
        markup = OPEN + CLOSE if splits_reasoning else ""
        if self._functions:
            form = self._find_format(tool_call_parser)
            self._template_kwargs["tools"] = tools
            schemas = {each["name"]: each.get("parameters") or _NO_PARAMETERS for each in self._functions}
            is_named = isinstance(options.tool_choice, Mapping)
            self.tools = Tools(
                form, schemas, form.allows_many and options.parallel_tool_calls and not is_named
            )
            markup += form.write("", "", CDATA_OPEN + CDATA_CLOSE)
        self._tags = tokenizer.special_tokens_in(markup)

    def applies_to(self, prompt: Any) -> bool:
        """For methods that take both conversations and plain prompts."""
        if self.tools and not is_conversation(prompt):
            raise ValueError("with tools it must be a conversation, not a plain prompt")
        return is_conversation(prompt)

    def render(self, messages: Any) -> str:
        return check_length(self._tokenizer.render_chat(messages, self._template_kwargs), self._max_chars)

    def encode(self, text: str) -> list[int]:
        """`text` is from `render`."""
        return self._tokenizer.with_chat_bos(self._tokenizer.encode(text, self._options.add_special_tokens))

    def constrain(self, params: SamplingParams) -> SamplingParams:
        """With the grammar for its calls in place of `structured_outputs`, if the calls need one."""
        answer = params.structured_outputs
        if not (self.tools and (self._must_call or answer or any(f.get("strict") for f in self._functions))):
            return params
        assert isinstance(answer, StructuredOutputsParams | None)
        if answer not in self._forms:
            self._forms[answer] = self._write_grammar(self.tools, answer)
        return replace(params, structured_outputs=self._forms[answer])

    def reply_format(self, prompt_ids: Sequence[int], rules: Rules | None) -> ReplyFormat:
        if rules and rules.grammar:  # the parser must agree with the engine on where the grammar starts
            phase = rules.thinking.phase if rules.thinking else Phase.ANSWER
        elif (turn := self._tokenizer.last_turn(prompt_ids)).rfind(OPEN) > turn.rfind(CLOSE):
            phase = Phase.REASONING
        elif turn.rstrip().endswith(CLOSE) or self._template_kwargs.get("continue_final_message"):
            phase = Phase.ANSWER
        else:
            phase = Phase.START
        return ReplyFormat(phase if self._splits_reasoning else Phase.ANSWER, self.tools, self._tags)

    def _write_grammar(self, tools: Tools, answer: StructuredOutputsParams | None) -> StructuredOutputsParams:
        from nanovllm.text.tools.call_grammar import CallGrammar  # it imports llguidance

        # Unless a call is required, only the arguments of a strict tool are held to its schema.
        strict = {each["name"] for each in self._functions if self._must_call or each.get("strict")}
        schemas = {name: schema if name in strict else None for name, schema in tools.schemas.items()}
        grammar = CallGrammar(tools.format, schemas, tools.allows_many, self._tokenizer.tag_ids)
        if self._must_call:
            return grammar.only_calls()
        return grammar.calls_or(answer) if answer else grammar.calls_in_text()

    def _find_format(self, name: str) -> Format:
        kwargs = {**self._template_kwargs, "tools": [{"type": "function", "function": _PROBE}]}
        kwargs |= {"add_generation_prompt": False, "continue_final_message": False}
        if "probe_tool" not in self._tokenizer.render_chat(_PROBE_MESSAGES[:1], kwargs):
            raise ValueError("this model's chat template ignores tools, so the model would never see them")
        if name != "auto":
            return FORMATS[name]
        text = without_spaces(self._tokenizer.render_chat(_PROBE_MESSAGES, kwargs))
        for form in FORMATS.values():
            if without_spaces(form.write("probe_tool", "key", "text")) in text:
                return form
        raise ValueError(
            "this model's chat template writes tool calls in no format that is supported. "
            f"If the model uses one of {', '.join(FORMATS)}, name it in the option tool_call_parser"
        )


def _choose_functions(functions: list[Json], choice: Any) -> list[Json]:
    """Those that the model may call."""
    if isinstance(choice, str) and choice in ("none", "auto", "required"):
        if choice == "required" and not functions:
            raise ValueError("tool_choice is 'required', but there are no tools")
        return [] if choice == "none" else functions
    function = choice.get("function") if isinstance(choice, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        expected = "'none', 'auto', 'required' or {'type': 'function', 'function': {'name': ...}}"
        raise checks.refuse("tool_choice", expected, choice)
    if not (named := [each for each in functions if each["name"] == function["name"]]):
        raise ValueError(f"tool_choice names {function['name'][:80]!r}, which is not among the tools")
    return named
