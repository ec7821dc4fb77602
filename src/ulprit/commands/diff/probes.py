"""Two probes side by side."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ulprit.commands.diff import evidence
from ulprit.commands.diff.causes import Divergence, with_clues
from ulprit.commands.diff.evidence import Clue
from ulprit.commands.diff.settings import differences, reaching
from ulprit.commands.probe.functions import COMPOSITES, FUNCTIONS
from ulprit.commands.probe.invariance import SHAPES
from ulprit.commands.probe.measure import FLOAT8
from ulprit.report.findings import Where
from ulprit.report.sections import Section
from ulprit.session.trace.probe import DeviceProbe

DTYPES = ("float32", "float64", "float16", "bfloat16")


def _clues(probes: Sequence[DeviceProbe]) -> Iterator[tuple[str, str, list[Clue]]]:
    yield "add", "float32", list(evidence.of_the_threads(probes))
    for dtype in DTYPES:
        yield "addcmul", dtype, list(evidence.of_arithmetic(probes, dtype))
        for op in SHAPES:
            is_different = len({own and own.digest for own in (each.op(op, dtype) for each in probes)}) > 1
            repeats = list(evidence.of_repeats(probes, op, dtype)) * is_different
            yield op, dtype, repeats or list(evidence.of_sums(probes, op, dtype))
        for name in (each for each in (*FUNCTIONS, *COMPOSITES) if each not in SHAPES):
            yield name, dtype, list(evidence.of_a_function(probes, name, dtype))
    yield "matmul", FLOAT8.name, list(evidence.of_matrix_units(probes, "matmul", FLOAT8.name))


def compare(
    probes: Sequence[DeviceProbe], environments: Sequence[dict[str, Any]]
) -> tuple[list[Divergence], list[Section]]:
    """An op that differs alike in several dtypes is told once."""
    settings = differences(environments, [each.device for each in probes])
    groups: dict[tuple[str, object], list[tuple[str, list[Clue]]]] = {}
    for op, dtype, clues in _clues(probes):
        if clues:
            groups.setdefault((op, clues[0].reason), []).append((dtype, clues))
    found, table = [], [["op", "for", "cause", "measured, in the first of those"]]
    for (op, reason), [(dtype, clues), *others] in groups.items():
        own = reaching(settings, op.replace("matmul", "mm"))
        found.append(with_clues(Divergence(op, Where("the probe", 0), None, [], 1, 0), clues, clues[0], own))
        table.append([op, ", ".join([dtype, *(name for name, _ in others)]), str(reason), clues[0].text])
    sections = [Section("All differences", [], table)] * (len(found) > 1)
    return found, sections + [Section("Settings that differ", list(map(str, settings)))] * bool(settings)
