"""A chat template: what it can write, how a conversation is fitted to that, and its text.

Templates differ in what they accept and in what they silently leave out. Small sample conversations show it.
"""

import itertools
import re
import secrets
from collections.abc import Collection, Mapping
from functools import cached_property
from itertools import pairwise
from typing import Any

from nanovllm.text.messages import Json, as_parts, images_in, joined, short_id
from nanovllm.text.reasoning import markers_of
from nanovllm.text.tools.dialects import DIALECTS, Dialect

# Random texts, which no message can contain. They are digits, so that no filter of a template changes them.
# The tokenizer cuts a prompt at each CUT, so no token spans one. SAMPLE is a value that can be found again.
CUT, SAMPLE = (str(10**29 + secrets.randbelow(10**29)) for _ in range(2))

EFFORTS = "minimal", "low", "medium", "high", "xhigh", "max"
_ASK, _REPLY = {"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}
_TOOL = {"name": "NAME", "description": "?", "parameters": {"type": "object", "properties": {}}}
_TOOLS = [{"type": "function", "function": _TOOL}]
_CALL = {"id": "call00000", "type": "function", "function": {"name": "NAME", "arguments": {"KEY": SAMPLE}}}


class ChatTemplate:
    """`source` is the template's text, or None for the tokenizer's own. Any thread may use it."""

    def __init__(self, tokenizer: Any, source: str | None) -> None:
        self._tokenizer, self._source = tokenizer, source
        self._text = str(source or tokenizer.chat_template or "")
        self.markers = markers_of(self._text)

    def render(self, messages: list[Json], kwargs: Mapping[str, Any], tool_call_parser: str = "auto") -> str:
        """`messages` are a plain conversation. Only the template, and a message that is continued, write
        special tokens: in all other text they hold a CUT.
        """
        if not self._text:
            raise ValueError("this checkpoint has no chat template: give it plain prompts, not messages")
        if self._is_reranker and any(each["role"] == "user" for each in messages):
            raise ValueError(
                "this chat template omits a user's message: use the roles 'query' and 'document'"
            )
        try:
            conversation, kwargs = self._fit(messages, kwargs, tool_call_parser)
            return self._apply(conversation, **kwargs)
        except RecursionError:
            raise ValueError("the conversation is nested too deep") from None
        except Exception as error:  # a template may raise whatever it likes
            raise ValueError(f"the chat template refused the conversation: {error}") from None

    def _fit(self, messages: list[Json], kwargs: Mapping[str, Any], parser: str) -> tuple[list[Json], Json]:
        given = [{k: v for k, v in each.items() if k != "rollout"} for each in messages]
        numbers = itertools.count()  # the template needs no image itself, only the place of each
        for message in given:
            if not isinstance(parts := message["content"], str):
                # A template writes the parts side by side, so several could spell a special token together.
                cut = CUT if self._special.search("".join(p.get("text", "").strip() for p in parts)) else ""
                message["content"] = [
                    each | ({"image": next(numbers)} if "image" in each else {"text": each["text"] + cut})
                    for each in parts
                ]
        conversation = self.escape(given)
        # Lists, such as tools and documents, are text for the model. A single string is a setting.
        kwargs = {key: each if isinstance(each, str) else self.escape(each) for key, each in kwargs.items()}
        if kwargs.get("continue_final_message"):
            conversation[-1]["content"], kwargs["add_generation_prompt"] = given[-1]["content"], False
        if kwargs.get("reasoning_effort") in EFFORTS:
            kwargs["reasoning_effort"] = self._nearest_effort(kwargs["reasoning_effort"])
        conversation = self._fit_roles(conversation)
        has_calls = any("tool_calls" in each for each in conversation)
        if has_calls and (dialect := self.dialect(parser)):
            conversation = self._fit_calls(conversation, dialect)
        if self.markers.header and kwargs.get("tools"):  # Harmony's template fails without a description
            for tool in kwargs["tools"]:
                tool["function"].setdefault("description", "")
        if count := next(numbers):
            conversation = self._fit_images(conversation, kwargs, count)
        if self._takes_only_parts:
            conversation = [each | {"content": as_parts(each["content"])} for each in conversation]
        return conversation, kwargs

    def escape(self, value: Any) -> Any:
        """A copy, with a CUT inside every spelling of a special token."""
        if isinstance(value, str):
            return self._special.sub(lambda match: match[0] + CUT, value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(each) for key, each in value.items()}
        return list(map(self.escape, value)) if type(value) in (list, tuple) else value

    def dialect(self, name: str) -> Dialect | None:
        """`name` is the option tool_call_parser. A dialect that it names need not show in the template."""
        rows = [row for row in DIALECTS if name in ("auto", row.name)]
        shown = (row for row in rows if row.sign in self._sample_call)
        return next(shown, None if name == "auto" else rows[0])

    def may_reason(self, kwargs: Mapping[str, Any]) -> bool:
        """Whether the model is asked to reason. Some templates show that only at the prompt's start."""
        if self.markers.closing not in self._text:
            return False
        return bool(self.markers.header or kwargs.get("enable_thinking", self._reasons_by_default))

    @cached_property
    def ignores_tools(self) -> bool:
        text = self._sample([_ASK], tools=_TOOLS)
        return bool(text) and text == self._sample([_ASK])

    @cached_property
    def _special(self) -> re.Pattern[str]:
        """Matches a special token up to its last character, which the template could also write next.

        Some tokenizers, such as DeepSeek's, do not mark the tokens around a turn as special. Those count too.
        """
        turns = self._sample([_ASK, _REPLY, _ASK])
        tokens = [
            each.content
            for each in self._tokenizer.added_tokens_decoder.values()
            if each.special
            or (is_tag(each.content) and each.content in turns and each.content not in self.markers.markup)
        ]
        patterns = [
            rf"{re.escape(each[:-1])}(?={re.escape(each[-1])}|\Z)"
            for each in sorted(tokens, key=len)
            if each[1:]
        ]
        return re.compile("|".join(patterns) or "(?!)")

    @cached_property
    def _sample_call(self) -> str:
        """Without white space. If the template leaves calls out, its instructions may show their form."""
        call = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        return "".join(self._sample([_ASK, call], tools=_TOOLS, add_generation_prompt=False).split())

    @cached_property
    def _reasons_by_default(self) -> bool:
        return self._sample([_ASK]) == self._sample([_ASK], enable_thinking=True)

    @cached_property
    def _writes_later_systems(self) -> bool:
        system = {"role": "system", "content": SAMPLE}
        return self._sample([system, system, _ASK, _REPLY, system, _ASK]).count(SAMPLE) >= 3

    @cached_property
    def _needs_alternation(self) -> bool:
        return bool(self._sample([_ASK])) and not self._sample([_ASK, _ASK])

    @cached_property
    def _efforts(self) -> Collection[str]:
        return self.markers.efforts or [e for e in EFFORTS if self._sample([_ASK], reasoning_effort=e)]

    def _nearest_effort(self, effort: str) -> str:
        """Clients send OpenAI's levels, and a template may know only a few. Of two, the higher is taken."""
        wanted = EFFORTS.index(effort) + 0.1
        return min(self._efforts, key=lambda each: abs(EFFORTS.index(each) - wanted), default=effort)

    @cached_property
    def _is_reranker(self) -> bool:
        user, query = (self._sample([{"role": role, "content": SAMPLE}]) for role in ("user", "query"))
        return SAMPLE in query and SAMPLE not in user

    @cached_property
    def _takes_only_parts(self) -> bool:
        """Some templates of vision models write nothing for a message whose content is a string."""
        plain, parts = ([{"role": "user", "content": each}] for each in (SAMPLE, as_parts(SAMPLE)))
        return SAMPLE not in self._sample(plain) and SAMPLE in self._sample(parts)

    @cached_property
    def _image_text(self) -> str:
        """What it writes for an image in a user's message."""
        parts = [*as_parts(SAMPLE), {"type": "image", "image": 0}, *as_parts(SAMPLE)]
        return "".join(self._sample([{"role": "user", "content": parts}]).split(SAMPLE)[1:2])

    def _fit_images(self, conversation: list[Json], kwargs: Json, count: int) -> list[Json]:
        """Many templates write images only for a user. We write a tool's in the same way."""
        if not self._image_text.strip():
            raise ValueError("this model's chat template writes nothing for an image")
        if images_in(conversation) != list(range(count)):
            raise ValueError("results with images must come in the order of their calls")
        if self._sample(conversation, **kwargs).count(self._image_text.strip()) == count:
            return conversation
        for message in conversation:
            if message["role"] != "user":
                texts = (part.get("text", self._image_text) for part in as_parts(message["content"]))
                message["content"] = "".join(texts)
        return conversation

    def _fit_roles(self, conversation: list[Json]) -> list[Json]:
        """Joins the messages that this template cannot take apart.

        Leading system messages become one, and a later one stays in its place as a part of the user's turn.
        Agents also often send several messages of the user in a row.
        """
        fitted = [conversation[0]]
        for before, message in pairwise(conversation):
            is_moved = "system" in (before["role"], message["role"]) and not self._writes_later_systems
            is_later = is_moved and message["role"] == "system" and fitted[-1]["role"] != "system"
            role = "user" if is_later else message["role"]
            if role == fitted[-1]["role"] and (is_moved or (role == "user" and self._needs_alternation)):
                fitted[-1] = {**fitted[-1], "content": joined(fitted[-1]["content"], message["content"])}
            else:
                fitted.append({**message, "role": role})
        return fitted

    def _fit_calls(self, conversation: list[Json], dialect: Dialect) -> list[Json]:
        """Changes the messages in place, so that the template writes every earlier call."""
        for message in conversation:
            calls = message.get("tool_calls", [])
            if dialect.has_short_ids:
                for call in calls:
                    call["id"] = short_id(call.get("id"))
                if message["role"] == "tool":
                    message["tool_call_id"] = short_id(message.get("tool_call_id"))
            if calls and self._sample_call and SAMPLE not in self._sample_call:
                blocks = [dialect.write(**call["function"]) for call in message.pop("tool_calls")]
                message["content"] = "\n".join(filter(None, [message["content"], *blocks]))
            elif calls and self.markers.header and message["content"] and "thinking" in message:
                # Harmony's template writes either of the two as reasoning, and refuses both.
                message["thinking"], message["content"] = joined(message["thinking"], message["content"]), ""
        return conversation if dialect.allows_many else _with_one_call_each(conversation)

    def _sample(self, conversation: list[Json], **kwargs: Any) -> str:
        """Empty if the template refuses it."""
        try:
            return self._apply(conversation, **kwargs)
        except Exception:
            return ""

    def _apply(self, conversation: list[Json], **kwargs: Any) -> str:
        kwargs = {"add_generation_prompt": True, **kwargs, "chat_template": self._source, "tokenize": False}
        return self._tokenizer.apply_chat_template(conversation, **kwargs)


def is_tag(token: str) -> bool:
    return token.startswith("<") and token.endswith(">")


def _with_one_call_each(conversation: list[Json]) -> list[Json]:
    """A message with several calls becomes one message for each, followed by that call's result."""
    fitted, unread = [], conversation[::-1]
    while unread:
        if len(calls := (message := unread.pop()).get("tool_calls", ())) < 2:
            fitted.append(message)
            continue
        results = []
        while unread and unread[-1]["role"] == "tool":
            results.append(unread.pop())
        for call in calls:
            fitted.append({**message, "tool_calls": [call]})
            message = {"role": "assistant", "content": ""}
            own = [i for i, each in enumerate(results) if each.get("tool_call_id") == call.get("id")]
            fitted += [results.pop(i) for i in own[:1]]
        fitted += results
    return fitted
