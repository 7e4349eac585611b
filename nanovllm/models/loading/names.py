"""The names of tensors. Checkpoints spell them in several ways, and the loader knows only one."""

import re

# Path components that wrappers insert: torch.compile, DDP, FSDP, activation checkpointing and TRL.
_WRAPPERS = {
    "_orig_mod", "module", "_fsdp_wrapped_module", "_fpw_module", "_checkpoint_wrapped_module",
    "_forward_module", "pretrained_model",
}  # fmt: skip
# Where other model classes keep what a ...ForCausalLM keeps under "model.". The bare model has no prefix.
_BODY = re.compile(r"^((model\.)?language_model\.|(?=(embed_tokens|layers|norm)\.))")
# We compute RoPE frequencies and activation and KV scales ourselves.
_REDUNDANT = re.compile(r".*\.(rotary_emb\.inv_freq|input_scale|activation_scale|[kv]_scale)")
# Parts that generating text does not need: a value head, a vision tower, a multi-token prediction head.
_SPARE = re.compile(r"(v_head|value_head|(model\.)?visual|mtp)\..*")


def plain_name(name: str) -> str:
    """The name that the tensor has in transformers' ...ForCausalLM, with nothing wrapped around it."""
    name = ".".join(word for word in name.split(".") if word not in _WRAPPERS)
    return _BODY.sub("model.", name, count=1)


def is_redundant(name: str) -> bool:
    return bool(_REDUNDANT.fullmatch(name))


def is_spare(name: str) -> bool:
    return bool(_SPARE.fullmatch(name))


def some_of(names: list[str]) -> str:
    """For a message: the first few names, and how many others there are."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
