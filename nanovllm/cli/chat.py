"""A chat in the terminal."""

import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial

from nanovllm.config import EngineConfig
from nanovllm.engine.driver import Driver
from nanovllm.engine.loop import Engine
from nanovllm.serving.openai.bodies import CHAT, Defaults, Json
from nanovllm.serving.openai.completion import Api, Completion

# A model's text must not steer the terminal.
_CONTROLS = dict.fromkeys({*range(32), *range(127, 160)} - {ord("\t"), ord("\n")})


def chat(config: EngineConfig, defaults: Defaults) -> int:
    """Returns the exit code: 1 if a piped line got no answer."""
    engine, all_answered = Engine(config), True
    api, history = Api(engine, str(config.model)), list[Json]()
    with closing(Driver(engine)) as driver:
        for line in _lines():
            if line in ("/exit", "/quit"):
                break
            if line == "/clear":
                history = []
            elif line:
                messages = [*history, {"role": "user", "content": line}]
                try:
                    answer = _answer(engine, driver, api.prepare(CHAT, defaults.fill({"messages": messages})))
                    history = [*messages, {"role": "assistant", "content": answer}]
                except ValueError as error:
                    print(f"error: {error}" + (" (/clear starts afresh)" if history else ""), file=sys.stderr)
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


def _answer(engine: Engine, driver: Driver, call: Completion) -> str:
    text, start, (choice,) = "", time.perf_counter(), call.choices
    driver.post(partial(engine.add, call.requests))
    try:
        while not (choice.is_closed or call.error):
            driver.run_until(choice.has_news)
            if piece := choice.take(streamed=True):
                text += (new := piece["delta"]["content"])
                print(new.translate(_CONTROLS) if sys.stdout.isatty() else new, end="", flush=True)
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
    finally:
        driver.cancel(call.requests)
        print(flush=True)
    if call.error:
        raise ValueError(call.error)
    usage = call.usage()
    count, cached = usage["completion_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
    rate = count / (time.perf_counter() - start)
    summary = (
        f"{usage['prompt_tokens']} prompt tokens, {cached} cached; {count} generated, {rate:.1f} a second"
    )
    print(f"[{summary}]", file=sys.stderr)
    return text
