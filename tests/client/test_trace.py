"""A trace tells what the engine did."""

import json
import re
from collections import Counter
from html.parser import HTMLParser
from itertools import pairwise

import pytest

from nanovllm.engine import recorder
from tests import scripted
from tests.support import engine, greedy, random_prompts, run


def positions_of(steps, request):
    chunks = [chunk for step in steps for chunk in step["chunks"] if chunk["request"] == request]
    return [p for chunk in chunks for p in range(chunk["start"], chunk["start"] + chunk["count"])]


def events_of(steps, key):
    return Counter(number for step in steps for number in step[key])


def test_the_steps_of_a_batch_worked_out_by_hand(qwen3):
    a, b = random_prompts(40, 40)
    with engine(qwen3.folder, max_num_batched_tokens=64, num_kvcache_blocks=20) as llm:
        run(llm, [[5, 6]], greedy(2))
        with llm.trace() as trace:
            run(llm, [a, b, a[:32] + [7] * 10], greedy(2))
        run(llm, [[5, 6]], greedy(2))
    chunks = [[tuple(chunk.values()) for chunk in step["chunks"]] for step in trace.steps]
    assert chunks == [
        [(0, 0, 40), (2, 32, 10), (1, 0, 14)],
        [(0, 40, 1), (2, 42, 1), (1, 14, 26)],
        [(1, 40, 1)],
    ]
    assert [(step["admitted"], step["finished"]) for step in trace.steps] == [
        ([0, 2, 1], []),
        ([], [0, 2]),
        ([], [1]),
    ]
    assert trace.steps[0]["free_blocks"] == 20 - 7
    times = [step[key] for step in trace.steps for key in ("start", "end")]
    assert times == sorted(times) and json.loads(json.dumps(trace.steps)) == trace.steps
    assert "0[0:40] 2[32:42] 1[0:14] admitted 0,2,1" in str(trace)
    assert [lane.cached[0][1] for lane in trace.lanes() if lane.cached] == [32]


def test_preemptions_and_drafts_agree_with_the_counters(qwen3):
    drafts = {"model": qwen3.folder, "num_speculative_tokens": 3, "adaptive": False}
    with engine(qwen3.folder, num_kvcache_blocks=8, speculative_config=drafts) as llm, llm.trace() as trace:
        run(llm, random_prompts(*[20] * 6), greedy(40))
        stats = llm.stats()
    steps, preempted = trace.steps, events_of(trace.steps, "preempted")
    chunks = [chunk for step in steps for chunk in step["chunks"]]
    assert preempted.total() == stats["preemptions"] > 0
    assert events_of(steps, "admitted") == preempted + events_of(steps, "finished")
    assert sum(chunk["count"] for chunk in chunks) == stats["computed_tokens"]
    assert sum(chunk.get("drafted", 0) for chunk in chunks) == stats["drafted_tokens"] > 0
    assert all(set(positions_of(steps, number)) == set(range(59)) for number in range(6))
    kinds = {period.kind for lane in trace.lanes() for period in lane.periods}
    assert kinds == {"waiting", "prefill", "decode", "drafts", "preempted"}


def test_a_trace_may_begin_while_requests_run_and_keeps_its_latest_steps(qwen3, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_STEPS", 5)
    with engine(qwen3.folder) as llm:
        stream = llm.stream([[3, 4, 5]], greedy(20))
        next(stream)
        with llm.trace() as trace:
            with pytest.raises(RuntimeError, match="being traced already"), llm.trace():
                pass
            list(stream)
    assert positions_of(trace.steps, 0) == list(range(17, 22))


def test_no_step_spans_the_pause_between_two_calls(qwen3):
    with engine(qwen3.folder) as llm:
        (first,) = run(llm, [5], greedy(1))[0]["token_ids"]
        with llm.trace() as trace:
            run(llm, [5], greedy(stop_token_ids=[first]))  # the step after its last is launched too
            run(llm, [6], greedy(1))
    assert [(step["admitted"], step["finished"]) for step in trace.steps] == [([0], [0]), ([1], [1])]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = Counter(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        assert not {"src", "href"} & dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def test_the_files_keep_a_prompt_as_text(tmp_path):
    prompt = "</script><img src=$x>&"
    with engine(scripted.save(tmp_path)) as llm:
        with llm.trace() as empty:
            pass
        with llm.trace() as trace:
            run(llm, [prompt, "ab"], greedy(3))
    empty.save(tmp_path / "empty.html")
    trace.save(tmp_path / "t.html")
    page = Page((tmp_path / "t.html").read_text("utf-8"))
    assert (page.tags["script"], page.tags["img"]) == (1, 0) and f"0: {prompt}" in page.text
    assert json.loads(re.search(r"lanes } = (.*);", page.text)[1])["lanes"][0][1] == prompt

    trace.save(tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_text("utf-8"))["traceEvents"]
    assert all({"ph", "name", "pid", "tid", "ts"} <= event.keys() for event in events)
    assert all(event["tid"] for event in events)  # Perfetto merges thread 0 with the process's main thread
    for thread, names in (1, ["step"] * 3), (2, ["waiting", "prefill", "decode"]):
        spans = [event for event in events if event["ph"] == "X" and event["tid"] == thread]
        assert [span["name"] for span in spans] == names
        assert all(
            0 <= a["dur"] <= b["ts"] - a["ts"] for a, b in pairwise(spans)
        )  # a thread's may not overlap
    with pytest.raises(ValueError, match=r"\.html or as \.json"):
        trace.save(tmp_path / "t.txt")
