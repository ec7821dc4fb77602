"""The named shortcuts of fused code. Their bands are wide enough to hide a fault, so each also takes evidence."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ulprit.core.arithmetic import Sums
from ulprit.core.comparison import Measure
from ulprit.core.error_shape import (
    ENOUGH_ELEMENTS,
    are_unrelated,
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
from ulprit.core.formats import BFLOAT16, FLOAT16, FLOAT32, TF32, Array, Format, format_of, widen
from ulprit.core.problems import NARROW
from ulprit.fused.band import Band
from ulprit.fused.directions import Derivatives, Errors, errors_of, itself
from ulprit.fused.noise import Model
from ulprit.fused.runs import Cut, Narrowed, Probe, Scattered, Tables, finite
from ulprit.verdicts import Cause

CHANCE, UNRELATED_RUNS = 5.0, 12  # deviations of the cosine between unrelated errors, which is at least 1/√N
LEAST_LIKENESS = 0.1  # a smaller part of the error explains nothing, however certain it is
SAME = 0.25  # of the error: the most by which a reproduction of a few elements may differ from it
ONE_DIRECTION = 0.9  # the cosine at which one changed number accounts for the error
LARGEST_NUDGE = 1 / 16  # a mistake's errors stay the same under it
MOST_DEVIATIONS = 1.5  # root mean square, by a model that takes the worst order of addition
LEAST_DEVIATIONS = 1 / 64  # likewise: one narrow step among four thousand gives as much

# An output's errors, and those of a run on inputs that are moved by this share. None if that could show nothing.
Nudge = Callable[[str, float], "tuple[Array, Array] | None"]


@dataclass(frozen=True)
class Code:
    """What is known of the code under test."""

    floor: Format | None = None  # as in `Model`: None for a compiler's code
    may_cut: bool = False  # its device may have a matrix unit that cuts float32 factors unasked
    nudge: Nudge | None = None
    may_add_narrowly: bool = False  # XLA adds in the dtype that it is given
    inputs: Sequence[Array] = ()  # which it shares with its reference

    def _errors(self, name: str, share: float) -> tuple[Array, Array] | None:
        return None if self.nudge is None else self.nudge(name, share)

    def persists(self, name: str, share: float) -> bool | None:
        """Roundings are drawn anew when the inputs move a little, while a lost term errs as before."""
        return None if (errors := self._errors(name, share)) is None else is_the_same_error(*errors)

    def follows_the_last_bits(self, suspect: Measure) -> bool:
        """Whether moving the inputs a little gives unrelated errors, as amplified rounding does, or a faulty bit trick.

        They move by a few ULP, and then by half of their digits, which small terms of a long sum need. In 16 bits
        such a move is large enough to change a mistake's errors too.
        """
        own = format_of(suspect.got.dtype)
        if own is None or own.bits < FLOAT32.bits or is_total_loss(suspect):
            return False
        pairs = (self._errors(suspect.name, share) for share in (8 * own.u, math.sqrt(own.u) / 2))
        return any(are_unrelated(*errors) for errors in pairs if errors is not None)


@dataclass(frozen=True)
class Fit:
    """The suspect output inside a shortcut's band."""

    band: Band
    measure: Measure
    derivatives: Derivatives
    code: Code
    is_a_trend: bool  # every element by itself is within the lawful band too
    misfit: Measure  # the same output in the lawful band

    @property
    def errors(self) -> Errors | None:
        return next(iter(errors_of(self.band, [self.measure])), None)

    def guess(self) -> str | None:
        """The one changed number that accounts for the error, if there is one. Rounding has no such direction."""
        errors = self.errors
        if errors is None or errors.count < ENOUGH_ELEMENTS:
            return None
        directions = [itself(errors), *self.derivatives.of(self.band, [errors])]
        own = [
            (each.site, errors.in_deviations(each.change)) for each in directions if each.position == errors.position
        ]
        site, pattern = max(own, key=lambda pair: round(abs(errors.likeness(pair[1])), 3))
        if abs(likeness := errors.likeness(pattern)) <= ONE_DIRECTION or _spread(pattern) < ENOUGH_ELEMENTS:
            return None
        change = site.changed_by(float(likeness * np.linalg.norm(errors.scores) / np.linalg.norm(pattern)))
        return f"a guess: {math.floor(100 * likeness**2)}% of the squared error is as if {change}"

    def is_like(self, results: list[Array], share: float = 1.0) -> bool:
        """Whether the errors have a part in common with those of a run, which makes only this share of its own.

        With a common part c, the cosine is c²/(|e|·|p|), and the slope of the errors e over the run's p is c²/|p|²:
        between the cosine's square and 1, or 2 under truncation. The cosine also has to be far above that of made-up
        errors of the same kind.
        """
        if (errors := self.errors) is None:
            return False
        pattern = errors.change(results) / share
        if (likeness := errors.likeness(pattern)) < LEAST_LIKENESS:
            return False
        if not likeness**2 / 2 <= likeness * np.linalg.norm(errors.scores) / np.linalg.norm(pattern) <= 2:
            return False
        others = (self.band.run(Scattered(self.band.model, 2 * run + 1)) for run in range(UNRELATED_RUNS))
        squares = [errors.likeness(errors.change(each)) ** 2 for each in others]
        return likeness > CHANCE * math.sqrt(max(sum(squares) / UNRELATED_RUNS, 1 / errors.count))

    def is_nearly(self, results: list[Array]) -> bool:
        own = results[self.band.position_of(self.measure)]
        rest = np.nan_to_num(np.abs(widen(self.measure.got) - own), posinf=0)
        return bool(np.linalg.norm(rest) <= SAME * np.linalg.norm(np.nan_to_num(self.measure.error, posinf=0)))


def _spread(pattern: Array) -> float:
    """Over how many elements, in effect."""
    squares = np.square(np.abs(pattern) / np.max(np.abs(pattern)))
    return float(squares.sum() ** 2 / np.square(squares).sum())


@dataclass(frozen=True)
class Shortcut:
    """`shown_by` gives None where the errors allow this shortcut, but a mistake could look the same."""

    cause: Cause
    description: str
    model: Model
    shown_by: Callable[[Fit], bool | None]


def is_normwise_rounding(suspect: Measure, terms: int) -> bool:
    """Whether no error exceeds min(n·u, √u) of the largest true value, where n is the longest axis or sum.

    An FFT, or a difference of running sums, stays within n·u of that. Beyond √u half of the digits are gone.
    """
    own = format_of(suspect.got.dtype)
    assert own is not None
    return _is_within(suspect, min(max([terms, *suspect.got.shape]) * own.u, math.sqrt(own.u)))


def may_come_from_a_table(fit: Fit) -> bool:
    """Whether sines that the two sides compute differently could give these errors. They stay as the inputs move.

    An angle grows by up to 2π with each of the n places along an axis, so its rounding changes a sine by up to 2π·n·u.
    That is taken of the largest true value, as long as a third of the digits remain. A stored table may be a piece of
    a longer one, so for that only the second limit holds.
    """
    misfit, own = fit.misfit, format_of(fit.misfit.got.dtype)
    if own is None or not _is_wide(misfit) or fit.code.floor is None or fit.is_a_trend:
        return False
    if not _is_within(misfit, own.u ** (1 / 3)) or is_systematic(misfit):
        return False
    fit.band.run(tables := Tables(fit.band.model, fit.code.inputs))
    return _is_within(misfit, 2 * math.pi * tables.length * own.u) and fit.guess() is None


def keeps_half_its_digits(suspect: Measure) -> bool:
    own = format_of(suspect.got.dtype)
    return own is not None and _is_wide(suspect) and _is_within(suspect, math.sqrt(own.u))


def _is_within(measure: Measure, share: float) -> bool:
    return bool(np.max(finite(measure.error)) <= share * np.max(np.abs(finite(measure.expected))))


def candidates(lawful: Model, code: Code, storage: Format | None, suspect: Measure) -> Iterator[Shortcut]:
    """The most specific come first. `storage` is None for integers, which only a cut of the factors may move."""
    has_sums = lawful.notes.longest_sum > 1
    if storage is not None:
        flushing = replace(lawful, flushes=True)
        yield Shortcut(Cause.FLUSH, "subnormal numbers are flushed to zero", flushing, _shows_a_flush)
        for description, cause in dict(lawful.notes.shortcuts).items():
            is_narrow = cause in NARROW
            model = replace(lawful, shortcuts=frozenset([description]))
            of_a_formula = _shows_an_approximation if cause is Cause.APPROXIMATION else _is_no_factor
            yield Shortcut(cause, description, model, _shows_a_narrow_step if is_narrow else of_a_formula)
    for cut in (TF32, BFLOAT16) if has_sums and storage in (FLOAT32, None) else ():
        description = f"the factors of its products are cut to {cut.bits} significant bits of 24, as in {cut.name}"
        yield Shortcut(Cause.OPERANDS, description, replace(lawful, operands=cut), _shows_a_cut)
    if storage is not None and not is_total_loss(suspect):
        yield from _of_precision(lawful, storage)
    if (
        storage is not None
        and code.may_add_narrowly
        and storage.bits < FLOAT32.bits
        and lawful.notes.longest_sum * storage.u > 1
    ):
        model = replace(lawful, has_narrow_sums=True, sums=Sums.WORST)
        yield Shortcut(Cause.ACCUMULATOR, f"a long sum in {storage.name} has stopped growing", model, _may_stall)


def _of_precision(lawful: Model, storage: Format) -> Iterator[Shortcut]:
    if has_sums := lawful.notes.longest_sum > 1:
        description = f"up to {lawful.notes.longest_sum:,} terms are added so that the rounding errors pile up"
        yield Shortcut(Cause.LONG_SUM, description, replace(lawful, sums=Sums.ONE_SIDED), _piles_up)
    narrower = [each for each in (FLOAT32, FLOAT16, BFLOAT16) if each.bits < storage.bits >= FLOAT32.bits]
    for narrow in narrower:
        description = f"some of its inputs or steps are rounded to {narrow.name}"
        yield Shortcut(Cause.INTERMEDIATES, description, replace(lawful, floor=narrow), _shows_narrow_steps)
    for narrow in (narrower[-2:] if storage.bits >= FLOAT32.bits else [storage]) if has_sums else ():
        description = f"it accumulates in {narrow.name}, which has {narrow.bits} significant bits"
        model = replace(lawful, floor=lawful.floor if narrow == storage else narrow, has_narrow_sums=True)
        yield Shortcut(Cause.ACCUMULATOR, description, model, partial(_shows_narrow_sums, narrow))


def _shows_a_flush(fit: Fit) -> bool:
    """float16's subnormals are large enough to cover other errors by chance."""
    got, expected = fit.measure.got, fit.measure.expected
    return format_of(got.dtype) != FLOAT16 or bool(np.any((got == 0) & (expected != 0)))


def _is_no_factor(fit: Fit) -> bool | None:
    """A few elements have no shape, and in 16 bits a formula's band has room for a wrong divisor."""
    if fit.measure.got.size < ENOUGH_ELEMENTS and not _is_wide(fit.measure):
        return None
    if is_one_factor(fit.measure):
        return False
    return True if fit.guess() is None else None


def _shows_an_approximation(fit: Fit) -> bool | None:
    """A table's errors are rough. Smooth ones may be a short polynomial's, or those of a mistyped constant."""
    if is_one_factor(fit.measure):
        return False
    is_open = may_be_smooth(fit.misfit) or fit.guess() or fit.code.persists(fit.measure.name, LARGEST_NUDGE)
    return None if is_open else True


def _shows_a_narrow_step(fit: Fit) -> bool | None:
    """One that a rule names. What follows it may gather its errors in a few elements, as a sharp softmax does."""
    if stands_out(fit.measure) or fit.guess() is not None:
        return False
    return None if is_total_loss(fit.misfit) or is_systematic(fit.measure) else True


def _may_stall(fit: Fit) -> bool | None:
    """Its band says nothing, and lost terms shrink a sum too. A sum grows at least until it is 1/(2u) terms large."""
    own = format_of(fit.measure.got.dtype)
    assert own is not None
    return None if may_have_stalled(fit.measure, 1 / (2 * own.u * fit.band.model.notes.longest_sum)) else False


def _piles_up(fit: Fit) -> bool | None:
    """A wrong divisor also gives every element the same share. Only roundings change when the terms move."""
    everywhere = piles_up(fit.measure)
    may_show = (everywhere or misfits_one_way(fit.misfit)) and not fit.is_a_trend and _is_wide(fit.measure)
    if may_show and fit.code.persists(fit.measure.name, LARGEST_NUDGE) is False:
        return True
    return None if everywhere else False


def _is_wide(measure: Measure) -> bool:
    """Whether its last rounding is fine enough to leave a mistake's errors recognisable."""
    return (own := format_of(measure.got.dtype)) is not None and own.bits >= FLOAT32.bits


def _shows_a_cut(fit: Fit) -> bool | None:
    """The same cut in the reference gives the same errors, at least where the factors are the reference's own."""
    for truncates in (False, True):
        results = fit.band.run(Cut(fit.band.model, truncates))
        if fit.is_nearly(results) or (fit.is_like(results) and fit.guess() is None):
            return True
    return None if fit.code.may_cut and not is_total_loss(fit.measure) and fit.guess() is None else False


def _shows_narrow_steps(fit: Fit) -> bool | None:
    narrow = fit.band.model.floor
    assert narrow is not None
    if stands_out(fit.measure) or fit.guess() is not None:
        return False
    if fit.is_like(fit.band.run(Narrowed(fit.band.model)), Narrowed.SHARE):
        return True
    return _without_a_likeness(fit, narrow)


def _shows_narrow_sums(narrow: Format, fit: Fit) -> bool | None:
    """The order of the terms is unknown, so these errors cannot be reproduced."""
    if not fit.band.fits_each(fit.measure) or (errors := fit.errors) is None or errors.size > MOST_DEVIATIONS:
        return False
    fit = replace(fit, measure=replace(fit.measure, allowance=errors.deviation))
    if stands_out(fit.measure) or spares_many(fit.measure) or fit.guess() is not None:
        return False
    if narrow == format_of(fit.measure.got.dtype):
        if (persists := fit.code.persists(fit.measure.name, 8 * narrow.u)) is not None:
            return not persists
        # A softmax's or a norm's radius adds up worst cases, so its band says little about the size.
        is_open = fit.is_a_trend or is_of_few_terms(errors.scores) or _has_hidden_steps(fit.band)
        return True if is_noise(fit.measure) and not is_open else None
    is_shown = _without_a_likeness(fit, narrow)
    return is_shown if narrow == FLOAT16 else bool(is_shown)  # a sum in bfloat16 is so poor that any error fits it


def _has_hidden_steps(band: Band) -> bool:
    census = Probe(band.model)
    band.run(census)
    return "input" in census.kinds


def _without_a_likeness(fit: Fit, narrow: Format) -> bool | None:
    """A narrow format shows in the result's own bits, or in errors that are drawn anew for slightly other inputs."""
    if is_held_by(fit.measure, narrow):
        return not spares_many(fit.measure, narrow)
    if not is_noise(fit.measure) or (fit.code.floor is None and not fit.code.may_cut):  # a compiler keeps the dtypes
        return False
    if (errors := fit.errors) is not None and errors.size < LEAST_DEVIATIONS:
        return False
    persists = fit.code.persists(fit.measure.name, 8 * narrow.u)
    return None if persists is None else not persists
