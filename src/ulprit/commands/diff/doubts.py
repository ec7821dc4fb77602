"""What keeps a difference from being called rounding.

That is shown only if both runs make the same calls with the same options and data, and every call that differs has
been judged. That each op is right does not make two programs the same.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ulprit.commands.diff.causes import Divergence
from ulprit.commands.diff.comparison import UNLIKE, Comparison
from ulprit.commands.diff.evidence import Reason
from ulprit.commands.diff.reader import Entry, Trace
from ulprit.commands.diff.settings import SIDES
from ulprit.numerics.formats import Array
from ulprit.report.text import plural
from ulprit.session.trace.format import VERDICTS, Mark
from ulprit.verdicts import Verdict

ASKED_OF_DIFF = "ulprit.verify can hold one to the other"


def doubts(comparison: Comparison, found: list[Divergence]) -> list[str]:
    """Sentences, the gravest first."""
    jumps = [each for each in found if each.grows_from is not None]
    others = [each for each in found if each.verdict is None and each not in jumps]
    return [
        *_non_finite(comparison),
        *(_jump(each) for each in sorted(jumps, key=lambda each: (each.grows_from or 0) / each.size)[:1]),
        *(_other_work(each) for each in others[:1]),
        *other_parts(comparison),
        *_unmatched_rows(comparison),
        *unjudged(comparison, found),
        *_unmatched(comparison, is_told=bool(jumps or others)),
    ]


def unjudged(comparison: Comparison, found: list[Divergence]) -> list[str]:
    return [*_unchecked(comparison), *map(_screened, [each for each in found if each.is_screened][:1])]


def _jump(found: Divergence) -> str:
    turn = f", the {_ordinal(found.turn)} time that it runs" * (found.turn > 1)
    place = f"{found.op} at {found.where}{f' in {found.module}' * bool(found.module)}{turn}"
    has_other_batch = found.combines_rows and found.settings
    guess = "The rows of a batch may affect each other" if has_other_batch else "The runs may do other things there"
    return (
        f"The difference jumps from {found.grows_from:.0e} to {found.size:.1g} at {place}. "
        f"{guess}, and rounding is not shown to explain it."
    )


def _screened(found: Divergence) -> str:
    return f"In {found.side}, {found.op} at {found.where} was only screened: trace with --depth full to judge it."


def _ordinal(number: int) -> str:
    return f"{number}{'th' if 10 < number % 100 < 14 else {1: 'st', 2: 'nd', 3: 'rd'}.get(number % 10, 'th')}"


def _other_work(found: Divergence) -> str:
    place = f"at {found.where}"
    if found.combines_rows:
        return f"{found.op} {place} probably combines the rows of a batch, so the results need not agree."
    if found.cause is Reason.PRECISION:
        return f"The dtypes differ {place}, so it is not established that nothing else does."
    if found.cause is Reason.UNKNOWN:
        return f"No rounding is involved {place}."
    if found.cause in (Reason.INPUTS, Reason.RANDOM):
        return f"The runs have other data or options {place}, so their results need not agree."
    return f"It is not established that the runs compute the same function {place}: {ASKED_OF_DIFF}."


def _non_finite(comparison: Comparison) -> Iterator[str]:
    """The latest such result is the likeliest to have reached the user, so it is the one that is traced back."""
    if not all(each.has_marks for each in comparison.traces):
        return
    flags = [each.marked(Mark.NON_FINITE) for each in comparison.traces]
    a, b = (own[calls] for own, calls in zip(flags, comparison.calls, strict=True))
    for side, one_sided in enumerate((a & ~b, b & ~a)):
        if one_sided.any():
            last = comparison.calls[side][np.flatnonzero(one_sided)[-1]]
            entry = _origin(comparison.traces[side], flags[side], int(last))
            place = f"{entry.signature.op} at {entry.where}, in {entry.dtype}"
            yield f"{SIDES[side]} has infinities or NaN where {SIDES[1 - side]} has none. They begin at {place}."


def _origin(trace: Trace, is_non_finite: Array, call: int) -> Entry:
    while earlier := [each for each in trace.columns["writers"][call].tolist() if each >= 0 and is_non_finite[each]]:
        call = max(earlier)
    return trace.entry(call)


def other_parts(comparison: Comparison) -> Iterator[str]:
    """Views are no calls. Runs on batches of different sizes are bound to slice differently."""
    a, b = comparison.traces
    shapes = [{str([shape for _, shape in each.outputs]) for each in own.signatures} for own in (a, b)]
    if not (a.has_marks and b.has_marks and a.is_whole and b.is_whole) or shapes[0] != shapes[1]:
        return
    totals = [sum(total for each in own.selections.values() for *_, total in each) % 2**64 for own in (a, b)]
    is_reworded = totals[0] == totals[1] and a.selections.keys() != b.selections.keys()
    for code in () if is_reworded else {**a.selections, **b.selections}:
        lines = [own.selections.get(code, []) for own in (a, b)]
        if sorted(each[1:] for each in lines[0]) != sorted(each[1:] for each in lines[1]):
            where = max(lines, key=len)[0][0]
            what = "other parts of a tensor, or its axes in another order"
            yield f"The runs take {what}, at {where}, so their results need not agree."
            return


def _unmatched_rows(comparison: Comparison) -> Iterator[str]:
    """Rows that cannot be matched for a while are compared when they can be again."""
    trace, calls = comparison.traces[0], comparison.calls[0]
    unlike = calls[(comparison.parts == UNLIKE) & ~comparison.has_other_dtype]
    if comparison.has_other_batches and (unread := np.setdiff1d(unlike, trace.columns["writers"])).size:
        entry = trace.entry(unread[0])
        yield f"The batch is not on the first axis of a final result, {entry.signature.op} at {entry.where}."


def _unchecked(comparison: Comparison) -> Iterator[str]:
    """A screened call that only hands a difference on has had its like judged, and raised no suspicion."""
    for side, trace, calls in zip(SIDES, comparison.traces, comparison.calls, strict=True):
        differing = calls[comparison.outputs_differ]
        unchecked = differing[trace.columns["verdict"][differing] == VERDICTS.index(Verdict.UNCHECKED)]
        if unchecked.size:
            entry = trace.entry(unchecked[0])
            count = plural(unchecked.size, "differing call")
            yield f"{side} has {count} that could not be judged, first {entry.signature.op} at {entry.where}."


def _unmatched(comparison: Comparison, is_told: bool) -> Iterator[str]:
    alone = [int(each.matters.sum()) - len(comparison.size) for each in comparison.traces]
    if any(alone) and not is_told:
        counts = [f"{plural(count, 'call')} of {side}" for side, count in zip(SIDES, alone, strict=True) if count]
        yield f"Not compared, since the other run lacks them: {' and '.join(counts)}."
