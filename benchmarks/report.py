"""A benchmark's results, as JSON and as a table."""

import hashlib
import json
import os
import platform
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.script import Setup

# People keep these files. Keys may be added; renaming one, or changing what it means, takes a new version.
FORMAT_VERSION = 1
LIBRARIES = "nanovllm", "torch", "triton", "transformers", "vllm"
Row = dict[str, Any]


class Column(NamedTuple):
    key: str
    title: str
    spec: str = ""  # for format(); a column without one is text
    scale: float = 1

    def text(self, row: Row) -> str:
        value = row.get(self.key)
        return "-" if value is None else format(value * self.scale, self.spec) if self.spec else str(value)


class Report:
    """It is saved after every row, so a run that fails or is stopped keeps what it has measured."""

    def __init__(self, benchmark: str, setup: Setup, path: Path | None = None, **details: Any) -> None:
        now = datetime.now(timezone.utc)
        self.path = (path or Path("results", f"{benchmark}-{now:%Y%m%d-%H%M%S}.json")).expanduser()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if self.path.is_dir() or not os.access(
            self.path if self.path.exists() else self.path.parent, os.W_OK
        ):
            raise ValueError(
                f"cannot write the results to {self.path}: --json takes a file that can be written"
            )
        self.rows: list[Row] = []
        self.data = {
            "format_version": FORMAT_VERSION,
            "benchmark": benchmark,
            "created": now.isoformat(timespec="seconds"),
            "hardware": _hardware(setup.device),
            "software": _software(),
            "model": _model(setup),
            "size": setup.size,
            **details,
            "rows": self.rows,
        }

    @property
    def title(self) -> str:
        model, hardware = self.data["model"], self.data["hardware"]
        weights = ", random weights" if model["weights"] == "dummy" else ""
        device = hardware["gpu"] or f"CPU ({hardware['cpu']})"
        return f"{model['name']} ({model['dtype']}{weights}) on {device}, {self.data['size']} size"

    def add(self, row: Row) -> None:
        self.rows.append(row)
        self.path.write_text(json.dumps(self.data, indent=1, allow_nan=False) + "\n", encoding="utf-8")


def table(rows: Iterable[Row], columns: Sequence[Column]) -> str:
    """Markdown that is aligned for a terminal too. A column that no row has is left out."""
    rows = list(rows)
    lines: list[list[str]] = [[] for _ in range(len(rows) + 2)]
    for column in columns:
        if any(row.get(column.key) is not None for row in rows):
            cells = [column.text(row) for row in rows]
            width = max(3, *map(len, [column.title, *cells]))
            rule = "-" * (width - 1) + (":" if column.spec else "-")
            for line, cell in zip(lines, [column.title, rule, *cells]):
                line.append(cell.rjust(width) if column.spec else cell.ljust(width))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _hardware(device: torch.device) -> Row:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cpu = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    return {
        "gpu": gpu.name if gpu else None,
        "gpu_bytes": gpu.total_memory if gpu else None,
        "cpu": cpu,
        "cpu_threads": torch.get_num_threads(),
    }


def _software() -> Row:
    versions: Row = {
        "system": platform.system(),
        "python": platform.python_version(),
        "cuda": torch.version.cuda,
    }
    for name in LIBRARIES:
        versions[name] = None
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _model(setup: Setup) -> Row:
    """Which model it was, without saying where this machine keeps it."""
    folder = Path(os.path.abspath(setup.checkpoint.folder))
    name, revision = folder.name, None
    if folder.parent.name == "snapshots":  # the hub's cache: models--OWNER--NAME/snapshots/COMMIT
        name, revision = folder.parents[1].name.removeprefix("models--").replace("--", "/"), folder.name
    with suppress(OSError, IndexError):  # left by `hf download --local-dir`, with the commit first
        revision = (folder / ".cache/huggingface/download/config.json.metadata").read_text().split()[0]
    return {
        "name": name,
        "revision": revision,
        "config_sha256": hashlib.sha256((folder / "config.json").read_bytes()).hexdigest(),
        "dtype": setup.dtype,
        "weights": "dummy" if setup.options.get("load_format") == "dummy" else "real",
    }
