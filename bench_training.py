"""What a training loop pays for each round: waking the engine, updating its weights, and putting it to sleep.

The new weights come from a transformers model on the same device.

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


def trainer_weights(setup: Setup) -> dict[str, torch.Tensor]:
    """Random ones. Copying takes as long whatever the values are."""
    from transformers import AutoConfig, AutoModelForCausalLM

    with setup.device:
        config = AutoConfig.from_pretrained(setup.checkpoint.folder)
        return dict(AutoModelForCausalLM.from_config(config, dtype=setup.dtype).named_parameters())


def one_round(llm: LLM, weights: dict[str, Any], level: int, held: Callable[[], int]) -> dict[str, float]:
    """Each of the three calls returns only when the device has finished its work."""
    row: dict[str, float] = {}

    def timed(name: str, call: Callable[[Any], None], argument: Any) -> None:
        start = time.perf_counter()
        call(argument)
        row[f"{name}, s"] = time.perf_counter() - start

    timed("sleep", llm.sleep, level)
    row["held asleep, GiB"] = held() / GIB
    timed("wake_up", llm.wake_up, None)
    timed("update_weights", llm.update_weights, weights)
    llm.generate([[1, 2, 3]] * 8, SamplingParams(max_tokens=4, ignore_eos=True), use_tqdm=False)
    return {**row, "held awake, GiB": held() / GIB, "blocks": llm.stats()["free_blocks"]}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help=MODEL_HELP)
    parser.add_argument("--runs", type=int, default=20, metavar="N", help="rounds at each level; default: 20")
    parser.set_defaults(size="full")  # Setup asks for one, though no workload runs
    add_engine_flags(parser)
    args = parser.parse_args(argv)
    setup = Setup.from_args(args)
    weights = trainer_weights(setup)

    def reserved() -> int:
        return torch.cuda.memory_reserved(setup.device) if setup.device.type == "cuda" else 0

    torch.cuda.empty_cache()
    of_trainer = reserved()
    with LLM(setup.checkpoint.folder, **setup.options) as llm:
        for level in 1, 2:
            rows = [one_round(llm, weights, level, lambda: reserved() - of_trainer) for _ in range(args.runs)]
            print(f"\n{f'level {level}, {args.runs} rounds':<22}{'first':>12}{'median':>12}{'last':>12}")
            for name in rows[0]:
                values = [row[name] for row in rows]
                print(f"{name:<22}{values[0]:12.3f}{statistics.median(values):12.3f}{values[-1]:12.3f}")


if __name__ == "__main__":
    run_script(main)
