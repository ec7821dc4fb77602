"""An array's errors, reduced to what a page can draw. Pooling takes the maximum, so no wrong element is lost."""

from __future__ import annotations

import numpy as np

from ulprit.numerics.comparison import Measure
from ulprit.numerics.formats import Array, widen
from ulprit.report.diagnosis import MAP_LEVELS, ErrorMap, Picture

MOST_CELLS = 64, 96  # chosen: rows and columns that a page can show
ZOOMED_CELLS = 15, 31  # chosen: odd, so that the worst element is in the middle
SMALLEST_POWER, LARGEST_POWER = -30, 40  # chosen: of two, in the histogram


def draw(measure: Measure) -> Picture:
    """Of the whole output, or of the measured part where the output is too large for a map."""
    ratios = measure.ratio if measure.frame is None or measure.frame.ratios is None else measure.frame.ratios
    ratio = ratios.reshape(-1, ratios.shape[-1] if ratios.ndim else 1)
    whole = _pooled(ratio, 0, 0)
    zoom = None
    if (whole.block_rows, whole.block_columns) != (1, 1):
        worst = np.unravel_index(np.argmax(ratio), ratio.shape)
        top, left = (
            max(0, min(int(at) - cells // 2, size - cells))
            for at, cells, size in zip(worst, ZOOMED_CELLS, ratio.shape, strict=True)
        )
        zoom = _pooled(ratio[top : top + ZOOMED_CELLS[0], left : left + ZOOMED_CELLS[1]], top, left)
    limits = np.exp2(np.arange(SMALLEST_POWER, LARGEST_POWER))
    counts = np.zeros(limits.size + 1, np.int64)
    for part in np.array_split(ratio.ravel(), 1 + ratio.size // 2**20):
        wide = widen(part)
        counts += np.bincount(np.searchsorted(limits, wide[(wide > 0) & np.isfinite(wide)]), minlength=counts.size)
    histogram = [(SMALLEST_POWER + at, int(count)) for at, count in enumerate(counts) if count]
    without_error = ratio.size - int(np.count_nonzero(ratio))
    infinite = ratio.size - without_error - int(counts.sum())
    return Picture(list(ratios.shape), whole, zoom, histogram, without_error, infinite)


def _pooled(ratio: Array, top: int, left: int) -> ErrorMap:
    rows, columns = ratio.shape
    blocks = [-(-size // most) for size, most in zip(ratio.shape, MOST_CELLS, strict=True)]
    for axis, block in enumerate(blocks):
        ratio = np.maximum.reduceat(ratio, np.arange(0, ratio.shape[axis], block), axis)
    levels = np.searchsorted(MAP_LEVELS[:-1], widen(ratio))
    return ErrorMap(top, left, rows, columns, blocks[0], blocks[1], ["".join(map(str, row)) for row in levels])
