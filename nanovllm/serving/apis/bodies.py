"""What the bodies of all requests have in common: the limits of their JSON, and how fields are checked."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, Field, model_validator

from nanovllm.options import checks

Json = dict[str, Any]
B = TypeVar("B", bound="Body")
T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]  # or a million wrong entries would make a million errors

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES, EMBEDDINGS = "/v1/responses", "/v1/messages", "/v1/embeddings"
MAX_BODY_BYTES = 8 << 20
MAX_IMAGE_BODY_BYTES = 64 << 20  # if the model takes images, and for any line of a batch file
MAX_DEPTH = 64
MAX_CONTAINERS = 1 << 17  # arrays and objects. Each takes 3 bytes as JSON, and up to 200 once parsed


class Body(BaseModel, strict=True, extra="allow"):
    """A request's body, or an object in one. A field that it does not declare or list here is refused."""

    passed_on: ClassVar[Collection[str]] = ()  # the option class that they are given to checks these
    ignored: ClassVar[Collection[str]] = ("model",)  # these cannot change the reply
    neutral: ClassVar[Mapping[str, list[Any]]] = {}  # not supported, but these values ask for nothing

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = plain_fields(given)
        if cls.model_config["extra"] == "ignore":
            return given
        for name in sorted(given.keys() - cls.model_fields.keys() - {*cls.passed_on}):
            value = given.pop(name)
            if name not in cls.ignored and value not in cls.neutral.get(name, ()):
                hint = ": use structured_outputs" if name.startswith("guided_") else ""
                raise ValueError(f"the field {name[:80]!r} is not supported at this URL{hint}")
        return given

    @classmethod
    def read(cls: type[B], given: Json) -> B:
        """Raises a ValueError that names the first wrong field."""
        return checks.parse("", given, cls)

    def given(self, names: Collection[str]) -> Json:
        """Those of these fields that the body has, so that the others keep their defaults."""
        return {name: value for name, value in self if name in names and name in self.model_fields_set}


class Entry(Body, extra="ignore"):
    """An object to which clients add ids, statuses and hints. The model never sees those."""


@dataclass(frozen=True)
class Defaults:
    """From the command line, for bodies that leave these out."""

    sampling: Json
    system: str | None = None

    def fill(self, body: Json) -> Json:
        body = plain_fields(body)
        own = {"max_tokens"} if "max_completion_tokens" in body else ()  # OpenAI refuses the two together
        body = {name: value for name, value in self.sampling.items() if name not in own} | body
        messages = body.get("messages")
        if self.system is not None and messages and isinstance(messages, list):
            roles = [message.get("role") for message in messages if isinstance(message, dict)]
            if "system" not in roles and "developer" not in roles:
                body["messages"] = [{"role": "system", "content": self.system}, *messages]
        return body


def plain_fields(body: Json) -> Json:
    """Without nulls, and with 8 for 8.0: a data frame writes both in any column that has a gap."""
    return {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in body.items()
        if value is not None
    }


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
