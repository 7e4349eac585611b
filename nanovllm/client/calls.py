"""The ways in which LLM waits for its requests. However a call ends, its requests are cancelled."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeVar

from nanovllm.client.client import EngineClient, Handle
from nanovllm.client.collector import no_full_collections
from nanovllm.client.outputs import (
    Delta,
    Output,
    Result,
    Score,
    make_delta,
    make_output,
    make_result,
    make_score,
)
from nanovllm.client.progress import Progress
from nanovllm.client.requests import RequestSpec
from nanovllm.client.updates import Subscription, Update

MIN_WINDOW = 256  # iterate() reads this many requests at a time, or max_num_seqs if that is more
T = TypeVar("T")


def generate(
    client: EngineClient,
    samples: list[list[RequestSpec]],
    use_tqdm: bool,
    start: float | None = None,
    run_order: list[int] | None = None,
) -> Result:
    """`samples[i]` are prompt i's requests. `run_order` orders the queue, but not the outputs."""
    start = start or time.perf_counter()
    return make_result(*run_all(client, samples, use_tqdm, make_output, run_order), start)


@no_full_collections()
def run_all(
    client: EngineClient,
    samples: list[list[RequestSpec]],
    use_tqdm: bool,
    build: Callable[[RequestSpec, Update], T],
    run_order: list[int] | None = None,
) -> tuple[list[Update], list[T]]:
    """Each request's one update, and the output that `build` made of it."""
    specs = [spec for each in samples for spec in each]
    firsts = list(itertools.accumulate(map(len, samples), initial=0))
    order = [i for prompt in run_order or range(len(samples)) for i in range(*firsts[prompt : prompt + 2])]
    inbox: deque[Update] = deque()
    updates: dict[int, Update] = {}
    outputs: dict[int, T] = {}
    progress = Progress(len(specs), client.counters) if use_tqdm else None
    to = Subscription(inbox.append)
    handles = client.submit_all((specs[index], to, index) for index in order)
    try:
        while len(outputs) < len(specs):
            client.run_until(lambda: inbox or (progress and progress.is_due()))
            num_ended = len(inbox)
            for _ in range(num_ended):  # build the outputs now, while the device runs the next step
                index = inbox[0].number
                updates[index] = inbox.popleft()
                outputs[index] = build(specs[index], updates[index])
            if progress:
                progress.update(num_ended)
    finally:
        client.cancel(handles)
        if progress:
            progress.close()
    indices = range(len(specs))
    return [updates[i] for i in indices], [outputs[i] for i in indices]


def score(client: EngineClient, specs: list[RequestSpec]) -> list[Score]:
    inbox: list[Update] = []
    handles = client.submit(specs, Subscription(inbox.append))
    try:
        client.run_until(lambda: len(inbox) == len(specs))
    finally:
        client.cancel(handles)
    return [make_score(update) for update in sorted(inbox, key=lambda update: update.number)]


def stream(client: EngineClient, specs: list[RequestSpec]) -> Iterator[Delta]:
    inbox: deque[Update] = deque()
    num_open, begun = len(specs), set[int]()
    handles = client.submit(specs, Subscription(inbox.append, stream=True))
    try:
        while num_open:
            client.check_open()
            client.run_until(lambda: inbox)
            update = inbox.popleft()
            num_open -= update.finish_reason is not None
            yield make_delta(specs[update.number], update, is_first=update.number not in begun)
            begun.add(update.number)
    finally:
        client.cancel(handles)


def iterate(client: EngineClient, source: Iterator[RequestSpec]) -> Iterator[tuple[int, Output]]:
    """Submit a window of requests whenever no more than one window's worth is unfinished."""
    size = max(MIN_WINDOW, client.limits.max_num_seqs)
    inbox: deque[Update] = deque()
    unfinished: dict[int, tuple[RequestSpec, Handle]] = {}  # by the index of the output
    num_read, exhausted, failure = 0, False, None
    try:
        while unfinished or not exhausted:
            client.check_open()
            if len(unfinished) <= size and not exhausted:
                window: list[RequestSpec] = []
                try:
                    window.extend(itertools.islice(source, size))
                except Exception as error:
                    failure = error
                handles = client.submit(window, Subscription(inbox.append), num_read)
                unfinished.update(enumerate(zip(window, handles), num_read))
                num_read, exhausted = num_read + len(window), len(window) < size
            else:
                client.run_until(lambda: inbox)
                update = inbox.popleft()
                yield update.number, make_output(unfinished.pop(update.number)[0], update)
        if failure:
            raise failure
    finally:
        client.cancel(handle for _, handle in unfinished.values())
        failure = None  # its traceback refers to this frame, and that cycle would keep the model alive
