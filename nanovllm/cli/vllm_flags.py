"""vLLM's flags, so that its launch commands work. vllm_names.py says what becomes of each."""

import argparse
import json
from contextlib import suppress
from dataclasses import fields
from typing import Any

from nanovllm.options import vllm_names
from nanovllm.options.engine_config import EngineConfig
from nanovllm.options.flags import engine_options

_OURS = {"served_model_name", *(field.name for field in fields(EngineConfig))}
_OPTIONS = [name for name in ("kv_cache_dtype", "trust_remote_code", *vllm_names.NAMES) if name not in _OURS]
# These belong to vLLM's server. They ask for what we do anyway, or only change its log.
_UNUSED = [
    "enable_auto_tool_choice", "enable_prompt_tokens_details", "enable_log_requests", "disable_log_requests",
    "disable_uvicorn_access_log", "uvicorn_log_level",
]  # fmt: skip
_SWITCHES = "enable_", "disable_", "async_", "calculate_", "skip_", "trust_", "use_"


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    hidden: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
    parser.add_argument("-tp", dest="tensor_parallel_size", type=int, **hidden)
    for name in *_OPTIONS, *_UNUSED:
        how = {"action": argparse.BooleanOptionalAction} if name.startswith(_SWITCHES) else {"type": _value}
        parser.add_argument("--" + name.replace("_", "-"), **(hidden | how))


def all_engine_options(args: argparse.Namespace) -> dict[str, Any]:
    """Those that were given under our names or under vLLM's."""
    given = {name: value for name, value in vars(args).items() if name in _OPTIONS}
    return vllm_names.translate(engine_options(args) | given)


def _value(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return text
