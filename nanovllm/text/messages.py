"""Checks messages and tools as clients send them, and brings them into the form that templates expect."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import Field, StrictInt
from xxhash import xxh3_64_hexdigest

from nanovllm.options import checks

Json = dict[str, Any]

MAX_TOOLS = 512
_IDS = Annotated[list[StrictInt], Field(min_length=1)]
_REASONING_KEYS = "reasoning", "reasoning_content", "thinking"  # clients and templates use any of these
_TOOL_NAME = re.compile(r"""[^\s"'<>\\]{1,256}""")  # every format writes a name without escaping it


class Rollout(NamedTuple):
    """In a message that was given as a whole output: the ids of the conversation up to its end."""

    ids: list[int]
    was_cut: bool  # the reply did not end its own turn


def as_list(value: Any) -> Any:
    """pandas and NumPy hold a list as a Series or an array. Other values are returned as they are."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_message(value: Any) -> bool:
    return "role" in value if isinstance(value, Mapping) else hasattr(value, "role")


def is_conversation(value: Any) -> bool:
    if getattr(value, "dtype", None) == "object":  # an array of ids is not worth converting
        value = as_list(value)
    return isinstance(value, list | tuple) and bool(value) and is_message(value[0])


def plain_conversation(messages: Any) -> list[Json]:
    if not isinstance(messages := as_list(messages), list | tuple) or not messages:
        raise checks.refuse("a conversation", "a non-empty list of messages", messages)
    return [plain_message(message) for message in messages]


def plain_message(message: Any) -> Json:
    if hasattr(message, "model_dump"):  # a reply of the openai package
        message = message.model_dump()
    if (
        isinstance(message, Mapping)
        and isinstance(message.get("message"), Mapping)
        and "token_ids" in message
    ):
        parts = [
            checks.parse(key, as_list(message.get(key)), _IDS) for key in ("prompt_token_ids", "token_ids")
        ]
        rollout = Rollout(parts[0] + parts[1], message.get("finish_reason") == "length")
        message = {**message["message"], "rollout": rollout}
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise checks.refuse("a message", "a dict with 'role' and 'content'", message)
    plain = {name: as_list(value) for name, value in message.items() if value is not None}
    if not isinstance(plain.get("rollout"), Rollout):
        plain.pop("rollout", None)
    if plain["role"] == "developer":  # OpenAI's newer name for "system". Templates know only the older
        plain["role"] = "system"
    # A reply that is sent back may have "tool_calls": [], and Llama's template takes that for a call.
    if calls := plain.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise checks.refuse("a message's tool_calls", "a list", calls)
        plain["tool_calls"] = [_plain_call(call) for call in calls]
    if reasoning := next(filter(None, [plain.pop(key, None) for key in _REASONING_KEYS]), None):
        plain |= dict.fromkeys(_REASONING_KEYS, checks.text("a message's reasoning", reasoning))
    may_be_empty = bool(calls) or plain["role"] in ("assistant", "tool")
    plain["content"] = _plain_content(plain.get("content", "" if may_be_empty else None))
    return plain


def _plain_content(content: Any) -> str | list[Json]:
    """Most templates take only a string, so the parts are kept only if one of them is an image."""
    if isinstance(content, list | tuple):
        parts = [_plain_part(part) for part in content]
        return parts if any("image" in part for part in parts) else "\n".join(part["text"] for part in parts)
    if not isinstance(content, str):
        raise checks.refuse("a message's content", "text", content)
    return content


def _plain_part(part: Any) -> Json:
    """A data set gives every part all keys, with None for those that do not apply."""
    fields = _without_nulls(part) if isinstance(part, Mapping) else {}
    if (kind := str(fields.get("type"))).removeprefix("input_").startswith(("video", "audio")):
        raise ValueError(f"a part of the type {kind[:80]!r} is not supported, only text and images")
    if isinstance(fields.get("text"), str) and not kind.startswith("image"):
        return {"type": "text", "text": fields["text"]}
    keys = ("image", "image_url", "image_pil", "url", "path") if kind.startswith("image") else ()
    image = next((fields[key] for key in keys if key in fields), None)
    if (image := image.get("url") if isinstance(image, Mapping) else image) is None:
        raise checks.refuse("a part of a message's content", "text or an image", part)
    # A URL may come from anyone, so it is never taken for a path.
    if kind == "image_url" and not (isinstance(image, str) and image[:5].lower() == "data:"):
        raise checks.refuse("an image_url", "a data: URL, since nothing is fetched", image)
    return {"type": "image", "image": image}


def as_parts(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def images_in(conversation: list[Json]) -> list[Any]:
    """Those of a plain conversation, in order."""
    contents = (each["content"] for each in conversation if not isinstance(each["content"], str))
    return [part["image"] for parts in contents for part in parts if "image" in part]


def joined(first: Any, second: Any) -> Any:
    """The contents of two messages, as that of one."""
    if isinstance(first, str) and isinstance(second, str):
        return f"{first}\n\n{second}"
    return as_parts(first) + as_parts("\n\n") + as_parts(second)


def short_id(call_id: Any) -> str:
    """A call's id as nine letters and digits. One that has this form is kept."""
    text = str(call_id)
    return text if re.fullmatch("[A-Za-z0-9]{9}", text) else xxh3_64_hexdigest(ascii(text).encode())[:9]


def _plain_call(call: Any) -> Json:
    """OpenAI's `arguments` are JSON in a string. A template would encode that again, or fail on it."""
    function = _function_of(call)
    if function is None:
        raise checks.refuse("each of tool_calls", "{'function': {'name': ..., 'arguments': ...}}", call)
    arguments = function.get("arguments")
    try:
        parsed = json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        parsed = arguments
    if isinstance(arguments, str) and not isinstance(parsed, Mapping | None):
        parsed = {"raw_arguments": arguments}  # as from a call that was cut short. The model may try again
    if not isinstance(parsed, Mapping | None):
        raise checks.refuse(f"the arguments of {function['name'][:80]!r}", "a JSON object", arguments)
    function = {"name": function["name"], "arguments": dict(parsed or {})}
    # Templates differ in where they look, so a call that came without "function" keeps its own keys too.
    flat = {} if call.get("function") else function
    return {"type": "function", **_without_nulls(call), **flat, "function": function}


def plain_tools(tools: Any) -> list[Json]:
    """Each is in OpenAI's form, or only its "function" part, or a Python function with a docstring."""
    if not isinstance(tools := as_list(tools), list | tuple):
        raise checks.refuse("tools", "a list", tools)
    checks.integer("the number of tools", len(tools), 0, MAX_TOOLS)
    by_name: dict[str, Json] = {}
    for tool in tools:
        function = _function_of(_describe(tool) if callable(tool) else tool)
        if function is None:
            raise checks.refuse("each of tools", "{'type': 'function', 'function': {'name': ...}}", tool)
        if not _TOOL_NAME.fullmatch(name := function["name"]):
            raise checks.refuse("a tool's name", "1 to 256 characters, with no space, quote or <>", name)
        if name in by_name:
            raise ValueError(f"two tools have the name {name!r}")
        if not isinstance(function.get("parameters", {}), dict):
            raise checks.refuse(f"the parameters of {name!r}", "a JSON schema", function["parameters"])
        checks.flag(f"'strict' of the tool {name!r}", function.get("strict", False))
        by_name[name] = {"type": "function", "function": function}
    return list(by_name.values())


def choose_functions(tools: list[Json], choice: Any) -> tuple[list[Json], bool]:
    """The functions that `tool_choice` lets the model call, and whether it must call one."""
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    mode = choice
    named: list[Any] = tools
    if isinstance(choice, Mapping) and isinstance(allowed := choice.get("allowed_tools"), Mapping):
        mode, named = (
            allowed.get("mode", "auto"),
            checks.parse("allowed_tools.tools", allowed.get("tools"), list),
        )
    elif isinstance(choice, Mapping):
        mode, named = "required", [choice]
    names = [function["name"] for function in map(_function_of, named) if function]
    if mode not in ("none", "auto", "required") or len(names) < len(named):
        expected = (
            "'none', 'auto', 'required', {'type': 'function', 'function': {'name': ...}} or allowed_tools"
        )
        raise checks.refuse("tool_choice", expected, choice)
    if unknown := [name for name in names if name not in functions]:
        raise ValueError(f"tool_choice names {unknown[0][:80]!r}, which is not among the tools")
    if mode == "required" and not names:
        raise ValueError("tool_choice is 'required', but there are no tools")
    return [functions[name] for name in dict.fromkeys(names) if mode != "none"], mode == "required"


def _describe(function: Any) -> Json:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # its own classes, for a missing docstring or type hint
        raise ValueError(f"cannot describe the tool {function!r}: {error}") from None


def _function_of(entry: Any) -> Json | None:
    """The "function" part of a tool or a call, if it has a name."""
    if not isinstance(entry, Mapping) or entry.get("type") not in (None, "function"):
        return None
    function = entry.get("function") or entry
    is_named = isinstance(function, Mapping) and isinstance(function.get("name"), str)
    return _without_nulls(function) if is_named else None


def _without_nulls(fields: Mapping[str, Any]) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
