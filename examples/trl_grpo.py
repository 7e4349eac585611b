"""TRL's GRPOTrainer with nanovllm for the rollouts, in one process. It needs `pip install trl peft`."""

import argparse
import random
import re
from collections.abc import Callable
from typing import Any

from nanovllm import LLM, SamplingParams


def make_rollout_func(llm: LLM) -> Callable[[list[Any], Any], dict[str, list[Any]]]:
    def rollout(prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        """TRL has repeated each prompt `num_generations` times already, and it updates no weights for us."""
        args = trainer.args
        params = SamplingParams(
            temperature=args.temperature,
            top_p=args.top_p,
            top_k=args.top_k or 0,
            max_tokens=args.max_completion_length,
            logprobs=0,
        )
        llm.wake_up()
        llm.update_weights(trainer.model)  # with or without a LoRA
        if isinstance(prompts[0], str):
            result = llm.generate(prompts, params, use_tqdm=False)
        else:
            result = llm.chat(prompts, params, use_tqdm=False, chat_template_kwargs=args.chat_template_kwargs)
        llm.sleep(level=2)
        outputs = result["outputs"]
        return {
            "prompt_ids": [output["prompt_token_ids"] for output in outputs],
            "completion_ids": [output["token_ids"] for output in outputs],
            "logprobs": [output["logprobs"] for output in outputs],
        }

    return rollout


def ends_in_the_sum(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    numbers = [re.findall(r"\d+", completion[-1]["content"]) for completion in completions]
    return [float(found[-1:] == [right]) for found, right in zip(numbers, answer)]


def main() -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch", type=int, default=64, help="replies in each step: a multiple of 8")
    parser.add_argument("--lora-rank", type=int, help="train a LoRA of this rank")
    parser.add_argument("--output", default="results/trl")
    args = parser.parse_args()

    rng = random.Random(0)
    pairs = [(rng.randrange(10, 50), rng.randrange(10, 50)) for _ in range(1000)]
    rows = [
        {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)}
        for a, b in pairs
    ]
    config = GRPOConfig(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch,
        num_generations=8,
        max_completion_length=24,
        learning_rate=3e-4 if args.lora_rank else 1e-5,
        logging_steps=1,
        save_strategy="no",
        bf16=False,  # so that it runs on a CPU too
    )
    rank = args.lora_rank
    lora = LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear") if rank else None
    with LLM(args.model, num_kvcache_blocks=2048, logprobs_mode="processed_logprobs") as llm:
        llm.sleep(level=2)
        data, rollout = Dataset.from_list(rows), make_rollout_func(llm)
        GRPOTrainer(args.model, ends_in_the_sum, config, data, rollout_func=rollout, peft_config=lora).train()


if __name__ == "__main__":
    main()
