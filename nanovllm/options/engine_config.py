"""The engine's options. They are validated here, and aliases are replaced by their standard names."""

import os
import re
from dataclasses import dataclass, fields
from typing import Any

from nanovllm.options import checks
from nanovllm.options.speculative_config import read_speculative_config
from nanovllm.options.vllm_names import explain_unknown

KV_CACHE_MODES = ("int8", "fp8_e4m3fn", "fp8_e5m2")
QUANTIZATIONS = "fp8", "fp8_w8a8", "awq", "gptq", "compressed-tensors"
_KV_CACHE_ALIASES = {
    None: None, False: None, "none": None, "auto": None,
    True: "int8", "fp8": "fp8_e4m3fn", "fp8_e4m3": "fp8_e4m3fn",
}  # fmt: skip
_TOOL_CALL_PARSERS = "auto", "hermes", "qwen3_xml", "llama3_json", "minicpm5"
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}


@dataclass
class EngineConfig:
    """docs/api.md describes each option. None means that the engine works the value out at start-up."""

    model: str | os.PathLike[str]
    device: str = "auto"
    dtype: str = "auto"
    revision: str | None = None
    load_format: str = "auto"
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float = 0.9
    kvcache_block_size: int = 16
    num_kvcache_blocks: int | None = None
    enable_prefix_caching: bool = True
    cache_aware: bool = True
    kv_cache_quant: str | None = None
    quantization: str | None = None
    attention_backend: str = "auto"
    enforce_eager: bool = False
    tensor_parallel_size: int = 1
    seed: int | None = None
    shared_prefix_attention: bool = True
    speculative_config: dict[str, Any] | None = None
    num_state_copies: int | None = None
    adapter: str | os.PathLike[str] | None = None
    batch_invariant: bool = False
    logprobs_mode: str = "raw_logprobs"
    tool_call_parser: str = "auto"
    reasoning_parser: str | None = None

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
        if not isinstance(self.model, str | os.PathLike) or self.model == "":
            raise checks.refuse("model", "a folder or a Hugging Face id", self.model)
        if not isinstance(self.adapter, str | os.PathLike | None) or self.adapter == "":
            raise checks.refuse("adapter", "a folder or a Hugging Face id", self.adapter)
        if not isinstance(self.revision, str | None):
            raise checks.refuse("revision", "a string", self.revision)
        # str() also takes a torch.device and a torch.dtype, without importing torch.
        self.device = str(self.device)
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3})?", self.device):
            raise checks.refuse("device", "'auto', 'cpu', 'cuda' or 'cuda:N'", self.device)
        self.dtype = str(self.dtype).removeprefix("torch.")
        self.dtype = _DTYPE_ALIASES.get(self.dtype, self.dtype)
        checks.choice("dtype", self.dtype, ("auto", "bfloat16", "float16", "float32"))
        checks.choice("load_format", self.load_format, ("auto", "safetensors", "dummy"))
        checks.choice("quantization", self.quantization, (None, *QUANTIZATIONS))
        checks.choice("attention_backend", self.attention_backend, ("auto", "triton", "flash_attn", "torch"))
        if isinstance(self.kv_cache_quant, str | bool):
            self.kv_cache_quant = _KV_CACHE_ALIASES.get(self.kv_cache_quant, self.kv_cache_quant)
        checks.choice("kv_cache_quant", self.kv_cache_quant, (None, *KV_CACHE_MODES))
        checks.choice("tool_call_parser", self.tool_call_parser, _TOOL_CALL_PARSERS)
        checks.choice("reasoning_parser", self.reasoning_parser, (None, "auto", "qwen3", "deepseek_r1"))
        checks.positive("gpu_memory_utilization", self.gpu_memory_utilization, high=1)
        self.kvcache_block_size = checks.integer("kvcache_block_size", self.kvcache_block_size, 1, 65_536)
        self.tensor_parallel_size = checks.integer("tensor_parallel_size", self.tensor_parallel_size, 1)
        for name in "max_model_len", "max_num_seqs", "max_num_batched_tokens", "num_kvcache_blocks":
            setattr(self, name, checks.integer_or_none(name, getattr(self, name), 1))
        for name in "enable_prefix_caching", "cache_aware", "enforce_eager", "shared_prefix_attention":
            checks.flag(name, getattr(self, name))
        self.num_state_copies = checks.integer_or_none("num_state_copies", self.num_state_copies, 0)
        self.seed = checks.integer_or_none("seed", self.seed)
        if self.speculative_config is not None:
            self.speculative_config = read_speculative_config(self.speculative_config).as_dict()
        checks.choice("logprobs_mode", self.logprobs_mode, ("raw_logprobs", "processed_logprobs"))
        if checks.flag("batch_invariant", self.batch_invariant):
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
