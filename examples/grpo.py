"""GRPO, with transformers as the trainer and nanovllm for the rollouts. The two take turns on one card.

The model learns to add. Each step samples a group of replies to each of a few questions, and makes those
replies likelier that scored above their group's mean. docs/training.md has the results.
"""

import argparse
import random
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from nanovllm import LLM, SamplingParams

Output = Mapping[str, Any]
Problem = tuple[str, list[int], Callable[[Output], float]]  # a question, its prompt, and a reply's reward
MAX_WEIGHT = 2.0  # for importance sampling: a rare large ratio must not dominate the gradient


def addition(tokenizer: Any, rng: random.Random) -> Problem:
    """The reward is 1 if the reply comes to an end, and its last number is the sum."""
    a, b = rng.randrange(10, 50), rng.randrange(10, 50)
    question = f"What is {a} + {b}?"
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    def reward(output: Output) -> float:
        numbers = re.findall(r"\d+(?:\.\d+)?", output["text"])
        return float(output["finish_reason"] == "stop" and numbers[-1:] == [str(a + b)])

    return question, prompt, reward


def reply_logprobs(model: Any, outputs: list[Output]) -> Tensor:
    """The trainer's log-probability of each generated token, with the replies one after another."""
    texts = [torch.tensor(output["prompt_token_ids"] + output["token_ids"]) for output in outputs]
    ids = pad_sequence(texts, batch_first=True).to(model.device)  # padding at the end needs no mask
    is_reply = torch.zeros_like(ids, dtype=torch.bool)
    for row, (output, text) in enumerate(zip(outputs, texts)):
        is_reply[row, len(output["prompt_token_ids"]) : len(text)] = True
    with torch.autocast("cuda", torch.bfloat16, enabled=ids.is_cuda):
        logits = model(ids, use_cache=False).logits[:, :-1][is_reply[:, 1:]]
    return -torch.nn.functional.cross_entropy(logits.float(), ids[is_reply], reduction="none")


def judged(judge: LLM, questions: list[str], outputs: list[Output]) -> list[float]:
    """A reward model's score for each reply. It sleeps while the others have the card."""
    chats = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": output["text"]}]
        for question, output in zip(questions, outputs)
    ]
    judge.wake_up()
    rewards = [result["logits"][0] for result in judge.classify(chats, use_tqdm=False)]
    judge.sleep()
    return rewards


def train(
    model: Any, llm: LLM, draw: Callable[[], Problem], args: argparse.Namespace, judge: LLM | None = None
) -> Iterator[Any]:
    """Yields each step's mean reward, and the mean gap between the engine's and the trainer's logprobs."""
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, weight_decay=0)
    params = SamplingParams(n=args.group, max_tokens=args.max_tokens, logprobs=0)
    for _ in range(args.steps):
        problems = [draw() for _ in range(args.prompts)]
        llm.wake_up()
        llm.update_weights(model)  # a LoRA is merged on the way, and the model stays as it is
        outputs: list[Any] = llm.generate([ids for _, ids, _ in problems], params, use_tqdm=False)["outputs"]
        llm.sleep(level=2)  # the trainer has the card now, and will give all the weights again

        asked = [problem for problem in problems for _ in range(args.group)]
        if judge:
            rewards = torch.tensor(judged(judge, [question for question, _, _ in asked], outputs))
        else:
            rewards = torch.tensor([reward(output) for (_, _, reward), output in zip(asked, outputs)])
        groups = rewards.view(args.prompts, args.group)
        advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)
        lengths = torch.tensor([len(output["token_ids"]) for output in outputs])
        advantages = advantages.flatten().repeat_interleave(lengths).to(model.device)

        logprobs = reply_logprobs(model, outputs)
        sampled_with = torch.tensor([value for output in outputs for value in output["logprobs"]])
        gaps = logprobs.detach() - sampled_with.to(model.device)  # the two round differently
        loss = -(gaps.exp().clamp(max=MAX_WEIGHT) * advantages * logprobs).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield rewards.mean().item(), gaps.abs().mean().item()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--prompts", type=int, default=16, help="in each step")
    parser.add_argument("--group", type=int, default=8, help="replies to each prompt, at least 2")
    parser.add_argument("--max-tokens", type=int, default=24)
    parser.add_argument("--lr", type=float, help="default: 1e-5, or 3e-4 with a LoRA")
    parser.add_argument(
        "--lora-rank", type=int, help="train a LoRA of this rank; it needs `pip install peft`"
    )
    parser.add_argument("--reward-model", help="a ...ForSequenceClassification that scores the replies")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if min(args.prompts, args.group - 1, args.max_tokens) < 1:
        parser.error("--prompts and --max-tokens must be at least 1, and --group at least 2")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    args.lr = args.lr or (3e-4 if args.lora_rank else 1e-5)
    if args.lora_rank:
        from peft import LoraConfig, get_peft_model

        torch.manual_seed(args.seed)
        lora = LoraConfig(r=args.lora_rank, lora_alpha=args.lora_rank, target_modules="all-linear")
        model = get_peft_model(model, lora)
    # Waking records the CUDA graphs again, and small limits need few graphs.
    limits = {"max_num_seqs": 128, "max_num_batched_tokens": 128, "num_kvcache_blocks": 2048}
    judge = LLM(args.reward_model, device=device, **limits) if args.reward_model else None
    if judge:
        judge.sleep()
    with LLM(args.model, device=device, seed=args.seed, **limits) as llm:
        draw = partial(addition, llm.tokenizer, random.Random(args.seed))
        for step, (reward, gap) in enumerate(train(model, llm, draw, args, judge), 1):
            print(f"step {step:3}  reward {reward:.3f}  log-probability gap {gap:.4f}", flush=True)


if __name__ == "__main__":
    main()
