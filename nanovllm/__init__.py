"""An LLM inference engine that you can read in an evening."""

from typing import TYPE_CHECKING, Any

from nanovllm.options.sampling_params import SamplingParams
from nanovllm.options.structured_outputs import StructuredOutputsParams
from nanovllm.retrieval.planner import plan_contexts

if TYPE_CHECKING:
    from nanovllm.async_llm import AsyncLLM
    from nanovllm.llm import LLM

__all__ = ["LLM", "AsyncLLM", "SamplingParams", "StructuredOutputsParams", "plan_contexts"]


def __getattr__(name: str) -> Any:
    # torch takes seconds to import, so it waits until someone asks for LLM.
    if name == "LLM":
        from nanovllm.llm import LLM

        return LLM
    if name == "AsyncLLM":
        from nanovllm.async_llm import AsyncLLM

        return AsyncLLM
    raise AttributeError(f"module 'nanovllm' has no attribute {name!r}")
