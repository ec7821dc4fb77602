"""Subnormal numbers on a device that takes them for zero."""

from __future__ import annotations

from typing import Any

import numpy as np

from ulprit.judging.graph import Value
from ulprit.numerics.formats import FLOAT32


def flushed(zero: float, array: Any, value: Any) -> Any:
    """Narrower types are computed in float32, so only what is subnormal there is flushed."""
    if not isinstance(value, Value) or (own := value.format) is None or np.asarray(array).dtype.kind in "biu":
        return array
    array, least = np.array(array), min(own.smallest_normal, FLOAT32.smallest_normal)
    for part in (array.real, array.imag) if np.iscomplexobj(array) else (array,):
        part[(np.abs(part) < least) & (part != 0)] *= zero
    return array
