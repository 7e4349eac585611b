"""A chat in the terminal."""

import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import chain
from typing import TextIO

from nanovllm.client.client import Client
from nanovllm.options.engine_config import EngineConfig
from nanovllm.serving.apis.api import Api
from nanovllm.serving.apis.bodies import CHAT, Defaults, Json
from nanovllm.serving.apis.completion import Completion

# A model's text must not send control codes to the terminal.
_CONTROLS = dict.fromkeys({*range(32), *range(127, 160)} - {ord("\t"), ord("\n")})


def chat(config: EngineConfig, defaults: Defaults) -> int:
    """Returns the exit code: 1 if a piped line got no answer."""
    history, all_answered = list[Json](), True
    with closing(Client(config)) as client:
        api = Api(client, str(config.model))
        for line in _lines():
            if line in ("/exit", "/quit"):
                break
            if line == "/clear":
                history = []
            elif line:
                messages = [*history, {"role": "user", "content": line}]
                try:
                    answer = _answer(client, api.prepare(CHAT, defaults.fill({"messages": messages})))
                    history = [*messages, answer]
                except ValueError as error:
                    advice = " (/clear forgets the conversation)" if history else ""
                    print(f"error: {error}{advice}", file=sys.stderr)
                    all_answered = False
    return int(not (all_answered or sys.stdin.isatty()))


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (line.decode("utf-8-sig", "replace").strip() for line in sys.stdin.buffer)
        return
    with suppress(ImportError):
        import readline  # noqa: F401 (it gives input() line editing)
    print("Ctrl-C stops an answer, /clear forgets the conversation, /exit or Ctrl-D leaves.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            yield input("> ").strip()


def _answer(client: Client, completion: Completion) -> Json:
    """Print the reply as it comes, and return its message. Reasoning goes to stderr."""
    content, reasoning, start = "", "", time.perf_counter()
    try:
        with client.submit(completion.specs, stream=True) as call:
            for update in chain.from_iterable(call):
                completion.receive(update)
                if new := update.parsed:
                    reasoning += _show(new.reasoning, sys.stderr)
                    if reasoning and new.content and not content:
                        _show("\n\n", sys.stderr)
                    content += _show(new.content, sys.stdout)
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
    finally:
        print(flush=True)
    if completion.error:
        raise ValueError(completion.error)
    usage = completion.usage()
    count, cached = usage["completion_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
    rate = count / (time.perf_counter() - start)
    prompt = f"{usage['prompt_tokens']} prompt tokens, {cached} cached"
    print(f"[{prompt}; {count} generated, {rate:.1f} a second]", file=sys.stderr)
    return {"role": "assistant", "content": content, "reasoning": reasoning}


def _show(text: str, file: TextIO) -> str:
    print(text.translate(_CONTROLS) if file.isatty() else text, end="", file=file, flush=True)
    return text
