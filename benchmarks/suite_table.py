"""The rows of the speed table, and how saved measurements of them compare with vLLM and the targets."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.report import FORMAT_VERSION
from benchmarks.tables import Column, Row, table
from nanovllm.config import EngineConfig

FACTS = json.loads(Path(__file__).with_name("suite.json").read_bytes())
NOT_INSTALLED = "not installed"
TIMES = "\N{MULTIPLICATION SIGN}"
_COMMON = [Column("name", "row"), Column("runs", "runs", "d"), Column("ours", "ours")]
SPEED_COLUMNS = [
    *_COMMON,
    Column("vllm", "vLLM"),
    Column("source", "vLLM's figure"),
    Column("ratio", "speed-up", ".2f"),
    Column("target", "target", ".2f"),
    Column("result", "result"),
    Column("floor_share", "share of floor", ".0%"),
]
COST_COLUMNS = [
    *_COMMON,
    Column("plain", "plain"),
    Column("cost", "extra time", "+.1%"),
    Column("limit", "limit", ".0%"),
    Column("result", "result"),
]


@dataclass(frozen=True)
class Case:
    """A row of suite.json. One with no `target` is a cost over the plain row of its model and workload."""

    model: str
    workload: str
    variant: str = ""
    figure: str = "seconds"  # the key of a measurement that the row shows; `recorded` and `floor` match it
    options: dict[str, Any] = field(default_factory=dict)
    sampling: dict[str, Any] = field(default_factory=dict)
    text: bool = False
    flash: bool = False
    vllm_kv: str | None = None
    recorded: float | None = None  # vLLM's
    floor: float | None = None
    target: float | None = None
    limit: float | None = None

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


def check_same_machine(vllm_reports: Sequence[Row], reports: Sequence[Row]) -> None:
    for theirs in vllm_reports:
        if machine(theirs) not in map(machine, reports):
            raise ValueError(
                f"--vllm-json needs a run on the same GPU and CPU, at the same size: "
                f"it has {machine(theirs)}, and ours {machine(reports[-1])}"
            )


def compare(reports: Sequence[Row], vllm_reports: Sequence[Row] = ()) -> list[Row]:
    """A line for each case that the reports hold. A later report's row replaces an earlier one's."""
    vllm_reports = [*(theirs for report in reports for theirs in report["vllm_reports"]), *vllm_reports]
    latest: dict[str, tuple[Row, Row]] = {}
    for report in reports:
        for row in report["rows"]:
            if row.get("status") != NOT_INSTALLED or row["name"] not in latest:
                latest[row["name"]] = row, report

    lines = []
    for case in (case for case in CASES if case.name in latest):
        row, report = latest[case.name]
        ours, gpu = row.get(case.figure), report["hardware"]["gpu"]
        line: Row = {"name": case.name, "target": case.target, "limit": case.limit, "runs": row.get("runs")}
        line |= {"result": row.get("status"), "error": row.get("error"), "machine": machine(report)}
        if ours and case.target:
            is_full = report["size"] == "full"
            theirs, source = _measured_by_vllm(case, report, vllm_reports), "same machine"
            if not theirs and is_full:
                theirs, source = case.recorded, "recorded"
            if theirs:
                ratio = case.speed_up(ours, theirs)
                line |= {"vllm": case.show(theirs), "source": source, "ratio": ratio}
                line["result"] = "met" if ratio >= case.target else "MISSED"
            if case.floor and is_full and FACTS["recorded_gpu"] in (gpu or ""):
                line["floor_share"] = case.speed_up(ours, case.floor)
        elif ours:
            plain, its_report = latest.get(f"{case.model} {case.workload}", ({}, report))
            if "seconds" in plain and machine(its_report) == machine(report):
                line |= {"plain": case.show(plain["seconds"]), "cost": ours / plain["seconds"] - 1}
                line["result"] = case.limit and ("met" if line["cost"] <= case.limit else "MISSED")
            else:
                line["result"] = "needs the plain row"
        lines.append({**line, "ours": ours and case.show(ours)})
    return lines


def _measured_by_vllm(case: Case, ours: Row, vllm_reports: Sequence[Row]) -> float | None:
    for report in reversed(vllm_reports):
        if machine(report) == machine(ours) and report["model"]["name"].split("/")[-1] == case.model:
            for row in report["rows"]:
                config = EngineConfig(case.model, **row["options"])
                storage = config.kv_cache_quant, config.quantization
                if row["workload"] == case.workload and storage == (case.vllm_kv, None):
                    return row.get(case.figure)
    return None


def title(lines: Sequence[Row]) -> str:
    machines = dict.fromkeys(line["machine"] for line in lines)
    places = dict.fromkeys(f"{gpu or cpu}, {size} size" for gpu, cpu, size in machines)
    return f"nanovllm on {'; '.join(places)}, random weights"


def markdown(lines: Sequence[Row]) -> str:
    parts = [title(lines)]
    if speeds := [line for line in lines if line["target"]]:
        parts.append(table(speeds, SPEED_COLUMNS))
    if costs := [line for line in lines if not line["target"]]:
        parts.append(table(costs, COST_COLUMNS))
    notes = [f"{line['name']} failed: {line['error']}" for line in lines if line["error"]]
    if recorded := [line for line in lines if line.get("source") == "recorded"]:
        notes.append(f"Recorded: {FACTS['recorded']}.")
        if any(FACTS["recorded_gpu"] not in (line["machine"][0] or "") for line in recorded):
            notes.append("Ours ran on another device, so a ratio to a recorded figure is not like for like.")
    if any("floor_share" in line for line in lines):
        notes.append(f"Floor: {FACTS['floor']}.")
    if any(line["machine"][2] != "full" for line in speeds):
        notes.append("vLLM's recorded figures and the floors hold only at the full size.")
    if results := [line["result"] for line in lines if line["result"] in ("met", "MISSED")]:
        notes.append(f"Met: {results.count('met')} of the {len(results)} targets and limits compared.")
    return "\n\n".join([*parts, "\n".join(f"- {note}" for note in notes)]).rstrip() + "\n"


def draw_chart(path: Path, lines: Sequence[Row]) -> None:
    """A bar for each line that has a ratio, from vLLM's speed to ours. It needs matplotlib."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    colors = {"met": "#2b6cb0", "MISSED": "#dd6b20"}
    figure = Figure((9.5, 1.5 + 0.28 * len(lines)), layout="constrained")
    panel = figure.subplots()
    labels, previous = [], None
    for y, line in enumerate(lines):
        ratio, target = line["ratio"], line["target"]
        model, label = line["name"].split(" ", 1)
        labels.append(label + (" *" if line["source"] == "recorded" else ""))
        if model != previous:
            panel.axhline(y - 0.5, color="#cccccc", linewidth=0.8)
            place = {"xycoords": ("axes fraction", "data"), "ha": "right", "va": "center"}
            panel.annotate(model, (1, y), fontweight="bold", **place)  # type: ignore[arg-type]
            previous = model
        panel.barh(y, ratio - 1, 0.66, left=1, color=colors[line["result"]])
        panel.vlines(target, y - 0.42, y + 0.42, color="black", linewidth=1.8)
        text = f"{ratio:.2f}{TIMES}" + ("" if line["result"] == "met" else f", misses {target:g}{TIMES}")
        color = "black" if line["result"] == "met" else "#b04a08"
        panel.text(max(ratio, target, 1) * 1.03, y, text, va="center", fontsize=9, color=color)
    ends = [1, *(line[key] for line in lines for key in ("ratio", "target"))]
    ticks = [0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24]
    panel.set_xscale("log")
    panel.set_xticks(ticks, [f"{tick:g}{TIMES}" for tick in ticks])
    panel.set_yticks(range(len(lines)), labels)
    panel.set(xlim=(min(ends) / 1.08, max(ends) * 2.1), ylim=(len(lines) - 0.4, -0.6))
    note = f"\n* against a recorded figure: {FACTS['recorded']}" if any("*" in x for x in labels) else ""
    panel.set_xlabel(f"speed over vLLM's (log scale){note}", fontsize=9)
    panel.axvline(1, color="#666666", linewidth=1, zorder=1)
    panel.minorticks_off()
    panel.tick_params(left=False, labelsize=9)
    panel.spines[["top", "right", "left"]].set_visible(False)
    keys = [
        *(Patch(color=color) for color in colors.values()),
        Line2D([], [], color="k", marker="|", ms=12, mew=1.8, ls=""),
    ]
    figure.legend(
        keys, ["target met", "target missed", "target"], loc="outside lower center", ncols=3, frameon=False
    )
    figure.suptitle(title(lines), fontweight="bold")
    figure.savefig(path, dpi=150)
