"""How jittered runs model each shortcut. Their bands are wide enough to hide a fault, so each takes evidence."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ulprit.judging.jitter.band import Band
from ulprit.judging.jitter.fit import CodeUnderTest, Fit, is_wide
from ulprit.judging.jitter.runs import Cut, Narrowed, ParameterKind, Probe, Rounding
from ulprit.judging.ladder import Rung, Shortcut, ladder
from ulprit.judging.problems import NARROW
from ulprit.numerics.arithmetic import Drift, Sums
from ulprit.numerics.ball import distance
from ulprit.numerics.comparison import Measure
from ulprit.numerics.error_shape import (
    ENOUGH_ELEMENTS,
    has_bfloat16_bits,
    has_offsets,
    has_one_exact_factor,
    has_rows_and_columns,
    is_held_by,
    is_noise,
    is_of_few_terms,
    is_one_factor,
    is_systematic,
    is_the_same_error,
    is_total_loss,
    may_be_smooth,
    may_have_stalled,
    misfits_one_way,
    piles_up,
    spares_many,
    stands_out,
)
from ulprit.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, Array, Format, format_of
from ulprit.numerics.noise import Model, Noise
from ulprit.verdicts import Cause

OF_PRECISION = (Rung.LONG_SUM, Rung.NARROW_STEPS, Rung.INNER_STEPS, Rung.NARROW_SUMS)  # none excuses a total loss
LARGEST_NUDGE = 1 / 16  # chosen: a mistake's errors stay the same under it
MOST_DEVIATIONS = 1.5  # chosen: root mean square, by a model that takes the worst order of addition
LEAST_DEVIATIONS = 1 / 64  # chosen: likewise: one narrow step among four thousand gives as much


@dataclass(frozen=True)
class JitteredShortcut:
    """`shown_by` gives None where the errors allow this shortcut, but a mistake could look the same."""

    shortcut: Shortcut
    model: Model
    shown_by: Callable[[Fit], bool | None]
    may_jump: bool = False  # it flips masks and picks, or errs too far for the jitter's estimate


def candidates(
    lawful: Model, code: CodeUnderTest, storage: Format | None, suspect: Measure
) -> Iterator[JitteredShortcut]:
    shortcuts = list(ladder(storage, lawful.notes))
    if _is_a_widened_sum(suspect, lawful):  # which would pass for any other narrow step
        shortcuts.sort(key=lambda each: each.rung is not Rung.OWN_DTYPE)
    for shortcut in shortcuts:
        if (candidate := _modelled(shortcut, lawful, code, storage, suspect)) is None:
            continue
        if shortcut.rung not in OF_PRECISION or not is_total_loss(suspect):
            yield candidate
        elif candidate.shortcut in code.shortcuts:
            yield replace(candidate, shown_by=lambda _: False)


def _is_a_widened_sum(suspect: Measure, lawful: Model) -> bool:
    """Whether it has only the bits of a narrower format in which the code is known to add."""
    own = format_of(suspect.got.dtype)
    return own is not None and any(
        each.bits < own.bits and is_held_by(suspect, each) for each in lawful.notes.sums_kept_in
    )


def _modelled(
    shortcut: Shortcut, lawful: Model, code: CodeUnderTest, storage: Format | None, suspect: Measure
) -> JitteredShortcut | None:
    """None for one that could not show. Every run lets its steps overflow already."""
    narrow, notes = shortcut.format, lawful.notes
    match shortcut.rung:
        case Rung.FLUSH:
            return JitteredShortcut(shortcut, replace(lawful, flushes=True), _shows_a_flush)
        case Rung.OF_A_RULE if len(shortcut.declared) == 1:
            of_a_formula = _shows_an_approximation if shortcut.cause is Cause.APPROXIMATION else _is_no_factor
            of_a_step = partial(_shows_a_narrow_step, shortcut.declared <= notes.loose)
            return JitteredShortcut(
                shortcut,
                replace(lawful, shortcuts=shortcut.declared),
                of_a_step if shortcut.cause in NARROW else of_a_formula,
                may_jump=shortcut.cause is Cause.OPERANDS,
            )
        case Rung.CUT:
            return JitteredShortcut(shortcut, replace(lawful, operands=narrow), _shows_a_cut, may_jump=True)
        case Rung.LONG_SUM:
            return JitteredShortcut(shortcut, replace(lawful, sums=Sums.ONE_SIDED), _piles_up)
        case Rung.NARROW_STEPS:
            return JitteredShortcut(shortcut, replace(lawful, floor=narrow, rounds_inputs=True), _shows_narrow_steps)
        case Rung.INNER_STEPS if not code.keeps_its_dtypes:
            # The runs of the rungs before have shown which of their own steps the rules know to be rounded so.
            named = frozenset(text for text, cause in notes.shortcuts.items() if cause is Cause.INTERMEDIATES)
            # Their errors do not tell the two 16-bit formats apart, so those are one shortcut.
            width, name = (FLOAT32, "float32") if narrow == FLOAT32 else (BFLOAT16, "16 bits")
            description = f"some of its steps are rounded as coarsely as in {name}"
            model = replace(lawful, floor=narrow, shortcuts=named - notes.loose)
            return JitteredShortcut(replace(shortcut, description=description, format=width), model, _shows_inner_steps)
        case Rung.NARROW_SUMS if narrow is not None and narrow != FLOAT32:
            if code.keeps_its_dtypes and narrow != storage and not is_held_by(suspect, narrow):
                return None
            if narrow == storage:  # nothing tells these two apart
                description = (
                    f"it accumulates in {narrow.name}, or rounds a step to it that its reference does not have"
                )
                shortcut = replace(shortcut, description=description)
            model = replace(lawful, floor=lawful.floor if narrow == storage else narrow, has_narrow_sums=True)
            return JitteredShortcut(shortcut, model, partial(_shows_narrow_sums, narrow))
        case Rung.STALL if code.may_add_narrowly:
            return JitteredShortcut(shortcut, replace(lawful, has_narrow_sums=True, sums=Sums.WORST), _may_stall)
        case Rung.OWN_DTYPE:
            return JitteredShortcut(
                shortcut, replace(lawful, drift=Drift.BY_CHANCE), _may_be_in_its_dtype, may_jump=True
            )
        case Rung.DRIFT:
            return JitteredShortcut(shortcut, replace(lawful, drift=Drift.OF_ALL), _may_drift, may_jump=True)
    return None


def _shows_a_flush(fit: Fit) -> bool:
    """float16's subnormals are large enough to cover other errors by chance."""
    got, expected = fit.measure.got, fit.measure.expected
    return format_of(got.dtype) != FLOAT16 or bool(np.any((got == 0) & (expected != 0)))


def _is_no_factor(fit: Fit) -> bool | None:
    """A few elements have no shape, and in 16 bits a formula's band has room for a wrong divisor."""
    if fit.measure.got.size < ENOUGH_ELEMENTS and not is_wide(fit.measure):
        return None
    if is_one_factor(fit.measure):
        return False
    is_alike = piles_up(fit.measure) or has_one_exact_factor(fit.measure)  # in values too alike for that test
    if is_alike and fit.code.persists(fit.measure.name, LARGEST_NUDGE) is not False:
        return None
    return True if fit.guess() is None else None


def _shows_an_approximation(fit: Fit) -> bool | None:
    """A table's errors are rough. Smooth ones may be a short polynomial's, or those of a mistyped constant."""
    if is_one_factor(fit.measure):
        return False
    is_open = may_be_smooth(fit.misfit) or fit.guess() or fit.code.persists(fit.measure.name, LARGEST_NUDGE)
    return None if is_open else True


def _shows_a_narrow_step(is_loose: bool, fit: Fit) -> bool | None:
    """One that a rule names. What follows it may gather its errors in a few elements, as a sharp softmax does."""
    if stands_out(fit.measure) or fit.guess() is not None:
        return False
    if is_wide(fit.measure):  # a 16-bit band is then wide enough for most small mistakes
        persists = fit.code.persists(fit.measure.name, 8 * BFLOAT16.u)
        if persists is not False:
            return None if persists is None and fit.code.may_cut else False
    elif is_loose or _has_too_few_rows(fit):
        persists = fit.code.persists(fit.measure.name, 8 * BFLOAT16.u)
        if persists is not False:
            return None if persists is None else False
    return None if is_total_loss(fit.misfit) or is_systematic(fit.measure) or fit.leans() else True


def _has_too_few_rows(fit: Fit) -> bool:
    """To tell rounding from a lost term."""
    return not has_rows_and_columns(fit.measure.got)


def _may_stall(fit: Fit) -> bool | None:
    """Its band says nothing, and lost terms shrink a sum too. A sum grows at least until it is 1/(2u) terms large."""
    own = format_of(fit.measure.got.dtype)
    assert own is not None
    return None if may_have_stalled(fit.measure, 1 / (2 * own.u * fit.band.model.notes.longest_sum)) else False


def _may_have_jumped(fit: Fit) -> bool:
    """A flipped comparison or pick changes few elements, and shows nothing of what flipped it."""
    is_few = fit.misfit.wrong_count < max(ENOUGH_ELEMENTS, fit.misfit.got.size / 4)
    return is_few and fit.band.may_jump and not fit.is_a_trend


def _may_be_in_its_dtype(fit: Fit) -> bool | None:
    """Later steps give those errors any shape, and sums of different lengths make some stand out."""
    return None if _may_have_jumped(fit) or fit.guess() is None else False


def _may_drift(fit: Fit) -> bool | None:
    """A drift has a direction, as a mistake has. So all that can show is whether like terms reach the worst element."""

    def jittered(model: Model) -> Array:
        fit.band.run(Noise(model, 0))  # both take their radii from true values, or they would differ everywhere
        return fit.band.run(Noise(model, 1))[fit.band.position_of(fit.measure)]

    runs = map(jittered, (replace(fit.band.model, drift=Drift.OF_UNLIKE_TERMS), fit.band.model))
    return None if _may_have_jumped(fit) or fit.misfit.holds_at_its_worst(distance(*runs) > 0) else False


def _piles_up(fit: Fit) -> bool | None:
    """A wrong divisor also gives every element the same share. Only roundings change when the terms move."""
    everywhere = piles_up(fit.measure)
    may_show = (everywhere or misfits_one_way(fit.misfit)) and not fit.is_a_trend and is_wide(fit.measure)
    errors = fit.code.errors(fit.measure.name, LARGEST_NUDGE) if may_show else None
    if errors is not None and not is_the_same_error(*errors):
        return None if _is_picked(fit) else True
    return None if everywhere else False


def is_reproduced(shortcut: Shortcut, fit: Fit) -> bool:
    """The other shortcuts are only fitted in size and shape, and a cut may share only a part of the errors.

    A few elements, like a loss, may agree with a cut by chance.
    """
    is_a_cut = shortcut.cause is Cause.OPERANDS and fit.measure.got.size >= ENOUGH_ELEMENTS
    return shortcut.cause is Cause.FLUSH or (is_a_cut and _is_the_same_cut(fit))


def _is_the_same_cut(fit: Fit) -> bool:
    return any(fit.is_nearly(fit.band.run(Cut(fit.band.model, each))) for each in Rounding)


def _shows_a_cut(fit: Fit) -> bool | None:
    """The same cut in the reference gives the same errors, at least where the factors are the reference's own."""
    cuts = (partial(Cut, fit.band.model, each) for each in Rounding)
    if _is_the_same_cut(fit) or (any(map(fit.is_like, cuts)) and fit.guess() is None):
        return True
    return None if fit.code.may_cut and not is_total_loss(fit.measure) and fit.guess() is None else False


def _shows_narrow_steps(fit: Fit) -> bool | None:
    narrow = fit.band.model.floor
    assert narrow is not None
    if stands_out(fit.measure) or fit.guess() is not None:
        return False
    if fit.is_like(partial(Narrowed, fit.band.model, narrow), Narrowed.SHARE):
        return True
    like_bfloat16 = partial(fit.is_like, partial(Narrowed, fit.band.model, BFLOAT16), Narrowed.SHARE)
    if narrow == FLOAT16 and (has_bfloat16_bits(fit.measure) or like_bfloat16()):
        return False  # a norm's band is wide enough for both
    return _without_a_likeness(fit, narrow)


def _shows_inner_steps(fit: Fit) -> bool | None:
    """As inside a softmax or a norm. Their errors cannot be reproduced, have heavy tails, and tell no format."""
    if stands_out(fit.measure) or is_systematic(fit.measure) or fit.guess() is not None:
        return False
    is_shown = _is_drawn_anew(fit, FLOAT32 if fit.band.model.floor == FLOAT32 else BFLOAT16)
    return is_shown if _has_hidden_steps(fit.band) else bool(is_shown)


def _shows_narrow_sums(narrow: Format, fit: Fit) -> bool | None:
    """The order of the terms is unknown, so these errors cannot be reproduced."""
    if not fit.band.fits_each(fit.measure) or (errors := fit.errors) is None or errors.size > MOST_DEVIATIONS:
        return False
    fit = replace(fit, measure=replace(fit.measure, allowance=errors.deviation))
    if stands_out(fit.measure) or spares_many(fit.measure) or fit.guess() is not None:
        return False
    has_lost_terms = is_of_few_terms(errors.scores) or has_offsets(errors.scores)
    if narrow == format_of(fit.measure.got.dtype):
        if (persists := fit.code.persists(fit.measure.name, 8 * narrow.u)) is not None:
            return not persists
        # A softmax's or a norm's radius adds up worst cases, so its band says little about the size.
        is_open = fit.is_a_trend or has_lost_terms or _has_hidden_steps(fit.band) or fit.leans()
        return True if is_noise(fit.measure) and not (is_open or _has_too_few_rows(fit)) else None
    if narrow == FLOAT16 and has_bfloat16_bits(fit.measure):
        return False
    is_shown = _without_a_likeness(fit, narrow)
    if is_shown and has_lost_terms:
        return None
    return is_shown if narrow == FLOAT16 else bool(is_shown)  # a sum in bfloat16 is so poor that any error fits it


def _has_hidden_steps(band: Band) -> bool:
    census = Probe(band.model)
    band.run(census)
    return ParameterKind.INPUT in census.kinds


def _without_a_likeness(fit: Fit, narrow: Format) -> bool | None:
    """A narrow format shows in the result's own bits, or in errors that are drawn anew for slightly other inputs."""
    if is_held_by(fit.measure, narrow):
        return not spares_many(fit.measure, narrow)
    return is_noise(fit.measure) and _is_drawn_anew(fit, narrow)


def _is_drawn_anew(fit: Fit, narrow: Format) -> bool | None:
    if fit.code.keeps_its_dtypes:
        return False
    if (errors := fit.errors) is not None and not LEAST_DEVIATIONS <= errors.size <= MOST_DEVIATIONS:
        return False
    persists = fit.code.persists(fit.measure.name, 8 * narrow.u)
    if persists is False and _is_picked(fit):
        return None
    return None if persists is None else not persists


def _is_picked(fit: Fit) -> bool:
    """Whether it only holds an input's sizes. The errors of a wrong pick, like a median's, are drawn anew too."""
    got = fit.measure.got
    return any(np.isin(np.abs(got), np.abs(each)).all() for each in fit.code.inputs if each.dtype == got.dtype)
