"""Rows of a report as a table."""

from collections.abc import Sequence
from typing import Any, NamedTuple

Row = dict[str, Any]


class Column(NamedTuple):
    key: str
    title: str
    spec: str = ""  # for format(); a column without one is text
    scale: float = 1

    def text(self, row: Row) -> str:
        if self.key in row.get("within_noise", ()):
            return "noise"
        value = row.get(self.key)
        return "-" if value is None else format(value * self.scale, self.spec) if self.spec else str(value)

    def occurs_in(self, rows: Sequence[Row]) -> bool:
        return any(row.get(self.key) is not None for row in rows)


def table(rows: Sequence[Row], columns: Sequence[Column]) -> str:
    """Markdown that is aligned for a terminal too. A column that no row has is left out."""
    lines: list[list[str]] = [[] for _ in range(len(rows) + 2)]
    for column in columns:
        if column.occurs_in(rows):
            cells = [column.text(row) for row in rows]
            width = max(3, *map(len, [column.title, *cells]))
            rule = "-" * (width - 1) + (":" if column.spec else "-")
            for line, cell in zip(lines, [column.title, rule, *cells]):
                line.append(cell.rjust(width) if column.spec else cell.ljust(width))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


# What timing.measure() gives for a batch in which requests share context.
BATCH_COLUMNS = [
    Column("hit_rate", "hit rate", ".1%"),
    Column("ttft_first_s", "first TTFT s", ".3f"),
    Column("ttft_p50_s", "median TTFT s", ".3f"),
    Column("ttft_p99_s", "p99 TTFT s", ".3f"),
    Column("decode_p50_s", "median decode s", ".3f"),
    Column("seconds", "total s", ".3f"),
]
