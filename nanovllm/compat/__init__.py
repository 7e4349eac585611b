"""vLLM's offline interface, so that its scripts and nano-vllm's run here. See docs/migrating.md."""

from nanovllm.compat.vllm_llm import LLM, SamplingParams, TextPrompt, TokensPrompt
from nanovllm.compat.vllm_outputs import CompletionOutput, Logprob, RequestOutput
from nanovllm.options.structured_outputs import StructuredOutputsParams

__all__ = [
    "LLM", "CompletionOutput", "Logprob", "RequestOutput", "SamplingParams", "StructuredOutputsParams",
    "TextPrompt", "TokensPrompt",
]  # fmt: skip
