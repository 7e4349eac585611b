"""What 8-bit caches and quantized weights gain in speed and memory, and what they lose in quality.

python bench_kv_quant.py
python bench_kv_quant.py --modes int8 fp8_weights --text notes.txt --questions questions.jsonl
python bench_kv_quant.py --model Qwen/Qwen3-8B --quantized Qwen/Qwen3-8B-AWQ

A line of questions.jsonl: {"prompt": "What is the capital of France?", "expected": "Paris"}
"messages" may stand for "prompt", "expected" may be a list, and an "id" is copied to the results.
An answer is right if it holds an expected one as whole words, in any case.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks import quality
from benchmarks.inputs.files import InputFile
from benchmarks.report import Report
from benchmarks.script import Setup, make_parser, run_script
from benchmarks.tables import Column, Row, table
from benchmarks.timing import gains, measure
from benchmarks.workloads import WORKLOADS, make_workload
from nanovllm import LLM
from nanovllm.models.loading.checkpoint import open_checkpoint
from nanovllm.options import checks
from nanovllm.options.engine_config import KV_CACHE_MODES, EngineConfig
from nanovllm.text.tokenizer import Tokenizer

MODES: dict[str, dict[str, Any]] = {
    **{mode: {"kv_cache_quant": mode} for mode in KV_CACHE_MODES},
    "fp8_weights": {"quantization": "fp8"},
    "fp8_w8a8": {"quantization": "fp8_w8a8"},
}
PASSAGE = Path(__file__).parent / "benchmarks" / "inputs" / "passage.txt"
TEXT_TOKENS = {"full": 65_536, "small": 256}

MODE = Column("mode", "mode")
SPEED = [
    Column("output_tok_s", "batch tok/s", ",.1f"),
    Column("speedup", "speed-up", ".2f"),
    Column("single_first_token_s", "single TTFT ms", ",.2f", 1e3),
    Column("single_decode_tok_s", "single decode tok/s", ",.1f"),
    Column("single_output_tok_s", "single end-to-end tok/s", ",.1f"),
]
MEMORY = [
    Column("kv_bytes_per_token", "KV bytes a token", ","),
    Column("pool_tokens", "tokens in the pool", ","),
    Column("weight_bytes", "weights GiB", ".2f", 2**-30),
    Column("peak_gpu_bytes", "peak GiB", ".2f", 2**-30),
]
QUALITY = [
    Column("perplexity", "perplexity", ".3f"),
    Column("drift", "drift", ".4f"),
    Column("kl_lower_bound", f"top-{quality.TOP_K} KL (lower bound)", ".5f"),
    Column("top1_agreement", "top-1 agreement", ".1%"),
    Column("accuracy", "accuracy", ".1%"),
    Column("turned_right", "turned right", ","),
    Column("turned_wrong", "turned wrong", ","),
]
CHARTED = (
    "output_tok_s", "single_decode_tok_s", "pool_tokens", "weight_bytes",
    "perplexity", "drift", "top1_agreement", "accuracy",
)  # fmt: skip
LEGEND = """Each mode is paired with the first row. Drift is the RMS change in the text's log-probabilities.
KL is in nats, over the tokens in both top lists with all others as one: the full KL is no smaller."""


class Judge:
    """Reads its files before any engine starts. The first engine that it judges is the baseline."""

    def __init__(self, args: argparse.Namespace, size: str, tokenizer: Tokenizer, max_model_len: int) -> None:
        limit = TEXT_TOKENS[size] if args.text_tokens is None else args.text_tokens
        self._answer_tokens = checks.integer("--answer-tokens", args.answer_tokens, 1)
        text = InputFile.read(args.text or PASSAGE)
        windows = quality.read_windows(text, tokenizer, max_model_len)
        self._windows = quality.first_tokens(windows, checks.integer("--text-tokens", limit, 2))
        total, used = (sum(map(len, each)) for each in (windows, self._windows))
        self.inputs = {
            "text": {**text.describe(), "tokens": total, "tokens_used": used, "top_k": quality.TOP_K}
        }
        print(f"Quality is measured on {used:,} of the {total:,} tokens of {text.path.name} (--text-tokens).")
        self._questions = {}
        if args.questions:
            file = InputFile.read(args.questions)
            chat = bool(tokenizer.transformers.chat_template) and not args.no_chat
            self._questions = quality.read_questions(
                file, tokenizer, chat, max_model_len - args.answer_tokens
            )
            details = {"count": len(self._questions), "chat": chat, "answer_tokens": args.answer_tokens}
            self.inputs["questions"] = {**file.describe(), **details}
        self._baseline: tuple[list[quality.Score], list[str]] | None = None

    def judge(self, llm: LLM) -> Row:
        scores = quality.score_text(llm, self._windows)
        answers = quality.answer_questions(llm, self._questions, self._answer_tokens)
        self._baseline = baseline_scores, baseline_answers = self._baseline or (scores, answers)
        row = quality.compare_scores(baseline_scores, scores)
        return row | quality.compare_answers(self._questions, baseline_answers, answers) if answers else row


def modes(wanted: list[str] | None, setup: Setup) -> list[str]:
    """Those that apply to this checkpoint and this device."""
    model, left_out = setup.checkpoint.model, set()
    if model.quantization:
        left_out |= {"fp8_weights", "fp8_w8a8"} if model.is_4_bit else {"fp8_weights"}
        print(f"This checkpoint's weights are {'4-bit' if model.is_4_bit else 'FP8'} already, in every row.")
    if setup.device.type == "cuda" and torch.cuda.get_device_capability(setup.device) < (8, 9):
        left_out.add("fp8_w8a8")
        print("This GPU has no FP8 arithmetic, so it cannot run fp8_w8a8.")
    return [mode for mode in dict.fromkeys(MODES if wanted is None else wanted) if mode not in left_out]


def with_model(setup: Setup, name: str) -> Setup:
    checkpoint = open_checkpoint(replace(EngineConfig(name, **setup.options), revision=None))
    if not checkpoint.model.quantization:
        raise ValueError(f"--quantized: {name} is not a quantized checkpoint")
    if checkpoint.model.vocab_size != setup.checkpoint.model.vocab_size:
        raise ValueError(f"--quantized: {name} has another vocabulary, so it is not the same model")
    return replace(setup, checkpoint=checkpoint)


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__, omit=("kv_cache_quant", "quantization"))
    add = parser.add_argument
    add("--modes", nargs="*", choices=MODES, help="beside the unquantised run; default: all that can run")
    add("--quantized", nargs="+", default=[], metavar="MODEL", help="4-bit or FP8 checkpoints of the model")
    add("--workload", choices=WORKLOADS, default="offline", help="the batch that is timed; default: offline")
    add("--text", type=Path, metavar="FILE", help='plain text, or .jsonl with a "text" a line, to score')
    add(
        "--text-tokens", type=int, metavar="N", help="score so many; default: 65536, or 256 at the small size"
    )
    add("--questions", type=Path, metavar="FILE", help="JSONL of prompts with expected answers")
    add("--answer-tokens", type=int, default=64, metavar="N", help="the longest answer; default: 64")
    add("--no-chat", action="store_true", help="give prompts as they are, without the chat template")
    args = parser.parse_args(argv)
    setup = Setup.from_args(args, compares=True)
    variants = [(setup.dtype, setup, {}), *((mode, setup, MODES[mode]) for mode in modes(args.modes, setup))]
    variants += [(model, with_model(setup, model), {}) for model in args.quantized]
    batch, single = make_workload(args.workload, setup.size), make_workload("single", setup.size)
    options = setup.options_for(batch.pool_tokens, batch.max_model_len)

    judge = None
    if setup.checkpoint.weight_files and (tokenizer := setup.tokenizer()).transformers is not None:
        judge = Judge(args, setup.size, tokenizer, options["max_model_len"])
    elif args.text or args.questions:
        raise ValueError("--text and --questions need real weights and a tokenizer")
    else:
        print("Quality is not measured: that needs real weights and a tokenizer.")
    report = Report("kv_quant", setup, args.json, inputs=judge.inputs if judge else {})

    for mode, variant, change in variants:
        with variant.engine(options | change) as llm:
            row = measure(llm, batch, setup.runs)
            alone = measure(llm, single, setup.runs)
            row |= {f"single_{key}": alone[key] for key in ("first_token_s", "decode_tok_s", "output_tok_s")}
            row |= setup.memory(llm) | (judge.judge(llm) if judge else {})
        row |= gains((report.rows or [row])[0], row, speedup="seconds")
        report.add({"mode": mode, "workload": args.workload, "options": options | change, **row})
        print(f"{mode}: {row['output_tok_s']:,.1f} tok/s", flush=True)

    print(f"\n{report.title}; the batch is `{args.workload}`")
    for columns in (SPEED, MEMORY, QUALITY) if judge else (SPEED, MEMORY):
        print(f"\n{table(report.rows, [MODE, *columns])}")
    print(f"\n{LEGEND}\n" if judge else "")
    report.finish("mode", [column for column in SPEED + MEMORY + QUALITY if column.key in CHARTED])


if __name__ == "__main__":
    run_script(main)
