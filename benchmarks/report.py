"""A benchmark's results, with what is needed to repeat it, as JSON and as a chart."""

import hashlib
import json
import os
import platform
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks.charts import bar_chart, try_chart
from benchmarks.script import Setup
from benchmarks.tables import Column, Row

# People keep these files. Keys may be added; renaming one, or changing what it means, takes a new version.
FORMAT_VERSION = 1
LIBRARIES = "nanovllm", "torch", "triton", "transformers", "vllm", "sglang"


class Report:
    """It is saved after every row, so a run that fails or is stopped keeps what it has measured."""

    def __init__(self, benchmark: str, setup: Setup, path: Path | None = None, **details: Any) -> None:
        now = datetime.now(timezone.utc)
        self.path = (path or Path("results", f"{benchmark}-{now:%Y%m%d-%H%M%S}.json")).expanduser()
        _check_writable(self.path)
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

    def finish(self, label: str, columns: Sequence[Column], group: str | None = None) -> None:
        """Draw the chart beside the JSON. A row's `label` names its bar, and its `group` its panels."""
        print(f"Wrote {self.path}")
        path = self.path.with_name(self.path.name.removesuffix(".json") + ".png")
        groups: dict[str, list[Row]] = {}
        for row in self.rows:
            groups.setdefault(row[group] if group else "", []).append(row)
        try_chart(bar_chart, path, self.title, groups, label, columns)


def _check_writable(path: Path) -> None:
    """Before the work, not after it. Only a report is overwritten, in case --json was taken for an input."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"cannot write the results to {path}: --json takes a file that can be written")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if b'"format_version"' not in file.read(64):
                raise ValueError(f"--json would overwrite {path}, which is not a benchmark's report")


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
