"""How often a drafted token is kept with shared noise, and how often rejection sampling would keep it.

python -m benchmarks.rejection --model HuggingFaceTB/SmolLM2-1.7B-Instruct HuggingFaceTB/SmolLM2-135M-Instruct

Both chances are computed exactly from transformers' distributions, at each token of the main model's replies.
"""

import argparse
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks.script import run_script
from benchmarks.speculation_prompts import KINDS, built_in
from nanovllm import LLM, SamplingParams
from nanovllm.options import checks


def rejection_chance(p: Tensor, q: Tensor) -> Tensor:
    """`p` and `q` are the two models' probabilities, [positions, vocabulary]."""
    return torch.minimum(p, q).sum(-1)


def shared_noise_chance(p: Tensor, q: Tensor) -> Tensor:
    """Both models pick token i with the chance 1 / sum over j of max(p[j] / p[i], q[j] / q[i]).

    Once the tokens are sorted by p / q, the maximum is the second term up to i, and the first after it.
    """
    order = (p / q).argsort()
    p, q = p.gather(-1, order), q.gather(-1, order)
    p_after = p.flip(-1).cumsum(-1).flip(-1) - p
    return (1 / (q.cumsum(-1) / q + p_after / p)).sum(-1)


def compare(models: list[Any], outputs: list[Any], temperature: float) -> str:
    chances = []
    for output in outputs:
        ids, count = output["prompt_token_ids"] + output["token_ids"][:-1], len(output["token_ids"])
        with torch.inference_mode():
            logits = [model(torch.tensor([ids]), logits_to_keep=count).logits[0] for model in models]
        p, q = ((x.double() / temperature).softmax(-1).clamp(min=1e-150) for x in logits)
        chances.append(torch.stack([shared_noise_chance(p, q), rejection_chance(p, q)], 1))
    shared, rejection = (table := torch.cat(chances)).mean(0).tolist()
    return f"shared noise {shared:.1%}, rejection sampling {rejection:.1%}, over {len(table)} tokens"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", required=True, help="the main model")
    parser.add_argument("draft", help="the draft model")
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()
    temperature = checks.positive("--temperature", args.temperature)
    replies = {}
    with LLM(args.model, dtype=args.dtype, num_kvcache_blocks=160) as llm:
        for kind in KINDS:
            chats = [[{"role": "user", "content": text}] for text in built_in(kind)]
            params = [
                SamplingParams(temperature=temperature, max_tokens=args.max_tokens, seed=seed)
                for seed in range(len(chats))
            ]
            replies[kind] = llm.chat(chats, params, use_tqdm=False)["outputs"]
    models = [
        AutoModelForCausalLM.from_pretrained(name, dtype=args.dtype) for name in (args.model, args.draft)
    ]
    for kind, outputs in replies.items():
        print(f"{kind}: {compare(models, outputs, temperature)}")


if __name__ == "__main__":
    run_script(main)
