"""Throughput and latency on seeded workloads, for this engine or an installed vLLM or SGLang.

python bench.py
python bench.py offline single short --model Qwen/Qwen3-8B --load-format dummy
python bench.py offline --engine vllm
python bench.py --suite

For `rag`, this engine plans the order of the documents, and that is timed too.
"""

import sys

from benchmarks.peers import add_peer_flags, chosen_engine
from benchmarks.report import Report
from benchmarks.script import Setup, make_parser, run_script
from benchmarks.suite import run as suite
from benchmarks.tables import Column, table
from benchmarks.timing import as_given, as_planned, measure
from benchmarks.workloads import WORKLOADS, make_workload
from nanovllm import LLM
from nanovllm.options import checks

COLUMNS = [
    Column("workload", "workload"),
    Column("requests", "requests", ","),
    Column("seconds", "total s", ".3f"),
    Column("input_tok_s", "in tok/s", ",.0f"),
    Column("output_tok_s", "out tok/s", ",.1f"),
    Column("hit_rate", "cached", ".1%"),
    Column("ttft_p50_s", "TTFT p50 ms", ",.1f", 1e3),
    Column("ttft_p90_s", "p90", ",.1f", 1e3),
    Column("ttft_p99_s", "p99", ",.1f", 1e3),
    Column("tpot_p50_s", "ms/token", ".2f", 1e3),
    Column("first_token_s", "first token ms", ".2f", 1e3),
    Column("decode_tok_s", "decode tok/s", ",.1f"),
    Column("peak_gpu_bytes", "peak GiB", ".2f", 2**-30),
]


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    if "--suite" in argv:  # it has flags of its own
        return suite.main([each for each in argv if each != "--suite"])
    parser = make_parser(__doc__)
    parser.add_argument("--suite", action="store_true", help="the whole speed table; see --suite --help")
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; default: offline")
    add_peer_flags(parser)
    args = parser.parse_intermixed_args(argv)
    if args.suite:
        parser.error("write --suite in full")
    engine = chosen_engine(args)
    names = [checks.choice("a workload", name, WORKLOADS) for name in args.workloads or ["offline"]]
    setup = Setup.from_args(args)
    report = Report("bench", setup, args.json, engine=args.engine, peer_options=args.peer_options)

    workloads = {name: make_workload(name, setup.size) for name in names}
    for needs in dict.fromkeys(each.needs for each in workloads.values()):
        options = setup.options_for(*needs)
        with setup.engine(options, engine) as llm:
            for name, workload in workloads.items():
                if workload.needs == needs:
                    planned = workload.retrieval is not None and isinstance(llm, LLM)  # a peer has no planner
                    row = measure(llm, workload, setup.runs, as_planned if planned else as_given)
                    memory = setup.memory(llm) if isinstance(llm, LLM) else {}
                    report.add({"workload": name, "options": options, "planned": planned, **row, **memory})
                    print(f"{name}: {', '.join(f'{each:.3f} s' for each in row['run_seconds'])}", flush=True)
    print(f"\n{args.engine}, {report.title}\n\n{table(report.rows, COLUMNS)}\n\nWrote {report.path}")


if __name__ == "__main__":
    run_script(main)
