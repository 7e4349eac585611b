"""What a training loop pays for each round: waking the engine, updating its weights, and putting it to sleep.

The new weights come from a transformers model on the same device, or with --lora-rank from a PEFT model.

python bench_training.py --model Qwen/Qwen3-4B --load-format dummy --gpu-memory-utilization 0.5
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.script import Setup, run_script
from example import MODEL_HELP
from nanovllm import LLM, SamplingParams
from nanovllm.options.flags import add_engine_flags

GIB = 1 << 30


def trainer_model(setup: Setup, lora_rank: int | None) -> Any:
    """It has random weights. An update takes as long whatever the values are."""
    from transformers import AutoConfig, AutoModelForCausalLM

    with setup.device:
        config = AutoConfig.from_pretrained(setup.checkpoint.folder)
        model = AutoModelForCausalLM.from_config(config, dtype=setup.dtype)
    if not lora_rank:
        return model
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=lora_rank, target_modules="all-linear"))


def one_round(llm: LLM, model: Any, level: int, held: Callable[[], int]) -> dict[str, float]:
    """Each of the three calls returns only when the device has finished its work."""
    row: dict[str, float] = {}

    def timed(name: str, call: Callable[[Any], None], argument: Any) -> None:
        start = time.perf_counter()
        call(argument)
        row[f"{name}, s"] = time.perf_counter() - start

    timed("sleep", llm.sleep, level)
    row["held asleep, GiB"] = held() / GIB
    timed("wake_up", llm.wake_up, None)
    timed("update_weights", llm.update_weights, model)
    llm.generate([[1, 2, 3]] * 8, SamplingParams(max_tokens=4, ignore_eos=True), use_tqdm=False)
    return {**row, "held awake, GiB": held() / GIB, "blocks": llm.stats()["free_blocks"]}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help=MODEL_HELP)
    parser.add_argument("--runs", type=int, default=20, metavar="N", help="rounds at each level; default: 20")
    parser.add_argument("--lora-rank", type=int, metavar="N", help="a LoRA on every linear layer")
    parser.set_defaults(size="full", trace=None)  # Setup asks for these, though no workload runs
    add_engine_flags(parser)
    args = parser.parse_args(argv)
    setup = Setup.from_args(args)
    model = trainer_model(setup, args.lora_rank)

    def reserved() -> int:
        return torch.cuda.memory_reserved(setup.device) if setup.device.type == "cuda" else 0

    torch.cuda.empty_cache()
    of_trainer = reserved()
    with LLM(setup.checkpoint.folder, **setup.options) as llm:
        for level in 1, 2:
            rows = [one_round(llm, model, level, lambda: reserved() - of_trainer) for _ in range(args.runs)]
            print(f"\n{f'level {level}, {args.runs} rounds':<22}{'first':>12}{'median':>12}{'last':>12}")
            for name in rows[0]:
                values = [row[name] for row in rows]
                print(f"{name:<22}{values[0]:12.3f}{statistics.median(values):12.3f}{values[-1]:12.3f}")


if __name__ == "__main__":
    run_script(main)
