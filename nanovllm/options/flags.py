"""Every engine option as a command-line flag, derived from EngineConfig so that the two cannot disagree."""

import argparse
import json
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

from nanovllm.options.engine_config import EngineConfig

_OPTIONS = [field for field in fields(EngineConfig) if field.name != "model"]

TRACE_HELP = "write a timeline of the steps: .html for a browser, or .json for Perfetto"


def trace_file(name: str) -> Path:
    """Checked before the run, whose trace would otherwise be lost."""
    if (path := Path(name)).suffix.lower() not in (".html", ".json") or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{name} is not an .html or .json file in a folder that exists")
    return path


def add_engine_flags(parser: argparse.ArgumentParser, omit: Collection[str] = ()) -> None:
    """Add `--max-model-len N`, `--no-enable-prefix-caching` and the rest. EngineConfig checks the values."""
    group = parser.add_argument_group("engine options", "docs/api.md describes each")
    types = get_type_hints(EngineConfig)
    for option in _OPTIONS:
        if option.name in omit:
            continue
        kind = (get_args(types[option.name]) or [types[option.name]])[0]  # int, of `int | None`
        how: dict[str, Any] = {"metavar": "NAME"}
        if kind in (int, float):
            how = {"type": kind, "metavar": "N" if kind is int else "X"}
        elif get_origin(kind) is dict:
            how = {"type": _json, "metavar": "JSON"}
        group.add_argument(
            "--" + option.name.replace("_", "-"),
            default=argparse.SUPPRESS,
            help=None if option.default is None else f"default: {option.default}",
            **({"action": argparse.BooleanOptionalAction} if kind is bool else how),
        )


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    """The options that were given, ready for `LLM(model, **options)`."""
    return {option.name: getattr(args, option.name) for option in _OPTIONS if hasattr(args, option.name)}
