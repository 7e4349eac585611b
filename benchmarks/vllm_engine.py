"""An installed vLLM, at its own defaults, behind as much of LLM's interface as timing needs."""

import gc
import os
from typing import Any

from nanovllm.options.engine_config import EngineConfig

_SAME_NAME = (
    "dtype", "revision", "load_format", "max_model_len", "max_num_seqs", "max_num_batched_tokens",
    "gpu_memory_utilization", "enable_prefix_caching", "quantization", "enforce_eager", "seed",
    "tensor_parallel_size",
)  # fmt: skip
_NAMES = {
    **{name: name for name in _SAME_NAME},
    "kv_cache_quant": "kv_cache_dtype",
    "kvcache_block_size": "block_size",
    "num_kvcache_blocks": "num_gpu_blocks_override",
}
_CACHE_TYPES = {None: "auto", "fp8_e4m3fn": "fp8", "fp8_e5m2": "fp8_e5m2"}


def vllm_arguments(model: str, options: dict[str, Any]) -> dict[str, Any]:
    """Our options under vLLM's names. One that it lacks is refused: dropping it would skew the comparison."""
    config = EngineConfig(model, **options)
    arguments = {}
    for name in options:
        value = getattr(config, name)
        if name == "device" and value in ("auto", "cuda"):
            continue  # that is where vLLM runs anyway
        if name not in _NAMES or (name == "kv_cache_quant" and value not in _CACHE_TYPES):
            raise ValueError(f"--engine vllm has no counterpart of {name}={value!r}")
        arguments[_NAMES[name]] = _CACHE_TYPES[value] if name == "kv_cache_quant" else value
    if config.load_format == "dummy":
        arguments["skip_tokenizer_init"] = True
    return arguments


class Vllm:
    """It gives no times of single requests: vLLM keeps those only with its statistics on, at a cost."""

    def __init__(self, model: str, **options: Any) -> None:
        arguments = vllm_arguments(model, options)
        is_dummy = arguments.get("load_format") == "dummy"
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # CUDA does not survive a fork
        if is_dummy:  # apply_model sends our function to vLLM's own process, which takes this consent
            os.environ.setdefault("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")
        try:
            import vllm
        except ImportError as error:
            raise ValueError(f"--engine vllm needs vLLM (pip install vllm): {error}") from None
        self.sampling_params = vllm.SamplingParams
        self._llm = vllm.LLM(model, **arguments)
        if is_dummy:
            self._llm.apply_model(_draw_weights_like_ours)

    def generate(self, prompts: list[list[int]], params: list[Any], use_tqdm: bool) -> dict[str, Any]:
        results = self._llm.generate(
            [{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=use_tqdm
        )
        return {
            "outputs": [
                {"token_ids": each.outputs[0].token_ids, "num_cached_tokens": each.num_cached_tokens or 0}
                for each in results
            ]
        }

    def reset_prefix_cache(self) -> None:
        self._llm.reset_prefix_cache()

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()
        del self._llm
        gc.collect()


def _draw_weights_like_ours(model: Any) -> None:
    """With vLLM's dummy weights, which are all near zero, a router would pick the same experts every time."""
    for weight in model.parameters():
        if weight.is_floating_point() and weight.element_size() == 2:
            if weight.dim() == 1:
                weight.data.fill_(1)
            else:
                weight.data.normal_(std=0.02)
