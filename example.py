"""Answer a few chat prompts in one batch, and show how long that took."""

import argparse
import sys
from contextlib import nullcontext
from pathlib import Path

import torch

from nanovllm import LLM
from nanovllm.options.flags import TRACE_HELP, add_engine_flags, engine_options, trace_file

QUESTIONS = [
    "What is the capital of France?",
    "Explain in two sentences why the sky is blue.",
    "Write a Python function that reverses a string.",
]
LOCAL_MODEL = "~/huggingface/Qwen3-0.6B"
GPU_MODEL, CPU_MODEL = "Qwen/Qwen3-0.6B", "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_HELP = (
    f"a folder or a hub id; default: {LOCAL_MODEL} if it exists, "
    f"else {GPU_MODEL} on a GPU and {CPU_MODEL} on a CPU"
)


def default_model(device: str) -> str:
    if Path(LOCAL_MODEL).expanduser().is_dir():
        return LOCAL_MODEL
    return GPU_MODEL if device != "cpu" and torch.cuda.is_available() else CPU_MODEL


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "questions", nargs="*", default=QUESTIONS, help="your own, in place of the three here"
    )
    parser.add_argument("--model", help=MODEL_HELP)
    parser.add_argument("--max-tokens", type=int, default=128, metavar="N", help="default: 128")
    parser.add_argument(
        "--temperature", type=float, default=0, metavar="X", help="default: 0, which is greedy"
    )
    parser.add_argument("--trace", type=trace_file, metavar="FILE", help=TRACE_HELP)
    add_engine_flags(parser)
    args = parser.parse_args(argv)
    options = engine_options(args)

    model = args.model or default_model(options.get("device", "auto"))
    with LLM(model, **options) as llm, llm.trace() if args.trace else nullcontext() as trace:
        result = llm.chat(
            [[{"role": "user", "content": question}] for question in args.questions],
            llm.default_sampling_params(temperature=args.temperature, max_tokens=args.max_tokens),
            chat_template_kwargs={"enable_thinking": False},  # or Qwen3 spends its tokens on thinking
        )
    if trace is not None:
        trace.save(args.trace)

    for question, output, first, last in zip(
        args.questions, result["outputs"], result["per_request_ttft"], result["per_request_completion_time"]
    ):
        if "error" in output:
            raise ValueError(output["error"])
        cut = ", cut off by the token limit" if output["finish_reason"] == "length" else ""
        print(f"\n> {question}\n{output['text'].strip()}")
        print(f"[{len(output['token_ids'])} tokens{cut}; first at {first:.3f} s, last at {last:.3f} s]")
    tokens, seconds = sum(len(output["token_ids"]) for output in result["outputs"]), result["total_time"]
    print(f"\n{tokens} tokens in {seconds:.2f} s: {tokens / seconds:.0f} tokens a second")


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError) as error:  # a wrong flag, or a model that cannot be read
        sys.exit(f"error: {error}")
