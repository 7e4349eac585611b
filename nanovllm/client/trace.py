"""What `LLM.trace()` gives: the recorded steps as plain data, as a table, and as files."""

import json
import os
from pathlib import Path
from typing import Any

from nanovllm.client.timeline import Lane, Period, as_chrome_events, as_html
from nanovllm.engine.recorder import Recorder, RequestRecord, StepRecord
from nanovllm.step import Limits
from nanovllm.text.tokenizer import Tokenizer


class Trace:
    def __init__(self, recorder: Recorder, limits: Limits, tokenizer: Tokenizer) -> None:
        self._recorder, self.limits, self._tokenizer = recorder, limits, tokenizer

    @property
    def records(self) -> list[StepRecord]:
        return list(self._recorder.steps.copy())  # a copy, since the engine's thread may be adding one

    @property
    def steps(self) -> list[dict[str, Any]]:
        """docs/trace.md describes their keys."""
        return [
            {
                "start": step.start,
                "end": step.end,
                "chunks": _chunks(step),
                "admitted": list(step.admitted),
                "preempted": list(step.preempted),
                "finished": list(step.finished),
                "free_blocks": step.free_blocks,
            }
            for step in self.records
        ]

    def __str__(self) -> str:
        lines = [
            f"{'step':>5} {'start ms':>9} {'ms':>7} {'tokens':>6} {'free':>6}  request[positions], events"
        ]
        for number, step in enumerate(self.records):
            chunks = [f"{c['request']}[{c['start']}:{c['start'] + c['count']}]" for c in _chunks(step)]
            events = {"preempted": step.preempted, "admitted": step.admitted, "finished": step.finished}
            notes = [f"{name} {_some(numbers, ',')}" for name, numbers in events.items() if numbers]
            lines.append(
                f"{number:>5} {step.start * 1e3:>9.1f} {(step.end - step.start) * 1e3:>7.1f} "
                f"{sum(step.counts):>6} {step.free_blocks:>6}  {' '.join([_some(chunks, ' '), *notes])}"
            )
        return "\n".join(lines)

    def save(self, path: str | os.PathLike[str]) -> None:
        """For .html, a page that needs no network. For .json, Chrome's trace events, for Perfetto."""
        path, steps = Path(path), self.records
        if path.suffix.lower() == ".html":
            path.write_text(as_html(self.lanes(), steps, self.limits), "utf-8")
        elif path.suffix.lower() == ".json":
            path.write_text(json.dumps(as_chrome_events(self.lanes(), steps)), "utf-8")
        else:
            raise ValueError(f"a trace is saved as .html or as .json, not as {path.name!r}")

    def lanes(self) -> list[Lane]:
        """What each request did when. Consecutive steps of one kind make one period."""
        steps, records = self.records, self._recorder.requests.copy()
        began, ended = (steps[0].start, steps[-1].end) if steps else (0.0, 0.0)
        lanes = {}
        for number, record in records.items():
            if record.arrival <= ended and (record.end is None or record.end >= began):
                waiting = Period("waiting", max(record.arrival, began), ended)
                lanes[number] = Lane(number, self._label(record), record.prompt_length, [waiting], [])
        for step in steps:
            admitted = set(step.admitted)
            for number in lanes.keys() & step.preempted:
                lanes[number].enter("preempted", step.start, ended)
            for chunk in _chunks(step):
                if chunk["request"] in lanes:
                    lane = lanes[chunk["request"]]
                    if chunk["request"] in admitted and chunk["start"]:
                        lane.cached.append((step.start, chunk["start"]))
                    is_prefill = chunk["count"] > 1 or chunk["start"] < lane.prompt_length
                    kind = "drafts" if "drafted" in chunk else "prefill" if is_prefill else "decode"
                    lane.enter(kind, step.start, step.end)
        for number, lane in lanes.items():  # one that was cancelled while it waited
            if lane.periods[-1].kind in ("waiting", "preempted") and (end := records[number].end):
                lane.periods[-1].end = max(end, lane.periods[-1].start)
        return list(lanes.values())

    def _label(self, record: RequestRecord) -> str:
        backend, token_ids = self._tokenizer.backend, record.prompt_end.tolist()
        return " ".join(backend.decode(token_ids).split() if backend else map(str, token_ids))


def _chunks(step: StepRecord) -> list[dict[str, int]]:
    """In a plan each drafted token is a chunk. Here they count in their request's chunk."""
    chunks: list[dict[str, int]] = []
    for request, start, count in zip(step.requests, step.starts, step.counts):
        if chunks and (last := chunks[-1])["request"] == request:
            last.update(count=last["count"] + count, drafted=last.get("drafted", 0) + count)
        else:
            chunks.append({"request": request, "start": start, "count": count})
    return chunks


def _some(items: list[Any], gap: str) -> str:
    return gap.join(map(str, items[:8])) + (f" and {len(items) - 8} more" if len(items) > 8 else "")
