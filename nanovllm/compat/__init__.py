"""vLLM's offline interface, so that its scripts and nano-vllm's run here. See docs/migrating.md."""

import sys

from nanovllm.compat.vllm_llm import (
    LLM,
    PoolingParams,
    RequestOutputKind,
    SamplingParams,
    TextPrompt,
    TokensPrompt,
)
from nanovllm.compat.vllm_outputs import CompletionOutput, Logprob, RequestOutput
from nanovllm.options.structured_outputs import StructuredOutputsParams

__all__ = [
    "LLM", "CompletionOutput", "Logprob", "PoolingParams", "RequestOutput", "RequestOutputKind",
    "SamplingParams", "StructuredOutputsParams", "TextPrompt", "TokensPrompt",
]  # fmt: skip

# Scripts also import these names from three of vLLM's modules. Here each of those is this package.
sampling_params = outputs = inputs = sys.modules[__name__]
sys.modules.update(
    {f"{__name__}.{name}": sys.modules[__name__] for name in ("sampling_params", "outputs", "inputs")}
)
