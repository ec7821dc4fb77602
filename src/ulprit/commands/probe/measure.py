"""All measurements of one device, as the `probe` field of report.json."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from ulprit.commands.probe import functions, rounding, sums
from ulprit.commands.probe.invariance import invariance
from ulprit.numerics.formats import DType
from ulprit.session.device import Device, LackingError

Probe: TypeAlias = dict[str, Any]
Curves: TypeAlias = dict[str, list[tuple[float, float]]]  # by function: its errors in float32
DTYPES: list[DType] = list(map(np.dtype, (np.float32, np.float64, np.float16, ml_dtypes.bfloat16)))
PARTS = ("elementwise", "matmul", "convolution", "sum", "functions", "ops")


def measure(device: Device, in_threads: bool = True) -> tuple[Probe, Curves]:
    """What the device lacks is left out. A process that is exiting cannot start threads."""
    if device.compiles and in_threads:
        with ThreadPoolExecutor() as pool:
            measured = list(pool.map(partial(_of_a_dtype, device), DTYPES))
    else:
        measured = [_of_a_dtype(device, dtype) for dtype in DTYPES]
    found = {dtype.name: parts for dtype, (parts, _) in zip(DTYPES, measured, strict=True)}
    if (single := found["float32"].get("elementwise")) is None:
        raise LackingError(f"{device.name} cannot add and multiply float32")
    headline = {"rounding_mode": single["rounding_mode"], "flushes_subnormals": single["share_flushed"] > 0}
    parts = {part: {dtype: own[part] for dtype, own in found.items() if part in own} for part in PARTS}
    return {"device": device.name, **headline, **parts}, measured[0][1]


def _of_a_dtype(device: Device, dtype: DType) -> tuple[dict[str, Any], Curves]:
    parts, errors = dict[str, Any](), dict[str, Any]()

    def note(table: dict[str, Any], name: str, measurement: Callable[..., Any], *args: Any) -> None:
        with suppress(LackingError), np.errstate(all="ignore"), device.own_arithmetic():
            table[name] = measurement(device, *args, dtype)

    note(parts, "elementwise", rounding.elementwise)
    if not parts:
        return {}, {}
    for op in ("matmul", "convolution"):
        note(parts, op, sums.product, op)
    note(parts, "sum", sums.total)
    note(parts, "ops", invariance)
    for name in functions.FUNCTIONS:
        note(errors, name, functions.errors, name)
    parts["functions"] = {name: facts for name, (facts, _) in errors.items()}
    for name in functions.COMPOSITES:
        note(parts["functions"], name, functions.composite, name)
    return parts, {name: curve for name, (_, curve) in errors.items()}
