"""The speed table: this engine beside its peers and the hardware's floor, on random weights.

python bench.py --suite
python bench.py --suite --only '0.6B offline$' top_p --vllm-json vllm.json
python bench.py --suite --from-json first.json second.json --chart speed.png
"""

import argparse
import gc
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import torch

import nanovllm
from benchmarks.charts import try_chart
from benchmarks.inputs.word_tokenizer import as_text
from benchmarks.peers import PEER_NAMES
from benchmarks.report import Report
from benchmarks.script import Setup
from benchmarks.suite import comparison
from benchmarks.suite.comparison import CASES, FACTS, NOT_INSTALLED, Case
from benchmarks.tables import Row
from benchmarks.timing import Submit, as_given, as_planned, measure, run_once
from benchmarks.workloads import SIZES, Workload, make_workload
from nanovllm import LLM, SamplingParams
from nanovllm.ops import flash
from nanovllm.options.flags import add_engine_flags

HUB_IDS = {hub_id.split("/")[1]: hub_id for hub_id in FACTS["models"]}
VARIED = (
    "attention_backend", "batch_invariant", "cache_aware", "kv_cache_quant", "load_format", "quantization",
    "revision",
)  # fmt: skip
START_UP = "start-up"
START_UP_TIMEOUT = 600
# A program of its own, so that it imports what a user's would and no more.
FIRST_TOKEN = """
import json, sys, time
from nanovllm import LLM, SamplingParams
folder, options, prompts = json.load(sys.stdin)
with LLM(folder, **options) as llm:
    result = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)
    print(time.time())
    sys.exit(result["outputs"][0].get("error"))
"""


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "bench.py --suite", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    files: dict[str, Any] = {"type": Path, "metavar": "FILE", "nargs": "+", "action": "extend", "default": []}
    add(
        "--models", type=Path, metavar="DIR", help=f"holds the folders {', '.join(HUB_IDS)}; default: the hub"
    )
    add(
        "--only",
        nargs="+",
        action="extend",
        metavar="PATTERN",
        help="regular expressions for rows' names; a dot gives all rows; default: the main ones",
    )
    add("--size", choices=SIZES, help="default: full on a GPU, small on a CPU")
    add(
        "--runs",
        type=int,
        metavar="N",
        help="default: 3, or 2 if a run takes over 3 s; 1 for costs and start-up",
    )
    add("--json", type=Path, metavar="FILE", help="default: a new file in results/")
    add(
        "--chart", type=Path, metavar="FILE", help="default: beside the JSON; the table goes beside the chart"
    )
    for peer in PEER_NAMES:
        add(
            f"--{peer}-json",
            **files,
            help=f"from bench.py --engine {peer} on this machine; a row that it lacks gets no speed-up",
        )
    add(
        "--from-json",
        **files,
        help="run nothing, and show these; a later file's rows replace an earlier one's",
    )
    add_engine_flags(parser, VARIED)
    return parser


def main(argv: Sequence[str]) -> None:
    args = make_parser().parse_args(argv)
    cases = select(args.only) if args.only else [case for case in CASES if case.is_main or args.from_json]
    peers = [comparison.read_report(path, peer) for peer in PEER_NAMES for path in vars(args)[f"{peer}_json"]]
    if args.from_json:
        path, reports = args.from_json[-1], [comparison.read_report(path) for path in args.from_json]
        comparison.check_same_machine(peers, reports)
    else:
        with TemporaryDirectory() as scratch:
            report = run(cases, args, peers, Path(scratch))
        path, reports = report.path, [report.data]
        print(f"Wrote {path}")
    names = {case.name for case in cases}
    lines = [line for line in comparison.compare(reports, peers) if line["name"] in names]
    if not lines:
        raise ValueError("the reports hold none of these rows")
    show(lines, (args.chart or path.with_suffix(".png")).expanduser())
    if not args.from_json and any(line["error"] for line in lines):
        sys.exit(1)


def select(patterns: list[str]) -> list[Case]:
    chosen: set[str] = set()
    for pattern in patterns:
        try:
            found = {case.name for case in CASES if re.search(pattern, case.name, re.IGNORECASE)}
        except re.error as error:
            raise ValueError(f"--only {pattern!r} is not a regular expression: {error}") from None
        if not found:
            raise ValueError(
                f"--only {pattern!r} matches none of:\n" + "\n".join(case.name for case in CASES)
            )
        chosen |= found
    return [case for case in CASES if case.name in chosen]


def show(lines: list[Row], chart: Path) -> None:
    text, path = comparison.markdown(lines), chart.with_suffix(".table.md")
    print(f"\n{text}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    print(f"Wrote {path}")
    if compared := [line for line in lines if "vllm" in line]:
        try_chart(comparison.draw_chart, chart, compared)


def run(cases: list[Case], args: argparse.Namespace, peers: list[Row], scratch: Path) -> Report:
    setups, digests = {}, {}
    for model in dict.fromkeys(case.model for case in cases):
        folder = config_only(model, args.models, scratch)
        setups[model] = setup = Setup.from_args(
            argparse.Namespace(**vars(args), model=str(folder), load_format="dummy", trace=None)
        )
        digests[model] = hashlib.sha256((folder / "config.json").read_bytes()).hexdigest()
        args.size = setup.size
    saved = {f"{peer}_reports": [each for each in peers if each["engine"] == peer] for peer in PEER_NAMES}
    report = Report("suite", setup, args.json, config_sha256=digests, **saved)
    del report.data["model"]  # there are several
    comparison.check_same_machine(peers, [report.data])

    workloads = {name: make_workload(name, setup.size) for name in {c.workload for c in cases} - {START_UP}}
    groups: dict[str, list[Case]] = {}  # the cases of a group share an engine
    for case in cases:
        kind = START_UP if case.workload == START_UP else workloads[case.workload].needs
        groups.setdefault(repr((case.model, case.options, case.text, case.flash, kind)), []).append(case)
    start = time.perf_counter()
    for group in groups.values():
        for case, row in run_group(setups[group[0].model], group, workloads, scratch):
            report.add({"name": case.name, "runs": len(row.get("run_seconds", [])) or None, **row})
            value = row.get(case.figure)
            outcome = case.show(value) if value else row.get("error") or row.get("status", "-")
            print(f"[{time.perf_counter() - start:3.0f} s] {case.name}: {outcome}", flush=True)
    return report


def config_only(model: str, models: Path | None, scratch: Path) -> Path:
    """A folder with no tokenizer, so that the work is ids in and ids out wherever the config came from."""
    if models:
        source = models.expanduser() / model / "config.json"
        if not source.is_file():
            raise ValueError(f"--models has no {source}: add it, or leave {model} out with --only")
    else:
        from huggingface_hub import hf_hub_download

        try:
            source = Path(hf_hub_download(HUB_IDS[model], "config.json"))
        except Exception as error:  # the hub's errors share no base class
            raise ValueError(f"the hub did not provide {HUB_IDS[model]}, so use --models: {error}") from error
    (scratch / model).mkdir()
    return Path(shutil.copyfile(source, scratch / model / "config.json")).parent


def run_group(
    setup: Setup, cases: list[Case], workloads: dict[str, Workload], scratch: Path
) -> Iterator[tuple[Case, Row]]:
    """A failure may have broken the engine, so the cases after it get a new one."""
    first, pending = cases[0], list(cases)
    is_start_up = first.workload == START_UP
    if first.flash and (obstacle := flash_obstacle(setup)):
        yield from ((case, {"status": NOT_INSTALLED, "reason": obstacle}) for case in cases)
        return
    # Named, so that a GPU on which Triton cannot run gives an error and not a slow row.
    backend = "flash_attn" if first.flash else "auto" if setup.device.type == "cpu" else "triton"
    options = setup.options_for() if is_start_up else setup.options_for(*workloads[first.workload].needs)
    options |= {**first.options, "attention_backend": backend}
    while pending:
        try:
            if is_start_up:
                rows = time_start_ups(setup, options, pending[:], scratch)
            else:
                rows = time_workloads(setup, options, pending[:], workloads, scratch)
            for row in rows:
                yield pending.pop(0), {"options": options, **row}
        except Exception as error:
            if pending:
                yield pending.pop(0), {"options": options, **failure(error)}
            else:
                print(f"The engine did not close: {error}", file=sys.stderr)


def failure(error: Exception) -> Row:
    return {"status": "FAILED", "error": f"{type(error).__name__}: {' '.join(str(error).split())}"}


def flash_obstacle(setup: Setup) -> str | None:
    return flash.obstacle(setup.device, getattr(torch, setup.dtype), setup.checkpoint.model.head_dim, False)


def time_workloads(
    setup: Setup, options: dict[str, Any], cases: list[Case], workloads: dict[str, Workload], scratch: Path
) -> Iterator[Row]:
    if cases[0].text:
        setup = setup.with_word_tokenizer(Path(mkdtemp(dir=scratch)))
    rows: dict[str, Row] = {}  # `single` gives two figures from one measurement
    with ExitStack() as stack:
        try:
            llm = stack.enter_context(setup.engine(options))
        except Exception as error:  # it would fail again for each case
            yield from [failure(error)] * len(cases)
            return
        for case in cases:
            key, workload = repr((case.workload, case.sampling)), workloads[case.workload]
            if key not in rows:
                if case.sampling or case.text:  # the engine's warm-up did not take this path
                    brief = make_workload(case.workload, setup.size, seed=1).with_max_tokens(2)
                    run_once(llm, brief, submitter(case, brief))
                runs = setup.runs or (1 if case.is_cost else None)
                rows[key] = measure(llm, workload, runs, submitter(case, workload))
            yield {**rows[key], **setup.memory(llm)}


def submitter(case: Case, workload: Workload) -> Submit:
    if not (case.sampling or case.text):
        return as_planned if workload.retrieval else as_given
    # Made here, before the clock starts, as the plain row's are.
    prompts: list[Any] = [as_text(ids) if case.text else ids for ids in workload.prompts]
    params = [
        SamplingParams(temperature=workload.temperature, max_tokens=count, ignore_eos=True, **case.sampling)
        for count in workload.max_tokens
    ]

    def submit(llm: LLM, *_: Any) -> Any:
        return llm.generate(prompts, params, use_tqdm=False)

    return submit


def time_start_ups(setup: Setup, options: dict[str, Any], cases: list[Case], scratch: Path) -> Iterator[Row]:
    """Cold is with no compiled kernels, and warm with those that a cold start left."""
    gc.collect()
    torch.cuda.empty_cache()  # the other process needs the memory
    cache = None
    for case in cases:
        seconds = []
        for _ in range(setup.runs or 1):
            if case.variant == "cold caches":
                cache = mkdtemp(dir=scratch)
            elif cache is None:
                cache = mkdtemp(dir=scratch)
                time_start_up(setup, options, cache)
            seconds.append(time_start_up(setup, options, cache))
        yield {"seconds": median(seconds), "run_seconds": seconds}


def time_start_up(setup: Setup, options: dict[str, Any], cache: str) -> float:
    """From before the process exists to its first token."""
    job = json.dumps([str(setup.checkpoint.folder), options, make_workload("single", setup.size, 1).prompts])
    paths = filter(None, [str(Path(nanovllm.__file__).parents[1]), os.environ.get("PYTHONPATH")])
    env = {**os.environ, "TRITON_CACHE_DIR": cache, "PYTHONPATH": os.pathsep.join(paths)}
    command, start = [sys.executable, "-c", FIRST_TOKEN], time.time()
    done = subprocess.run(
        command, input=job, env=env, capture_output=True, text=True, timeout=START_UP_TIMEOUT
    )
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise RuntimeError(f"the process ended with status {done.returncode}: {last_line}")
    return float(done.stdout.split()[-1]) - start
