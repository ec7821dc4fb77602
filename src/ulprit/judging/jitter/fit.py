"""What is known of the code under test, and of how its errors lie in a band."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ulprit.judging.jitter.band import Band
from ulprit.judging.jitter.directions import Derivatives, Errors, errors_of, itself
from ulprit.judging.ladder import Shortcut
from ulprit.numerics.comparison import Measure
from ulprit.numerics.error_shape import ENOUGH_ELEMENTS, are_alike, are_unrelated, is_the_same_error, is_total_loss
from ulprit.numerics.formats import FLOAT32, Array, Format, format_of, widen
from ulprit.numerics.noise import Noise, finite

CHANCE, UNRELATED_RUNS = 5.0, 12  # chosen: deviations of the cosine between unrelated errors, which is at least 1/√N
LEAST_LIKENESS = 0.1  # chosen: a smaller part of the error explains nothing, however certain it is
SAME = 0.25  # chosen: of the error: the most by which a reproduction of a few elements may differ from it
ONE_DIRECTION = 0.9  # chosen: the cosine at which one changed number accounts for the error
LEANING = 0.25  # chosen: and at which it accounts for a sixteenth of the squared error

# An output's errors, and those of a run on inputs that are moved by this share. None if that could show nothing.
Nudge = Callable[[str, float], "tuple[Array, Array] | None"]


@dataclass(frozen=True)
class CodeUnderTest:
    """What is known of the code under test."""

    floor: Format | None = None  # as in `Model`
    may_cut: bool = False  # its device may have a matrix unit that cuts float32 factors unasked
    nudge: Nudge | None = None
    may_add_narrowly: bool = False  # XLA adds in the dtype that it is given
    may_approximate: bool = False  # it is the library's own code for an op that `is_approximation`
    may_flush: bool = False  # take subnormal numbers for zero, in any step
    may_simplify: bool = False  # turn a product with a mask into a selection, and regroup factors and divisors
    inputs: Sequence[Array] = ()  # which it shares with its reference
    shortcuts: Sequence[Shortcut] = ()  # that it has shown on other inputs, or may have taken there

    @property
    def is_compiled(self) -> bool:
        """From its reference, whose dtypes it then has to keep. Other code is written by hand."""
        return self.floor is None

    @property
    def keeps_its_dtypes(self) -> bool:
        """Whether no step can be narrower than its reference's without showing in the result's own bits."""
        return self.is_compiled and not self.may_cut

    @property
    def may_be_narrow(self) -> bool:
        """Whether any of its steps may be in 16 bits, whatever its reference has."""
        return self.floor is not None and self.floor.bits < FLOAT32.bits

    def errors(self, name: str, share: float) -> tuple[Array, Array] | None:
        return None if self.nudge is None else self.nudge(name, share)

    def persists(self, name: str, share: float) -> bool | None:
        """Roundings are drawn anew when the inputs move a little, while a lost term errs as before."""
        if (errors := self.errors(name, share)) is None:
            return None
        return True if is_the_same_error(*errors) else None if are_alike(*errors) else False

    def follows_the_last_bits(self, suspect: Measure) -> bool:
        """Whether moving the inputs a little gives unrelated errors, as amplified rounding does, or a faulty bit trick.

        They move by a few ULP, and then by half of their digits, which small terms of a long sum need. In 16 bits
        such a move is large enough to change a mistake's errors too.
        """
        own = format_of(suspect.got.dtype)
        if own is None or own.bits < FLOAT32.bits or is_total_loss(suspect):
            return False
        pairs = (self.errors(suspect.name, share) for share in (8 * own.u, math.sqrt(own.u) / 2))
        return any(are_unrelated(*errors) for errors in pairs if errors is not None)


XLA = CodeUnderTest(may_add_narrowly=True, may_flush=True, may_simplify=True)


@dataclass(frozen=True)
class Fit:
    """The suspect output inside a shortcut's band."""

    band: Band
    measure: Measure
    derivatives: Derivatives
    code: CodeUnderTest
    is_a_trend: bool  # every element by itself is within the lawful band too
    misfit: Measure  # the same output in the lawful band

    @property
    def errors(self) -> Errors | None:
        return next(iter(errors_of(self.band, [self.measure])), None)

    def leans(self) -> bool:
        """Whether one changed number accounts for a good part of the error, as where another function is computed."""
        errors = self.errors
        return errors is not None and self.guess(max(LEANING, CHANCE / math.sqrt(errors.count or 1))) is not None

    def guess(self, cosine: float = ONE_DIRECTION) -> str | None:
        """The one changed number that accounts for the error, if there is one. Rounding has no such direction."""
        errors = self.errors
        if errors is None or errors.count < ENOUGH_ELEMENTS:
            return None
        directions = [itself(errors), *self.derivatives.of(self.band, [errors])]
        own = [
            (each.parameter, errors.in_deviations(each.change))
            for each in directions
            if each.position == errors.position
        ]
        parameter, pattern = max(own, key=lambda pair: round(abs(errors.likeness(pair[1])), 3))
        if abs(likeness := errors.likeness(pattern)) <= cosine or _spread(pattern) < ENOUGH_ELEMENTS:
            return None
        change = parameter.changed_by(float(likeness * np.linalg.norm(errors.scores) / np.linalg.norm(pattern)))
        return f"a guess: {math.floor(100 * likeness**2)}% of the squared error is as if {change}"

    def is_like(self, run: Callable[[float], Noise], share: float = 1.0) -> bool:
        """Whether the errors have a part in common with those of a run, which makes only this share of its own.

        With a common part c, the cosine is c²/(|e|·|p|), and the slope of the errors e over the run's p is c²/|p|²:
        between the cosine's square and 1, or 2 under truncation. A mistake may resemble the run's bias, or the
        rounding of one constant. So what sets the run apart from those on stretched grids, which no device has, must
        fit the errors far better than what sets those apart.
        """
        if (errors := self.errors) is None:
            return False
        pattern = errors.change(self.band.run(run(1.0))) / share
        if (likeness := errors.likeness(pattern)) < LEAST_LIKENESS:
            return False
        if not likeness**2 / 2 <= likeness * np.linalg.norm(errors.scores) / np.linalg.norm(pattern) <= 2:
            return False
        stretches = 2 ** np.random.default_rng(0).random(UNRELATED_RUNS)
        others = [errors.change(self.band.run(run(float(each)))) / share for each in stretches]
        common = np.mean(others, 0)
        chance = np.mean([errors.likeness(each - common) ** 2 for each in others])
        return errors.likeness(pattern - common) > CHANCE * math.sqrt(max(float(chance), 1 / errors.count))

    def is_nearly(self, results: list[Array]) -> bool:
        """A few large elements may agree by chance, so the misfits have to agree in their own deviations too."""
        own = results[self.band.position_of(self.measure)]
        rest, errors = np.abs(widen(self.measure.got) - own), self.errors
        pairs = [(finite(rest), finite(self.measure.error))]
        if errors is not None and not self.is_a_trend:
            pairs.append((errors.in_deviations(rest)[self.misfit.wrong], errors.scores[self.misfit.wrong]))
        return all(np.linalg.norm(left) <= SAME * np.linalg.norm(whole) for left, whole in pairs)


def _spread(pattern: Array) -> float:
    """Over how many elements, in effect."""
    squares = np.square(np.abs(pattern) / np.max(np.abs(pattern)))
    return float(squares.sum() ** 2 / np.square(squares).sum())


def is_wide(measure: Measure) -> bool:
    """Whether its last rounding is fine enough to leave a mistake's errors recognisable."""
    return (own := format_of(measure.got.dtype)) is not None and own.bits >= FLOAT32.bits
