"""How far two sound stretches may differ in float64, because of what was rounded before they were lifted."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.judging.shadow.given import MOSTLY, share_in
from ulprit.judging.shadow.likeness import SAME, as_numbers, differing, sampled, small_size, tamed
from ulprit.judging.shadow.program import Step, Term
from ulprit.judging.shadow.values import Parting, Stretch
from ulprit.numerics.formats import FLOAT32, FLOAT64, Array, Format
from ulprit.numerics.nested import leaves, map_leaves

RUNS = 4  # chosen: each with other signs
SHORT = replace(FLOAT32, bits=4)  # numbers like 0.5, 3 and 1.25 are written as they are meant
TYPED_DIGITS = range(5, 13)  # chosen: of a constant like √(2/π) that was typed in
MANY = 64  # chosen: elements, from which a norm of errors is steady


def is_short(values: Any) -> bool:
    values = tamed(sampled(np.asarray(values))).real
    return bool(np.all(SHORT.holds(values) | ((values == np.rint(values)) & (np.abs(values) <= 256))))


def scalars_of(step: Step) -> list[float]:
    return [float(each) for each in leaves(float, [step.args, step.options]) if math.isfinite(each)]


def with_scalars(step: Step, changed: dict[float, float]) -> Step:
    if changed.keys().isdisjoint(scalars_of(step)):
        return step
    args, options = map_leaves(float, lambda each: changed.get(each, each), [step.args, step.options])
    return replace(step, args=args, options=options)


def literal_format(stretch: Stretch, step: Step) -> Format:
    """The coarsest that its scalars may have been rounded to."""
    formats = [each.format for each in (*step.inputs, *step.results) if each.format]
    is_rounded = stretch.values.program.recording.rounds_literals
    return min(formats, key=lambda each: each.bits) if is_rounded and formats else FLOAT32


def _last_digit(value: float) -> float:
    """Half a unit of it, over the value, if that looks typed in."""
    significand = f"{abs(value):.15e}".partition("e")[0]
    digits = len(significand.rstrip("0")) - 1
    return 10.0 ** (1 - digits) / 2 / float(significand) if digits in TYPED_DIGITS else 0.0


class _Rounded:
    """What one side has rounded beforehand, and the other has not in the same way."""

    def __init__(self, own: Stretch, other: Stretch) -> None:
        self.stretch = own
        floats = (each for each in own.inputs if each.is_given and each.format and not is_short(own.values[each]))
        shares = {each: share_in(other.values.program, each.origin) for each in floats}
        self.given = [term for term, share in shares.items() if share < 1]
        self.has_new_weights = any(share < MOSTLY for share in shares.values())
        self.scalars: dict[float, Format] = dict(
            self._scalars(own, {e for step in other.steps for e in scalars_of(step)})
        )

    @staticmethod
    def _scalars(own: Stretch, theirs: set[float]) -> Iterator[tuple[float, Format]]:
        for step in own.steps:
            for value in (each for each in scalars_of(step) if each not in theirs and not is_short(each)):
                if (stored := literal_format(own, step)).holds(np.asarray(value)) or _last_digit(value):
                    yield value, stored

    def noise(self, draws: np.random.Generator, rounds_tables: bool) -> Array:
        inputs = set(self.stretch.inputs)

        def change(term: Term, array: Array) -> Array:
            if term.format is None or (term.is_given and term not in self.given and not term.origin.is_an_argument):
                return array
            array, own = as_numbers(array), min(term.format, term.origin.format or term.format, key=lambda e: e.bits)
            if term in self.given or (rounds_tables and term.is_a_table and not is_short(array)):
                size = 0.7 * own.ulp(np.abs(array))
            elif term in inputs and not term.is_given:
                size = SAME / 4 * (np.abs(array) + small_size(array))
            else:
                size = 4 * FLOAT64.u * np.abs(array) * (not is_short(array))
            signs = draws.integers(2, size=array.shape, dtype=np.int8) * 2 - 1
            return np.asarray(array + np.where(np.isfinite(array) & (array != 0), size, 0) * signs)

        scalars = {
            each: each * (1 + draws.choice([-1, 1]) * max(own.u, _last_digit(each)))
            for each, own in self.scalars.items()
        }
        return self.stretch.replayed(change, lambda step: with_scalars(step, scalars))


class Floor:
    """Measured by running both stretches again, with these changes of random sign:

    - 0.7 ULP in each element of a weight or table that only one side has, like a merged or folded weight. That is 2.4
      times the deviation of one rounding. Where one side has such a table, also in each step of the other's tables.
    - u of each scalar that only one side has, and that looks rounded, or half of its last digit if it looks typed in.
    - A quarter of the difference that a match allows, in each input that both have.
    - Four roundings of float64 in each other argument and result.

    A difference is covered if its norm is within 1.5 times that of the noise, or 4 times for a few elements, and its
    largest element within 4 times the noise's. It does not hold where a weight was derived in many narrow steps.
    """

    def __init__(self, parting: Parting) -> None:
        self._parting = parting
        self.own, self.other = _Rounded(parting.own, parting.other), _Rounded(parting.other, parting.own)
        if not (self.own.has_new_weights or self.other.has_new_weights):  # so nothing has been merged into the rest
            self.own.given, self.other.given = [], []

    @cached_property
    def _noise(self) -> tuple[float, float]:
        parting, draws, squares, largest = self._parting, np.random.default_rng(0), 0.0, 0.0
        for _ in range(RUNS):
            try:
                own = self.own.noise(draws, bool(self.other.given))
                other = self.other.noise(draws, bool(self.own.given))
            except NoJudgement:  # a jittered input may leave a step's domain
                continue
            for noise in (tamed(own) - tamed(parting.got), tamed(other) - tamed(parting.wanted)):
                squares += float(np.linalg.norm(noise)) ** 2 / RUNS
                largest = max(largest, float(np.max(np.abs(noise))))
        return math.sqrt(squares), largest

    @cached_property
    def covers_it(self) -> bool:
        return self.covers(self._parting.got, self._parting.wanted)

    @property
    def may_cancel_later(self) -> bool:
        """Whether the difference may be one half of a change to the weights."""
        return bool(self.own.given or self.other.given) and not self.covers_it

    def covers(self, got: Array, wanted: Array) -> bool:
        if not (far := differing(got, wanted)).any():
            return True
        error = np.abs(as_numbers(got)[far] - as_numbers(wanted)[far])
        norm, largest = self._noise
        return bool(np.linalg.norm(error) <= (1.5 if error.size >= MANY else 4) * norm and error.max() <= 4 * largest)
