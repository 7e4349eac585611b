"""Draws the docs' timelines from real traces, on a CPU: `python docs/figures/draw.py [NAME ...]`."""

import random
import sys
from pathlib import Path
from typing import Any

from nanovllm import LLM, SamplingParams
from nanovllm.client.timeline import CHARTS_HEIGHT, Drawing
from nanovllm.client.trace import Trace

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANDOM = random.Random(0)


def tokens(count: int) -> list[int]:
    return RANDOM.choices(range(100, 40_000), k=count)


PREFIXES = {name: tokens(96) for name in "ABC"}
IN_TURN = [(f"prefix {name}", PREFIXES[name] + tokens(8), 3) for name in "ABC" * 3]
SMALL_CACHE = {"num_kvcache_blocks": 12, "max_num_seqs": 1}
# The engine's options, and each request's label, prompt and number of generated tokens.
FIGURES: dict[str, tuple[dict[str, Any], list[tuple[str, list[int], int]]]] = {
    "batching": (
        {"max_num_seqs": 3, "num_kvcache_blocks": 16},
        [(f"{count} tokens out", tokens(16), count) for count in (4, 20, 8, 10, 5, 6)],
    ),
    "chunks": (
        {"num_kvcache_blocks": 32},
        [(f"{length} tokens in", tokens(length), count) for length, count in ((16, 12), (16, 12), (320, 4))],
    ),
    "preemption": (
        {"num_kvcache_blocks": 10},
        [("24 tokens in, 36 out", tokens(24), 36) for _ in range(4)],
    ),
    "arrival-order": ({**SMALL_CACHE, "cache_aware": False}, IN_TURN),
    "cache-aware-order": (SMALL_CACHE, IN_TURN),
}


def record(options: dict[str, Any], requests: list[tuple[str, list[int], int]]) -> Trace:
    with LLM(MODEL, device="cpu", max_num_batched_tokens=64, **options) as llm:
        llm.generate([tokens(64)], SamplingParams(max_tokens=2), use_tqdm=False)  # the first steps are slower
        params = [
            SamplingParams(temperature=0, ignore_eos=True, max_tokens=count) for _, _, count in requests
        ]
        with llm.trace() as trace:
            llm.generate([prompt for _, prompt, _ in requests], params, use_tqdm=False)
    return trace


def as_svg(trace: Trace, labels: list[str]) -> str:
    lanes = trace.lanes()
    for lane, label in zip(lanes, labels):
        lane.label = label
    drawing = Drawing(lanes, trace.records, trace.limits)
    top = 26 + len(lanes) * drawing.lane_height
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="860" height="{top + CHARTS_HEIGHT}" '
        f'viewBox="0 0 860 {top + CHARTS_HEIGHT}" font-family="sans-serif" font-size="12">\n'
        f'<rect width="100%" height="100%" fill="#fff"/>{drawing.legend()}\n'
        f'<svg y="26">{drawing.lanes()}</svg>\n<svg y="{top}">{drawing.charts()}</svg>\n</svg>\n'
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or FIGURES:
        options, requests = FIGURES[name]
        picture = as_svg(record(options, requests), [label for label, _, _ in requests])
        Path(__file__).with_name(f"{name}.svg").write_text(picture, "utf-8")
