"""An installed vLLM or SGLang, at its own defaults, behind as much of LLM's interface as timing needs.

Neither gives times of single requests: they keep those only with their statistics on, at a cost.
"""

import argparse
import gc
import importlib
import json
import os
import time
from collections.abc import Callable, Collection
from functools import partial
from types import ModuleType
from typing import Any

from nanovllm import LLM, SamplingParams
from nanovllm.options.engine_config import EngineConfig

PEER_NAMES = {"vllm": "vLLM", "sglang": "SGLang"}
_SAME_NAME = (
    "dtype", "revision", "load_format", "max_model_len", "max_num_seqs", "max_num_batched_tokens",
    "gpu_memory_utilization", "enable_prefix_caching", "quantization", "enforce_eager", "seed",
    "tensor_parallel_size",
)  # fmt: skip
_OPTION_NAMES = {
    "vllm": {
        **{name: name for name in _SAME_NAME},
        "kv_cache_quant": "kv_cache_dtype",
        "kvcache_block_size": "block_size",
        "num_kvcache_blocks": "num_gpu_blocks_override",
    },
    "sglang": {
        **{name: name for name in ("dtype", "revision", "load_format", "quantization")},
        "max_model_len": "context_length",
        "max_num_seqs": "max_running_requests",
        "tensor_parallel_size": "tp_size",
    },
}
_CACHE_TYPES = {None: "auto", "fp8_e4m3fn": "fp8", "fp8_e5m2": "fp8_e5m2"}


def _arguments(peer: str, model: str, options: dict[str, Any]) -> dict[str, Any]:
    """Our options under the peer's names. One that it lacks is refused, lest it skew the comparison."""
    config, names = EngineConfig(model, **options), _OPTION_NAMES[peer]
    arguments = {}
    for name in options:
        value = getattr(config, name)
        if name == "device" and value in ("auto", "cuda"):
            continue  # that is where it runs anyway
        if name not in names or (name == "kv_cache_quant" and value not in _CACHE_TYPES):
            raise ValueError(f"--engine {peer} has no counterpart of {name}={value!r}")
        arguments[names[name]] = _CACHE_TYPES[value] if name == "kv_cache_quant" else value
    if config.load_format == "dummy":
        arguments["skip_tokenizer_init"] = True
    return arguments


def _installed(peer: str) -> ModuleType:
    try:
        return importlib.import_module(peer)
    except ImportError as error:
        raise ValueError(f"--engine {peer} needs {PEER_NAMES[peer]} (pip install {peer}): {error}") from None


def _empty_cache(attempt: Callable[[], bool]) -> None:
    """A peer refuses while its last step is still running. With a warm cache, it would look faster."""
    for _ in range(100):
        if attempt():
            return
        time.sleep(0.05)
    raise ValueError("the peer would not empty its prefix cache")


class Vllm:
    def __init__(self, own_options: dict[str, Any], model: str, **options: Any) -> None:
        arguments = _arguments("vllm", model, options) | own_options
        is_dummy = arguments.get("load_format") == "dummy"
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # CUDA does not survive a fork
        if is_dummy:  # apply_model sends our function to vLLM's own process, which takes this consent
            os.environ.setdefault("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")
        vllm = _installed("vllm")
        self.sampling_params = vllm.SamplingParams
        self._llm = vllm.LLM(model, **arguments)
        if is_dummy:
            self._llm.apply_model(_draw_weights_like_ours)

    def generate(self, prompts: list[list[int]], params: list[Any], use_tqdm: bool) -> dict[str, Any]:
        results = self._llm.generate(
            [{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=use_tqdm
        )
        return {"outputs": list(map(_output_of, results))}

    def chat(self, conversations: list[Any], params: Any, use_tqdm: bool) -> dict[str, Any]:
        return {"outputs": list(map(_output_of, self._llm.chat(conversations, params, use_tqdm=use_tqdm)))}

    def reset_prefix_cache(self) -> None:
        _empty_cache(lambda: self._llm.reset_prefix_cache() is not False)

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()
        del self._llm
        gc.collect()


def _output_of(result: Any) -> dict[str, Any]:
    return {
        "prompt_token_ids": result.prompt_token_ids,
        "token_ids": result.outputs[0].token_ids,
        "num_cached_tokens": result.num_cached_tokens or 0,
    }


def _draw_weights_like_ours(model: Any) -> None:
    """With vLLM's dummy weights, which are all near zero, a router would pick the same experts every time."""
    for weight in model.parameters():
        if weight.is_floating_point() and weight.element_size() == 2:
            if weight.dim() == 1:
                weight.data.fill_(1)
            else:
                weight.data.normal_(std=0.02)


class Sglang:
    """Its dummy weights stay near zero, so with those only a dense model gives a fair time."""

    def __init__(self, own_options: dict[str, Any], model: str, **options: Any) -> None:
        arguments = _arguments("sglang", model, options) | own_options
        self._engine = _installed("sglang").Engine(model_path=model, **arguments)

    def generate(
        self, prompts: list[list[int]], params: list[SamplingParams], use_tqdm: bool
    ) -> dict[str, Any]:
        results = self._engine.generate(
            input_ids=prompts,
            sampling_params=[
                {"temperature": each.temperature, "max_new_tokens": each.max_tokens, "ignore_eos": True}
                for each in params
            ],
            return_logprob=params[0].logprobs is not None,  # a workload's requests all ask for the same
            top_logprobs_num=params[0].logprobs,
        )
        return {
            "outputs": [
                {
                    "token_ids": each["output_ids"][-each["meta_info"]["completion_tokens"] :],
                    "num_cached_tokens": each["meta_info"]["cached_tokens"],
                }
                for each in results
            ]
        }

    def reset_prefix_cache(self) -> None:
        _empty_cache(lambda: self._engine.flush_cache().success)

    def close(self) -> None:
        self._engine.shutdown()


def add_peer_flags(parser: argparse.ArgumentParser, peers: Collection[str] = PEER_NAMES) -> None:
    parser.add_argument("--engine", choices=["nanovllm", *peers], default="nanovllm")
    parser.add_argument(
        "--peer-options", type=json.loads, default={}, metavar="JSON", help="passed to a peer as they are"
    )


def chosen_engine(args: argparse.Namespace, **peer_defaults: Any) -> Callable[..., Any]:
    """What to call in place of `LLM`."""
    if not isinstance(args.peer_options, dict) or (args.peer_options and args.engine == "nanovllm"):
        raise ValueError("--peer-options takes a JSON object, and needs --engine to name a peer")
    if args.engine == "nanovllm":
        return LLM
    return partial({"vllm": Vllm, "sglang": Sglang}[args.engine], peer_defaults | args.peer_options)
