"""All measurements of one device, as the `probe` field of report.json."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeAlias, TypeVar

import ml_dtypes
import numpy as np

from ulprit.commands.probe import functions, matrix_unit, rounding, sums
from ulprit.commands.probe.invariance import invariance
from ulprit.numerics.formats import DType
from ulprit.session.device import Device, LackingError
from ulprit.session.trace.probe import DeviceProbe, Elementwise, ProbedFunction

Found = TypeVar("Found")
Curves: TypeAlias = dict[str, list[tuple[float, float]]]  # by function: its errors in float32
DTYPES: list[DType] = list(map(np.dtype, (np.float32, np.float64, np.float16, ml_dtypes.bfloat16)))
FLOAT8: DType = np.dtype(ml_dtypes.float8_e5m2)  # the one with the range that the search takes
PARTS = ("elementwise", "matmul", "convolution", "sum", "functions", "ops", "matrix_units")


def measure(device: Device, in_threads: bool = True) -> tuple[DeviceProbe, Curves]:
    """A process that is exiting cannot start threads."""
    if device.compiles and in_threads:
        with ThreadPoolExecutor() as pool:
            measured = list(pool.map(partial(_of_a_dtype, device), DTYPES))
    else:
        measured = [_of_a_dtype(device, dtype) for dtype in DTYPES]
    if measured[0] is None:
        raise LackingError(f"{device.name} cannot add and multiply float32")
    for other, _ in filter(None, measured[1:]):
        for part in PARTS:
            getattr(measured[0][0], part).update(getattr(other, part))
    with suppress(LackingError), device.own_arithmetic():
        measured[0][0].matrix_units[FLOAT8.name] = {"matmul": matrix_unit.measure(device, "float8_matmul", FLOAT8)}
    return measured[0]


def _of_a_dtype(device: Device, dtype: DType) -> tuple[DeviceProbe, Curves] | None:
    def note(table: dict[str, Found], name: str, measurement: Callable[..., Found], *args: str) -> None:
        with suppress(LackingError), np.errstate(all="ignore"), device.own_arithmetic():
            table[name] = measurement(device, *args, dtype)

    note(elementwise := dict[str, Elementwise](), dtype.name, rounding.elementwise)
    if (own := elementwise.get(dtype.name)) is None:
        return None
    probe = DeviceProbe(device.name, own.rounding_mode, own.share_flushed > 0, elementwise)
    for op, table in probe.products.items():
        note(table, dtype.name, sums.product, op)
        note(probe.matrix_units.setdefault(dtype.name, {}), op, matrix_unit.measure, op)
    note(probe.sum, dtype.name, sums.total)
    note(probe.ops, dtype.name, invariance)
    errors: dict[str, tuple[ProbedFunction, list[tuple[float, float]]]] = {}
    for name in functions.FUNCTIONS:
        note(errors, name, functions.errors, name)
    probe.functions[dtype.name] = {name: found for name, (found, _) in errors.items()}
    for name in functions.COMPOSITES:
        note(probe.functions[dtype.name], name, functions.composite, name)
    return probe, {name: curve for name, (_, curve) in errors.items()}
