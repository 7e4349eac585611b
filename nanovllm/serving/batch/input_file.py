"""Reads a batch's input file: one request on each line, in UTF-8, UTF-16 or UTF-32."""

import codecs
import io
import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128_hexdigest

from nanovllm.options import checks
from nanovllm.serving.apis.bodies import (
    CHAT,
    COMPLETIONS,
    EMBEDDINGS,
    MAX_IMAGE_BODY_BYTES,
    Json,
    parse_object,
)
from nanovllm.serving.batch.fingerprints import request_fingerprints

MAX_ID_LENGTH = 1024
_ONE_A_LINE = "; a batch file has one whole object on each line, ended by LF or CRLF"
_UNDECODABLE = "\udcff"  # marks invalid bytes: valid text never decodes to a lone surrogate
codecs.register_error("nanovllm.mark", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))


class Task(NamedTuple):
    """A line of the input."""

    line: int
    record_id: str  # it must stay the same in later releases: records without a custom_id resume by it
    custom_id: str | int | None  # None if the line has no usable id: it is invalid, or a duplicate
    size: int
    url: str
    body: Json
    error: str | None = None
    is_numbered: bool = False  # the line has no custom_id of its own, so it got one from its number
    fingerprints: Mapping[str, str] = {}  # of its request. The job adds its own if the line is to run


def read_lines(path: Path, newline: str | None = "\n") -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number. One that is too long is cut just past the limit.

    `newline` is as for open().
    """
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.peek(4))  # as json.loads reads bytes
        with io.TextIOWrapper(file, encoding, errors="nanovllm.mark", newline=newline) as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_IMAGE_BODY_BYTES + 2), ""), 1):
                rest = line
                while rest and not rest.endswith("\n"):
                    rest = text.readline(MAX_IMAGE_BODY_BYTES)
                # Concatenated files may have a byte order mark (BOM) at the start of each part.
                if line := line if len(line) > MAX_IMAGE_BODY_BYTES else line.lstrip("\ufeff").strip():
                    yield number, line


def check_line(line: str) -> str:
    if len(line) > MAX_IMAGE_BODY_BYTES:
        raise ValueError(f"it is longer than {MAX_IMAGE_BODY_BYTES:,} characters")
    if _UNDECODABLE in line or "\0" in line:
        raise ValueError("it is not valid text: save the file as UTF-8")
    return line


def request_of(entry: Json) -> tuple[str, Json]:
    """The URL and the body of an OpenAI batch line, or of a bare body."""
    body = entry.get("body", {k: v for k, v in entry.items() if k not in ("custom_id", "method", "url")})
    if not isinstance(body, dict):
        raise checks.refuse("body", "an object", body)
    checks.choice("method", str(entry.get("method") or "POST").upper(), ("POST",))
    if not entry.get("url") and body.get("messages") is None and body.get("prompt") is None:
        raise ValueError("it has neither 'messages' nor 'prompt'")
    url = entry.get("url") or (COMPLETIONS if body.get("messages") is None else CHAT)
    return checks.choice("url", url, (CHAT, COMPLETIONS, EMBEDDINGS)), body


def read_tasks(path: Path, keeps_number: Callable[[str], bool] = lambda name: False) -> Iterator[Task]:
    """A task's record_id does not depend on its line number, unless the line has no custom_id.

    Such a line is named like "7", or "line-7" if another line has the custom_id "7". `keeps_number` says
    that it is too late for that, because the output has the line's record under its number.
    """
    seen: Counter[str] = Counter()
    given_ids = cache(partial(_given_ids, path))  # read only if some line needs it
    for number, line in read_lines(path):
        custom_id, error, is_numbered = None, None, False
        url, body = "", Json()
        try:
            body = entry = parse_object(check_line(line))
            if is_numbered := (custom_id := _custom_id(entry)) is None:
                custom_id = str(number)
                while _digest(f"id {custom_id}") in seen or (
                    custom_id in given_ids() and not keeps_number(custom_id)
                ):
                    custom_id = f"line-{custom_id}"
            url, body = request_of(entry)
        except ValueError as cause:
            error = str(cause) + (_ONE_A_LINE if "JSON" in str(cause) else "")
        digest = _digest(f"text {line}" if custom_id is None else f"id {custom_id}")
        seen[digest] += 1
        record_id = f"batch_req_{digest}" + (f"_{seen[digest]}" if seen[digest] > 1 else "")
        if seen[digest] > 1 and custom_id is not None:
            note = " (a line that has none goes by its number)" if str(custom_id).isdigit() else ""
            custom_id, error = None, f"an earlier line has the same custom_id, {custom_id!r}{note}"
        fingerprints = request_fingerprints(url, body)
        yield Task(number, record_id, custom_id, len(line), url, body, error, is_numbered, fingerprints)


def _digest(name: str) -> str:
    return xxh3_128_hexdigest(name.encode(errors="surrogatepass"))


def _given_ids(path: Path) -> set[str]:
    """The custom_ids that lines have of their own. A pipe cannot be read ahead, so it gives none."""
    ids = set()
    for _, line in read_lines(path) if path.is_file() else ():
        with suppress(ValueError):
            if "custom_id" in line and (given := _custom_id(parse_object(check_line(line)))) is not None:
                ids.add(str(given))
    return ids


def _custom_id(entry: Json) -> str | int | None:
    value = entry.get("custom_id")
    if value is not None and (type(value) not in (str, int) or len(str(value)) > MAX_ID_LENGTH):
        raise checks.refuse("custom_id", f"an integer, or text of up to {MAX_ID_LENGTH} characters", value)
    return value
