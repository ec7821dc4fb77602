"""The named shortcuts that make a result `imprecise` instead of a bug.

Fitting a shortcut's bound is not enough where that bound is wide: it then takes evidence as well.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.judging.bounds.expectations import compare
from ulprit.judging.bounds.witness import Examiner
from ulprit.judging.problems import NARROW
from ulprit.numerics.arithmetic import Arithmetic, Sums
from ulprit.numerics.ball import distance
from ulprit.numerics.comparison import Comparison, Measure
from ulprit.numerics.error_shape import (
    ENOUGH_ELEMENTS,
    has_bfloat16_bits,
    is_held_by,
    is_one_factor,
    is_systematic,
    is_the_same_error,
    is_total_loss,
    spares_many,
    stands_out,
)
from ulprit.numerics.formats import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    NARROW_DTYPES,
    Array,
    Format,
    format_of,
    is_float,
    widen,
)
from ulprit.rules.call import Call, arrays_in, map_arrays
from ulprit.rules.rule import Rule
from ulprit.verdicts import Cause

RECURRENCES, FAR_SMALLER = 3, 8


@dataclass(frozen=True)
class Shortcut:
    """`shown_by` takes the suspect output, measured against this shortcut's own allowance."""

    cause: Cause
    description: str
    arithmetic: Arithmetic
    shown_by: Callable[[Measure], bool] = lambda measure: True


def cut_operands(cut: Format, lawful: Arithmetic) -> Shortcut:
    description = f"its factors are cut to {cut.name}, {cut.bits} significant bits of {lawful.storage.bits}"
    return Shortcut(Cause.OPERANDS, description, lawful)


def saturation(lawful: Arithmetic, misfit: Comparison) -> Shortcut | None:
    """IEEE 754 has an overflow end at the largest finite number where it rounds toward zero. It then goes unnoticed."""
    for measure in (each for each in misfit.measures if each.wrong.any()):
        own, got, expected = format_of(measure.got.dtype), widen(measure.got), widen(measure.expected)
        if own is None or measure.is_property or np.iscomplexobj(got):
            return None
        is_beyond = np.isfinite(expected) & (np.abs(expected) > own.largest)
        if np.any(measure.wrong & ~(is_beyond & (got == np.sign(expected) * own.largest))):
            return None
    description = "a result that overflows stops at the largest finite number, as under rounding toward zero"
    return Shortcut(Cause.ROUNDING_MODE, description, lawful)


def _of_the_rule(call: Call, rule: Rule, lawful: Arithmetic) -> Iterator[Shortcut]:
    own = dict(lawful.notes.shortcuts)
    for taken in [*([description] for description in own), *([list(own)] if len(own) > 1 else [])]:
        assumed = replace(lawful, shortcuts=frozenset(taken))
        shown_by = partial(_shows, call, rule, assumed, {own[description] for description in taken})
        yield Shortcut(own[taken[0]], " and ".join(taken), assumed, shown_by)


def _may_show_a_flush(call: Call, misfit: Comparison) -> bool:
    """Whether the errors are negligible, an input is subnormal, or a wrong element is zero."""
    sizes = (np.abs(widen(each)) for each in arrays_in(call.args) if is_float(each))
    return (
        is_negligible(misfit, call.storage)
        or any(np.any(measure.wrong & (measure.got == 0)) for measure in misfit.measures)
        or any(np.any((size > 0) & (size < call.storage.smallest_normal)) for size in sizes)
    )


def candidates(
    call: Call, rule: Rule, lawful: Arithmetic, misfit: Comparison, examiner: Examiner | None
) -> Iterator[Shortcut]:
    """Shortcuts on top of the loosest lawful arithmetic, which left `misfit`. The most specific come first."""
    if call.storage == FLOAT16 and not _may_show_a_flush(call, misfit):
        # float16's subnormals are large enough to cover other errors by chance.
        yield from _of_the_rule(call, rule, lawful)
    lawful = replace(lawful, flushes=True)
    yield Shortcut(Cause.FLUSH, "subnormal numbers are flushed to zero", lawful)
    yield from _of_the_rule(call, rule, lawful)
    overflow = f"an intermediate result overflows {lawful.steps.name}, although the true result does not"
    yield Shortcut(Cause.OVERFLOW, overflow, replace(lawful, overflows=True))
    terms = lawful.notes.longest_sum
    if terms > 1:
        long_sum = f"{terms:,} terms are added in so long a sequence that the rounding errors pile up"
        yield Shortcut(Cause.LONG_SUM, long_sum, replace(lawful, sums=Sums.WORST), _is_spread)
    storage = call.storage
    narrower = (FLOAT32, FLOAT16, BFLOAT16) if storage.bits >= FLOAT32.bits else (storage,)
    for narrow in (each for each in narrower if each.bits < lawful.accumulator.bits):
        yield from _narrow_arithmetic(call, rule, lawful, narrow, examiner)
    if storage.bits < FLOAT32.bits and not all(np.isfinite(widen(each.got)).all() for each in misfit.measures):
        yield from _with_an_overflow(call, rule, replace(lawful, overflows=True), overflow, examiner)


def _with_an_overflow(
    call: Call, rule: Rule, overflowing: Arithmetic, overflow: str, examiner: Examiner | None
) -> Iterator[Shortcut]:
    """16-bit sums beside an overflow. What the overflow leaves unexplained has to show them, as it would alone."""
    rest = compare(call, rule, overflowing).worst
    for shortcut in _narrow_arithmetic(call, rule, overflowing, call.storage, examiner):
        measures = compare(call, rule, shortcut.arithmetic).measures
        if not is_total_loss(rest) and shortcut.shown_by(next(each for each in measures if each.name == rest.name)):
            yield Shortcut(Cause.OVERFLOW, f"{overflow}, and {shortcut.description}", shortcut.arithmetic)


def _is_spread(measure: Measure) -> bool:
    return not stands_out(measure)


def recurs(call: Call, suspect: Measure) -> bool:
    """Whether repeats err about as much. A kernel adds in the same way in every call, and a race does not."""
    if call.rerun is None or suspect.is_property:
        return True
    position = [output.name for output in call.outputs].index(suspect.name)

    def size(got: Array | None) -> float:
        if got is None or got.shape != suspect.got.shape:
            return np.inf
        return float(np.linalg.norm(distance(widen(got), widen(suspect.expected))[suspect.wrong]))

    repeats = (size(call.rerun(call.args).outputs[position].value) for _ in range(RECURRENCES))
    return any(FAR_SMALLER * each >= size(suspect.got) for each in repeats)


def _shows(call: Call, rule: Rule, assumed: Arithmetic, causes: set[Cause], measure: Measure) -> bool:
    """A narrower format errs evenly, and except in an accumulator, which stalls, without a trend."""
    if rule.elementwise and is_one_factor(measure):
        return False
    if causes & {Cause.OPERANDS, Cause.INTERMEDIATES} and is_systematic(measure):
        return False
    if causes & NARROW and stands_out(measure):
        return False
    # Factors are cut anew for slightly other inputs. A kernel that errs as before has not cut them.
    is_a_cut = Cause.OPERANDS in causes and measure.got.size >= ENOUGH_ELEMENTS
    return not (is_a_cut and _survives_a_nudge(call, rule, measure, assumed, BFLOAT16))


def _narrow_arithmetic(
    call: Call, rule: Rule, lawful: Arithmetic, narrow: Format, examiner: Examiner | None
) -> Iterator[Shortcut]:
    storage = call.storage

    def looks_like_rounding(measure: Measure) -> bool:
        if stands_out(measure) or (narrow != storage and np.isinf(measure.error).any()):
            return False
        if storage in (narrow, FLOAT64) and narrow.bits >= min(storage.bits, FLOAT32.bits):
            return storage == FLOAT64 or not is_systematic(measure)
        if is_held_by(measure, narrow):
            return narrow != FLOAT16 or not has_bfloat16_bits(measure)
        if measure.got.size < ENOUGH_ELEMENTS or is_systematic(measure):
            return False
        return not spares_many(measure) and not _survives_a_nudge(call, rule, measure, in_narrow, narrow)

    in_narrow = replace(lawful, steps=narrow, accumulator=narrow, sums=Sums.TYPICAL)
    if lawful.notes.longest_sum > 1:
        description = f"it accumulates in {narrow.name}, which has {narrow.bits} significant bits"
        if examiner is None or narrow == FLOAT32 or storage == narrow:
            yield Shortcut(Cause.ACCUMULATOR, description, in_narrow, looks_like_rounding)
        if examiner is not None and narrow != FLOAT32:
            worst_case = replace(in_narrow, sums=Sums.WORST)
            yield Shortcut(Cause.ACCUMULATOR, description, worst_case, lambda _: examiner.has_narrow_sums)
    elif narrow != storage:
        description = f"a step, a constant or an approximation is less precise, though no worse than {narrow.name}"
        yield Shortcut(Cause.INTERMEDIATES, description, in_narrow, looks_like_rounding)


def as_far_as_shown(call: Call, rule: Rule, shortcut: Shortcut) -> Shortcut:
    """A result with only a narrow format's bits shows narrow sums only if no sound kernel of that format gives it."""
    if shortcut.cause is not Cause.ACCUMULATOR:
        return shortcut
    results = [widen(np.asarray(each.value)).ravel() for each in call.outputs if is_float(each.value)]
    if not results or np.iscomplexobj(values := np.concatenate(results)):
        return shortcut
    for narrow, dtype in NARROW_DTYPES.items():
        if narrow.bits < call.storage.bits and narrow.holds(values).all():
            name = narrow.name if narrow == FLOAT32 or np.unique(values).size >= ENOUGH_ELEMENTS else "16 bits"
            cast = call.with_arrays(lambda each, to=dtype: each.astype(to) if each.dtype.kind == "f" else each)  # type: ignore[misc]
            for own, what in ((replace(call, outputs=cast.outputs), "result is"), (cast, "inputs and result are")):
                if compare(own, rule, Arithmetic.sound(narrow)).fits:
                    return Shortcut(Cause.INTERMEDIATES, f"its {what} rounded to {name}", shortcut.arithmetic)
            break
    return shortcut


def _survives_a_nudge(call: Call, rule: Rule, measure: Measure, assumed: Arithmetic, narrow: Format) -> bool:
    """Whether the errors stay when each input moves by up to four of the narrow format's ULPs.

    Roundings to that format are then drawn anew, while a lost term or a dropped flag errs as before.
    """
    if call.rerun is None or measure.is_property:
        return False
    random = np.random.default_rng(0)

    def nudged(array: Array) -> Array:
        if not is_float(array) or (array.size > 1 and np.isin(array, (0, 1)).all()):  # a mask
            return array
        return np.asarray(array * (1 - 8 * narrow.u * random.random(array.shape)), array.dtype)

    try:
        again = compare(call.rerun(map_arrays(nudged, call.args)), rule, assumed).measures
    except NoJudgement:
        return False
    other = next((each for each in again if each.name == measure.name and each.got.shape == measure.got.shape), None)
    if other is None:
        return False
    return is_the_same_error(*(widen(each.got) - each.expected for each in (measure, other)))


def is_negligible(comparison: Comparison, storage: Format) -> bool:
    """Whether every misfit is too small to show beside the largest element of its array."""
    return all(
        np.max(measure.error, where=measure.wrong, initial=0.0)
        <= storage.u * np.max(np.abs(widen(measure.expected)), where=np.isfinite(measure.expected), initial=0.0)
        for measure in comparison.measures
    )
