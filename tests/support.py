"""Tiny random models, and transformers as the oracle for what they should say."""

import random
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch
from packaging.version import Version

from nanovllm import LLM, SamplingParams

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"  # tests know its answers and its chat template
SMOLVLM, SMOLVLM_REVISION = "HuggingFaceTB/SmolVLM-256M-Instruct", "d039ab0d4b9311b617e8ffec1d06c8464364aeb3"
VOCAB = 311
TINY = {
    "vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 1024,
    "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None, "tie_word_embeddings": False,
}  # fmt: skip


def is_older(package, version):
    return Version(metadata.version(package)) < Version(version)


class Tiny(NamedTuple):
    folder: Path
    oracle: Any  # the transformers model, in fp32 on the CPU


def tiny_model(folder, family, seed=0, config_class=None, **overrides):
    """Save a random `{family}ForCausalLM`, with no tokenizer. Norm weights and biases are random too."""
    import transformers

    config = getattr(transformers, f"{config_class or family}Config")(**{**TINY, **overrides})
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.uniform_(0.5, 1.5, generator=generator)
        else:  # large enough for attention to be sharp, so that a wrong position or key shows
            parameter.normal_(0, 1.2 * parameter.shape[-1] ** -0.5, generator=generator)
    model.save_pretrained(folder)
    return Tiny(Path(folder), model)


@contextmanager
def engine(folder, **options):
    """An LLM, by default in fp32 on the CPU with a small pool, that must hold no blocks at the end."""
    with LLM(folder, **{"device": "cpu", "dtype": "float32", "num_kvcache_blocks": 256, **options}) as llm:
        yield llm
        stats = llm.stats()
        assert stats["free_blocks"] == stats["total_blocks"]


def random_prompts(*lengths, seed=0, vocab=VOCAB):
    rng = random.Random(seed)
    return [[rng.randrange(3, vocab) for _ in range(length)] for length in lengths]


def greedy(max_tokens=8, **fields):
    return SamplingParams(
        **{"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True, "logprobs": 0, **fields}
    )


def run(llm, prompts, params):
    return llm.generate(prompts, params, use_tqdm=False)["outputs"]


def ids_of(outputs):
    return [output["token_ids"] for output in outputs]


def oracle_logprobs(oracle, ids):
    """[len(ids), vocab] on the CPU: row p is the distribution of the token after position p."""
    with torch.no_grad():
        return oracle(torch.tensor([ids], device=oracle.device)).logits[0].float().log_softmax(-1).cpu()


def assert_matches(oracle, outputs, tolerance=2e-3):
    """Every greedy token is the oracle's best, and any log-probability is the oracle's."""
    assert outputs
    for output in outputs:
        prompt, generated = output["prompt_token_ids"], output["token_ids"]
        assert generated
        expected = oracle_logprobs(oracle, prompt + generated)[len(prompt) - 1 : -1]
        chosen = expected[range(len(generated)), generated]
        assert (expected.amax(-1) - chosen).max() <= tolerance / 20  # only a tie may fall the other way
        if "logprobs" in output:
            assert (torch.tensor(output["logprobs"]) - chosen).abs().max() <= tolerance
