"""Does this row's result depend on its batch?"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from ulprit.commands.diff.command import BATCH, of_traces, with_findings
from ulprit.commands.diff.reader import Trace
from ulprit.commands.diff.returned import compared, on_the_host
from ulprit.errors import UsageError
from ulprit.frontends.arrays import keeping_state
from ulprit.report.model import Report
from ulprit.session.trace.writer import tracing


def _leaves(value: Any) -> list[Any]:
    if is_dataclass(value) and not isinstance(value, Mapping | type):
        value = [getattr(value, each.name) for each in fields(value)]
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else None
    return [value] if items is None else [leaf for item in items for leaf in _leaves(item)]


def _row_of(value: Any, row: int, rows: int) -> Any:
    if isinstance(value, Mapping):
        return {name: _row_of(item, row, rows) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_row_of(item, row, rows) for item in value]
    return value[row : row + 1] if getattr(value, "shape", ())[:1] == (rows,) else value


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
            with keeping_state(function), checked() as reports[side], tracing(Path(scratch, side), batch):
                result = function(*own)
            results.append(on_the_host(result))
        names = f"row {row} alone", f"the batch of {rows}"
        returned = compared(results[0], results[1], row, rows)
        traces = Trace(Path(scratch, "A")), Trace(Path(scratch, "B"))
        return with_findings(of_traces(*traces, names, BATCH, returned), reports)
