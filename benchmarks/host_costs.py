"""What planning and scheduling cost the host, in CPU seconds of this process. It needs no model.

python -m benchmarks.host_costs
python -m benchmarks.host_costs scaling --runs 9
"""

import argparse
import gc
import time
import tracemalloc
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from statistics import median
from typing import Any

from benchmarks.tables import Column, Row, table
from benchmarks.workloads import WORKLOADS, draw, make_workload
from nanovllm import SamplingParams, plan_contexts
from nanovllm.engine.request import Request, WaitingQueue
from nanovllm.engine.scheduler import Scheduler
from nanovllm.engine.waiting import PrefixOrder
from nanovllm.options import checks
from nanovllm.step import Limits

LIMITS = Limits(256, 8192, 8192, 16, 16_384)
FULL_POOL = LIMITS._replace(num_blocks=2048)  # or only the larger of two batches would pay for evictions
COLUMNS = [
    Column("case", "case"),
    Column("requests", "requests", ","),
    Column("before", "reuse as retrieved", ".1%"),
    Column("after", "reuse as planned", ".1%"),
    Column("arrival_s", "arrival order ms", ",.0f", 1e3),
    Column("seconds", "CPU ms", ",.0f", 1e3),
    Column("bytes", "MiB", ".1f", 2**-20),
    Column("time_ratio", "time x", ".1f"),
    Column("memory_ratio", "memory x", ".1f"),
]


def reuse(orders: list[list[int]], lengths: Sequence[int]) -> float:
    """The share of the documents' tokens that an unbounded prefix cache serves."""
    trie: dict[int, Any] = {}
    served = 0
    for order in orders:
        node = trie
        for document in order:
            served += lengths[document] * (document in node)
            node = node.setdefault(document, {})
    return served / sum(lengths[document] for order in orders for document in order)


def cpu_seconds(work: Callable[[], object]) -> float:
    gc.collect()
    start = time.process_time()
    work()
    return time.process_time() - start


def planner(runs: int) -> list[Row]:
    seed, generator, (_, topics, per_topic, picks, *_), _ = WORKLOADS["rag"]
    full = make_workload("rag").retrieval
    assert full is not None
    lengths = [*map(len, full.documents), 500]  # the last is for the document that every request gets
    rows = []
    for count in 256, 2000, 20_000:
        # Only `retrieved` is needed, so spare the workload its long prompts.
        parts = generator(Random(seed), count, topics, per_topic, picks, (1, 1), 1).retrieval
        assert parts is not None
        plain = full.retrieved if count == len(full.retrieved) else parts.retrieved
        with_one = [[*ids, len(full.documents)] for ids in plain]
        for case, retrieved in ("rag", plain), ("rag, one more document in every request", with_one):
            plan = partial(plan_contexts, retrieved, lengths)
            row = {"before": reuse(retrieved, lengths), "after": reuse(plan().documents, lengths)}
            seconds = median(cpu_seconds(plan) for _ in range(runs))
            rows.append({"case": case, "requests": count, "seconds": seconds, **row})
    return rows


def scheduling(
    prompts: list[list[int]], max_tokens: list[int], limits: Limits, cache_aware: bool = True
) -> Callable[[], None]:
    """The scheduler's part in running these prompts, from queueing them all to the last one's end."""
    params, scheduler = (
        SamplingParams(),
        Scheduler(limits, True, PrefixOrder if cache_aware else WaitingQueue),
    )
    requests = [Request(array("i", ids), params, len(ids) + n) for ids, n in zip(prompts, max_tokens)]

    def work() -> None:
        scheduler.add(requests)
        while step := scheduler.plan():
            for request in step.sampled:
                if request.record(0, 0.0):
                    scheduler.remove(request)
            scheduler.make_room()

    return work


def peak_bytes(work: Callable[[], None]) -> int:
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def scaling(runs: int, counts: tuple[int, int] = (10_000, 100_000)) -> list[Row]:
    rng, rows = Random(0), []
    for case, sharing in ("unrelated prompts", 1), ("ten prompts on each prefix", 10):
        batches = []
        for count in counts:
            prompts = [head for _ in range(count // sharing) for head in [draw(rng, 48)] * sharing]
            batches.append(
                ([head + draw(rng, 24) for head in rng.sample(prompts, count)], [1] * count, FULL_POOL)
            )
        # The sizes take turns, so that a busy spell of the machine hits both.
        times = [[cpu_seconds(scheduling(*batch)) for batch in batches] for _ in range(runs)]
        small, large = (
            {
                "case": case,
                "requests": count,
                "seconds": median(each),
                "bytes": peak_bytes(scheduling(*batch)),
            }
            for count, batch, each in zip(counts, batches, zip(*times))
        )
        rows += [small, large | _ratios(small, large)]
    return rows


def _ratios(small: Row, large: Row) -> Row:
    return {
        "time_ratio": large["seconds"] / small["seconds"],
        "memory_ratio": large["bytes"] / small["bytes"],
    }


def ordering(runs: int) -> list[Row]:
    rows = []
    for name in "offline", "short":
        work = make_workload(name)
        prepare = partial(scheduling, work.prompts, work.max_tokens, LIMITS)
        times = [[cpu_seconds(prepare(cache_aware)) for cache_aware in (False, True)] for _ in range(runs)]
        arrival, aware = map(median, zip(*times))
        rows.append({"case": name, "requests": len(work.prompts), "arrival_s": arrival, "seconds": aware})
    return rows


PARTS: dict[str, Callable[[int], list[Row]]] = {"planner": planner, "scaling": scaling, "ordering": ordering}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; default: all")
    parser.add_argument("--runs", type=int, default=5, metavar="N", help="a time is their median; default: 5")
    args = parser.parse_args(argv)
    try:
        runs = checks.integer("--runs", args.runs, 1)
        names = [checks.choice("a part", name, PARTS) for name in args.parts or PARTS]
    except ValueError as error:
        parser.error(str(error))
    for name in names:
        print(f"{name}\n\n{table(PARTS[name](runs), COLUMNS)}\n", flush=True)


if __name__ == "__main__":
    main()
