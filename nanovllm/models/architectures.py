"""Finds a checkpoint's model family, whatever class name a trainer has left in config.json."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from nanovllm.options import checks

_NOT_GENERATIVE = re.compile(r"For(\w+Classification|QuestionAnswering|\w*Reward\w*|Score)$")


def family_name(values: Mapping[str, Any], families: Collection[str]) -> str:
    """One of `families`, which are transformers' class names.

    A trainer writes the name of the class that it held, such as FSDPQwen2ForCausalLM or Qwen2Model.
    transformers goes by 'model_type', so we do too, unless the name points to another model altogether.
    """
    names = values.get("architectures")
    name = names[0] if isinstance(names, list) and names else names or ""
    if isinstance(name, str):
        if (plain := name.removeprefix("FSDP")) in families:
            return plain
        if _NOT_GENERATIVE.search(name):
            raise ValueError(f"'architectures' names {name}, which scores text and cannot generate it")
        stem = _stem(str(values.get("model_type")))
        is_variant = not name or stem in _stem(name) or name.startswith("PeftModel")
        has_own_code = bool(name and values.get("auto_map"))  # it may compute something else
        for family in families:
            if _stem(family) == stem and is_variant and not has_own_code:
                return family
    raise checks.refuse("'architectures'", f"one of {', '.join(families)}", name or None)


def _stem(name: str) -> str:
    """The same for a class and its model type: Qwen3MoeForCausalLM and qwen3_moe give qwen3moe."""
    return name.removesuffix("ForCausalLM").removesuffix("_text").replace("_", "").lower()
