"""Small errors that the band lacks a term for, since the code and its reference take different ways."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ulprit.judging.jitter.fit import Fit, is_wide
from ulprit.judging.jitter.runs import Quiet
from ulprit.numerics.ball import Radius
from ulprit.numerics.comparison import Measure
from ulprit.numerics.error_shape import is_systematic
from ulprit.numerics.formats import Array, format_of, widen
from ulprit.numerics.noise import Model, Sharing, finite

MASK_OVER_MEDIAN = 2**12  # chosen: the smallest mask in use is −10⁴


class _Census(Quiet):
    """Finds the steps of a reference that cannot be seen, and the sines that it has not computed itself."""

    def __init__(self, model: Model, inputs: Sequence[Array]) -> None:
        super().__init__(model)
        self._inputs, self.length = inputs, 0.0  # of the longest axis there
        self.has_unseen_steps = False

    def _note(self, value: Array) -> None:
        self.length = max([self.length, *np.shape(value)])

    def step(self, value: Array, radius: Radius, sharing: Sharing = Sharing.NONE) -> Array:
        if "fft" in self.name:
            self._note(value)
        return super().step(value, radius, sharing)

    def hidden_result(self, value: Array) -> Array:
        self._note(value)
        self.has_unseen_steps = True
        return value

    def given(self, value: Array) -> Array:
        """Of a sine's values, 9% are within 1% of ±1."""
        sizes = np.abs(value.real)
        if np.any(sizes % 1) and np.max(sizes) <= 1 and np.mean(sizes > 0.99) > 1 / 16:
            some = value.ravel()[:: 1 + value.size // 64]
            if not any(np.isin(some, widen(each)).all() for each in self._inputs):
                self.length = math.inf
        return value


def is_normwise_rounding(suspect: Measure, terms: int) -> bool:
    """Whether no error exceeds min(n·u, √u) of the largest true value, where n is the longest axis or sum.

    An FFT, or a difference of running sums, stays within n·u of that. Beyond √u half of the digits are gone.
    """
    own = format_of(suspect.got.dtype)
    assert own is not None
    return is_within(suspect, min(max([terms, *suspect.got.shape]) * own.u, math.sqrt(own.u)))


def may_come_from_a_table(fit: Fit) -> bool:
    """Whether sines that the two sides compute differently could give these errors. They stay as the inputs move.

    An angle grows by up to 2π with each of the n places along an axis, so its rounding changes a sine by up to 2π·n·u.
    That is taken of the largest true value, as long as a third of the digits remain. A stored table may be a piece of
    a longer one, so for that only the second limit holds.
    """
    misfit, own = fit.misfit, format_of(fit.misfit.got.dtype)
    if own is None or not is_wide(misfit) or fit.code.is_compiled or fit.is_a_trend:
        return False
    if not is_within(misfit, own.u ** (1 / 3)) or is_systematic(misfit):
        return False
    fit.band.run(census := _Census(fit.band.model, fit.code.inputs))
    return is_within(misfit, 2 * math.pi * census.length * own.u) and fit.guess() is None


def may_come_from_unseen_steps(fit: Fit) -> bool:
    """A step without a rule has only an estimate of its rounding, so a third of the digits must be lost to accuse."""
    own = format_of(fit.misfit.got.dtype)
    if own is None or not is_wide(fit.misfit) or fit.code.is_compiled or not is_within(fit.misfit, own.u ** (2 / 3)):
        return False
    fit.band.run(census := _Census(fit.band.model, fit.code.inputs))
    return census.has_unseen_steps


def may_come_from_cancellation(fit: Fit) -> bool:
    """Whether an equal formula with larger terms, like p + d·(e − p) for d·e + (1 − d)·p, could give these errors.

    Terms up to twice the largest result, rounded twice, err by 4u of it. Where the errors are drawn anew on nearby
    inputs, terms four times larger still are allowed for. A mask's huge values do not count as results. In 16 bits a
    mistake may be as small, so there errors beyond one rounding also have to be rough, and follow no derivative.
    """
    misfit, own = fit.misfit, format_of(fit.misfit.got.dtype)
    sizes = np.abs(finite(misfit.expected))
    if own is None or fit.code.is_compiled or not sizes.any():
        return False
    if not np.any(sizes % 1) and (not is_wide(misfit) or np.max(misfit.error) >= 1 / 2):
        return False  # whole numbers round in no formula but a transform's, which leaves them recognisable
    largest = np.max(sizes, where=sizes <= MASK_OVER_MEDIAN * np.median(sizes[sizes > 0]), initial=0)
    roundings = np.max(misfit.error[misfit.wrong]) / (own.u * largest)
    if not roundings <= 16:
        return False
    if roundings > 1 and not is_wide(misfit) and (is_systematic(misfit) or fit.guess() is not None):
        return False
    return bool(roundings <= 4) or fit.code.persists(misfit.name, 8 * own.u) is False


def keeps_half_its_digits(suspect: Measure) -> bool:
    own = format_of(suspect.got.dtype)
    return own is not None and is_wide(suspect) and is_within(suspect, math.sqrt(own.u))


def is_within(measure: Measure, share: float) -> bool:
    return bool(np.max(finite(measure.error)) <= share * np.max(np.abs(finite(measure.expected))))
