"""Does this row's result depend on its batch?"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from ulprit.core.formats import Array, widen
from ulprit.core.rule import NoJudgement
from ulprit.errors import UsageError
from ulprit.kernels.frameworks import framework_of, to_host
from ulprit.report.model import Report
from ulprit.tracing.command import BATCH, of_traces, with_findings
from ulprit.tracing.comparison import relative_difference
from ulprit.tracing.reader import Trace
from ulprit.tracing.writer import tracing


def _leaves(value: Any) -> list[Any]:
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else None
    return [value] if items is None else [leaf for item in items for leaf in _leaves(item)]


def _row_of(value: Any, row: int, rows: int) -> Any:
    if isinstance(value, Mapping):
        return {name: _row_of(item, row, rows) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_row_of(item, row, rows) for item in value]
    return value[row : row + 1] if getattr(value, "shape", ())[:1] == (rows,) else value


def _on_the_host(result: Any) -> list[Array]:
    """Copies, since the next call may reuse a buffer."""
    arrays = []
    for leaf in filter(framework_of, _leaves(result)):
        with suppress(NoJudgement):  # a sparse tensor, say
            arrays.append(np.array(to_host(leaf)))
    return [each for each in arrays if each.dtype.kind not in "OUSMm"]


def _differences(alone: list[Array], in_a_batch: list[Array], row: int, rows: int) -> Iterator[tuple[str, float]]:
    for own, whole in zip(alone, in_a_batch, strict=False):
        if own.size and own.ndim and whole.shape == (rows * len(own), *own.shape[1:]):
            first, second = (np.ravel(widen(each)) * 1.0 for each in (own, np.split(whole, rows)[row]))
            yield own.dtype.name, float(relative_difference(first, second))


def batch_dependence(
    function: Callable[..., Any], args: Sequence[Any], row: int, checked: Callable[[], AbstractContextManager[Report]]
) -> Report:
    if not isinstance(args, list | tuple):
        raise UsageError("args must be the tuple of the function's arguments, like (batch,).")
    rows = next((each.shape[0] for each in _leaves(args) if getattr(each, "shape", ())), 0)
    if rows < 2 or not 0 <= row < rows:
        raise UsageError(f"the first array must have a batch of at least 2 with a row {row}, and it has {rows} rows.")
    with tempfile.TemporaryDirectory(prefix="ulprit-") as scratch:
        reports, results = {}, []
        for side, own, batch in (("A", _row_of(args, row, rows), None), ("B", args, (row, rows))):
            with checked() as reports[side], tracing(Path(scratch, side), batch):
                result = function(*own)
            results.append(_on_the_host(result))
        names = f"row {row} alone", f"the batch of {rows}"
        returned = list(_differences(results[0], results[1], row, rows))
        traces = Trace(Path(scratch, "A")), Trace(Path(scratch, "B"))
        return with_findings(of_traces(*traces, names, BATCH, returned), reports)
