"""Runs of a reference that each ask one question. Each overrides some methods of `Noise`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.arithmetic import Drift
from ulprit.numerics.ball import Radius
from ulprit.numerics.formats import FLOAT32, Array, Format
from ulprit.numerics.noise import DEVIATIONS, NARROW_DEVIATIONS, Model, Noise, Sharing, finite
from ulprit.rules.traits import ONE_ROUNDING, SUMS

NUDGE = 2.0**-16  # chosen: small enough for first order, and far above float64's own rounding
ROUNDING_DEVIATION = 0.42  # of one rounding to nearest, in u, where significands are spread logarithmically
TRUNCATION = 0.72  # its mean error toward zero, likewise
REALLY_ROUNDED = 3  # that run of `Biased`
WELL_CONDITIONED = 16  # chosen: roundings: the radius of a softmax or a norm in which nothing cancels


class Rounding(Enum):
    NEAREST = np.rint
    TOWARD_ZERO = np.trunc


def rounded(value: Array, to: Format, rounding: Rounding = Rounding.NEAREST) -> Array:
    """To the format's precision, whatever its range."""
    ulp = to.ulp(value)
    return np.where(np.isfinite(value), rounding.value(value / ulp) * ulp, value)


class Quiet(Noise):
    """A run with no error but those that a subclass makes."""

    changes_inputs = True

    def __init__(self, model: Model, run: int = 1) -> None:
        super().__init__(model, run)

    def step(self, value: Array, radius: Radius, sharing: Sharing = Sharing.NONE) -> Array:
        self.steps += 1
        if np.iscomplexobj(value):
            parts = [self.changed(part, radius, sharing) for part in (value.real, value.imag)]
            return np.asarray(parts[0] + 1j * parts[1])
        return np.asarray(self.changed(np.asarray(value), radius, sharing))

    def changed(self, value: Array, radius: Radius, sharing: Sharing) -> Array:
        return value

    def operand(self, value: Array) -> Array:
        return value

    def hidden_input(self, value: Array) -> Array:
        return value

    def given(self, value: Array) -> Array:
        return value


@dataclass(frozen=True)
class Parameter:
    """One number that a mistake may change. `unit` is how much a probe changes it: a share, or an amount."""

    words: str  # with a place for the change
    unit: float
    is_amount: bool = False

    def changed_by(self, probes: float) -> str:
        change = probes * self.unit
        size = f"{abs(change):.2g}" if self.is_amount else f"{100 * abs(change):.2g}%"
        return self.words.format(f"{size} {'larger' if change > 0 else 'smaller'}")


class ParameterKind(Enum):
    """In the order of their worth."""

    CONSTANT = auto()
    INPUT = auto()
    SCALE = auto()
    SHIFT = auto()


class Probe(Quiet):
    """Changes one parameter a little, which gives the result's derivative in it. With no target it only counts them.

    The parameters are each scalar constant, each step's result scaled and shifted, and the scale of what enters a step
    that has steps of its own. One in a loop changes in every turn, as a mistake there would.
    """

    def __init__(self, model: Model, target: int = -1) -> None:
        super().__init__(model)
        self._target, self.kinds = target, list[ParameterKind]()
        self._numbers: dict[Hashable, int] = {}
        self.parameter: Parameter | None = None
        self.reach(None)

    def reach(self, node: Hashable) -> None:
        self._node, self._within = node, Counter[ParameterKind]()

    def _is_next(self, kind: ParameterKind) -> bool:
        self._within[kind] += 1
        number = self._numbers.setdefault((self._node, kind, self._within[kind]), len(self.kinds))
        self.kinds += [kind] * (number == len(self.kinds))
        return number == self._target

    def _change(self, what: str, ahead: int, size: float, is_amount: bool = False) -> float:
        """The first turn of a loop names the parameter, and sets the size of its change."""
        step = f"the reference's step {self.steps + ahead}" + (f" ({self.name})" if self.name else "")
        self.parameter = self.parameter or Parameter(f"{what} of {step} were {{}}", size, is_amount)
        return self.parameter.unit

    def step(self, value: Array, radius: Radius, sharing: Sharing = Sharing.NONE) -> Array:
        self.steps += 1
        if self._is_next(ParameterKind.SCALE):
            value = np.asarray(value * (1 + self._change("the result", 0, NUDGE)))
        if self._is_next(ParameterKind.SHIFT) and np.size(value):
            amount = NUDGE * float(np.mean(np.abs(finite(value))))
            value = np.asarray(value + self._change("the result", 0, amount, is_amount=True))
        return value

    def entering(self, value: Array) -> Array:
        if value.dtype.kind not in "fc" or not self._is_next(ParameterKind.INPUT):
            return value
        return np.asarray(value * (1 + self._change("the input", 1, NUDGE)))

    def constant(self, value: float) -> float:
        if value == 0 or not math.isfinite(value) or not self._is_next(ParameterKind.CONSTANT):
            return value
        self._change(f"the constant {value:g}", 1, -NUDGE * value, is_amount=True)
        return value * (1 - NUDGE)  # a probability of 1 stays valid


class Biased(Quiet):
    """Each step errs by its lawful bias b in every element: toward zero in run 1, and in most others either way.

    In 16 bits b is one rounding, u·|value|, which covers truncation (0.72u on average) and a rounded constant; it is
    two where the step's radius r has two, as for a quotient. In float32 and float64 b is r, since a library
    function's error may be the same over a small range, and at least 4u·|value|: the code may take two steps, each
    with a rounded constant, for one of its reference's. In a softmax or a norm, r adds up worst cases, and b is r/3.

    A truncating adder loses 0.72u of each of n partial sums. These average half of the total, so b is at least
    0.36·n·u·|value|. Their mean also strays from that by √(Σt²/12), alike in all sums that have like terms, and every
    fourth run adds four such deviations, whatever the value's sign. Neither holds for sorted terms of both signs.

    Runs 2 and 3 really truncate and round each step, which shows what is too small to survive in a sum.
    """

    def __init__(self, model: Model, run: int) -> None:
        super().__init__(model, run)
        self._run = run

    def _sign(self) -> float:
        return -1.0 if self._run == 1 else 0.0 if self._run <= 3 else float(self._draws.choice([-1.0, 1.0]))

    def changed(self, value: Array, radius: Radius, sharing: Sharing) -> Array:
        if self._run in (2, 3):
            return rounded(value, self.stored, Rounding.TOWARD_ZERO if self._run == 2 else Rounding.NEAREST)
        stored, size, radius = self.stored, np.abs(finite(value)), finite(radius)
        is_narrow, terms = stored.bits < FLOAT32.bits, self.model.notes.longest_sum
        if is_narrow:
            bias = np.minimum(radius, (1 if sharing is Sharing.ROWS else 2) * stored.u * size)
        else:
            bias = radius / 3 if sharing is Sharing.ROWS else np.maximum(radius, 4 * stored.u * size * (radius > 0))
        # A sum's radius is 4·√n·u·(√Σt² + |value|), so this stands for n·u·(√Σt² + |value|), and spares other steps.
        piled = TRUNCATION * math.sqrt(terms) / 4 * radius
        if self._run % 4 == 0:  # a constant that is added errs alike in positive and negative results too
            if sharing is not Sharing.ROWS:
                bias = radius if is_narrow else np.maximum(bias, 4 / math.sqrt(12) * piled)
            return np.asarray(value + self._sign() * bias)
        piled = np.minimum(piled, TRUNCATION * terms * self.arithmetic().accumulator.u * size) / 2
        return np.asarray(value + self._sign() * np.sign(finite(value)) * np.maximum(bias, piled))

    def entering(self, value: Array) -> Array:
        return np.asarray(value * (1 + self._sign() * self.stored.u)) if value.dtype.kind in "fc" else value

    def operand(self, value: Array) -> Array:
        cut = self.model.operands
        return value if cut is None or value.dtype != np.float64 else np.asarray(value * (1 + self._sign() * cut.u))


class Scattered(Noise):
    """The errors that have no bias, with what elements share of them: that decides how they add up over many.

    Each element errs as in the band, once by itself and once alike with all equal values. In every other run each step
    is then really rounded, so that what is too small to show in a sum is lost.

    A row shares two roundings of a factor (a sum, and its reciprocal or root), and whatever its radius has beyond a
    well-conditioned formula's. The lines of a scan share all of theirs.
    """

    def __init__(self, model: Model, run: int) -> None:
        super().__init__(model, run)
        self._rounds = run % 2 == 0

    def step(self, value: Array, radius: Radius, sharing: Sharing = Sharing.NONE) -> Array:
        self.steps += 1
        if np.iscomplexobj(value):
            return np.asarray(self.step(value.real, radius, sharing) + 1j * self.step(value.imag, radius, sharing))
        value, stored = np.asarray(value), self.stored
        known, radius = finite(value), np.broadcast_to(finite(radius), value.shape)
        deviation = radius / (NARROW_DEVIATIONS if stored.bits < FLOAT32.bits else DEVIATIONS)
        error = (self._by_value(known) + self._draws.uniform(-1, 1, value.shape) * math.sqrt(3)) * deviation
        if sharing is Sharing.ROWS and value.ndim:
            rest = np.maximum(radius - WELL_CONDITIONED * self.arithmetic().step * np.abs(known), 0) / NARROW_DEVIATIONS
            factor, offset, slope = (self._for_lines(known, -1) for _ in range(3))
            error = error + factor * math.sqrt(2) * ROUNDING_DEVIATION * stored.u * known
            error = error + (offset + slope * np.sign(known)) * rest
        for axis in range(value.ndim) if sharing is Sharing.SCAN else ():
            error = error + self._for_lines(known, axis) * deviation
        if self._rounds:
            # Jitter would shake off what a rounding swallows, so only that beyond one rounding is kept.
            error = np.where(radius > 2 * self.arithmetic().step * np.abs(known), error, 0)
            return rounded(np.asarray(value + error), stored)
        return np.asarray(value + error + self._rounding(known, stored))

    def _for_lines(self, value: Array, axis: int) -> Array:
        """One draw for each line along the axis. Lines that hold the same values get the same."""
        return self._by_value(self._by_value(value).sum(axis, keepdims=True))


class Drifted(Quiet):
    """Each step errs by its whole radius: away from zero, or toward it and no further."""

    def __init__(self, model: Model, way: float) -> None:
        super().__init__(model)
        self._way = way

    def changed(self, value: Array, radius: Radius, sharing: Sharing) -> Array:
        return np.asarray(np.sign(value) * np.maximum(np.abs(value) + self._way * finite(radius), 0))


class Cut(Quiet):
    """Every product's factors are really cut to a format."""

    def __init__(self, model: Model, rounding: Rounding, stretch: float = 1.0) -> None:
        super().__init__(model)
        self._rounding_of_factors, self._stretch = rounding, stretch

    def operand(self, value: Array) -> Array:
        assert self.model.operands is not None
        if value.dtype != np.float64:
            return value
        return _on_a_grid(value, self.model.operands, self._rounding_of_factors, self._stretch)


class Narrowed(Quiet):
    """Every input and step makes a small share of the very error that rounding it to a narrow format would.

    The values then stay the true ones, so the run holds the error of each step that might be the first to be rounded.
    """

    SHARE = 2.0**-12

    def __init__(self, model: Model, narrow: Format, stretch: float = 1.0) -> None:
        super().__init__(model)
        self._narrow, self._stretch = narrow, stretch

    def changed(self, value: Array, radius: Radius, sharing: Sharing) -> Array:
        return self.given(value)

    def given(self, value: Array) -> Array:
        if value.dtype != np.float64:
            return value
        return np.asarray(
            value + self.SHARE * finite(_on_a_grid(value, self._narrow, Rounding.NEAREST, self._stretch) - value)
        )


def _on_a_grid(value: Array, narrow: Format, rounding: Rounding, stretch: float) -> Array:
    """A stretched grid gives errors of the same size and bias as the format's own, but other ones."""
    own = rounded(value, narrow, rounding)
    return own if stretch == 1 else np.where(own == value, own, rounded(value / stretch, narrow, rounding) * stretch)


@dataclass
class Edges:
    """What enters each step that jumps, in order: its true value, and its summed squared deviations over `runs`."""

    true: list[Array] = field(default_factory=list)
    squares: list[Any] = field(default_factory=list)
    runs: int = 0


class Watching(Noise):
    """A run of the band that notes what enters the steps that jump. Run 0 comes first, and adds no error."""

    changes_inputs = True

    def __init__(self, model: Model, run: int, edges: Edges) -> None:
        super().__init__(model, run or 1, gain=float(run > 0))
        self._edges, self._is_first = edges, run == 0
        edges.runs = run

    def step(self, value: Array, radius: Radius, sharing: Sharing = Sharing.NONE) -> Array:
        return value if self._is_first else super().step(value, radius, sharing)

    def at_an_edge(self, value: Array) -> Array:
        edges, at, value = self._edges, self.edges, super().at_an_edge(value)
        if value.dtype == np.float64:
            if self._is_first:
                edges.true.append(value.copy())
                edges.squares.append(0.0)
            elif at < len(edges.true) and edges.true[at].shape == value.shape:
                edges.squares[at] = edges.squares[at] + finite(value - edges.true[at]) ** 2
        return value


class Tainted(Quiet):
    """Whatever a rounding may touch becomes NaN. `clean` gets the operands of jumping steps that stay free of it.

    An addition or a product rounds nothing if the format holds all of its results, nor does a sum that gives whole
    numbers and does not drift. A quotient may be taken as a product with a rounded reciprocal, so it is never exact.
    A jump would hide the NaN, so the run ends at the first operand that has one.
    """

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.clean: list[Array] = []

    def _holds(self, value: Array) -> bool:
        # float64 holds whatever this run computes, rounded or not.
        return bool(min(self.stored, FLOAT32, key=lambda each: each.bits).holds(value).all())

    def changed(self, value: Array, radius: Radius, sharing: Sharing) -> Array:
        is_a_wide_sum = self.name in SUMS and self.model.drift is Drift.NONE
        may_be_exact = self.name in ONE_ROUNDING or (is_a_wide_sum and np.array_equal(value, np.rint(value)))
        return value if may_be_exact and self._holds(value) else np.full(value.shape, np.nan)

    def constant(self, value: float) -> float:
        return value if self._holds(np.asarray(value)) else math.nan

    def at_an_edge(self, value: Array) -> Array:
        if value.dtype == np.float64:
            if np.isnan(value).any():
                raise NoJudgement("nothing further is known to be exact")
            self.clean.append(value.copy())
        return value


class Pushed(Quiet):
    """What enters a step that jumps is moved by `reach` deviations: all one way in run 1, and else each its own way.

    Equal values move alike, so that a maximum still equals itself. No push makes two values equal, so those within
    reach of each other are set equal: all in run 1, and else a half or an eighth of them.
    """

    def __init__(self, model: Model, run: int, edges: Edges, reach: float) -> None:
        super().__init__(model, run)
        self._edges, self._reach, self._run = edges, reach, run

    def threshold(self, constant: float) -> float:
        return self._beside(constant, self._reach)

    def _push(self, value: Array) -> tuple[Array, Radius]:
        edges, at, value = self._edges, self.edges, super().at_an_edge(value)
        if value.dtype != np.float64 or at >= len(edges.true) or edges.true[at].shape != value.shape:
            return value, 0.0  # a loop may have taken another course
        self._draws = np.random.default_rng(self._run)
        ways = 1.0 if self._run == 1 else np.sign(self._by_value(edges.true[at]))
        return value, ways * self._reach * np.sqrt(edges.squares[at] / edges.runs)

    def at_an_edge(self, value: Array) -> Array:
        value, push = self._push(value)
        return np.asarray(value + push) if np.any(push) else value

    def equated(self, first: Array, second: Array) -> tuple[Array, Array]:
        (first, one), (second, other) = self._push(first), self._push(second)
        if not (np.any(one) or np.any(other)):
            return first, second
        is_near = np.abs(first - second) <= np.abs(one) + np.abs(other)
        share = 1 / 8 if self._reach < 0 else 1 if self._run == 1 else 1 / 2
        return np.where(is_near & (self._draws.random(is_near.shape) < share), second, first), second


class Ranked(Quiet):
    """Of equal values the first wins each pick, or the last."""

    def __init__(self, model: Model, way: float) -> None:
        super().__init__(model)
        self._way = way

    def untied(self, value: Array) -> Array:
        value = self.at_an_edge(value)
        if value.dtype != np.float64:
            return value
        ramp = self._way * np.arange(value.size).reshape(value.shape)
        return np.asarray(value + ramp * (2.0**-52 * np.abs(finite(value)) + 2.0**-1000))


class Repicked(Quiet):
    """Every pick is made at random, which shows what depends on one. `shapes` are those that were picked from."""

    def __init__(self, model: Model, run: int) -> None:
        super().__init__(model, run)
        self.shapes: list[tuple[int, ...]] = []

    def untied(self, value: Array) -> Array:
        if self.at_an_edge(value).dtype != np.float64:
            return value
        self.shapes.append(value.shape)
        return self._draws.permutation(value.ravel()).reshape(value.shape)


class Flipped(Quiet):
    """Of every factorisation's vectors, one in `period` has the other sign, which is as valid."""

    def __init__(self, model: Model, period: int) -> None:
        super().__init__(model)
        self._period, self.has_flipped = period, False

    def free_sign(self, vectors: Array, are_rows: bool) -> Array:
        self.has_flipped = True
        signs = np.where(np.arange(vectors.shape[-1 - are_rows]) % self._period, 1, -1)
        return np.asarray(vectors * (signs[:, None] if are_rows else signs))


class Tamed(Quiet):
    """Finite inputs and steps lie between ¼ and ¾, so nothing overflows or reaches a pole.

    An infinity that stays is meant, as a mask's is.
    """

    def changed(self, value: Array, radius: Radius, sharing: Sharing) -> Array:
        return self.given(value)

    def given(self, value: Array) -> Array:
        return np.where(np.isinf(value), value, value.clip(1 / 4, 3 / 4)) if value.dtype == np.float64 else value


class Sized(Quiet):
    """Every input and step is off by up to a half, so nothing cancels, and each result has the size of its terms.

    It notes the coarsest step's u, and the largest median size of an input, which a sparse mask's −10⁹ does not set.
    """

    size = u = 0.0

    def changed(self, value: Array, radius: Radius, sharing: Sharing) -> Array:
        self.u = max(self.u, self.stored.u)
        return np.asarray(value * self._draws.uniform(0.5, 1.5, value.shape))

    def given(self, value: Array) -> Array:
        if not value.size or value.dtype.kind not in "fc":
            return value
        self.size = max(self.size, float(np.quantile(np.abs(finite(value)), 0.5, method="lower")))
        return np.asarray(value * self._draws.uniform(0.5, 1, value.shape))  # a probability stays valid
