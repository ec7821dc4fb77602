"""The rounding errors of one made-up run of a reference."""

from __future__ import annotations

import cmath
import math
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import TypeAlias

import numpy as np

from ulprit.numerics.arithmetic import Arithmetic, Drift, Notes, Sums
from ulprit.numerics.ball import Radius
from ulprit.numerics.formats import FLOAT32, FLOAT64, Array, Format

# A radius is a band of four deviations. With 16-bit steps it adds up worst cases, which come to six or more.
DEVIATIONS, NARROW_DEVIATIONS = 4, 6
HIDDEN_ROUNDINGS = 8  # chosen: assumed inside a step that has no rule
# Chosen: equal constants may have other origins, as a learning rate and 1 − β have. Later uses count as one.
USES_APART = 3

Use: TypeAlias = tuple[float, int]  # a constant, and how often it has been used before


class Sharing(Enum):
    """Which elements of a step's result have errors in common."""

    NONE = auto()
    ROWS = auto()  # the error of a mean, a norm or a maximum
    SCAN = auto()  # the errors of the partial sums before them


@dataclass(frozen=True)
class Model:
    """How the code under test is assumed to compute.

    A compiler has to keep the dtypes that the user wrote. A hand-written kernel need not follow its reference's casts,
    so each of its intermediate results may be as coarse as `floor`. `exact` holds what enters the steps that jump,
    by its place among those operands, where no rounding has touched it. `unmoved` are the places of those that no run
    has been seen to move.
    """

    floor: Format | None = None
    operands: Format | None = None
    rounds_inputs: bool = False  # to the floor
    has_narrow_sums: bool = False
    sums: Sums = Sums.TYPICAL
    drift: Drift = Drift.NONE
    flushes: bool = False
    has_running_means: bool = True
    shortcuts: frozenset[str] = frozenset()
    scalars: tuple[tuple[Use, float], ...] = ()  # constants of the reference, and what stands in their place
    notes: Notes = field(default_factory=Notes, compare=False)
    exact: dict[int, Array] = field(default_factory=dict, compare=False)
    unmoved: frozenset[int] = field(default=frozenset(), compare=False)

    @property
    def is_compiled(self) -> bool:
        return self.floor is None


class Noise:
    """Run 0 is the true one, and adds nothing. Runs n and −n err in opposite directions, `gain` times as much.

    `nominal` is the dtype in which the reference states the current step, and `name` its op, where those are known.
    `Step` calls these methods, so a subclass, as in runs.py, is an experiment on every graph.
    """

    changes_inputs = False  # whether the last five methods do anything, which spares the usual runs their cost

    def __init__(self, model: Model, run: int, gain: float = 1.0, last_step: int = -1) -> None:
        self.model, self.is_true, self.gain = model, run == 0, math.copysign(gain, run)
        self.changes_inputs |= model.rounds_inputs or bool(model.scalars)
        self.nominal: Format | None = None
        self.name = ""
        self.steps, self.elements, self._last_step = 0, 0, last_step
        self.edges = 0  # operands of steps that jump, so far
        # The products that a selection would change, and whether it would hide a NaN or only a zero's sign.
        self.masked_products: dict[Hashable, bool] = {}
        self.is_blind = False  # values have left the steps that can be seen
        self.scalars, self.uses, self._counts = dict(model.scalars), list[Use](), Counter[float]()
        self._draws, self._is_odd = np.random.default_rng(abs(run)), run % 2 == 1
        self._arithmetics: dict[Hashable, Arithmetic] = {}
        self._hidden_lengths: set[int] = set()  # of the axes that went into a step without a rule

    @property
    def is_amplified(self) -> bool:
        return abs(self.gain) > 1

    @property
    def stored(self) -> Format:
        """The coarser of the step's dtype and the floor. Every step asks, so it builds no list."""
        nominal, floor = self.nominal, self.model.floor
        return nominal if nominal and not (floor and floor.bits < nominal.bits) else floor or FLOAT64

    def arithmetic(self, on_integers: bool = False) -> Arithmetic:
        """For the current step's rule. Sums of small integers are exact in any accumulator, until it stalls."""
        if (key := (self.nominal, on_integers)) not in self._arithmetics:
            self._arithmetics[key] = self._arithmetic(on_integers)
        return self._arithmetics[key]

    def _arithmetic(self, on_integers: bool) -> Arithmetic:
        model, stored = self.model, self.stored
        sound = Arithmetic.sound(stored)
        return replace(
            sound,
            steps=stored,
            accumulator=stored if model.has_narrow_sums else sound.accumulator,
            inner_operands=model.operands,
            sums=Sums.WITNESS if on_integers and model.sums is not Sums.WORST else model.sums,
            drift=model.drift,
            flushes=model.flushes,
            has_running_means=model.has_running_means,
            shortcuts=model.shortcuts,
            has_exact_inputs=True,
            notes=model.notes,
        )

    def reach(self, node: Hashable) -> None:
        """Before a graph's node, which a loop reaches once in each turn."""

    def step(self, value: Array, radius: Radius, sharing: Sharing = Sharing.NONE) -> Array:
        """One inexact step's result: value + r·(ξ + β·sign(value)/2)/4, and then its rounding to a 16-bit dtype.

        r is the radius that the step's rule gives. ξ has variance 1 and is drawn for each element. β is ±1 for the
        whole step, and stands for what all elements share: a truncating adder, a rounded constant, a biased `exp`.
        Where rows share errors, one more ξ is drawn for each row.
        An element without a bound becomes NaN, so that whatever depends on it has no bound either. One that is NaN
        already may be so in the true run too, so every other run makes it 0.
        """
        self.steps += 1
        self.elements += np.size(value)
        if self.is_true:
            return value
        if np.iscomplexobj(value):
            parts = [self._jittered(part, radius) for part in (value.real, value.imag)]
            return np.asarray(parts[0] + 1j * parts[1])
        if sharing is Sharing.ROWS and np.ndim(value):
            shared = self._draws.uniform(-1, 1, (2, *value.shape[:-1], 1)) * (self.gain / NARROW_DEVIATIONS)
            value = value + (shared[0] + shared[1] * np.nan_to_num(np.sign(value))) * np.nan_to_num(radius, posinf=0)
        return self._jittered(np.asarray(value), radius)

    def _jittered(self, value: Array, radius: Radius) -> Array:
        """A recurrence calls this for thousands of small arrays, so it takes few NumPy calls."""
        stored, bias = self.stored, self.gain * (int(self._draws.integers(2)) - 0.5)
        radius, is_unbounded = np.asarray(radius), None
        if not math.isfinite(radius.max(initial=0)):
            radius, is_unbounded = np.where(np.isfinite(radius), radius, 0), np.isinf(radius)
        if stored.bits < FLOAT32.bits:
            shared = np.minimum(radius / NARROW_DEVIATIONS, stored.u * np.abs(value))
            error = self._by_value(value) * (radius / NARROW_DEVIATIONS) + bias * np.sign(value) * shared
            if self.steps != self._last_step:  # the last rounding is no matter of chance, and the comparison adds it
                error += self._rounding(value, stored)
        else:
            error = self._draws.random(value.shape, np.float32)
            error -= 0.5
            error *= self.gain * math.sqrt(12) / DEVIATIONS
            error += np.copysign(abs(bias) / DEVIATIONS, value if bias > 0 else -value, dtype=np.float32)
            error = np.multiply(error, radius, dtype=np.float64)
        result = np.asarray(value + error)
        largest = (self.nominal or stored.working).largest
        if not np.abs(result).max(initial=0.0) <= largest:
            result = np.where(np.isfinite(value), result, value)
            result = np.where((np.abs(result) > largest) & (self.steps != self._last_step), result * np.inf, result)
        if is_unbounded is None:
            return result
        return np.where(is_unbounded, np.where(np.isnan(value) & self._is_odd, 0, np.nan), result)

    def _by_value(self, value: Array) -> Array:
        """Uniform, with variance 1. Equal values round alike, so their errors add up where independent ones cancel.

        Amplified runs have to mirror each other, although their values differ.
        """
        if self.is_amplified:
            return np.asarray(self._draws.uniform(-1, 1, value.shape) * (self.gain * math.sqrt(3)))
        salt, factor = self._draws.integers(2**32, size=2, dtype=np.uint32)
        bits = np.atleast_1d(value.astype(np.float32)).view(np.uint32) ^ salt
        for odd in (factor | np.uint32(1), np.uint32(0x9E3779B1)):
            bits *= odd
            bits ^= bits >> np.uint32(15)
        return np.asarray(bits.view(np.int32).reshape(value.shape) * (self.gain * math.sqrt(3) / 2**31))

    def _rounding(self, value: Array, narrow: Format) -> Array:
        """Up to half an ULP. A value that the format holds, or very nearly, does not move."""
        ulp = narrow.ulp(value)
        steps = value / ulp
        reach = 0.5 if self.is_amplified else np.minimum(0.5, 8 * np.abs(steps - np.rint(steps)))
        return np.asarray(np.nan_to_num(self._by_value(value) * reach * ulp / math.sqrt(3)))

    def operand(self, value: Array) -> Array:
        """A factor on its way into a matrix unit, which rounds it or truncates it.

        Truncation adds half an ULP toward zero to a rounding's error. All factors share that, so it adds up over sums
        and successive products. It enters as a radius does, by a quarter.
        """
        cut = self.model.operands
        if self.is_true or cut is None or value.dtype != np.float64:
            return value
        bias = np.where(cut.holds(value), 0, np.nan_to_num(np.sign(value) * cut.ulp(value), posinf=0, neginf=0)) / 2
        return np.asarray(value + self._rounding(value, cut) - bias * (self.gain / DEVIATIONS))

    def _hidden(self, value: Array) -> float:
        """The relative error of a step without a rule: 8 roundings, or √n of them along an axis of length n.

        Where sums may be one-sided, every term of the longest counts.
        """
        typical = math.sqrt(max(value.shape, default=1))
        count = max(HIDDEN_ROUNDINGS, self.model.notes.longest_sum if self.model.sums is Sums.ONE_SIDED else typical)
        stored = self.stored
        return count * Arithmetic.sound(stored).step + 2 * stored.u * (stored.bits < FLOAT32.bits)

    def hidden_input(self, value: Array) -> Array:
        """Into a step without a rule. Errors here show its conditioning. Zeros, symmetry and masks are kept."""
        self._hidden_lengths.update(value.shape)
        if self.is_true or self.is_amplified or value.dtype.kind not in "fc" or np.isin(value, (0, 1)).all():
            return value
        size = self._hidden(value) / DEVIATIONS
        return np.asarray(value * (1 + size * self._by_value(np.abs(value))))

    def hidden_result(self, value: Array) -> Array:
        """Out of a step without a rule. Its errors are taken to be normwise along the last axis."""
        summed = self._hidden_lengths - set(value.shape)  # an axis that has gone was probably added along
        self.model.notes.longest_sum, self._hidden_lengths = max([self.model.notes.longest_sum, *summed]), set()
        if value.dtype.kind not in "fc" or not value.size:
            return value
        size = np.where(np.isfinite(value), np.abs(value), 0.0)
        return self.step(value, self._hidden(value) * (size + (size.mean(-1, keepdims=True) if size.ndim else 0)))

    def threshold(self, constant: float) -> float:
        """A constant that values are compared with, and which may be rounded to their dtype first."""
        return self._beside(constant, self.gain) if self.is_amplified else constant

    def _beside(self, constant: float, side: float) -> float:
        if self.stored.holds(np.asarray(constant)):
            return constant
        ulp = self.stored.ulp(np.asarray(constant))
        return float((np.ceil if side > 0 else np.floor)(constant / ulp) * ulp)

    def untied(self, value: Array) -> Array:
        """Into a step that picks among equals, where any pick is lawful. Only the places may be taken from it."""
        value = self.at_an_edge(value)
        if not self.is_amplified or value.dtype != np.float64:
            return value
        nudge = self.gain * self._draws.uniform(-1, 1, value.shape)
        return np.asarray(value * (1 + 2.0**-50 * nudge) + 2.0**-1000 * nudge)

    def ordered(self, value: Array) -> Array:
        """Into a step that defines the order of equals. Rounded ones may not be equal on the device."""
        return self.at_an_edge(value) if self.edges in self.model.unmoved else self.untied(value)

    def at_an_edge(self, value: Array) -> Array:
        """Into a step that jumps: a comparison, `floor`, a cast to integers. What is exact sheds its jitter here."""
        if value.dtype != np.float64:
            return value
        exact = self.model.exact.get(self.edges)
        self.edges += 1
        return exact.copy() if exact is not None and exact.shape == value.shape else value

    def equated(self, first: Array, second: Array) -> tuple[Array, Array]:
        """Into a test of equality."""
        return self.at_an_edge(first), self.at_an_edge(second)

    def free_sign(self, vectors: Array, are_rows: bool) -> Array:
        """Out of a factorisation that defines its vectors only up to their signs."""
        return vectors

    def entering(self, value: Array) -> Array:
        """Into a step with steps of its own, which may scale it first, as a softmax does its scores."""
        return value

    def activating(self, argument: Array) -> None:
        """Before a step among the activations, for a run that changes inputs."""

    def scalar(self, value: float) -> float:
        """A number in the reference's code, as the code under test has it."""
        self.uses.append(use := (value, min(self._counts[value], USES_APART)))
        self._counts[value] += 1
        return self.scalars.get(use, value)

    def constant(self, value: float) -> float:
        """A scalar argument of a step."""
        return value

    def given(self, value: Array) -> Array:
        """An input of the reference, or one of its weights."""
        floor = self.model.floor
        if self.is_true or not self.model.rounds_inputs or floor is None or value.dtype != np.float64:
            return value
        return np.asarray(value + self._rounding(value, floor))


# Evaluates a reference in float64 under some noise, and returns its outputs. None stands for one that is not judged.
Evaluation: TypeAlias = "Callable[[Noise], list[Array | None]]"


def finite(values: Radius) -> Array:
    """With zero in place of NaN and infinity."""
    return np.asarray(
        values if cmath.isfinite(np.add.reduce(values, None)) else np.nan_to_num(values, posinf=0, neginf=0)
    )
