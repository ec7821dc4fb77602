"""Divergences in words and pictures."""

from __future__ import annotations

import math

import numpy as np

from ulprit.commands.diff.causes import Divergence
from ulprit.commands.diff.comparison import Comparison
from ulprit.commands.diff.evidence import Reason
from ulprit.report.sections import Plot, Section
from ulprit.report.text import plural
from ulprit.session.trace.format import IN_THE_ROW, Role
from ulprit.verdicts import Verdict

MOST_ROWS, MOST_POINTS = 10, 500  # chosen: of a table and a chart, to fit a screen
CAUSES = {
    Reason.ORDER: "the order of summation",
    Reason.FMA: "fused multiply-add",
    Reason.MATRIX_UNIT: "another matrix unit",
    Reason.LIBRARY: "another maths library",
    Reason.ROUNDING_MODE: "the rounding mode",
    Reason.FLUSH: "flushed subnormals",
    Reason.PRECISION: "reduced precision",
    Reason.NONDETERMINISM: "an op that does not repeat",
    Reason.RANDOM: "other random numbers",
    Reason.INPUTS: "other inputs",
    Reason.CONTROL_FLOW: "other ops or control flow",
    Reason.BUG: "a bug",
    Reason.UNKNOWN: "something unknown",
}


def _verdict(divergence: Divergence) -> str:
    words: dict[Verdict | None, str] = {
        Verdict.BUG: f"a BUG in {divergence.side}",
        Verdict.IMPRECISE: f"lost precision in {divergence.side}",
        Verdict.UNCHECKED: f"{'only screened' if divergence.is_screened else 'unchecked'} in {divergence.side}",
        Verdict.ROUNDING: "rounding",
    }
    return words.get(divergence.verdict, "")


def headline(found: list[Divergence], lead: str, doubts: list[str]) -> str:
    first, bug = found[0], next((each for each in found if each.verdict is Verdict.BUG), None)
    because = f"{'probably ' * bool(first.likely)}because of {CAUSES[first.cause]}"
    because += " or a rounded reciprocal" * (first.cause is Reason.FMA and bool(first.likely))
    if first is bug:
        return f"{lead} {first.op} at {first.where}, because of {_verdict(first)}."
    text = f"{lead} {first.op} at {first.where}, {because}."
    if first.verdict in (Verdict.ROUNDING, Verdict.IMPRECISE):
        text += (
            f" That op's difference is {_verdict(first)}."
            if doubts or bug
            else f" That is {_verdict(first)}, not a bug."
        )
    text += f" Later there is {_verdict(bug)}: {bug.op} at {bug.where}." if bug else ""
    return " ".join([text, *doubts[:1]])


def in_full(divergence: Divergence) -> list[tuple[str, str]]:
    where, is_lawful = divergence.where, divergence.verdict in (Verdict.ROUNDING, Verdict.IMPRECISE)
    rows = [
        ("op", divergence.op + f", in {plural(divergence.count, 'call')}" * (divergence.count > 1)),
        ("at", where.line and f"{where}: {where.code}"),
        ("module", divergence.module),
        ("cause", "; ".join(filter(None, [CAUSES[divergence.cause], _verdict(divergence)]))),
        ("size", divergence.size and f"about {divergence.size:.1g} of the values, in a sample"),
        *(("measured", each) for each in divergence.measured),
        *(("likely", each) for each in divergence.likely),
        *(("setting", each) for each in divergence.settings),
        ("to agree", divergence.advice or "no setting is known that would do it" * is_lawful),
    ]
    return [(label, str(text)) for label, text in rows if text]


def sections(found: list[Divergence]) -> list[Section]:
    others = found[1:]
    table = [
        [
            each.op,
            each.module or str(each.where),
            f"{each.count:,}",
            f"{each.cause}{'?' * bool(each.likely)}",
            _verdict(each) or (f"grows from {each.grows_from:.0e} to {each.size:.1g}" if each.grows_from else ""),
        ]
        for each in others[:MOST_ROWS]
    ]
    notes = [f"and {len(others) - MOST_ROWS} more in report.json"] * (len(others) > MOST_ROWS)
    notes += ["A question mark means likely, not measured."] * any(each.likely for each in others[:MOST_ROWS])
    if any(each.cause is Reason.INPUTS for each in others):
        notes.append("Other inputs may follow from an earlier difference, by way of Python or NumPy.")
    notes += dict.fromkeys(
        f"For {each.op}: {each.advice}." for each in others[:MOST_ROWS] if each.advice not in (None, found[0].advice)
    )
    further = Section("Other sources", notes, [["op", "at", "calls", "cause", ""], *table])
    return [Section("First divergence", labelled=in_full(found[0])), *[further] * bool(others)]


def first_decision(comparison: Comparison) -> tuple[int, str] | None:
    """The pair of calls, and what it picks."""
    first, second = comparison.traces
    decides = np.array([each.role in (Role.DECISION, Role.DRAW) for each in first.signatures], bool)
    changed = decides[first.columns["signature"][comparison.calls[0]]] & comparison.first_output_differs
    if not changed.any():
        return None
    pair = int(changed.argmax())
    a, b = first.entry(comparison.calls[0][pair]), second.entry(comparison.calls[1][pair])
    shown = slice(None if a.signature.outputs == b.signature.outputs else IN_THE_ROW)
    picks = zip(a.record["sample"][shown], b.record["sample"][shown], strict=True)
    what = next((f"picks {x:.0f} in A and {y:.0f} in B" for x, y in picks if x != y), "picks other indices")
    return pair, f"{a.signature.op} at {a.where} (call {a.number:,}) {what}"


def growth(comparison: Comparison, decision: tuple[int, str] | None) -> Section:
    differing, numbers = np.flatnonzero(comparison.outputs_differ), comparison.calls[0]
    lines = [f"{len(differing):,} of {plural(len(numbers), 'call')} that both runs make give different results."]
    lines.append(f"The first changed decision: {decision[1]}." if decision else "No argmax, top-k or sample changes.")
    shown = differing[comparison.size[differing] > 0]
    if not shown.size:
        return Section("How it spreads", lines)
    worst = [part[comparison.size[part].argmax()] for part in np.array_split(shown, min(shown.size, MOST_POINTS))]
    points = [(float(numbers[at]), round(max(-20.0, math.log10(comparison.size[at])), 2)) for at in worst]
    low, high = math.floor(min(y for _, y in points)), math.ceil(max(y for _, y in points))
    plot = Plot(
        "The difference through the run",
        "Each call's difference over the size of its values, from a sample of its result.",
        "call of A",
        "relative difference",
        points,
        [(float(each), f"{each:,}") for each in sorted({0, int(numbers[-1]) // 2, int(numbers[-1])})],
        [(float(power), f"{10.0**power:.0e}") for power in range(low, high + 1, 1 + (high - low) // 6)],
        [(float(numbers[decision[0]]), "first changed decision")] if decision else [],
    )
    lines.insert(
        1, f"In the samples the difference starts at {10 ** points[0][1]:.1g} and ends at {10 ** points[-1][1]:.1g}."
    )
    return Section("How it spreads", lines, plots=[plot])
