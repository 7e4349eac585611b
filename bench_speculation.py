"""What speculative decoding gains: tokens a step, acceptance and speed-up, beside plain decoding.

python bench_speculation.py
python bench_speculation.py --speculative-config '{"model": "Qwen/Qwen3-0.6B"}' --model Qwen/Qwen3-8B
python bench_speculation.py --speculative-config '{"method": "mtp"}' --model Qwen/Qwen3.5-9B
python bench_speculation.py --prompts prompts.jsonl --temperatures 0 0.7

A line of prompts.jsonl: {"prompt": "Correct this text: ..."}, or {"messages": [...]}
Without --speculative-config, drafts come from n-gram lookup.
With --load-format dummy, drafts are nearly all rejected. Set "adaptive": false to time a round.
"""

import argparse
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.inputs.files import InputFile
from benchmarks.inputs.speculation import KINDS, built_in, encode, read_prompts
from benchmarks.report import Report
from benchmarks.script import Setup, make_parser, run_script
from benchmarks.tables import Column, Row, table
from benchmarks.timing import is_noise
from nanovllm import LLM, SamplingParams
from nanovllm.options import checks
from nanovllm.options.engine_config import EngineConfig
from nanovllm.runtime.memory import DryRun
from nanovllm.start import start

MAX_TOKENS = {"full": 256, "small": 16}
RANDOM_PROMPT = 128  # tokens
COLUMNS = [
    Column("tokens_per_step", "tokens a step", ".2f"),
    Column("acceptance", "acceptance", ".1%"),
    Column("plain_tok_s", "plain tok/s", ",.1f"),
    Column("output_tok_s", "tok/s", ",.1f"),
    Column("round_cost", "round's cost", ".2f"),
    Column("speedup", "speed-up", ".2f"),
    Column("same_outputs", "same outputs", ".0%"),
]
LEGEND = """Acceptance is the share of verified drafts that were kept. Times include prefill.
A round's cost is in plain steps, and the speed-up is the tokens a step over that.
In 16 bits, rounding follows a step's shape, so outputs may differ unless --batch-invariant is set."""


@dataclass(frozen=True)
class Case:
    name: str
    prompts: list[list[int]]
    params: list[SamplingParams]
    together: bool  # otherwise each prompt runs alone


class Timed(NamedTuple):
    outputs: list[Any]
    seconds: float
    drafted: int
    accepted: int
    token_seconds: Sequence[float] = ()  # of every run

    @property
    def num_tokens(self) -> int:
        return sum(len(output["token_ids"]) for output in self.outputs)


def run_case(llm: LLM, case: Case, runs: int) -> Timed:
    """The run with the median time, per token."""
    results, size = [], len(case.prompts) if case.together else 1
    for _ in range(runs):
        llm.reset_prefix_cache()
        outputs, before, start = [], llm.stats(), time.perf_counter()
        for i in range(0, len(case.prompts), size):
            result = llm.generate(case.prompts[i : i + size], case.params[i : i + size], use_tqdm=False)
            outputs += result["outputs"]
        seconds, after = time.perf_counter() - start, llm.stats()
        if errors := [output["error"] for output in outputs if output.get("error")]:
            raise ValueError(f"{case.name}: {errors[0]}")
        drafted, accepted = (after[key] - before[key] for key in ("drafted_tokens", "accepted_tokens"))
        results.append(Timed(outputs, seconds, drafted, accepted))
    results.sort(key=lambda run: run.seconds / run.num_tokens)
    return results[(runs - 1) // 2]._replace(token_seconds=[run.seconds / run.num_tokens for run in results])


def compare(plain: Timed, drafted: Timed) -> Row:
    plain_rate, rate = plain.num_tokens / plain.seconds, drafted.num_tokens / drafted.seconds
    same = [a["token_ids"] == b["token_ids"] for a, b in zip(plain.outputs, drafted.outputs)]
    num_steps = drafted.num_tokens - drafted.accepted  # each yields its accepted tokens and one more
    return {
        "requests": len(same),
        "output_tokens": drafted.num_tokens,
        "drafted_tokens": drafted.drafted,
        "accepted_tokens": drafted.accepted,
        "tokens_per_step": drafted.num_tokens / num_steps,
        "round_cost": drafted.seconds / num_steps * plain_rate,
        "acceptance": drafted.accepted / drafted.drafted if drafted.drafted else None,
        "plain_tok_s": plain_rate,
        "output_tok_s": rate,
        "speedup": rate / plain_rate,
        "within_noise": ["speedup"] if is_noise(plain.token_seconds, drafted.token_seconds) else [],
        "same_outputs": sum(same) / len(same),
    }


def text_cases(args: argparse.Namespace, setup: Setup, file: InputFile | None) -> list[Case]:
    max_tokens = MAX_TOKENS[setup.size] if args.max_tokens is None else args.max_tokens
    checks.integer("--max-tokens", max_tokens, 1)
    count = 1 if setup.size == "small" else None
    is_random = not setup.checkpoint.weight_files
    if is_random:
        rng, vocabulary = random.Random(0), range(setup.checkpoint.model.vocab_size)
        groups = {"random weights": [rng.choices(vocabulary, k=RANDOM_PROMPT) for _ in range(count or 4)]}
    elif (tokenizer := setup.tokenizer()).transformers is None:
        raise ValueError("the prompts need a tokenizer")
    elif file:
        groups = {file.path.name: read_prompts(file, tokenizer)}
    else:
        groups = {kind: [encode(tokenizer, text) for text in built_in(kind)[:count]] for kind in args.kinds}
    return [
        Case(
            f"{name}, temperature {temperature:g}",
            prompts,
            [
                SamplingParams(temperature=temperature, max_tokens=max_tokens, seed=i, ignore_eos=is_random)
                for i in range(len(prompts))
            ],
            args.together,
        )
        for temperature in args.temperatures
        for name, prompts in groups.items()
    ]


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--kinds", nargs="+", choices=KINDS, default=KINDS, help="of built-in prompts; default: all")
    add("--prompts", type=Path, metavar="FILE", help="JSONL of your own prompts, in their place")
    add("--temperatures", nargs="+", type=float, default=[0.0], metavar="T", help="default: 0")
    add("--max-tokens", type=int, metavar="N", help="default: 256, or 16 at the small size")
    add("--together", action="store_true", help="run each kind's prompts as one batch, not one at a time")
    args = parser.parse_args(argv)
    setup = Setup.from_args(args, compares=True)
    options = {"speculative_config": {"method": "ngram"}, **setup.options_for()}
    start(EngineConfig(setup.checkpoint.folder, **options), DryRun())  # fail before any work
    file = InputFile.read(args.prompts) if args.prompts else None
    cases = text_cases(args, setup, file)
    report = Report("speculation", setup, args.json, options=options, prompts=file and file.describe())
    runs = setup.runs or 3

    def add_row(name: str, baseline: Timed, drafted: Timed) -> None:
        report.add(row := {"case": name, **compare(baseline, drafted)})
        print(f"{name}: {row['output_tok_s']:,.1f} tok/s with drafts", flush=True)

    plain = []
    with setup.engine(options | {"speculative_config": None}) as llm:
        for case in cases:
            plain.append(timed := run_case(llm, case, runs))
            print(f"{case.name}: {timed.num_tokens / timed.seconds:,.1f} tok/s plain", flush=True)
    with setup.engine(options) as llm:
        for case, baseline in zip(cases, plain):
            add_row(case.name, baseline, run_case(llm, case, runs))

    print(f"\n{report.title}\n\n{table(report.rows, [Column('case', 'case'), *COLUMNS])}\n\n{LEGEND}\n")
    report.finish("case", [column for column in COLUMNS if column.key in ("tokens_per_step", "speedup")])


if __name__ == "__main__":
    run_script(main)
