"""What a command has to say beyond its findings, as plain data that the terminal and the page both show."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Curve:
    name: str
    points: list[tuple[float, float]]


@dataclass(frozen=True)
class Plot:
    """Points or curves, with labelled ticks. `guides` are vertical lines."""

    title: str
    caption: str
    x_label: str
    y_label: str
    points: list[tuple[float, float]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    guides: list[tuple[float, str]] = field(default_factory=list)
    curves: list[Curve] = field(default_factory=list)

    @property
    def all_points(self) -> list[tuple[float, float]]:
        return [*self.points, *(point for each in self.curves for point in each.points)]


@dataclass(frozen=True)
class Section:
    """The table's first row is its header. Only the page has the plots."""

    title: str
    lines: list[str] = field(default_factory=list)
    table: list[list[str]] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    labelled: list[tuple[str, str]] = field(default_factory=list)

    def as_text(self) -> list[str]:
        widths = [max(map(len, column)) for column in zip(*self.table, strict=False)]
        rows = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in self.table]
        rows += [f"{label:<10} {text}" for label, text in self.labelled]
        return [f"{self.title}:", *(f"   {line}" for line in [*rows, *self.lines])]
