"""How bounds model each shortcut, and what has to show.

Fitting a shortcut's bound is not enough where that bound is wide: it then takes evidence as well.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.judging.bounds import flushing
from ulprit.judging.bounds.expectations import compare
from ulprit.judging.bounds.witness import WitnessTest
from ulprit.judging.ladder import UNSHOWN_FLUSH, Rung, Shortcut, ladder, narrow_steps
from ulprit.judging.problems import NARROW
from ulprit.numerics.arithmetic import Arithmetic, Drift, Sums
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
from ulprit.rules.call import Call, map_arrays
from ulprit.rules.reductions.moments import ONE_PASS
from ulprit.rules.rule import Rule
from ulprit.verdicts import Cause

FLOAT8_BITS = replace(FLOAT32, name="float8", bits=4)  # of e4m3, at any scale; e5m2 has one fewer
RECURRENCES, FAR_SMALLER = 3, 8  # chosen: repeats, and the factor by which a race's errors shrink in all of them


@dataclass(frozen=True)
class Candidate:
    """`shown_by` takes the suspect output, measured against this shortcut's own allowance."""

    shortcut: Shortcut
    arithmetic: Arithmetic
    shown_by: Callable[[Measure], bool] = lambda measure: True


def saturates(misfit: Comparison) -> bool:
    """IEEE 754 has an overflow end at the largest finite number where it rounds toward zero. It then goes unnoticed."""
    for measure in (each for each in misfit.measures if each.wrong.any()):
        own, got, expected = format_of(measure.got.dtype), widen(measure.got), widen(measure.expected)
        if own is None or measure.is_property or np.iscomplexobj(got):
            return False
        is_beyond = np.isfinite(expected) & (np.abs(expected) > own.largest)
        if np.any(measure.wrong & ~(is_beyond & (got == np.sign(expected) * own.largest))):
            return False
    return True


def candidates(
    call: Call, rule: Rule, lawful: Arithmetic, misfit: Comparison, witness: WitnessTest | None
) -> Iterator[Candidate]:
    """On top of the loosest lawful arithmetic, which left `misfit`."""
    storage, modelled = call.storage, partial(_modelled, call, rule, witness)
    may_flush = storage != FLOAT16 or is_negligible(misfit, storage) or flushing.may_show(call, rule, lawful, misfit)
    if not may_flush:
        others = (each for each in ladder(storage, lawful.notes) if each.rung is not Rung.FLUSH)
        yield from (each for shortcut in others for each in modelled(shortcut, lawful))
    lawful, climbed = replace(lawful, flushes=True), list[Shortcut]()
    for shortcut in ladder(storage, lawful.notes):
        climbed.append(shortcut)
        yield from modelled(shortcut if may_flush or shortcut.rung is not Rung.FLUSH else UNSHOWN_FLUSH, lawful)
        if shortcut.rung is Rung.LONG_SUM and ONE_PASS in lawful.notes.shortcuts:  # it magnifies what the sums lose
            in_sequence, own = replace(lawful, sums=Sums.WORST), frozenset({ONE_PASS})
            both = Shortcut(Rung.OF_A_RULE, Cause.FORMULA, f"{ONE_PASS}, and {shortcut.description}", declared=own)
            shown_by = partial(_cancels, call, rule, in_sequence, misfit.worst)
            yield Candidate(both, replace(in_sequence, shortcuts=own), shown_by)
    if storage.bits < FLOAT32.bits and not all(np.isfinite(widen(each.got)).all() for each in misfit.measures):
        # 16-bit sums beside an overflow. What the overflow leaves unexplained has to show them, as it would alone.
        overflow, overflowing = (
            next(each for each in climbed if each.rung is Rung.OVERFLOW),
            replace(lawful, overflows=True),
        )
        rest = compare(call, rule, overflowing).worst
        for sums in (
            each
            for shortcut in climbed
            if shortcut.rung is Rung.NARROW_SUMS
            for each in modelled(shortcut, overflowing)
        ):
            measure = next(each for each in compare(call, rule, sums.arithmetic).measures if each.name == rest.name)
            if not is_total_loss(rest) and sums.shown_by(measure):
                yield Candidate(
                    replace(overflow, description=f"{overflow.description}, and {sums.shortcut.description}"),
                    sums.arithmetic,
                )


def _modelled(
    call: Call, rule: Rule, witness: WitnessTest | None, shortcut: Shortcut, lawful: Arithmetic
) -> Iterator[Candidate]:
    """The witness has measured a cut and a stall already, and narrow sums cover an op's own dtype."""
    rung, narrow = shortcut.rung, shortcut.format
    if rung in (Rung.FLUSH, Rung.OVERFLOW):
        yield Candidate(shortcut, replace(lawful, overflows=rung is Rung.OVERFLOW))
    elif rung is Rung.OF_A_RULE:
        assumed, causes = (
            replace(lawful, shortcuts=shortcut.declared),
            {lawful.notes.shortcuts[each] for each in shortcut.declared},
        )
        yield Candidate(shortcut, assumed, partial(_shows, call, rule, assumed, causes))
    elif rung is Rung.FLOAT8_SUMS and call.is_saved and _has_float8_factors(call, rule):
        yield Candidate(shortcut, replace(lawful, cuts_terms=True), lambda measure: not stands_out(measure))
    elif rung is Rung.SPLIT_SUMS and witness is not None and witness.witness.matrix_unit:
        assumed = replace(lawful, splits_products=True, sums=Sums.TYPICAL)
        # Two rounded parts that cancel leave errors with a trend. The witness has ruled out a wrong factor.
        yield Candidate(shortcut, assumed, lambda measure: not stands_out(measure) and witness.rounds_partial_sums)
    elif rung is Rung.LONG_SUM:
        yield Candidate(shortcut, replace(lawful, sums=Sums.WORST), lambda measure: not stands_out(measure))
    elif rung is Rung.DRIFT:
        yield Candidate(shortcut, replace(lawful, drift=Drift.OF_ALL), partial(_drifts, call, rule, lawful))
    elif narrow is not None and rung is (Rung.NARROW_SUMS if lawful.notes.longest_sum > 1 else Rung.INNER_STEPS):
        assumed = replace(lawful, steps=narrow, accumulator=narrow, sums=Sums.TYPICAL)
        can_be_measured = witness is not None and rung is Rung.NARROW_SUMS and narrow != FLOAT32
        if not can_be_measured or call.storage == narrow:
            yield Candidate(shortcut, assumed, partial(_looks_like_rounding, call, rule, assumed))
        if can_be_measured:
            yield Candidate(
                shortcut, replace(assumed, sums=Sums.WORST), lambda _: bool(witness and witness.has_narrow_sums)
            )


def _has_float8_factors(call: Call, rule: Rule) -> bool:
    """By their values, since few kinds of file hold float8. One term of each sum may be an addend, of any width."""
    if rule.witness is None or not rule.witness.matrix_unit or len(rule.witness.factors) != 2:
        return False
    a, b = (widen(call.args[at]) for at in rule.witness.factors)
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2] or np.iscomplexobj(a) or np.iscomplexobj(b):
        return False
    left, right = (FLOAT8_BITS.holds(each).reshape(-1, a.shape[-1]).all(0) for each in (a, b.swapaxes(-1, -2)))
    return bool(np.count_nonzero(~(left & right)) <= 1 < a.shape[-1] - 1)


def _cancels(call: Call, rule: Rule, otherwise: Arithmetic, suspect: Measure, measure: Measure) -> bool:
    """Whether the error comes back on these values, and goes once random signs have taken their mean away."""
    if call.rerun is None or stands_out(measure) or not recurs(call, suspect):
        return False
    data, *others = call.args
    centred = np.where(np.random.default_rng(0).integers(2, size=data.shape, dtype=bool), data, -data)
    return compare(call.rerun([centred, *others]), rule, otherwise).fits


def _drifts(call: Call, rule: Rule, lawful: Arithmetic, measure: Measure) -> bool:
    """Whether the worst element is a sum of like terms, or of runs."""
    misfit, unlike = (
        next(each for each in compare(call, rule, assumed).measures if each.name == measure.name)
        for assumed in (lawful, replace(lawful, drift=Drift.OF_UNLIKE_TERMS))
    )
    return misfit.holds_at_its_worst(measure.allowance > unlike.allowance)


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


def _looks_like_rounding(call: Call, rule: Rule, assumed: Arithmetic, measure: Measure) -> bool:
    storage, narrow = call.storage, assumed.steps
    if stands_out(measure) or (narrow != storage and np.isinf(measure.error).any()):
        return False
    if storage in (narrow, FLOAT64) and narrow.bits >= min(storage.bits, FLOAT32.bits):
        return storage == FLOAT64 or not is_systematic(measure)
    if is_held_by(measure, narrow):
        return narrow != FLOAT16 or not has_bfloat16_bits(measure)
    if measure.got.size < ENOUGH_ELEMENTS or is_systematic(measure):
        return False
    return not spares_many(measure) and not _survives_a_nudge(call, rule, measure, assumed, narrow)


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
                    return replace(narrow_steps(narrow), description=f"its {what} rounded to {name}")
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
