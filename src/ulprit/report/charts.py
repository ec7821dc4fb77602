"""The geometry of the page's pictures. The template draws it as SVG, which follows the page's colours."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from ulprit.report.diagnosis import MAP_LEVELS, ErrorMap, Picture, SizeScan
from ulprit.report.sections import Plot

WIDTH, LEFT, RIGHT, TOP, BOTTOM = 480, 62, 22, 12, 40  # chosen: pixels, with margins for the labels
PLOT_WIDTH = WIDTH - LEFT - RIGHT
FIRST_WRONG_LEVEL = MAP_LEVELS.index(1.0) + 1
LEGEND = ("0", "0.01", "0.1", "1", "10", "1,000", "10⁶", "more")
SMALLEST_MARK = 5  # chosen: so that one wrong cell is seen at once


@dataclass(frozen=True)
class Box:
    x: float
    y: float
    width: float
    height: float
    style: str
    title: str = ""


@dataclass
class Chart:
    """Ticks and guides are positions within the plot, with their labels."""

    plot_height: float
    x_label: str
    y_label: str
    boxes: list[Box] = field(default_factory=list)
    x_ticks: list[tuple[float, str]] = field(default_factory=list)
    y_ticks: list[tuple[float, str]] = field(default_factory=list)
    guides: list[tuple[float, str]] = field(default_factory=list)
    curves: dict[str, list[tuple[float, float]]] = field(default_factory=dict)


def error_map(area: ErrorMap, zoom: ErrorMap | None = None) -> Chart:
    """`zoom` is outlined on it."""
    rows, columns = max(area.rows, 1), max(area.columns, 1)
    height = min(260.0, max(36.0, 16.0 * len(area.cells)))
    down, across = height / rows, PLOT_WIDTH / columns
    chart = Chart(height, "column" if rows > 1 else "element", "row" if rows > 1 else "")
    for number, row in enumerate(area.cells):
        first = 0
        for level, run in itertools.groupby(row):
            last = first + len(list(run))
            top, left = number * area.block_rows, first * area.block_columns
            bottom, right = min(top + area.block_rows, rows), min(last * area.block_columns, columns)
            box = Box(left * across, top * down, (right - left) * across, (bottom - top) * down, f"l{level}")
            chart.boxes += [_at_least(box, SMALLEST_MARK) if level >= str(FIRST_WRONG_LEVEL) else box] * (level != "0")
            first = last
    chart.boxes.sort(key=lambda box: box.style)
    if zoom is not None:
        outline = Box(zoom.left * across, zoom.top * down, zoom.columns * across, zoom.rows * down, "zoomed")
        chart.boxes.append(_at_least(outline, 14))
    chart.x_ticks = [((at + 0.5) * across, str(area.left + at)) for at in _marks(columns, 4)]
    chart.y_ticks = [
        ((at + 0.5) * down, str(area.top + at)) for at in _marks(rows, 4 if height > 100 else 2) if rows > 1
    ]
    return chart


def scatter(plot: Plot) -> Chart:
    chart = Chart(160, plot.x_label, plot.y_label)

    def scale(axis: int, marks: list[tuple[float, str]], length: float) -> Callable[[float], float]:
        values = [point[axis] for point in plot.all_points] + [at for at, _ in marks]
        low, span = min(values), (max(values) - min(values)) or 1
        return lambda value: 4 + (length - 8) * (value - low) / span

    across, up = scale(0, plot.x_ticks + plot.guides, PLOT_WIDTH), scale(1, plot.y_ticks, chart.plot_height)
    chart.boxes = [Box(across(x) - 1.5, chart.plot_height - up(y) - 1.5, 3, 3, "l4") for x, y in plot.points]
    for curve in plot.curves:
        chart.curves[curve.name] = [(round(across(x), 1), round(chart.plot_height - up(y), 1)) for x, y in curve.points]
    chart.x_ticks, chart.guides = ([(across(x), label) for x, label in each] for each in (plot.x_ticks, plot.guides))
    chart.y_ticks = [(chart.plot_height - up(y), label) for y, label in plot.y_ticks]
    return chart


def _at_least(box: Box, size: float) -> Box:
    width, height = max(box.width, size), max(box.height, size)
    return Box(box.x - (width - box.width) / 2, box.y - (height - box.height) / 2, width, height, box.style)


def _marks(size: int, parts: int) -> list[int]:
    return sorted({min(size - 1, size * part // parts) for part in range(parts + 1)})


def histogram(picture: Picture) -> Chart:
    """Counts on a log scale, since a fault is a few elements beside millions. The outer bars stand apart."""
    powers = [power for power, _ in picture.histogram]
    low, high = max(-60, min([*powers, 0]) - 2), min(60, max([*powers, 0]) + 1)
    slot = PLOT_WIDTH / (high - low + max(6, (high - low) // 3))
    side = (PLOT_WIDTH - slot * (high - low)) / 2
    bars = [
        (side + (power - 1 - low) * slot, count, power > 0, f"up to {2.0**power:.3g}")
        for power, count in picture.histogram
        if low < power <= high
    ]
    bars.append((2, picture.without_error, False, "no error"))
    bars.append((PLOT_WIDTH - slot - 2, picture.infinitely_wrong, True, "NaN, infinite, or where no error is allowed"))
    decades = math.ceil(math.log10(max(10, *(count for _, count, _, _ in bars))))
    chart = Chart(130, "error over allowance", "elements")

    def height(count: float) -> float:
        return 130 * (math.log10(count) + 0.3) / (decades + 0.3)

    chart.boxes = [
        Box(x + 0.5, 130 - height(count), slot - 1, height(count), "bad" if is_wrong else "good", f"{count:,}: {title}")
        for x, count, is_wrong, title in bars
        if count > 0
    ]
    step = math.ceil((high - low) * math.log10(2) / 4)
    exponents = [
        each for each in range(-20, 20) if each % step == 0 and low + 0.5 <= each * math.log2(10) <= high - 0.5
    ]
    chart.x_ticks = [(side + (each * math.log2(10) - low) * slot, _power_of_ten(each)) for each in exponents]
    chart.x_ticks += [(2 + slot / 2, "0"), (PLOT_WIDTH - slot / 2 - 2, "∞")]
    chart.y_ticks = [(130 - height(10**each), _power_of_ten(each)) for each in range(0, decades + 1, 1 + decades // 5)]
    chart.guides = [(side - low * slot, "allowance")]
    return chart


def _power_of_ten(exponent: int) -> str:
    return f"{10.0**exponent:g}" if abs(exponent) <= 3 else f"1e{exponent}"


def size_plot(scan: SizeScan) -> Chart:
    """A trial stops at its first failure, so a size is wrong or right, and has no rate."""
    points = [point for point in scan.points if point.size > 0]
    octaves = math.log2(max(4, *(point.size for point in points), 0))

    def place(size: int) -> float:
        return 10 + (PLOT_WIDTH - 20) * math.log2(size) / octaves

    chart = Chart(80, f"size of {scan.dimension}", "", y_ticks=[(28, "wrong"), (62, "right")])
    for point in points:
        style, y = ("bad dot", 28) if point.failures else ("good dot", 62)
        title = f"{point.size}: {point.failures} of {point.runs} runs wrong"
        chart.boxes.append(Box(place(point.size) - 4, y - 4, 8, 8, style, title))
    chart.x_ticks = [(place(2**each), str(2**each)) for each in range(0, int(octaves) + 1, 1 + int(octaves) // 7)]
    if scan.first_wrong is not None and scan.first_wrong > 0:
        chart.guides = [(place(scan.first_wrong), f"from {scan.first_wrong}")]
    return chart


def telling(scans: list[SizeScan]) -> list[SizeScan]:
    """The dimensions whose size matters, or else one to show that it does not."""
    return [scan for scan in scans if not all(point.failures for point in scan.points)] or scans[:1]
