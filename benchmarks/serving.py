"""What the server and run-batch cost: one workload through each of them, and through generate.

python -m benchmarks.serving --model Qwen/Qwen3-0.6B --load-format dummy

The model gets a generated tokenizer, so that every token has text. The server is a process of its own, and
every request is a streaming client. Start-up is left out of all three times.
"""

import asyncio
import gc
import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.report import Report
from benchmarks.script import Setup, make_parser, run_script
from benchmarks.tables import Column, table
from benchmarks.timing import is_noise, run_once
from benchmarks.workloads import VOCAB_SIZE, WORKLOADS, Workload, make_workload
from nanovllm import LLM
from nanovllm.cli.load_client.sender import Target, run_load, summarize
from nanovllm.serving.apis.bodies import Defaults, Json
from nanovllm.serving.batch.job import open_job
from nanovllm.serving.batch.replica import Replica

COLUMNS = [
    Column("through", "through"),
    Column("seconds", "total s", ".3f"),
    Column("output_tok_s", "out tok/s", ",.1f"),
    Column("of_generate", "of generate", ".1%"),
    Column("tokens_per_chunk", "tokens a chunk", ".1f"),
]


def bodies_of(workload: Workload) -> list[Json]:
    # The filters are spelt out, or generation_config.json would switch on some that generate runs without.
    fields = {
        "temperature": workload.temperature,
        "top_p": 1,
        "top_k": 0,
        "min_p": 0,
        "repetition_penalty": 1,
        "logprobs": workload.logprobs,
    }
    return [
        {"prompt": prompt, "max_tokens": count, "ignore_eos": True, **fields}
        for prompt, count in zip(workload.prompts, workload.max_tokens)
    ]


def shifted(workload: Workload, shift: int) -> Workload:
    """The same work on other ids, since a server's prefix cache cannot be emptied between runs."""
    return replace(
        workload, prompts=[[(id_ + shift) % VOCAB_SIZE for id_ in ids] for ids in workload.prompts]
    )


def through_batch(llm: LLM, folder: Path, workload: Workload) -> Json:
    """From opening the input to syncing the output, on an engine that is loaded already."""
    source, target = folder / "in.jsonl", folder / "out.jsonl"
    source.write_text("".join(json.dumps(body) + "\n" for body in bodies_of(workload)))
    target.unlink(missing_ok=True)
    llm.reset_prefix_cache()
    replica = Replica(llm._client, "model")
    gc.freeze()  # as run-batch does
    start = time.perf_counter()
    with open_job(source, target, llm._client.config, Defaults({})) as job:
        replica.run(job)
    seconds = time.perf_counter() - start
    gc.unfreeze()
    records = [json.loads(line) for line in target.read_text().splitlines()]
    if job.num_failed:
        raise ValueError(next(record["error"]["message"] for record in records if record["error"]))
    _check_count(workload, sum(each["response"]["body"]["usage"]["completion_tokens"] for each in records))
    return {"seconds": seconds}


def through_server(target: Target, workload: Workload) -> Json:
    """From the first request's start to the last stream's end, by the clients' clock."""
    results = asyncio.run(run_load(target, bodies_of(workload), len(workload.prompts)))
    summary = summarize(results)
    if summary["failures"]:
        raise ValueError(next(result["error"] for result in results if result["error"]))
    _check_count(workload, summary["output_tokens"])
    chunks = sum(result["chunks"] for result in results)
    return {"seconds": summary["seconds"], "tokens_per_chunk": summary["output_tokens"] / chunks}


def _check_count(workload: Workload, count: int) -> None:
    if count != sum(workload.max_tokens):
        raise ValueError(f"{count} tokens came back, not {sum(workload.max_tokens)}")


@contextmanager
def server(model: Path, options: dict[str, Any]) -> Iterator[Target]:
    flags = [
        f"--{'no-' * (value is False)}{name.replace('_', '-')}" + ("" if type(value) is bool else f"={value}")
        for name, value in options.items()
    ]
    command = [sys.executable, "-m", "nanovllm", "serve", str(model), "--port=0", "--api-key=bench", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        log = process.stderr or ()
        try:
            for line in log:
                sys.stderr.write(line)
                if match := re.search(r"serving at (\S+)", line):
                    break
            else:
                raise OSError("the server did not start")
            threading.Thread(target=sys.stderr.writelines, args=(log,), daemon=True).start()
            yield Target(match[1], "bench")
        finally:
            process.terminate()
            process.wait()


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    parser.add_argument(
        "--workload", choices=[name for name in WORKLOADS if "agent" not in name], default="offline"
    )
    parser.set_defaults(runs=1)
    args = parser.parse_args(argv)
    setup = Setup.from_args(args)
    report = Report("serving", setup, args.json, workload=args.workload)
    workload = make_workload(args.workload, setup.size)
    options = setup.options_for(*workload.needs)
    warm_up = make_workload(args.workload, setup.size, seed=1).with_max_tokens(8)

    def measure(name: str, run: Callable[[Workload], Json]) -> None:
        run(warm_up)
        timed = [run(shifted(workload, shift)) for shift in range(args.runs)]
        row: Json = {key: median(each[key] for each in timed) for key in timed[0]}
        row |= {"through": name, "options": options, "run_seconds": [each["seconds"] for each in timed]}
        row["output_tok_s"] = sum(workload.max_tokens) / row["seconds"]
        row["of_generate"] = (report.rows or [row])[0]["seconds"] / row["seconds"]
        if row["of_generate"] > 1 and is_noise(report.rows[0]["run_seconds"], row["run_seconds"]):
            row["within_noise"] = ["of_generate"]
        report.add(row)
        print(f"{name}: {row['seconds']:.3f} s", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        model = setup.with_word_tokenizer(Path(scratch)).checkpoint.folder
        with LLM(model, **options) as llm:
            measure("generate", lambda work: {"seconds": run_once(llm, work).seconds})
            measure("run-batch", lambda work: through_batch(llm, Path(scratch), work))
        with server(model, options) as target:
            measure("server", lambda work: through_server(target, work))
    print(f"\n{args.workload}, {report.title}; start-up excluded\n\n{table(report.rows, COLUMNS)}")
    print(f"\nWrote {report.path}")


if __name__ == "__main__":
    run_script(main)
