"""An LLM inference engine that you can read in an evening."""

from importlib import import_module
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
    if module := {"LLM": "llm", "AsyncLLM": "async_llm"}.get(name):
        return getattr(import_module(f"nanovllm.{module}"), name)
    raise AttributeError(f"module 'nanovllm' has no attribute {name!r}")
