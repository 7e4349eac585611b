"""The bodies of OpenAI's chat and text completions, and of vLLM's /tokenize. The checks need no model."""

from dataclasses import fields
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from nanovllm.options import checks
from nanovllm.options.sampling_params import SamplingParams
from nanovllm.serving.apis.bodies import Body, Entry, Json, Many
from nanovllm.text.chat import ChatOptions

MAX_N = 128
MAX_CHOICES = 1024  # prompts times n
MAX_STOPS, MAX_STOP_LENGTH, MAX_STOP_IDS = 64, 1024, 1024
MAX_ALTERNATIVES = 20  # start-up reserves the memory for this many log-probabilities a token

SAMPLING = {field.name for field in fields(SamplingParams)}
# A request cannot bring its own template: that is a program, and may never end.
_CHAT_OPTIONS = {field.name for field in fields(ChatOptions)} - {"chat_template"}
# These say who asks, or how OpenAI should bill, cache or store the request. Or they are only hints.
BOOKKEEPING = (
    "model", "user", "metadata", "store", "service_tier", "safety_identifier", "request_id", "prediction",
    "verbosity", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention",
)  # fmt: skip


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Alternatives = Annotated[checks.Count, Field(le=MAX_ALTERNATIVES)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Stops = Annotated[Many[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], BeforeValidator(_listed)]


class StreamOptions(Entry):
    include_usage: bool = False
    continuous_usage_stats: bool = False  # every chunk has the usage so far


class ResponseFormat(Entry):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json = {}
    own_schema: Any = Field(default=None, alias="schema")  # from llama.cpp's clients, with json_object

    def structured_outputs(self) -> Json:
        if self.type == "json_object":
            return {"json": self.own_schema} if self.own_schema else {"json_object": True}
        if not isinstance(schema := self.json_schema.get("schema"), dict):
            raise checks.refuse("response_format.json_schema", "an object with a 'schema'", self.json_schema)
        return {"json": schema}


class GenerationBody(Body):
    """SamplingParams checks its own fields. Those that are named here again have lower limits on a server."""

    is_chat: ClassVar[bool] = False
    passed_on = SAMPLING
    ignored = (*BOOKKEEPING, "parallel_tool_calls")
    neutral = {
        "tools": [[]], "functions": [[]], "tool_choice": ["none", "auto"], "function_call": ["none", "auto"],
        "suffix": [""], "modalities": [["text"]], "priority": [0], "top_logprobs": [0],
    }  # fmt: skip

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, le=MAX_N)
    best_of: int = 1
    max_completion_tokens: int | None = None
    stop: Stops | None = Field(None, max_length=MAX_STOPS)
    stop_token_ids: list[Any] | None = Field(None, max_length=MAX_STOP_IDS)
    logprobs: Any = False
    prompt_logprobs: Alternatives | None = None  # as asked for: with `echo`, `params` may have more
    response_format: ResponseFormat = ResponseFormat(type="text")
    return_token_ids: bool = False
    echo: bool = False

    @cached_property
    def params(self) -> SamplingParams:
        if self.best_of not in (1, self.n):
            raise checks.refuse("best_of", "equal to n, since every sample is returned", self.best_of)
        values = {"max_tokens": None if self.is_chat else 16, **self.given(SAMPLING)}
        values["logprobs"] = alternatives = self._alternatives()
        if self.max_completion_tokens is not None:
            values["max_tokens"] = self.max_completion_tokens
        if self.response_format.type != "text":
            if "structured_outputs" in values:
                raise ValueError("give response_format or structured_outputs, not both")
            values["structured_outputs"] = self.response_format.structured_outputs()
        if self.echo and (alternatives is not None or values["max_tokens"] == 0):
            values["prompt_logprobs"] = max(alternatives or 0, self.prompt_logprobs or 0)
        return SamplingParams(**values)

    def _alternatives(self) -> int | None:
        return None if self.logprobs is False else checks.parse("logprobs", self.logprobs, Alternatives)


class TextBody(GenerationBody):
    prompt: Annotated[list[Any], BeforeValidator(_listed)]  # texts, lists of ids, or the ids of one prompt
    add_special_tokens: bool = True

    @cached_property
    def prompts(self) -> list[Any]:
        prompts = self.prompt if self.prompt and isinstance(self.prompt[0], str | list) else [self.prompt]
        if not all(isinstance(each, str | list) for each in prompts):
            raise checks.refuse("prompt", "text, a list of token ids, or a list of either", self.prompt)
        checks.integer("the number of prompts times n", len(prompts) * self.params.n, 1, MAX_CHOICES)
        return prompts


class ChatBody(GenerationBody):
    is_chat = True
    passed_on = SAMPLING | _CHAT_OPTIONS

    messages: Many[Json] = Field(min_length=1)
    chat_template_kwargs: Json = {}
    reasoning_effort: Effort | None = None
    include_reasoning: bool = True
    top_logprobs: Alternatives = 0
    echo: Literal[False] = False

    def chat_options(self) -> ChatOptions:
        kwargs = self.chat_template_kwargs
        if "chat_template" in kwargs:
            raise ValueError("a request cannot bring its own 'chat_template'")
        if effort := self.reasoning_effort:  # most templates have only the switch, and ignore the level
            level = {} if effort == "none" else {"reasoning_effort": effort}
            kwargs = {"enable_thinking": effort != "none", **level, **kwargs}
        return ChatOptions(**{**self.given(_CHAT_OPTIONS), "chat_template_kwargs": kwargs})

    def _alternatives(self) -> int | None:
        if self.top_logprobs and self.logprobs is not True:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self.top_logprobs if self.logprobs is True else super()._alternatives()


class TokenizeBody(Body):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    tokens: list[Any]
