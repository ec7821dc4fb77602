"""A probe in plain words."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial

from ulprit.commands.probe.functions import FUNCTIONS
from ulprit.commands.probe.measure import Curves, Found
from ulprit.report.sections import Plot, Section
from ulprit.session.device import Change
from ulprit.session.trace.probe import DeviceProbe, Elementwise, Invariance, ProbedProduct, ProbedSum, RoundingMode

MODES = {RoundingMode.NEAREST: "to nearest", RoundingMode.TOWARD_ZERO: "toward zero"}
CHANGES = {each: each.replace("_", " ") for each in Change} | {Change.RUN: "another run"}
Row = tuple[str, dict[str, str]]  # a question, and its answer for each dtype


def _rounding(found: Elementwise) -> str:
    mode, share = found.rounding_mode, found.share_not_to_nearest
    return f"mixed: {share:.0%} not to nearest" if mode is RoundingMode.MIXED else MODES.get(mode, str(mode))


def _flushing(found: Elementwise) -> str:
    return {0.0: "kept", 1.0: "flushed"}.get(found.share_flushed, f"flushed in {found.share_flushed:.0%}")


def _accumulator(found: ProbedProduct | ProbedSum) -> str:
    bits, mode = found.accumulator_bits, found.accumulator_rounding
    return f"{bits} bits, {MODES.get(mode, mode)}" if mode else f"{bits} bits or more"


def _yes(answer: bool | None) -> str:
    return "-" if answer is None else "yes" if answer else "no"


def _row(question: str, table: Mapping[str, Found], say: Callable[[Found], str]) -> Row:
    return question, {dtype: say(each) for dtype, each in table.items()}


def arithmetic(probe: DeviceProbe) -> list[Row]:
    rows = [
        _row("rounding", probe.elementwise, _rounding),
        _row("subnormals", probe.elementwise, _flushing),
        _row("a·b + c rounds once", probe.elementwise, lambda each: ("no", "in some ops", "yes")[len(each.fma)]),
    ]
    for op, table in probe.products.items():
        rows.append(_row(f"{op} operands", table, lambda each: f"{each.operand_bits} bits"))
        rows.append(_row(f"{op} accumulator", table, _accumulator))
        rows.append(_row(f"{op} uses FMA", table, lambda each: _yes(each.fma)))
    return [*rows, _row("sum accumulator", probe.sum, _accumulator)]


def orders(probe: DeviceProbe) -> list[Row]:
    return [_row(op, table, lambda each: each.order or "unknown") for op, table in probe.sums.items()]


def matrix_units(probe: DeviceProbe) -> list[Row]:
    units = probe.matrix_units.items()
    return [(op, {dtype: str(own[op]) for dtype, own in units if op in own}) for op in probe.products]


def dependences(probe: DeviceProbe) -> list[Row]:
    def ops_that_change(change: Change, ops: dict[str, Invariance]) -> str:
        return ", ".join(op for op, each in ops.items() if change in each.changes_with) or "none seen"

    return [_row(words, probe.ops, partial(ops_that_change, change)) for change, words in CHANGES.items()]


def by_dtype(rows: list[Row]) -> list[list[str]]:
    """For long answers: dtypes that agree share a line."""
    return [
        [question, ", ".join(dtype for dtype in answers if answers[dtype] == answer), answer]
        for question, answers in rows
        for answer in dict.fromkeys(answers.values())
    ]


def headline(probe: DeviceProbe) -> str:
    single, ops = probe.elementwise["float32"], [each for table in probe.ops.values() for each in table.values()]
    rounds = "differently from element to element" if probe.rounding_mode is RoundingMode.MIXED else _rounding(single)
    text = f"the device {probe.device} rounds {rounds}, and subnormals are {_flushing(single)}."
    if "float32" in probe.matmul and (bits := probe.matmul["float32"].operand_bits) < 24:
        text += f" Its float32 products keep {bits} of 24 bits."
    changes = [words for change, words in CHANGES.items() if any(change in each.changes_with for each in ops)]
    return text + (f" Some results change with {', '.join(changes)}." if changes else " Its results repeat.")


def _plot(name: str, curve: list[tuple[float, float]]) -> Plot:
    function, top = FUNCTIONS[name], max(1, math.ceil(max(error for _, error in curve)))
    across = [(each, f"{each:g}") for each in (function.low, (function.low + function.high) / 2, function.high)]
    up = [(each, f"{each:g}") for each in (0, top / 2, top)]
    return Plot(name, "in float32. A correctly rounded result stays within 0.5.", "argument", "ULP", curve, across, up)


def sections(probe: DeviceProbe, curves: Curves) -> list[Section]:
    dtypes, measured = list(probe.elementwise), probe.functions
    table = [[question, *(each.get(dtype, "lacking") for dtype in dtypes)] for question, each in arithmetic(probe)]
    errors = [["", *dtypes, "CUDA", "OpenCL"]]
    for name, function in FUNCTIONS.items():
        found = [measured[dtype].get(name) for dtype in dtypes]
        cells = ["lacking" if each is None else f"{each.ulp:.3g} at {each.argument:.4g}" for each in found]
        errors.append([name, *cells, function.cuda, function.opencl])
    documented = "The last two columns are documented for float32. CUDA counts from the rounded result, so add 0.5."
    in_threads = ["A share means that only some threads do it: a library may have changed their state."]
    single = probe.elementwise["float32"]
    is_shared = single.rounding_mode is RoundingMode.MIXED or 0 < single.share_flushed < 1
    return [
        Section("Arithmetic", in_threads * is_shared, [["", *dtypes], *table]),
        Section("Order of the additions", [], [["in", "for", "order"], *by_dtype(orders(probe))]),
        Section(
            "Matrix units",
            ["A unit adds a block of products at once, and cuts each to so many fraction bits of the largest."],
            [["in", "for", "unit"], *by_dtype(matrix_units(probe))],
        ),
        Section(
            "What changes a row's bits",
            ["Kernels are chosen by shape, so other shapes may show more."],
            [["change", "for", "ops"], *by_dtype(dependences(probe))],
        ),
        Section("Worst error seen, in ULP", [documented], errors, [_plot(*each) for each in curves.items()]),
    ]
