"""What prefix caching, cache-aware order and shared-prefix attention each add, where prompts share prefixes.

python bench_cache_aware.py
python bench_cache_aware.py shared_prefix --load-format dummy --kv-cache-quant fp8
"""

from benchmarks.report import Report
from benchmarks.script import Setup, make_parser, run_script
from benchmarks.tables import BATCH_COLUMNS, Column, table
from benchmarks.timing import gains, measure
from benchmarks.workloads import WORKLOADS, make_workload
from nanovllm.options import checks

# Each mode turns one more of these on.
SWITCHES = "enable_prefix_caching", "cache_aware", "shared_prefix_attention"
MODES = "no cache", "arrival order", "cache-aware order", "+ shared-prefix attention"
DEFAULT_WORKLOADS = ["cache_pressure", "shared_prefix"]
COLUMNS = [
    Column("workload", "workload"),
    Column("mode", "mode"),
    *BATCH_COLUMNS,
    Column("speedup", "speed-up", ".2f"),
]


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__, omit=SWITCHES)
    parser.add_argument(
        "workloads", nargs="*", help=f"any of bench.py's; default: {' '.join(DEFAULT_WORKLOADS)}"
    )
    args = parser.parse_intermixed_args(argv)
    names = [checks.choice("a workload", name, WORKLOADS) for name in args.workloads or DEFAULT_WORKLOADS]
    setup = Setup.from_args(args, compares=True)
    report = Report("cache_aware", setup, args.json)

    for name in dict.fromkeys(names):
        workload, baseline = make_workload(name, setup.size), None
        for num_on, mode in enumerate(MODES):
            switches = {switch: index < num_on for index, switch in enumerate(SWITCHES)}
            options = setup.options_for(*workload.needs) | switches
            with setup.engine(options) as llm:
                row = measure(llm, workload, setup.runs) | setup.memory(llm)
            baseline = baseline or row
            row |= gains(baseline, row, speedup="seconds")
            report.add({"workload": name, "mode": mode, "options": options, **row})
            print(f"{name}, {mode}: {row['seconds']:.3f} s", flush=True)

    print(f"\n{report.title}\n\n{table(report.rows, COLUMNS)}\n")
    print("TTFT includes the wait in the queue. Decode time runs from a request's first token to its last.")
    if setup.size == "small":
        print("At this size too little is shared for the engine to use shared-prefix attention.")
    report.finish("mode", BATCH_COLUMNS, group="workload")


if __name__ == "__main__":
    run_script(main)
