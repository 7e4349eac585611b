"""How every script starts: its flags, its model and size, and its engines."""

import argparse
import gc
import io
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.inputs.word_tokenizer import with_word_tokenizer
from benchmarks.timing import warm_up
from benchmarks.workloads import MAX_MODEL_LEN, SIZES
from example import MODEL_HELP, default_model
from nanovllm import LLM
from nanovllm.models.loading.checkpoint import Checkpoint, open_checkpoint
from nanovllm.options import checks
from nanovllm.options.engine_config import EngineConfig
from nanovllm.options.flags import TRACE_HELP, add_engine_flags, engine_options, trace_file
from nanovllm.runtime.devices import choose_device, choose_dtype
from nanovllm.text.tokenizer import Tokenizer


def make_parser(
    description: str | None, omit: Collection[str] = (), model: str | None = None
) -> argparse.ArgumentParser:
    """`omit` names the engine options that the script varies itself, and `model` a default of its own."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=model, help=f"default: {model}" if model else MODEL_HELP)
    parser.add_argument("--size", choices=SIZES, help="default: full on a GPU, small on a CPU")
    parser.add_argument(
        "--runs", type=int, metavar="N", help="default: 3, or 2 if a run takes over 3 s; bench.py on a CPU: 1"
    )
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="default: a new file in results/; a chart goes beside it"
    )
    parser.add_argument("--trace", type=trace_file, metavar="FILE", help=f"{TRACE_HELP}, of the last engine")
    add_engine_flags(parser, omit)
    return parser


@dataclass(frozen=True)
class Setup:
    """What the flags come to, once the defaults are filled in."""

    options: dict[str, Any]
    checkpoint: Checkpoint
    device: torch.device
    dtype: str
    size: str
    runs: int | None
    trace: Path | None = None

    @classmethod
    def from_args(cls, args: argparse.Namespace, compares: bool = False) -> "Setup":
        """A script that `compares` times needs several runs at any size, to tell a gain from noise."""
        options = engine_options(args)
        if args.runs is not None:
            checks.integer("--runs", args.runs, 1)
        model = default_model(options.get("device", "auto")) if args.model is None else args.model
        config = EngineConfig(model, **options)
        device, checkpoint = choose_device(config.device), open_checkpoint(config)
        dtype = str(choose_dtype(config.dtype, checkpoint.model, device)).removeprefix("torch.")
        size = args.size or ("small" if device.type == "cpu" else "full")
        if size == "small" and not args.size:
            print(
                "On a CPU the workloads are small, to finish in a few minutes. --size full runs them whole."
            )
        runs = args.runs or (1 if size == "small" and not compares else None)
        return cls(options, checkpoint, device, dtype, size, runs, args.trace)

    def options_for(
        self, pool_tokens: int | None = None, max_model_len: int = MAX_MODEL_LEN
    ) -> dict[str, Any]:
        """The options of one engine. A pool size that the user gave goes before the workload's."""
        options = dict(self.options)
        length = min(max_model_len, self.checkpoint.model.max_positions)
        if pool_tokens or "num_kvcache_blocks" in options:
            block_size = options.setdefault("kvcache_block_size", EngineConfig.kvcache_block_size)
            num_blocks = options.setdefault("num_kvcache_blocks", -(-(pool_tokens or 0) // block_size))
            length = min(length, num_blocks * block_size)
        return {"max_model_len": length, **options}

    @contextmanager
    def engine(self, options: dict[str, Any], kind: Callable[..., Any] = LLM) -> Iterator[Any]:
        """A warm engine, which is closed afterwards, so that the next one finds the memory free."""
        if self.device.type == "cuda" and kind is LLM:
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.device)
        with closing(kind(str(self.checkpoint.folder), **options)) as llm:
            warm_up(llm, "small" if self.device.type == "cpu" else self.size)  # a CPU has nothing to compile
            if not (self.trace and isinstance(llm, LLM)):
                yield llm
                return
            with llm.trace() as trace:
                yield llm
            trace.save(self.trace)

    def with_word_tokenizer(self, folder: Path) -> "Setup":
        """The same model, set up in the empty `folder` with a tokenizer that has a word for each id."""
        with_word_tokenizer(self.checkpoint.folder, folder, self.checkpoint.model.vocab_size)
        return replace(self, checkpoint=replace(self.checkpoint, folder=folder))

    def tokenizer(self) -> Tokenizer:
        """The one that the engines will use, so that bad input is found before any of them has loaded."""
        folder, model = self.checkpoint.folder, self.checkpoint.model
        return Tokenizer(folder, chat_needs_bos=model.chat_needs_bos)

    def memory(self, llm: LLM) -> dict[str, Any]:
        """The peak is what torch has held on this process's GPU since the engine began to load."""
        stats = llm.stats()
        return {
            "weight_bytes": stats["weight_bytes"],
            "kv_bytes_per_token": stats["kv_bytes_per_token"],
            "pool_tokens": stats["total_blocks"] * stats["block_size"],
            "peak_gpu_bytes": torch.cuda.max_memory_reserved(self.device)
            if self.device.type == "cuda"
            else None,
        }


def run_script(main: Callable[[], None]) -> None:
    """Bad input ends in one line, not in a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may say what the terminal cannot show
    try:
        main()
    except (ValueError, OSError) as error:
        sys.exit(f"{Path(sys.argv[0]).name}: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
