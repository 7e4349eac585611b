"""OpenAI request bodies: their limits, and the checks that need no model."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from nanovllm.options import checks
from nanovllm.options.sampling_params import SamplingParams
from nanovllm.text.chat import ChatOptions

Json = dict[str, Any]

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MAX_BODY_BYTES = 8 << 20
MAX_DEPTH = 64
MAX_CONTAINERS = 1 << 17  # arrays and objects. Each takes 3 bytes as JSON, and up to 200 once parsed
MAX_N = 128
MAX_CHOICES = 1024  # prompts times n
MAX_STOPS, MAX_STOP_LENGTH, MAX_STOP_IDS = 64, 1024, 1024
MAX_ALTERNATIVES = 20  # start-up reserves the memory for this many log-probabilities a token

_SAMPLING = {field.name for field in fields(SamplingParams)}
CHAT_OPTIONS = {field.name for field in fields(ChatOptions)}
_COMMON = {
    *_SAMPLING, "model", "stream", "stream_options", "max_completion_tokens", "return_token_ids", "best_of",
    "response_format", "add_special_tokens",
}  # fmt: skip
_REASONING_EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"
_SUPPORTED = {
    CHAT: {*_COMMON, *CHAT_OPTIONS, "messages", "top_logprobs", "reasoning_effort"},
    COMPLETIONS: {*_COMMON, "prompt", "echo"},
}
_HARMLESS = {
    "user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls", "prediction",
    "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention",
}  # fmt: skip
# Not supported, but clients send these values to say that they want nothing.
_NEUTRAL: dict[str, list[Any]] = {
    "tools": [[]], "functions": [[]], "tool_choice": ["none", "auto"], "function_call": ["none", "auto"],
    "suffix": [""], "modalities": [["text"]], "echo": [False],
}  # fmt: skip


@dataclass(frozen=True)
class ParsedBody:
    """What a request's body asks for, checked and with its defaults filled in."""

    is_chat: bool
    prompts: list[Any]  # one conversation, or texts and lists of ids
    params: SamplingParams
    chat_options: ChatOptions
    add_special_tokens: bool  # to a text prompt
    stream: bool
    include_usage: bool
    continuous_usage: bool  # every chunk has the usage so far
    echo: bool
    prompt_logprobs: int | None  # as asked for: `params` may have more, for the sake of `echo`
    return_token_ids: bool


@dataclass(frozen=True)
class Defaults:
    """From the command line, for bodies that leave these out."""

    sampling: Json
    system: str | None = None

    def fill(self, body: Json) -> Json:
        body = without_nulls(body)
        own = {"max_tokens"} if "max_completion_tokens" in body else ()  # OpenAI refuses the two together
        body = {name: value for name, value in self.sampling.items() if name not in own} | body
        messages = body.get("messages")
        if self.system is not None and messages and isinstance(messages, list):
            roles = [message.get("role") for message in messages if isinstance(message, dict)]
            if "system" not in roles and "developer" not in roles:
                body["messages"] = [{"role": "system", "content": self.system}, *messages]
        return body


def without_nulls(body: Json) -> Json:
    return {name: value for name, value in body.items() if value is not None}


def to_json(value: Any) -> str:
    """All ASCII, so that no reader can take a character of the text for the end of a line."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def parse_object(text: str) -> Json:
    too_deep = ValueError(f"the JSON is nested more than {MAX_DEPTH} deep")
    if (count := _count_brackets(text)) > MAX_CONTAINERS:
        outside_strings = text.replace("\\\\", "").replace('\\"', "").split('"')[::2]
        if (count := _count_brackets("".join(outside_strings))) > MAX_CONTAINERS:
            raise ValueError(f"the JSON has more than {MAX_CONTAINERS} arrays and objects")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON: {error.msg} (character {error.pos + 1})") from None
    if not isinstance(value, dict):
        raise checks.refuse("a request", "a JSON object", value)
    if count > MAX_DEPTH:
        level: list[Any] = [value]
        for _ in range(MAX_DEPTH):
            groups = (each.values() if isinstance(each, dict) else each for each in level)
            level = [child for group in groups for child in group if type(child) in (dict, list)]
        if level:
            raise too_deep
    return value


def _count_brackets(text: str) -> int:
    return text.count("[") + text.count("{")


def read_body(url: str, body: Json, sampling_defaults: Mapping[str, Any]) -> ParsedBody:
    body = {name: _int_if_whole(value) for name, value in without_nulls(body).items()}
    is_chat = url == CHAT
    needed = "messages" if is_chat else "prompt"
    if needed not in body:
        raise ValueError(f"{url} needs '{needed}'")
    for name in sorted(body.keys() - _SUPPORTED[url] - _HARMLESS):
        if body[name] not in _NEUTRAL.get(name, ()):
            hint = ": use structured_outputs" if name.startswith("guided_") else ""
            raise ValueError(f"the field {name[:80]!r} is not supported by {url}{hint}")

    echo = read_flag(body, "echo")
    params = _sampling_params(body, is_chat, echo, sampling_defaults)
    prompts = [_conversation(body["messages"])] if is_chat else _prompts(body["prompt"])
    checks.integer("the number of prompts times n", len(prompts) * params.n, 1, MAX_CHOICES)
    if body.get("best_of", 1) not in (1, params.n):
        raise checks.refuse("best_of", "equal to n, since every sample is returned", body["best_of"])
    stream_options = without_nulls(_object(body, "stream_options"))
    return ParsedBody(
        is_chat,
        prompts,
        params,
        read_chat_options(body) if is_chat else ChatOptions(),
        add_special_tokens=read_flag(body, "add_special_tokens", True),
        stream=read_flag(body, "stream"),
        include_usage=read_flag(stream_options, "include_usage"),
        continuous_usage=read_flag(stream_options, "continuous_usage_stats"),
        echo=echo,
        prompt_logprobs=body.get("prompt_logprobs"),
        return_token_ids=read_flag(body, "return_token_ids"),
    )


def read_flag(body: Json, name: str, default: bool = False) -> bool:
    return checks.flag(name, body.get(name, default))


def read_chat_options(body: Json) -> ChatOptions:
    template_kwargs = _object(body, "chat_template_kwargs")
    if "chat_template" in template_kwargs:  # a template is a program, and may never end
        raise ValueError("a request cannot bring its own 'chat_template'")
    if "reasoning_effort" in body:  # most templates have only the switch, and ignore the level
        effort = checks.choice("reasoning_effort", body["reasoning_effort"], _REASONING_EFFORTS)
        level = {} if effort == "none" else {"reasoning_effort": effort}
        template_kwargs = {"enable_thinking": effort != "none", **level, **template_kwargs}
    given = {name: body[name] for name in body.keys() & CHAT_OPTIONS}
    return ChatOptions(**{**given, "chat_template_kwargs": template_kwargs})


def _response_format(body: Json) -> Json | None:
    """As `structured_outputs`."""
    given = _object(body, "response_format")
    kind = given.get("type") if "response_format" in body else "text"
    if checks.choice("response_format.type", kind, ("text", "json_object", "json_schema")) == "text":
        return None
    if "structured_outputs" in body:
        raise ValueError("give response_format or structured_outputs, not both")
    if kind == "json_object":  # llama.cpp's clients put a schema here
        return {"json": given["schema"]} if given.get("schema") else {"json_object": True}
    described = given.get("json_schema")
    if not (isinstance(described, dict) and isinstance(described.get("schema"), dict)):
        raise checks.refuse("response_format.json_schema", "an object with a 'schema'", described)
    return {"json": described["schema"]}


def _sampling_params(body: Json, is_chat: bool, echo: bool, defaults: Mapping[str, Any]) -> SamplingParams:
    values = {"max_tokens": None if is_chat else 16, **defaults}
    values.update((name, body[name]) for name in body.keys() & _SAMPLING)
    values["max_tokens"] = body.get("max_completion_tokens", values["max_tokens"])
    if form := _response_format(body):
        values["structured_outputs"] = form
    if values.get("logprobs") is False:
        del values["logprobs"]
    if is_chat and values.get("logprobs") is True:
        values["logprobs"] = checks.integer("top_logprobs", body.get("top_logprobs", 0), 0, MAX_ALTERNATIVES)
    elif body.get("top_logprobs"):
        raise ValueError("top_logprobs needs logprobs to be true")
    for name in "logprobs", "prompt_logprobs":
        checks.integer(name, values.get(name, 0), 0, MAX_ALTERNATIVES)
    if echo and ("logprobs" in values or values["max_tokens"] == 0):
        values["prompt_logprobs"] = max(values.get("logprobs", 0), values.get("prompt_logprobs", 0))
    for name, most in ("stop", MAX_STOPS), ("stop_token_ids", MAX_STOP_IDS):
        if isinstance(values.get(name), list):
            checks.integer(f"the number of entries in {name}", len(values[name]), 0, most)
    checks.integer("n", values.get("n", 1), 1, MAX_N)
    params = SamplingParams(**values)
    longest_stop = max(map(len, params.stop_strings), default=0)
    checks.integer("the length of a stop string", longest_stop, 0, MAX_STOP_LENGTH)
    return params


def _int_if_whole(value: Any) -> Any:
    """JSON has one kind of number, and a data frame writes 8 as 8.0 in any column that has a gap."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _object(body: Json, name: str) -> Json:
    if not isinstance(value := body.get(name, {}), dict):
        raise checks.refuse(name, "an object", value)
    return value


def _conversation(messages: Any) -> list[Json]:
    if not (isinstance(messages, list) and messages and all(isinstance(each, dict) for each in messages)):
        raise checks.refuse("messages", "a non-empty list of messages", messages)
    return messages


def _prompts(prompt: Any) -> list[Any]:
    is_many = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if is_many else [prompt]
    if not all(isinstance(each, str | list) for each in prompts):
        raise checks.refuse("prompt", "text, a list of token ids, or a list of either", prompt)
    return prompts
