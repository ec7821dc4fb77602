"""Collects the properties of one call, for those matrices of its batch that promise anything."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.arithmetic import arithmetic
from ulprit.numerics.ball import Ball, distance
from ulprit.numerics.comparison import WrongShapeError
from ulprit.numerics.formats import Array, is_float, widen
from ulprit.rules.linalg.matrices import MATRIX, adjoint, identity_like, is_finite, norm, peak
from ulprit.rules.rule import Property
from ulprit.verdicts import Kind

SINGULAR = "the matrix is singular to working precision or the result overflows, so nothing is promised"


@dataclass(frozen=True)
class Test:
    """`got` must be within `allowance` of `expected`. The last `axes` axes belong to one matrix."""

    name: str
    got: Array
    expected: Array | float
    allowance: Array | float = 0.0
    axes: int = 2


def holds(name: str, truth: Array, axes: int = 2) -> Test:
    return Test(name, np.asarray(truth), np.asarray(True), 0.0, axes)


def small_columns(name: str, residual: Array, allowance: Array | float) -> Test:
    return Test(name, norm(residual), 0.0, allowance)


def is_triangular(name: str, a: Array, upper: bool) -> Test:
    return Test(
        f"zeros {'below' if upper else 'above'} {name}'s diagonal", np.tril(a, -1) if upper else np.triu(a, 1), 0.0
    )


def is_orthonormal(name: str, q: Array, error: float) -> Test:
    """A column that is off by ε moves its column of QᴴQ by up to 2ε."""
    return small_columns(f"orthonormal {name}", adjoint(q) @ q - np.eye(q.shape[-1]), 2 * error)


def shaped(name: str, output: Array, *shape: int) -> Array:
    """An output in the reference's precision, once it has the right shape."""
    if output.shape != shape:
        raise WrongShapeError(name, output.shape, shape)
    return widen(output)


class Audit:
    """`inputs` are the given stacks, widened, with an identity in place of each matrix that cannot be judged."""

    def __init__(self, *stacks: Array) -> None:
        self.batch = np.broadcast_shapes(*(stack.shape[:-2] for stack in stacks))
        self.excused = np.zeros(self.batch, bool)
        self.inputs: list[Array] = []
        self._tests: list[Test] = []
        self._reason = ""
        self._spoiled = np.zeros(self.batch, bool)
        for stack in stacks:
            self._admit(widen(stack))

    def _admit(self, a: Array) -> None:
        current = arithmetic()
        usable = peak(a)[..., 0, 0] < current.storage.largest / (2 * max(*a.shape[-2:], 1))
        self.excuse(~usable, "its input is so near overflow that its norm may not exist")
        self.excuse(~is_finite(a), "linear algebra promises nothing for input with NaN or infinity")
        self.inputs.append(a if usable.all() else np.where(usable[..., None, None], a, identity_like(a)))
        if current.overflows:  # kernels that square entries without scaling them first
            columns, storage = peak(a, -2), current.storage
            tiny = (columns > 0) & (columns < math.sqrt(storage.smallest_normal / storage.u))
            self._spoiled |= (tiny | (norm(a, MATRIX) > math.sqrt(storage.largest))).any(MATRIX)

    @property
    def is_empty(self) -> bool:
        return any(each.size == 0 for each in self.inputs)

    def excuse(self, matrices: Array, reason: str = SINGULAR) -> None:
        if np.any(matrices):
            self.excused = self.excused | matrices
            self._reason = reason

    def add(self, *tests: Test) -> None:
        self._tests += tests

    def add_any(self, conventions: Iterable[Sequence[Test]]) -> int:
        """Add the first set of tests that passes, or else the very first, and say which it was."""
        first: Sequence[Test] = ()
        for number, tests in enumerate(conventions):
            if all(map(self._passes, tests)):
                self.add(*tests)
                return number
            first = first or tests
        self.add(*first)
        return 0

    def properties(self) -> list[Property]:
        if self.excused.size and self.excused.all():
            raise NoJudgement(self._reason, Kind.INCONCLUSIVE)
        return [Property(test.name, *self._sides(test)) for test in self._tests]

    def output(self, expected: Ball, axes: int = 2) -> Ball:
        """An expectation for a whole output, with no bound for the matrices that are not judged."""
        return expected.unbounded((self.excused | self._spoiled).reshape(self.batch + (1,) * axes))

    def _sides(self, test: Test) -> tuple[Array, Ball]:
        shape = self.batch + test.got.shape[test.got.ndim - test.axes :]
        got = np.broadcast_to(test.got, shape)
        expected = np.broadcast_to(test.expected, shape)
        # An allowance that is computed from the outputs must not let their NaN or infinity excuse itself.
        allowance = np.where(np.isfinite(got) & ~np.isnan(test.allowance), test.allowance, 0.0)
        if is_float(got):
            expected = np.where(np.isfinite(expected), expected, 0.0)
        return got, self.output(Ball(expected, allowance), test.axes)

    def _passes(self, test: Test) -> bool:
        got, expected = self._sides(test)
        return bool(np.all(distance(got, expected.value) <= expected.radius))
