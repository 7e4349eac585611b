"""Multi-turn rollouts for reinforcement learning, each with the loss mask that a trainer needs.

python examples/rollouts.py --model Qwen/Qwen3-1.7B --episodes 16

Each episode is one asyncio task. While one waits for its tool, the others use the engine.
"""

import argparse
import asyncio
import json
import random
from dataclasses import dataclass
from typing import Any

from nanovllm import AsyncLLM, SamplingParams
from nanovllm.options.flags import add_engine_flags, engine_options


@dataclass
class Episode:
    token_ids: list[int]  # the whole conversation, exactly as the model read and wrote it
    loss_mask: list[bool]  # true for the tokens that it sampled, false for the template's and the tool's
    logprobs: list[float]  # of those tokens when they were sampled, and 0 for the others
    reward: float


async def multiply(a: int, b: int) -> int:
    """Multiply two integers.

    Args:
        a: The first factor
        b: The second factor
    """
    return int(a) * int(b)  # a real tool would await a sandbox or a search here


async def call_tool(function: dict[str, str]) -> str:
    if function["name"] != "multiply":
        return f"error: there is no tool {function['name']!r}"
    try:
        return str(await multiply(**json.loads(function["arguments"])))
    except (TypeError, ValueError) as error:  # the model can try again
        return f"error: {error}"


async def rollout(llm: AsyncLLM, a: int, b: int, params: SamplingParams, max_turns: int = 4) -> Episode:
    messages: list[Any] = [{"role": "user", "content": f"What is {a} times {b}? Use the tool."}]
    episode = Episode([], [], [], reward=0.0)
    for _ in range(max_turns):
        (output,) = (await llm.chat(messages, params, tools=[multiply]))["outputs"]
        if "error" in output:
            raise RuntimeError(output["error"])
        prompt, sampled, message = output["prompt_token_ids"], output["token_ids"], output["message"]
        num_given = len(prompt) - len(episode.token_ids)  # this prompt starts with the episode so far
        episode.token_ids = prompt + sampled
        episode.loss_mask += [False] * num_given + [True] * len(sampled)
        episode.logprobs += [0.0] * num_given + output["logprobs"]
        if output["finish_reason"] != "tool_calls":
            episode.reward = float(str(a * b) in (message["content"] or "").replace(",", ""))
            break
        # The output itself, which keeps its ids. Its message would be written out and tokenized again, and
        # the trainer could then get other ids than those that were sampled.
        messages.append(output)
        for call in message["tool_calls"]:
            result = await call_tool(call["function"])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return episode


async def main(args: argparse.Namespace) -> list[Episode]:
    rng, params = random.Random(0), SamplingParams(max_tokens=1024, logprobs=0)
    problems = [(rng.randrange(100, 1000), rng.randrange(100, 1000)) for _ in range(args.episodes)]
    async with AsyncLLM(args.model, **engine_options(args)) as llm:
        return await asyncio.gather(*(rollout(llm, a, b, params) for a, b in problems))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Qwen/Qwen3-1.7B", help="its chat template must take tools")
    parser.add_argument("--episodes", type=int, default=16)
    add_engine_flags(parser)
    episodes = asyncio.run(main(parser.parse_args()))
    for each in episodes:
        print(f"{len(each.token_ids)} tokens, {sum(each.loss_mask)} in the loss, reward {each.reward}")
