"""The bench-serve command: chooses the prompts, runs the load, prints a table and writes a JSON report."""

import asyncio
import itertools
import json
import math
import os
import secrets
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import nullcontext, suppress
from datetime import datetime, timezone
from pathlib import Path
from statistics import fmean
from urllib.parse import urlsplit

from nanovllm.cli.load_client.monitor import sampling
from nanovllm.cli.load_client.sender import Target, run_load, summarize
from nanovllm.options import checks
from nanovllm.serving.apis.bodies import Defaults, Json, parse_object, plain_fields
from nanovllm.serving.batch.input_file import check_line, read_lines, request_of

# People keep these files. Keys may be added; renaming one, or changing what it means, takes a new version.
FORMAT, FORMAT_VERSION = "nanovllm-bench-serve", 1
_TAKE_SALT = "nanovllm", "vllm"
_TOPICS = "a rainbow", "a compiler", "a vaccine", "the tides", "inflation", "a violin", "a glacier", "yeast"


def _api_root(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
        raise ValueError("--base-url must be like http://127.0.0.1:8000/v1, with any key in --api-key")
    return url.rstrip("/") + ("" if parts.path.strip("/") else "/v1")


def read_prompts(path: Path) -> list[Json]:
    """A line is a user's message, or a JSON object as run-batch takes it."""
    bodies: list[Json] = []
    for number, line in read_lines(path, newline=None):
        try:
            if not bodies and path.suffix.lower() in (".json", ".jsonl") and line.startswith("["):
                raise ValueError("this is a JSON array, and there must be one prompt on each line")
            is_json = check_line(line).startswith("{")
            bodies.append(plain_fields(request_of(parse_object(line))[1]) if is_json else _user_says(line))
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if not bodies:
        raise ValueError(f"{path} has no prompts")
    return bodies


def bench_serve(args: Namespace, defaults: Defaults) -> int:
    """One run for each concurrency. Returns the exit code: 1 if any request failed."""
    target = Target(_api_root(args.base_url), args.api_key, checks.positive("--timeout", args.timeout))
    concurrencies = [checks.integer("--concurrency", each, 1, 65_536) for each in args.concurrency]
    if (num_requests := args.num_requests) is not None:
        checks.integer("--num-requests", num_requests, 1, 10**6)
    if (rate := args.request_rate) is not None:
        checks.positive("--request-rate", rate)
    prompts = read_prompts(args.prompts) if args.prompts else None
    if output := args.output:
        _check_output(output)
    card: Json = {}
    with suppress(OSError) if args.model else nullcontext():  # not every server lists its models
        card = asyncio.run(target.first_model())
    model = args.model or card["id"]
    runs: list[Json] = []
    report = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "base_url": target.base_url,
        "model": model,
        "defaults": {**defaults.sampling, "system": defaults.system},
        "runs": runs,
    }
    for concurrency in concurrencies:
        count = num_requests or (len(prompts) if prompts else max(16, 2 * concurrency))
        chosen = itertools.islice(itertools.cycle(prompts or _fresh_prompts(count)), count)
        # Or a run would find its prompts in the prefix cache of the last. Other servers may refuse the field.
        salt = {"cache_salt": secrets.token_hex(16)} if card.get("owned_by") in _TAKE_SALT else {}
        bodies = [{**salt, **defaults.fill(body), "model": model} for body in chosen]
        print(f"{count} requests, {concurrency} at a time", file=sys.stderr)
        with sampling() as samples:
            results = asyncio.run(run_load(target, bodies, concurrency, rate or math.inf))
        settings = {"concurrency": concurrency, "request_rate": rate}
        runs.append({**settings, "summary": summarize(results), "requests": results, "samples": samples})
        if output:  # after each run, so that stopping a later one loses nothing
            output.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
    print(_table(runs))
    errors = [result["error"] for run in runs for result in run["requests"] if result["error"]]
    if errors:
        print(f"{len(errors)} requests failed, the first with {errors[0]!r}", file=sys.stderr)
    return int(bool(errors))


def _user_says(text: str) -> Json:
    return {"messages": [{"role": "user", "content": text}]}


def _fresh_prompts(count: int) -> list[Json]:
    """Each prompt starts with a random number, so that a run gets no prefix cache hits from another."""
    return [
        _user_says(f"Question {secrets.randbelow(10**6):06}: explain in detail the science of {topic}.")
        for topic in itertools.islice(itertools.cycle(_TOPICS), count)
    ]


def _check_output(path: Path) -> None:
    """Fail before the benchmark runs if the report could not be written, or would replace another file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise checks.refuse("the output", "a file that can be written", str(path))
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if FORMAT.encode() not in file.read(64):
                raise ValueError(f"{path} is not a report of bench-serve, so it will not be overwritten")


def _table(runs: list[Json]) -> str:
    columns = [_column(run) for run in runs]
    names = [name for name in columns[0] if any(column[name] for column in columns)]
    return "\n".join(f"{name:<27}" + "".join(f"{c[name] or '-':>12}" for c in columns) for name in names)


def _column(run: Json) -> dict[str, str]:
    summary, samples = run["summary"], run["samples"]
    cells = {"concurrency": str(run["concurrency"])}
    for name in "requests", "failures", "prompt_tokens", "cached_tokens", "output_tokens":
        cells[name.replace("_", " ")] = f"{summary[name]:,}"
    for name in "seconds", "requests_per_s", "output_tokens_per_s":
        cells[name.replace("_per_", "/").replace("_", " ")] = f"{summary[name]:,.2f}"
    for name, title in ("ttft_s", "TTFT"), ("time_per_token_s", "time per token"), ("latency_s", "latency"):
        for part in "p50", "p90", "p99":
            cells[f"{title} {part}, ms"] = f"{summary[name][part] * 1e3:,.1f}" if summary[name] else ""
    gpus = [gpu for sample in samples for gpu in sample["gpus"]]
    gauges: list[tuple[str, list[Json], str, Callable[[list[float]], float], float]] = [
        ("host CPU, mean %", samples, "cpu_percent", fmean, 1),
        ("host memory, peak GiB", samples, "memory_bytes", max, 2**-30),
        ("GPU use, mean %", gpus, "utilization_percent", fmean, 1),
        ("GPU memory, peak GiB", gpus, "memory_bytes", max, 2**-30),
        ("GPU temperature, peak C", gpus, "temperature_c", max, 1),
    ]
    for title, readings, name, reduce, scale in gauges:
        values = [reading[name] for reading in readings if reading[name] is not None]
        cells[title] = f"{reduce(values) * scale:,.1f}" if values else ""
    return cells
