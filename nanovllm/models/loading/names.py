"""The names of tensors. Checkpoints spell them in several ways, and the loader knows only one."""

import re
from collections.abc import Iterable

from nanovllm.models.config import ModelConfig

EMBEDDING, LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"
# Path components that wrappers insert: torch.compile, DDP, FSDP, activation checkpointing, TRL and PEFT.
_WRAPPERS = {
    "_orig_mod", "module", "_fsdp_wrapped_module", "_fpw_module", "_checkpoint_wrapped_module",
    "_forward_module", "pretrained_model", "base_layer", "original_module", "token_adapter",
}  # fmt: skip
# Where other model classes keep what a ...ForCausalLM keeps under "model.". The bare model has no prefix.
_BODY = re.compile(
    r"^((model\.)?(language|text)_model\.(model\.)?|(?=(embed_tokens\w*|per_layer_\w+|layers|norm)\.))"
)
# We compute RoPE frequencies and activation and KV scales ourselves. Megatron leaves `_extra_state`.
_REDUNDANT = re.compile(
    r".*\.((original_)?inv_freq|(input|activation|prob|kv|[qkv])_(scale|zero_point)|_extra_state)"
)
# Parts that generating text does not need: a value head, a vision tower, a multi-token prediction head.
_TOWERS = r"visual|vision_\w+|audio_tower|embed_(vision|audio)|multi_modal_projector|connector|merger"
_SPARE = re.compile(rf"(v_head|value_head|(model\.)?({_TOWERS})|mtp)\..*")


def plain_name(name: str) -> str:
    """The name that the tensor has in transformers' ...ForCausalLM, with nothing wrapped around it."""
    name = ".".join(word for word in name.split(".") if word not in _WRAPPERS)
    name = name.replace(".q_gate_proj.", ".q_proj.")  # transformers renames it while it holds MiniCPM5-MoE
    name = name.replace("language_model.lm_head.", "lm_head.")
    # And it renames the image embedder of Gemma 4 12B.
    name = name.replace("vision_embedder.", "embed_vision.").replace(".multimodal_embedder.", ".")
    return _BODY.sub("model.", name.removeprefix("base_model.model."), count=1)


def without_redundant(names: Iterable[str], model: ModelConfig) -> list[str]:
    """Some files also hold weights for the keys and values of layers that read another layer's."""
    readers = (index for index, layer in enumerate(model.layers) if layer.only_queries)
    unused = tuple(f"model.layers.{index}.self_attn.{kind}_" for index in readers for kind in "kv")
    return [name for name in names if not (_REDUNDANT.fullmatch(name) or name.startswith(unused))]


def is_spare(name: str) -> bool:
    return bool(_SPARE.fullmatch(name))


def is_tower(name: str) -> bool:
    return bool(re.match(rf"(model\.)?({_TOWERS})\.", name))


def likely_cause(unknown: list[str]) -> str:
    """For a message about tensors that the model has no place for: a sentence to append, or nothing."""
    if any(".lora_" in name for name in unknown):
        return ". These are a LoRA adapter's: give the PEFT model or its folder, or call merge_and_unload()"
    if any(name.startswith(("score.", "classifier.")) for name in unknown):
        return ". That is a reward model's head: 'architectures' must be a ...ForSequenceClassification"
    return ""


def some_of(names: list[str]) -> str:
    """For a message: the first few names, and how many others there are."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
