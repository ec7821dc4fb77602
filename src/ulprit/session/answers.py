"""Which calls are worth keeping as known answers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

LEAST_TELLING = 1 / 16  # chosen: share of the elements


def are_dull(library: Any, arrays: Sequence[Any]) -> bool:
    """Nearly all zero or not finite, as after a dummy batch or an overflow. A faulty kernel may well get those right.

    `library` is NumPy or one like it, and the arrays are of floating point.
    """
    telling = sum(int((library.isfinite(each) & (each != 0)).sum()) for each in arrays)
    return telling < LEAST_TELLING * sum(math.prod(each.shape) for each in arrays)
