"""Tiny random Qwen3.5 models. They forget slowly, so that a wrong state shows many tokens later."""

from pathlib import Path

import torch

from tests.support import TINY, Tiny

HYBRID = TINY | {
    "num_hidden_layers": 3, "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "linear_key_head_dim": 16, "linear_value_head_dim": 16,
}  # fmt: skip
EXPERTS = {
    "num_experts": 4, "num_experts_per_tok": 2,
    "moe_intermediate_size": 32, "shared_expert_intermediate_size": 48,
}  # fmt: skip


def tiny_hybrid(folder, moe=False, seed=0, **overrides):
    """Save a text-only model, with no tokenizer."""
    import transformers

    family = "Qwen3_5Moe" if moe else "Qwen3_5"
    config = getattr(transformers, f"{family}TextConfig")(**HYBRID | (EXPERTS if moe else {}) | overrides)
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.copy_(torch.linspace(-7, -2, len(parameter)))
        elif "norm" in name:
            middle = 1 if "linear_attn" in name else 0
            parameter.uniform_(middle - 0.5, middle + 0.5, generator=generator)
        else:
            parameter.normal_(0, 1.2 * parameter.shape[-1] ** -0.5, generator=generator)
    model.save_pretrained(folder)
    return Tiny(Path(folder), model)
