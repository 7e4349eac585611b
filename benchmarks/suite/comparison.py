"""The rows of the speed table, and how saved measurements of them compare with peers and the floor."""

import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.peers import PEER_NAMES
from benchmarks.report import FORMAT_VERSION
from benchmarks.tables import Column, Row, table
from benchmarks.timing import LEAST_NOISE
from nanovllm.options.engine_config import EngineConfig

FACTS = json.loads(Path(__file__).with_name("cases.json").read_bytes())
NOT_INSTALLED = "not installed"
TIMES = "\N{MULTIPLICATION SIGN}"
_COMMON = [Column("name", "row"), Column("runs", "runs", "d"), Column("ours", "ours")]
_NOTE = Column("note", "note")
SPEED_COLUMNS = [
    *_COMMON,
    Column("vllm", "vLLM"),
    Column("vllm_ratio", "speed-up", ".2f"),
    Column("sglang", "SGLang"),
    Column("sglang_ratio", "speed-up", ".2f"),
    Column("floor_share", "share of floor", ".0%"),
    _NOTE,
]
COST_COLUMNS = [*_COMMON, Column("plain", "plain"), Column("cost", "extra time", "+.1%"), _NOTE]


@dataclass(frozen=True)
class Case:
    """A row of cases.json."""

    model: str
    workload: str
    variant: str = ""
    figure: str = "seconds"  # the key of a measurement that the row shows; `floor` is in its unit
    options: dict[str, Any] = field(default_factory=dict)
    sampling: dict[str, Any] = field(default_factory=dict)
    text: bool = False
    flash: bool = False
    vllm_kv: str | None = None  # this and the next are the options of the peers' rows
    vllm_quantization: str | None = None
    floor: float | None = None
    is_cost: bool = False  # it is compared with the plain row of its model and workload, not with vLLM
    is_main: bool = False  # it runs by default
    label: str | None = None  # its name in the chart; a row without one is only in the table

    @property
    def name(self) -> str:
        return f"{self.model} {self.workload}, {self.variant}".removesuffix(", ")

    def speed_up(self, ours: float, other: float) -> float:
        return ours / other if self.figure == "decode_tok_s" else other / ours

    def show(self, value: float) -> str:
        if self.figure == "decode_tok_s":
            return f"{value:,.0f} tok/s"
        return f"{value * 1e3:.2f} ms" if self.figure == "first_token_s" else f"{value:.{2 + (value < 1)}f} s"


CASES = [Case(**values) for values in FACTS["cases"]]


def read_report(path: Path, engine: str | None = None) -> Row:
    """A suite's report, or with `engine`, that of a plain run of that engine."""
    try:
        report = json.loads(path.expanduser().read_bytes())
        kind = report["format_version"], report["benchmark"], report.get("engine")
    except (ValueError, KeyError, TypeError, RecursionError):
        kind = None
    if kind != (FORMAT_VERSION, "bench" if engine else "suite", engine):
        raise ValueError(
            f"{path} is not a report of bench.py {f'--engine {engine}' if engine else '--suite'}"
        )
    return report


def machine(report: Row) -> tuple[str | None, str, str]:
    """Figures compare only where this is the same."""
    return report["hardware"]["gpu"], report["hardware"]["cpu"], report["size"]


def check_same_machine(peers: Sequence[Row], reports: Sequence[Row]) -> None:
    for theirs in peers:
        if machine(theirs) not in map(machine, reports):
            raise ValueError(
                f"--{theirs['engine']}-json needs a run on the same GPU and CPU, at the same size: "
                f"it has {machine(theirs)}, and ours {machine(reports[-1])}"
            )


def compare(reports: Sequence[Row], peers: Sequence[Row] = ()) -> list[Row]:
    """A line for each case that the reports hold. A later report's row replaces an earlier one's."""
    saved = (report.get(f"{peer}_reports", []) for report in reports for peer in PEER_NAMES)
    peers = [*itertools.chain(*saved), *peers]
    latest: dict[str, tuple[Row, Row]] = {}
    for report in reports:
        for row in report["rows"]:
            if row.get("status") != NOT_INSTALLED or row["name"] not in latest:
                latest[row["name"]] = row, report

    lines = []
    for case in (case for case in CASES if case.name in latest):
        row, report = latest[case.name]
        ours, gpu = row.get(case.figure), report["hardware"]["gpu"]
        line: Row = {"name": case.name, "case": case, "runs": row.get("runs"), "machine": machine(report)}
        line |= {"note": row.get("status"), "error": row.get("error")}
        if ours and not case.is_cost:
            line |= _against_peers(case, ours, [each for each in peers if machine(each) == machine(report)])
            if case.floor and report["size"] == "full" and FACTS["floor_gpu"] in (gpu or ""):
                line["floor_share"] = case.speed_up(ours, case.floor)
        elif ours:
            plain, its_report = latest.get(f"{case.model} {case.workload}", ({}, report))
            if "seconds" in plain and machine(its_report) == machine(report):
                line |= {"plain": case.show(plain["seconds"]), "cost": ours / plain["seconds"] - 1}
            else:
                line["note"] = "needs the plain row"
        lines.append({**line, "ours": ours and case.show(ours)})
    return lines


def _against_peers(case: Case, ours: float, reports: Sequence[Row]) -> Row:
    """Each peer's figure for this case, with our speed-up and its version. Its latest report counts."""
    cells: Row = {}
    wanted = case.workload, case.vllm_kv, case.vllm_quantization
    for report in (each for each in reports if each["model"]["name"].split("/")[-1] == case.model):
        for row in report["rows"]:
            config, peer = EngineConfig(case.model, **row["options"]), report["engine"]
            work = row["workload"], config.kv_cache_quant, config.quantization
            if work == wanted and (theirs := row.get(case.figure)):
                cells[peer], cells[f"{peer}_ratio"] = case.show(theirs), case.speed_up(ours, theirs)
                cells[f"{peer}_version"] = report.get("software", {}).get(peer) or "of unknown version"
    least = min((cells[f"{peer}_ratio"] for peer in PEER_NAMES if peer in cells), default=math.inf)
    if least <= 1 + LEAST_NOISE:
        cells["note"] = "a tie, within noise" if least >= 1 - LEAST_NOISE else "we are slower"
    return cells


def title(lines: Sequence[Row]) -> str:
    machines = dict.fromkeys(line["machine"] for line in lines)
    places = dict.fromkeys(f"{gpu or cpu}, {size} size" for gpu, cpu, size in machines)
    return f"nanovllm on {'; '.join(places)}, random weights"


def markdown(lines: Sequence[Row]) -> str:
    parts = [title(lines)]
    if speeds := [line for line in lines if not line["case"].is_cost]:
        parts.append(table(speeds, SPEED_COLUMNS))
    if costs := [line for line in lines if line["case"].is_cost]:
        parts.append(table(costs, COST_COLUMNS))
    notes = [f"{line['name']} failed: {line['error']}" for line in lines if line["error"]]
    for peer, name in PEER_NAMES.items():
        if versions := _versions(lines, peer):
            notes.append(f"{name} {versions} ran on the same machine.")
    if any("floor_share" in line for line in lines):
        notes.append(f"Floor: {FACTS['floor']}.")
    return "\n\n".join([*parts, "\n".join(f"- {note}" for note in notes)]).rstrip() + "\n"


def _versions(lines: Sequence[Row], peer: str) -> str:
    return " and ".join(dict.fromkeys(line[f"{peer}_version"] for line in lines if peer in line))


def draw_chart(path: Path, lines: Sequence[Row]) -> None:
    """A bar for each line's speed-up, and a line at vLLM's speed. It needs matplotlib."""
    from matplotlib.figure import Figure

    lines = [line for line in lines if line["case"].label] or lines
    names = [
        f"{case.label}, {case.model}" if case.label else case.name for case in (x["case"] for x in lines)
    ]
    ratios = [line["vllm_ratio"] for line in lines]
    figure = Figure((8.5, 1.3 + 0.38 * len(lines)), layout="constrained")
    panel = figure.subplots()
    panel.barh(names, ratios, 0.66, color="#2b6cb0")
    for row, ratio in enumerate(ratios):
        label = "a tie" if abs(ratio - 1) <= LEAST_NOISE else f"{ratio:.2f}{TIMES}"
        panel.text(0.04, row, label, color="white", verticalalignment="center")
    panel.axvline(1, color="#dd6b20", linewidth=1.5)
    panel.set_xticks([1], [f"vLLM {_versions(lines, 'vllm')}"])
    panel.set_xlim(0, max(1, *ratios) * 1.02)
    panel.invert_yaxis()
    panel.tick_params(left=False)
    panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"Speed of {title(lines)}", fontweight="bold")
    figure.savefig(path, dpi=150)
