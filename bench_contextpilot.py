"""What planning the order of retrieved documents saves. Every time includes the planning.

python bench_contextpilot.py
python bench_contextpilot.py long_context --modes baseline cache-aware --load-format dummy
python bench_contextpilot.py --input mine.jsonl

A line of the input is {"question": "...", "documents": ["...", "..."]}.

cases:
  rag           bench.py's workload, as ids
  rag_text      the same as text, through generate_with_context, with a tokenizer that has a word for each id
  long_context  the requests of a topic retrieve nearly the same documents, in different orders
modes:
  baseline      documents as retrieved and requests as they arrive, with prefix caching
  planned       plan_contexts orders both
  cache-aware   planned, and the engine's cache-aware order too
  contextpilot  the order of the contextpilot package, if it is installed
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.inputs.files import InputFile
from benchmarks.inputs.retrieval import Texts, long_context, package_planner, submit_ids
from benchmarks.report import Report
from benchmarks.script import Setup, make_parser, run_script
from benchmarks.tables import BATCH_COLUMNS, Column, table
from benchmarks.timing import Planner, gains, measure, our_plan
from benchmarks.workloads import Workload, make_workload
from nanovllm.options import checks

CASES = "rag", "rag_text", "long_context"
MODES = "baseline", "planned", "contextpilot", "cache-aware"
GAINS = {"ttft_gain": "ttft_p50_s", "decode_gain": "decode_p50_s", "speedup": "seconds"}  # over the baseline
COLUMNS = [
    Column("case", "case"),
    Column("mode", "mode"),
    *BATCH_COLUMNS,
    Column("ttft_gain", "median TTFT x", ".2f"),
    Column("decode_gain", "decode x", ".2f"),
    Column("speedup", "total x", ".2f"),
]
Case = tuple[Workload, Callable[..., Any]]  # and what submits it, given a planner or None


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__, omit=["cache_aware"])
    parser.add_argument("cases", nargs="*", help="default: all")
    parser.add_argument("--modes", nargs="+", choices=MODES, metavar="MODE", help="default: all")
    parser.add_argument("--input", type=Path, metavar="FILE", help="your own JSONL, in place of the cases")
    parser.add_argument("--max-tokens", type=int, default=64, metavar="N", help="for --input; default: 64")
    args = parser.parse_intermixed_args(argv)
    names = [checks.choice("a case", name, CASES) for name in args.cases or CASES]
    if args.input and args.cases:
        raise ValueError("give either cases or --input")
    file = InputFile.read(args.input) if args.input else None
    texts, planners = file and Texts.read(file), choose_planners(args.modes)
    setup = Setup.from_args(args, compares=True)
    report = Report("contextpilot", setup, args.json, input=file and file.describe())

    with TemporaryDirectory() as scratch:
        if texts:
            max_tokens = checks.integer("--max-tokens", args.max_tokens, 1)
            cases: dict[str, Case] = {"input": (texts.workload(setup.tokenizer(), max_tokens), texts.submit)}
        else:
            setup = setup.with_word_tokenizer(Path(scratch))
            cases = {name: make_case(name, setup) for name in names}
        compare(setup, cases, planners, report)

    report.rows.sort(key=lambda row: list(cases).index(row["case"]))
    print(f"\n{report.title}\n\n{table(report.rows, COLUMNS)}\n")
    print("TTFT includes planning and the queue. Decode time runs from a request's first token to its last.")
    report.finish("mode", BATCH_COLUMNS, group="case")


def choose_planners(modes: list[str] | None) -> dict[str, Planner | None]:
    planners: dict[str, Planner | None] = {"baseline": None, "planned": our_plan, "cache-aware": our_plan}
    if modes is None or "contextpilot" in modes:
        try:
            planners["contextpilot"] = package_planner()
        except ImportError as error:
            if modes:
                raise ValueError(f"that mode needs the package (pip install contextpilot): {error}") from None
            print(f"The contextpilot package is left out: {error}")
    return {mode: planners[mode] for mode in MODES if mode in (modes or planners)}


def make_case(name: str, setup: Setup) -> Case:
    workload = long_context(setup.size) if name == "long_context" else make_workload("rag", setup.size)
    if name == "rag_text" and workload.retrieval:
        texts = Texts.of(workload.retrieval)
        return texts.workload(setup.tokenizer(), workload.max_tokens[0]), texts.submit
    return workload, submit_ids


def compare(
    setup: Setup, cases: dict[str, Case], planners: dict[str, Planner | None], report: Report
) -> None:
    """An engine takes a while to start, so there are only two: without cache-aware order, and with it."""
    longest = max(len(ids) + work.max_tokens[0] for work, _ in cases.values() for ids in work.prompts)
    options = setup.options_for()
    if "max_model_len" not in setup.options:
        options["max_model_len"] = max(options["max_model_len"], longest)
    baselines = {}
    for cache_aware in False, True:
        if not (modes := [mode for mode in planners if (mode == "cache-aware") == cache_aware]):
            continue
        options = options | {"cache_aware": cache_aware}
        with setup.engine(options) as llm:
            for name, (workload, submit) in cases.items():
                for mode in modes:
                    row = measure(llm, workload, setup.runs, partial(submit, planners[mode]))
                    if mode == "baseline":
                        baselines[name] = row
                    if base := baselines.get(name):
                        row |= gains(base, row, **GAINS)
                    report.add({"case": name, "mode": mode, "options": options, **row, **setup.memory(llm)})
                    print(f"{name}, {mode}: {row['seconds']:.3f} s", flush=True)


if __name__ == "__main__":
    run_script(main)
