"""Draws a trace: a lane for each request, above the use of the KV cache and of each step's token budget."""

import html
import json
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from string import Template
from typing import Any

from nanovllm.engine.recorder import StepRecord
from nanovllm.step import Limits

# From Okabe and Ito's palette, whose colours most colour-blind readers can tell apart.
COLOURS = {
    "waiting": "#d9d9d9", "cached": "#009e73", "prefill": "#0072b2", "decode": "#56b4e9", "drafts": "#cc79a7",
    "preempted": "#d55e00",
}  # fmt: skip
LEFT, WIDTH = 24, 75  # the plot's place, in percent of the page's width
CHARTS_HEIGHT = 170


@dataclass(slots=True)
class Period:
    kind: str  # a key of COLOURS
    start: float
    end: float


@dataclass
class Lane:
    number: int
    label: str
    prompt_length: int
    periods: list[Period]
    cached: list[tuple[float, int]]  # for each admission, its time and the tokens that it reused

    def enter(self, kind: str, start: float, end: float) -> None:
        last = self.periods[-1]
        if last.kind == kind and start - last.end <= end - start:  # it has not missed a step
            last.end = end
        else:
            last.end = max(min(last.end, start), last.start)
            self.periods.append(Period(kind, start, end))


class Drawing:
    """The parts of a picture, as SVG. Times become percentages, so the picture takes any width."""

    def __init__(self, lanes: Sequence[Lane], steps: Sequence[StepRecord], limits: Limits) -> None:
        self._lanes, self._steps, self._limits = lanes, steps, limits
        self.began, self.ended = (steps[0].start, steps[-1].end) if steps else (0.0, 1.0)
        self.lane_height = min(max(480 // max(len(lanes), 1), 3), 24)

    def legend(self) -> str:
        return "".join(
            f'<rect x="{LEFT + 11 * i}%" y="6" width="12" height="12" fill="{colour}"/>'
            f'<text x="{LEFT + 11 * i}%" dx="16" y="16">{kind}</text>'
            for i, (kind, colour) in enumerate(COLOURS.items())
        )

    def lanes(self) -> str:
        parts, height = [], self.lane_height
        for i, lane in enumerate(self._lanes):
            top = i * height
            if height >= 14:  # an inner <svg> cuts off what is too long for it
                label = f'<text x="4" y="{height * 0.65}">{lane.number}: {html.escape(lane.label)}</text>'
                parts.append(f'<svg y="{top}" width="{LEFT - 1}%" height="{height}">{label}</svg>')
            elif i % (60 // height) == 0:
                parts.append(_caption(top + 10, f"request {lane.number}"))
            for period in lane.periods:
                width = f"{self._x(period.end) - self._x(period.start):.3f}%"
                parts.append(self._bar(period.kind, period.start, top, width))
            parts += (self._bar("cached", time, top, "5") for time, _ in lane.cached)
        if len(self._steps) <= 100:  # few enough to tell apart
            line = f'y2="{len(self._lanes) * height}" stroke="#fff" stroke-opacity=".6"'
            edges = (f"{self._x(step.end):.3f}%" for step in self._steps)
            parts += (f'<line x1="{x}" x2="{x}" {line}/>' for x in edges)
        return "".join(parts)

    def charts(self) -> str:
        blocks, budget = self._limits.num_blocks, self._limits.max_num_batched_tokens
        in_use = [1 - step.free_blocks / blocks for step in self._steps]
        tokens = [sum(step.counts) / budget for step in self._steps]
        svg = self._chart(10, f"blocks in use, of {blocks:,}", in_use)
        svg += self._chart(80, f"tokens in the step, of {budget:,}", tokens)
        for share, anchor in (0, "start"), (0.25, "middle"), (0.5, "middle"), (0.75, "middle"), (1, "end"):
            seconds = self.began + share * (self.ended - self.began)
            svg += f'<text x="{LEFT + share * WIDTH}%" y="158" text-anchor="{anchor}">{seconds:.3f} s</text>'
        return svg

    def _bar(self, kind: str, start: float, top: int, width: str) -> str:
        size = f'width="{width}" height="{self.lane_height - 1 - self.lane_height // 8}"'
        return f'<rect x="{self._x(start):.3f}%" y="{top}" {size} fill="{COLOURS[kind]}"/>'

    def _chart(self, top: int, name: str, shares: list[float]) -> str:
        bars = "".join(
            f"M{self._x(step.start):.3f} 1v{-share:.4f}H{self._x(step.end):.3f}V1z"
            for step, share in zip(self._steps, shares)
        )
        return _caption(top + 34, name) + (
            f'<svg x="{LEFT}%" y="{top}" width="{WIDTH}%" height="60" viewBox="{LEFT} 0 {WIDTH} 1" '
            f'preserveAspectRatio="none"><path d="M0 0H100V1H0z" fill="#f3f3f3"/>'
            f'<path d="{bars}" fill="#666"/></svg>'
        )

    def _x(self, seconds: float) -> float:
        return LEFT + WIDTH * (seconds - self.began) / (self.ended - self.began)


def _caption(y: int, text: str) -> str:
    return f'<text x="{LEFT - 1}%" y="{y}" text-anchor="end">{text}</text>'


def as_html(lanes: Sequence[Lane], steps: Sequence[StepRecord], limits: Limits) -> str:
    drawing = Drawing(lanes, steps, limits)
    data = {
        "plot": [LEFT, WIDTH, drawing.began, drawing.ended, drawing.lane_height],
        "steps": [_numbers(step) for step in steps],
        "lanes": [(each.number, each.label, each.prompt_length, each.cached) for each in lanes],
    }
    return Template(files(__package__).joinpath("timeline.html").read_text("utf-8")).substitute(
        legend=drawing.legend(),
        lanes=drawing.lanes(),
        lanes_height=len(lanes) * drawing.lane_height,
        charts=drawing.charts(),
        charts_height=CHARTS_HEIGHT,
        data=json.dumps(data).replace("<", "\\u003c"),  # so that no prompt can end the <script>
    )


def as_chrome_events(lanes: Sequence[Lane], steps: Sequence[StepRecord]) -> dict[str, Any]:
    """The Trace Event Format, in which times are in µs. The steps are a thread, and so is each request."""
    events: list[dict[str, Any]] = []

    def add(phase: str, name: str, thread: int, start: float, args: dict[str, Any], **fields: Any) -> None:
        where = {"pid": 1, "tid": thread, "ts": round(start * 1e6)}
        events.append({"ph": phase, "name": name, **where, "args": args, **fields})

    def span(name: str, thread: int, period: Period | StepRecord, args: dict[str, Any]) -> None:
        add("X", name, thread, period.start, args, dur=round(period.end * 1e6) - round(period.start * 1e6))

    add("M", "thread_name", 1, 0, {"name": "steps"})  # not 0, which Perfetto merges with the main thread
    for step in steps:
        span("step", 1, step, _numbers(step))
        add("C", "blocks", 1, step.start, {"free": step.free_blocks})
        add("C", "tokens", 1, step.start, {"computed": sum(step.counts)})
    for thread, lane in enumerate(lanes, 2):
        add("M", "thread_name", thread, 0, {"name": f"request {lane.number}: {lane.label}"})
        for period in lane.periods:
            span(period.kind, thread, period, {})
        for time, count in lane.cached:
            add("i", "cached", thread, time, {"tokens": count}, s="t")
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _numbers(step: StepRecord) -> dict[str, float]:
    return {
        "start": round(step.start, 6),
        "end": round(step.end, 6),
        "requests": len(set(step.requests)),
        "tokens": sum(step.counts),
        "free blocks": step.free_blocks,
        "admitted": len(step.admitted),
        "preempted": len(step.preempted),
        "finished": len(step.finished),
    }
