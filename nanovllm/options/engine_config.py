"""The engine's options. They are validated here, and aliases are replaced by their standard names."""

import os
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

from pydantic import Field

from nanovllm.options import checks
from nanovllm.options.chat_template import TemplateSource
from nanovllm.options.checks import Count, Flag, Integer, Location, Number, Positive, Text, parsed_as
from nanovllm.options.speculative_config import read_speculative_config
from nanovllm.options.vllm_names import explain_unknown

KV_CACHE_MODES = ("int8", "fp8_e4m3fn", "fp8_e5m2")
_KV_CACHE_ALIASES = {
    False: None, "none": None, "auto": None, True: "int8", "fp8": "fp8_e4m3fn", "fp8_e4m3": "fp8_e4m3fn",
}  # fmt: skip
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_Device = Annotated[str, Field(pattern="^(auto|cpu|cuda(:[0-9]{1,3})?)$")]


@dataclass
class EngineConfig:
    """docs/api.md describes each option. None means that the engine works the value out at start-up."""

    model: Location
    device: Annotated[str, parsed_as(_Device, "'auto', 'cpu', 'cuda' or 'cuda:N'")] = "auto"
    dtype: Annotated[str, parsed_as(Literal["auto", "bfloat16", "float16", "float32"])] = "auto"
    revision: Text | None = None
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    max_model_len: Positive | None = None
    max_num_seqs: Positive | None = None
    max_num_batched_tokens: Positive | None = None
    gpu_memory_utilization: Annotated[Number, Field(gt=0, le=1)] = 0.9
    kvcache_block_size: Annotated[Positive, Field(le=65_536)] = 16
    num_kvcache_blocks: Positive | None = None
    enable_prefix_caching: Flag = True
    cache_aware: Flag = True
    kv_cache_quant: Annotated[str, parsed_as(Literal[KV_CACHE_MODES])] | None = None
    quantization: Literal["fp8", "fp8_w8a8", "awq", "gptq", "compressed-tensors", "mxfp4"] | None = None
    attention_backend: Literal["auto", "triton", "flash_attn", "torch"] = "auto"
    enforce_eager: Flag = False
    tensor_parallel_size: Positive = 1
    seed: Integer | None = None
    shared_prefix_attention: Flag = True
    speculative_config: dict[str, Any] | None = None
    num_state_copies: Count | None = None
    adapter: Location | None = None
    batch_invariant: Flag = False
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = "raw_logprobs"
    tool_call_parser: Literal[
        "auto", "hermes", "qwen3_xml", "llama3_json", "minicpm5", "mistral", "gemma4", "openai"
    ] = "auto"
    chat_template: TemplateSource | None = None
    reasoning_parser: Text | None = None  # vLLM's launch commands name one. Reasoning is always split off
    hf_overrides: dict[str, Any] | None = None
    download_dir: Location | None = None
    language_model_only: Flag = False
    mm_processor_kwargs: dict[str, Any] | None = None

    @classmethod
    def from_options(cls, model: str | os.PathLike[str], **options: Any) -> "EngineConfig":
        """Like the constructor, but accepts vLLM's names, and suggests the closest name for a typo."""
        options.pop("trust_remote_code", None)  # a checkpoint's code is never run
        if "kv_cache_dtype" in options:
            if "kv_cache_quant" in options:
                raise TypeError("kv_cache_dtype is another name for kv_cache_quant: give only one")
            options["kv_cache_quant"] = options.pop("kv_cache_dtype")
        names = [field.name for field in fields(cls)]
        if unknown := sorted(options.keys() - names):
            raise TypeError(explain_unknown(unknown[0], names))
        return cls(model, **options)

    def __post_init__(self) -> None:
        # str() also takes a torch.device and a torch.dtype, without importing torch.
        self.device, dtype = str(self.device), str(self.dtype).removeprefix("torch.")
        self.dtype = _DTYPE_ALIASES.get(dtype, dtype)
        if isinstance(self.kv_cache_quant, str | bool):
            self.kv_cache_quant = _KV_CACHE_ALIASES.get(self.kv_cache_quant, self.kv_cache_quant)
        checks.parse_fields(self, EngineConfig)
        if self.speculative_config is not None:
            self.speculative_config = read_speculative_config(self.speculative_config).as_dict()
        if self.batch_invariant:
            self._check_invariance()

    def _check_invariance(self) -> None:
        """These options bring in another library's sums, whose order we cannot fix."""
        for name, is_refused in (
            ("tensor_parallel_size", self.tensor_parallel_size > 1),
            ("attention_backend", self.attention_backend == "flash_attn"),
            ("quantization", self.quantization == "fp8_w8a8"),
        ):
            if is_refused:
                raise ValueError(f"batch_invariant=True does not work with {name}={getattr(self, name)!r}")
