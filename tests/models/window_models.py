"""Tiny random models of the families that have sliding windows."""

import torch

from tests.support import VOCAB, tiny_model

WINDOW = 24
SLIDING, FULL = "sliding_attention", "full_attention"
_GEMMA = {"sliding_window": WINDOW, "tie_word_embeddings": True, "pad_token_id": 0}
_GEMMA4 = {**_GEMMA, "global_head_dim": 64, "final_logit_softcapping": 3.0}
_LINEAR_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e3},
    FULL: {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
}
# By name: transformers' model class, its config class, the kinds of layer, and the other settings.
MODELS = {
    "mistral": ("Mistral", "Mistral", None, {"sliding_window": WINDOW}),
    "gpt-oss": (
        "GptOss", "GptOss", [SLIDING, FULL],
        {"sliding_window": WINDOW, "num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 64},
    ),
    "gemma3": (
        "Gemma3", "Gemma3Text", [SLIDING, SLIDING, FULL],
        {**_GEMMA, "query_pre_attn_scalar": 50, "rope_parameters": _LINEAR_ROPE},
    ),
    "gemma4-small": (  # as E2B
        "Gemma4", "Gemma4Text", [SLIDING, SLIDING, FULL, SLIDING, FULL],
        {
            **_GEMMA4, "num_key_value_heads": 1, "num_kv_shared_layers": 2, "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCAB,
        },
    ),
    "gemma4-experts": (  # as 26B-A4B
        "Gemma4", "Gemma4Text", [SLIDING, SLIDING, FULL],
        {
            **_GEMMA4, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True,
            "num_global_key_value_heads": 1, "enable_moe_block": True, "num_experts": 6, "top_k_experts": 2,
            "moe_intermediate_size": 64,
        },
    ),
    "gemma4-unified": (  # as 12B
        "Gemma4Unified", "Gemma4UnifiedText", [SLIDING, FULL],
        {**_GEMMA4, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
}  # fmt: skip


def tiny_windowed(folder, name, seed=0, **overrides):
    family, config, kinds, values = MODELS[name]
    layers = {"layer_types": list(kinds), "num_hidden_layers": len(kinds)} if kinds else {}
    model = tiny_model(folder, family, seed, config_class=config, **{**layers, **values, **overrides})
    generator = torch.Generator().manual_seed(seed)
    for key, tensor in model.oracle.state_dict().items():
        if key.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
            tensor.uniform_(0.5, 1.5, generator=generator)
        elif key.endswith(("sinks", "gate_up_proj_bias")):  # large enough to matter, and to be clamped
            tensor.normal_(0, 4, generator=generator)
        elif key.endswith("q_norm.weight") and family.startswith("Gemma4"):  # it does not scale its scores
            tensor.mul_(0.25)
        elif key.endswith(("router.proj.weight", "router.weight")):
            tensor.mul_(4)
    model.oracle.save_pretrained(folder)
    return model
