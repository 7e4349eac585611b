"""The user's own files: text and JSONL, however an editor saved them."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from nanovllm.options import checks

MAX_BYTES = 64 << 20
T = TypeVar("T")


@dataclass(frozen=True)
class InputFile:
    path: Path
    sha256: str  # of the bytes as saved
    text: str  # without a BOM, and with \n for every line end

    @classmethod
    def read(cls, path: Path) -> "InputFile":
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"{path} is larger than {MAX_BYTES >> 20} MiB")
        encoding = json.detect_encoding(data)  # by its BOM, or by where its zero bytes fall
        try:
            text = _unify_line_ends(data.decode(encoding))
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(error.encoding, "replace")
            line = _unify_line_ends(before).count("\n") + 1
            raise ValueError(f"{path}, line {line}: this is not UTF-8 or UTF-16; save it as UTF-8") from None
        if "\0" in text:
            raise ValueError(f"{path} is not text: it holds zero bytes")
        if not text.strip():
            raise ValueError(f"{path} is empty")
        return cls(path, hashlib.sha256(data).hexdigest(), text)

    def describe(self) -> dict[str, Any]:
        """For a report, which must not say where this machine keeps the file."""
        return {"name": self.path.name, "sha256": self.sha256}

    def records(self, parse: Callable[[dict[str, Any]], T]) -> dict[int, T]:
        """Read it as JSONL: `parse` of each line's object, by line number, which its ValueErrors gain too."""
        records = {}
        for number, line in enumerate(self.text.split("\n"), 1):  # splitlines() would cut strings at U+2028
            if line := line.lstrip("\ufeff").rstrip():  # files that were joined keep their BOMs
                try:
                    records[number] = parse(_json_object(line))
                except ValueError as error:
                    raise ValueError(f"{self.path}, line {number}: {error}") from None
        return records


def field(record: dict[str, Any], *names: str) -> Any:
    """The value under the first of `names` that the record has."""
    for name in names:
        if record.get(name) is not None:
            return record[name]
    present = [name for name, value in record.items() if value is not None]
    raise ValueError(f"it needs a value for {' or '.join(map(repr, names))}, and has only {present[:10]}")


def text_field(record: dict[str, Any], *names: str) -> str:
    value = field(record, *names)
    if not isinstance(value, str) or not value.strip():
        raise checks.refuse(repr(names[0]), "text that is not empty", value)
    return checks.text(repr(names[0]), value)  # JSON can spell a lone surrogate


def _unify_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _json_object(line: str) -> dict[str, Any]:
    try:
        value = json.loads(line, strict=False)  # a tab that was typed into a string is harmless
    except json.JSONDecodeError as error:
        raise ValueError(f"each line must be one JSON object ({error.msg}: column {error.colno})") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(value, dict):
        raise checks.refuse("each line", "one JSON object", value)
    return value
