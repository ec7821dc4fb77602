"""Assumptions about how a device computes.

A rule states an op's definition once. The judge evaluates it under one `Arithmetic` after another,
from the soundest to each named shortcut, and the first that explains the result gives the verdict.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from ulprit.numerics.formats import FLOAT32, FLOAT64, Format
from ulprit.verdicts import Cause

# References are computed in float64, so each of their own steps errs by this much.
REFERENCE_U = FLOAT64.u


class Sums(Enum):
    """Which bound applies to accumulations; `ulprit.numerics.sums` gives the formulas."""

    TYPICAL = auto()
    ONE_SIDED = auto()
    WORST = auto()
    WITNESS = auto()


class Drift(Enum):
    """How far a sum may stray that is kept in its own dtype: a scatter's, or one whose rule says so."""

    NONE = auto()
    BY_CHANCE = auto()  # every partial sum is rounded, and those roundings are independent
    OF_ALL = auto()  # every term's rounding may go the same way
    OF_UNLIKE_TERMS = auto()  # which none does. What differs between these two is reached by like terms, or by runs


@dataclass
class Notes:
    """What an evaluation learns about the rule: its longest sum, and the shortcuts that it knows."""

    longest_sum: int = 0
    sums_kept_in: set[Format] = field(default_factory=set)  # of those that may drift
    shortcuts: dict[str, Cause] = field(default_factory=dict)
    loose: set[str] = field(default_factory=set)  # those whose bounds have room for common mistakes
    has_a_far_mean: bool = False  # beyond its data's deviation, in a variance
    has_a_narrow_truth: bool = False  # a reference has rounded its own result, so nothing is known to be exact


@dataclass(frozen=True)
class Arithmetic:
    """One set of assumptions."""

    storage: Format  # of the call's data
    steps: Format  # of intermediate results
    accumulator: Format
    operands: Format | None = None  # to which factors are cut before a matrix unit multiplies them
    inner_operands: Format | None = None  # the same, for only those factors that the op computes itself
    cuts_terms: bool = False  # as the float8 units of Ada and Hopper do, when they add products
    splits_products: bool = False  # into a few parts, whose sums are rounded as intermediate results are
    sums: Sums = Sums.TYPICAL
    drift: Drift = Drift.NONE
    adds_in_its_dtype: bool = False  # as a rule says of all its sums
    flushes: bool = False  # subnormal numbers may become zero
    has_running_means: bool = True  # a variance may be taken in one sweep, around a mean that drifts
    overflows: bool = False  # an intermediate result beyond the format's range may spoil the result
    shortcuts: frozenset[str] = frozenset()  # those of the rule's own that are taken
    precise: bool = False  # evaluate functions with mpmath, to confirm a few suspect elements
    is_fast_path: bool = False  # radii may leave out terms, and so come out too small
    has_exact_inputs: bool = False  # arrays in float64 stand for values that the working format holds
    is_reference: bool = False  # radii bound the reference's own error, measured where a step can, and no device's
    notes: Notes = field(default_factory=Notes, compare=False)

    @staticmethod
    def sound(storage: Format) -> Arithmetic:
        """The best usual practice: work in float32 or wider, and round to the storage format once."""
        return Arithmetic(storage, steps=storage.working, accumulator=storage.working)

    @property
    def is_narrow(self) -> bool:
        """Whether intermediate results are kept in fewer bits than float32 has."""
        return self.steps.bits < FLOAT32.bits

    @property
    def step(self) -> float:
        """The relative error of one basic operation.

        It is 2u, which covers every rounding direction. Narrow formats are computed in float32 and
        converted to nearest, so their u is added instead. Holds above the underflow threshold.
        """
        rounding = self.steps.u + 2 * FLOAT32.u if self.is_narrow else 2 * self.steps.u
        return rounding + 2 * REFERENCE_U

    @property
    def underflow(self) -> float:
        """The absolute error of one basic operation whose result is subnormal."""
        if self.flushes:
            return max(self.steps.smallest_normal, self.storage.smallest_normal)
        return self.steps.smallest

    def drifts(self, in_place: bool = False) -> bool:
        return self.drift is not Drift.NONE and (in_place or self.adds_in_its_dtype)

    def ulps(self, count: float) -> float:
        """The relative error of a library function documented to `count` ULP in float32 and float64.

        One ULP is at most 2u. Native 16-bit functions are documented to 2 ULP of their own format
        (OpenCL's table), and the reference's library is taken to be as good as the one under test.
        """
        own = 2 * min(count, 2) * self.steps.u + 2 * count * FLOAT32.u if self.is_narrow else 2 * count * self.steps.u
        return own + 2 * count * REFERENCE_U

    @contextmanager
    def applied(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with np.errstate(all="ignore"):
                yield
        finally:
            _current.reset(token)


_current: ContextVar[Arithmetic] = ContextVar("arithmetic")


def arithmetic() -> Arithmetic:
    """The assumptions under which the running rule is evaluated."""
    return _current.get()


def shortcut(description: str, cause: Cause = Cause.FORMULA) -> bool:
    """Declare a known shortcut, and say whether this evaluation should allow for it.

    A result that fits only then is `imprecise`, and the description completes its finding:
    "... because <description>".
    """
    current = arithmetic()
    current.notes.shortcuts[description] = cause
    return description in current.shortcuts
