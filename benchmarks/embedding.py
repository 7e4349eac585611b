"""What `embed` takes on the prompts of the `classify` workload, beside generating one token for each.

python -m benchmarks.embedding --model Qwen/Qwen3-Embedding-0.6B

Both run the same layers on one engine. `embed` skips the output head, but returns a vector for each prompt.
"""

import time
from statistics import median

from benchmarks.report import Report
from benchmarks.script import Setup, make_parser, run_script
from benchmarks.tables import Column, table
from benchmarks.timing import gains, run_once
from benchmarks.workloads import make_workload
from nanovllm import LLM

COLUMNS = [Column("call", "call"), Column("seconds", "total s", ".3f"), Column("speedup", "speed-up", ".2f")]


def time_embed(llm: LLM, prompts: list[list[int]]) -> float:
    llm.reset_prefix_cache()
    start = time.perf_counter()
    llm.embed(prompts, use_tqdm=False)
    return time.perf_counter() - start


def main(argv: list[str] | None = None) -> None:
    args = make_parser(__doc__).parse_args(argv)
    setup = Setup.from_args(args, compares=True)
    report, workload = Report("embedding", setup, args.json), make_workload("classify", setup.size)
    with setup.engine(setup.options_for()) as llm:
        # The two take turns, so that a busy spell of the machine hits both. The first turn is a warm-up.
        turns = [
            (run_once(llm, workload).seconds, time_embed(llm, workload.prompts))
            for _ in range(1 + (setup.runs or 3))
        ]
    rows = [
        {"call": call, "seconds": median(times), "run_seconds": list(times)}
        for call, times in zip(("generate", "embed"), zip(*turns[1:]))
    ]
    for row in rows:
        report.add(row | gains(rows[0], row, speedup="seconds"))
    print(f"\n{report.title}\n\n{table(report.rows, COLUMNS)}\n\nWrote {report.path}")


if __name__ == "__main__":
    run_script(main)
