"""Rows of a report as bars: a panel for each column, and a bar for each row."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.tables import Column, Row

MAX_PANELS_ACROSS = 4


def try_chart(draw: Callable[..., None], path: Path, *content: Any) -> None:
    """matplotlib is optional, and the figures are saved by now."""
    try:
        draw(path, *content)
    except ImportError:
        print("There is no chart: that needs matplotlib (pip install -e '.[charts]').")
    else:
        print(f"Wrote {path}")


def bar_chart(
    path: Path, title: str, groups: Mapping[str, Sequence[Row]], label: str, columns: Sequence[Column]
) -> None:
    """Each group gets panels of its own. `label` is the key that names a row. It needs matplotlib."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    columns = [column for column in columns if any(map(column.occurs_in, groups.values()))]
    down = -(-len(columns) // MAX_PANELS_ACROSS)
    across = -(-len(columns) // down)
    height = down * (0.9 + 0.32 * max(map(len, groups.values())))
    with rc_context({"text.parse_math": False, "font.size": 9}):  # a $ in a name is not a formula
        figure = Figure((max(2 + 2.6 * across, 8), 0.4 + height * len(groups)), layout="constrained")
        figure.suptitle(title)
        for part, (name, rows) in zip(figure.subfigures(len(groups), squeeze=False).flat, groups.items()):
            part.suptitle(name, fontweight="bold")
            panels = part.subplots(down, across, sharey=True, squeeze=False).ravel()
            for panel, column in zip(panels, columns):
                values = [
                    0 if column.text(row) in ("-", "noise") else row[column.key] * column.scale
                    for row in rows
                ]
                colors = ["#999999"] + ["#2b6cb0"] * (len(rows) - 1)  # the first row is the baseline
                bars = panel.barh([row[label] for row in rows], values, color=colors)
                panel.bar_label(bars, [column.text(row) for row in rows], padding=3)
                panel.set(title=column.title, xlim=(0, 1.35 * max(values) or 1), xticks=[])
                panel.tick_params(left=False)
                panel.spines[["top", "right", "bottom"]].set_visible(False)
            panels[0].invert_yaxis()
            for panel in panels[len(columns) :]:
                panel.set_axis_off()
        figure.savefig(path, dpi=130)
