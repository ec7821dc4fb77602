"""All measurements of one device, as the `probe` field of report.json."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from ulprit.probing import functions, rounding, sums
from ulprit.probing.device import Device, LackingError
from ulprit.probing.invariance import invariance

Probe: TypeAlias = dict[str, Any]
Curves: TypeAlias = dict[str, list[tuple[float, float]]]  # by function: its errors in float32
DTYPES = (np.float32, np.float64, np.float16, ml_dtypes.bfloat16)


def measure(device: Device) -> tuple[Probe, Curves]:
    """What the device lacks is left out."""
    probe: Probe = {part: {} for part in ("elementwise", "matmul", "convolution", "sum", "functions", "ops")}
    curves: Curves = {}

    def note(table: dict[str, Any], name: str, measurement: Callable[..., Any], *args: Any) -> None:
        with suppress(LackingError), np.errstate(all="ignore"), device.own_arithmetic():
            table[name] = measurement(device, *args)

    for dtype in map(np.dtype, DTYPES):
        note(probe["elementwise"], dtype.name, rounding.elementwise, dtype)
        if dtype.name not in probe["elementwise"]:
            continue
        for op in ("matmul", "convolution"):
            note(probe[op], dtype.name, sums.product, op, dtype)
        note(probe["sum"], dtype.name, sums.total, dtype)
        note(probe["ops"], dtype.name, invariance, dtype)
        measured: dict[str, Any] = {}
        for name in functions.FUNCTIONS:
            note(measured, name, functions.errors, name, dtype)
        own = probe["functions"][dtype.name] = {name: facts for name, (facts, _) in measured.items()}
        curves = curves or {name: curve for name, (_, curve) in measured.items()}
        for name in functions.COMPOSITES:
            note(own, name, functions.composite, name, dtype)
    if (single := probe["elementwise"].get("float32")) is None:
        raise LackingError(f"{device.name} cannot add and multiply float32")
    headline = {"rounding_mode": single["rounding_mode"], "flushes_subnormals": single["share_flushed"] > 0}
    return {"device": device.name, **headline, **probe}, curves
