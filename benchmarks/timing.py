"""One method for every figure: warm up, empty the prefix cache before each run, and take the median."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from statistics import median
from typing import Any

import numpy as np

from benchmarks.workloads import Workload, make_workload
from nanovllm import SamplingParams, plan_contexts

LONG_RUN_SECONDS = 3  # such a run is steady enough to be timed twice, not three times
LEAST_NOISE = 0.03  # two engines with the same options can differ by this much, however steady each is
FIRST_TOKEN_RUNS = 7  # they are short, so they are noisy


@dataclass(frozen=True)
class Run:
    """Times are seconds. The lists have an entry a request and round, or none if the engine does not tell."""

    seconds: float
    cached_tokens: int
    first_token: list[float]
    last_token: list[float]


# How a workload is given to an engine: (llm, workload, params) to a result in the workload's order.
Submit = Callable[[Any, Workload, list[Any]], Any]
# (retrieved, lengths) to each request's documents, and the order in which to run the requests.
Planner = Callable[[list[list[int]], list[int]], tuple[list[list[int]], list[int]]]


def as_given(llm: Any, workload: Workload, params: list[Any]) -> Any:
    return llm.generate(workload.prompts, params, use_tqdm=False)


def our_plan(retrieved: list[list[int]], lengths: list[int]) -> tuple[list[list[int]], list[int]]:
    plan = plan_contexts(retrieved, lengths)
    return plan.documents, plan.order


def as_planned(llm: Any, workload: Workload, params: list[Any], planner: Planner = our_plan) -> Any:
    """Plan a retrieval workload and build its prompts again. Every time in the result includes that."""
    parts, start = workload.retrieval, time.perf_counter()
    assert parts is not None
    documents, order = planner(parts.retrieved, [len(document) for document in parts.documents])
    prompts = parts.prompts(documents)
    planning = time.perf_counter() - start
    result = llm.generate([prompts[i] for i in order], [params[i] for i in order], use_tqdm=False)
    return restored(result, order, planning)


def restored(result: Any, order: Sequence[int], planning: float) -> Any:
    """The result of requests that were given in `order`, as if they had waited for their plan."""
    places = sorted(range(len(order)), key=order.__getitem__)
    times = "per_request_ttft", "per_request_completion_time"
    return {
        "outputs": [result["outputs"][place] for place in places],
        **{name: [(result[name][place] or 0) + planning for place in places] for name in times},
    }


def exact_params(llm: Any, max_tokens: int, **options: Any) -> Any:
    """For a reply of exactly that length, in the class that this engine or peer takes."""
    return getattr(llm, "sampling_params", SamplingParams)(max_tokens=max_tokens, ignore_eos=True, **options)


def check_lengths(outputs: Sequence[Any], max_tokens: Sequence[int]) -> None:
    """A reply that was cut short would make the engine look faster."""
    for index, (output, count) in enumerate(zip(outputs, max_tokens, strict=True)):
        if (length := len(output["token_ids"])) != count:
            cause = output.get("error", "raise max_model_len")
            raise ValueError(f"request {index} gave {length} tokens, not {count}: {cause}")


def run_once(llm: Any, workload: Workload, submit: Submit = as_given) -> Run:
    """`llm` is an LLM or a peer. The clock is ours, so checking prompts and building outputs count too."""
    params = [
        exact_params(llm, count, temperature=workload.temperature, logprobs=workload.logprobs)
        for count in workload.max_tokens
    ]
    llm.reset_prefix_cache()
    start = time.perf_counter()
    results = [submit(llm, workload, params)]
    for turns in workload.later:
        parts = zip(workload.prompts, results[-1]["outputs"], turns)
        prompts = [[*prompt, *output["token_ids"], *turn] for prompt, output, turn in parts]
        results.append(submit(llm, workload := replace(workload, prompts=prompts), params))
    seconds = time.perf_counter() - start
    for result in results:
        check_lengths(result["outputs"], workload.max_tokens)

    def joined(key: str) -> list[Any]:
        return [each for result in results for each in result.get(key, ())]

    cached = sum(output["num_cached_tokens"] for output in joined("outputs"))
    return Run(seconds, cached, joined("per_request_ttft"), joined("per_request_completion_time"))


def warm_up(llm: Any, size: str = "full") -> None:
    """Take a new engine through prefill and decode, on other tokens than those that are timed."""
    run_once(llm, make_workload("single", size, seed=1).with_max_tokens(1))
    run_once(llm, make_workload("offline" if size == "full" else "batch16", size, seed=1).with_max_tokens(8))


def measure(
    llm: Any, workload: Workload, runs: int | None = None, submit: Submit = as_given
) -> dict[str, Any]:
    """Time a warm engine, by default three times, or twice if a run is long. Returns a row of a report."""
    timed = [run_once(llm, workload, submit)]
    runs = runs or (3 if timed[0].seconds < LONG_RUN_SECONDS else 2)
    timed += [run_once(llm, workload, submit) for _ in range(runs - 1)]
    row = summarize(workload, timed)
    if len(workload.prompts) == 1 and workload.max_tokens[0] > 1 and not workload.later:
        # Timed from outside, as a run of one token, so that it means the same for any engine.
        first_only = workload.with_max_tokens(1)
        first = median(run_once(llm, first_only).seconds for _ in range(FIRST_TOKEN_RUNS if runs > 1 else 1))
        row["first_token_s"] = first
        decoding = row["seconds"] - first  # noise can swallow a very short one
        row["decode_tok_s"] = (workload.max_tokens[0] - 1) / decoding if decoding > 0 else None
    return row


def summarize(workload: Workload, runs: list[Run]) -> dict[str, Any]:
    """Each figure is the median of what the runs gave for it."""
    seconds = median(run.seconds for run in runs)
    tokens_in, tokens_out = workload.num_tokens
    latencies = [_latencies(workload, run) for run in runs]
    return {
        "requests": len(workload.prompts),
        "input_tokens": tokens_in,
        "output_tokens": tokens_out,
        "seconds": seconds,
        "run_seconds": [run.seconds for run in runs],
        "input_tok_s": tokens_in / seconds,
        "output_tok_s": tokens_out / seconds,
        "hit_rate": median(run.cached_tokens for run in runs) / tokens_in,
        **{name: median(each[name] for each in latencies) for name in latencies[0]},
        **{f"run_{name}": [each[name] for each in latencies] for name in latencies[0] if "p50" in name},
    }


def is_noise(baseline: Sequence[float], runs: Sequence[float]) -> bool:
    """Whether the two medians differ by no more than the runs of each do. One run cannot tell."""
    spread = sum((max(each) - min(each)) / median(each) for each in (baseline, runs))
    low, high = sorted([median(baseline), median(runs)])
    return min(len(baseline), len(runs)) < 2 or high / low - 1 <= max(spread, LEAST_NOISE)


def gains(baseline: dict[str, Any], row: dict[str, Any], **times: str) -> dict[str, Any]:
    """For each keyword, the baseline's time under that key over the row's. Tables hide those in noise."""
    times = {name: key for name, key in times.items() if row.get(key)}
    noisy = [name for name, key in times.items() if is_noise(baseline[f"run_{key}"], row[f"run_{key}"])]
    ratios = {name: baseline[key] / row[key] for name, key in times.items()}
    return ratios | {"within_noise": [] if row is baseline else noisy}


def _latencies(workload: Workload, run: Run) -> dict[str, float]:
    if not run.first_token:
        return {}
    names = "ttft_first_s", "ttft_p50_s", "ttft_p90_s", "ttft_p99_s"
    figures = dict(zip(names, np.percentile(run.first_token, [0, 50, 90, 99]).tolist()))
    decoding = [
        (last - first, count - 1)
        for first, last, count in zip(run.first_token, run.last_token, cycle(workload.max_tokens))
        if count > 1
    ]
    if decoding:  # of the median request, from its first token to its last
        figures["decode_p50_s"] = median(span for span, _ in decoding)
        figures["tpot_p50_s"] = median(span / steps for span, steps in decoding)
    return figures
