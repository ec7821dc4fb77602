"""A compiler's algebra on products, quotients and constants, which is exact only for real numbers.

Each kind is taken wherever it applies in one graph. None follows a value into a loop's body, or through an op with
several operands, like a gather. A compiler that does so may be accused.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np

from ulprit.judging.graph import Graph, Node, Op, Value, values_in
from ulprit.judging.jitter.flushing import flushed
from ulprit.numerics.formats import Array, widen
from ulprit.rules.maps import MOVED


class Regrouping(Enum):
    """All but ADDENDS change a result only where a new intermediate value leaves the normal range."""

    RECIPROCALS = auto()  # a/b is a·(1/b), where b is constant or smaller than a
    COMPUTED_RECIPROCALS = auto()  # and where it is computed, since a compiler sees a broadcast behind other ops
    CONSTANTS = auto()  # RECIPROCALS, and a·b·c is a·(b·c), where b and c are constant
    BROADCASTS = auto()  # COMPUTED_RECIPROCALS, and a·b·c is a·(b·c), where b and c are constant or smaller
    DIVISIONS = auto()  # a/b/c is a/(b·c), and a/(b/c) is (a·c)/b
    ADDENDS = auto()  # a + b + c is a + (b + c), where b and c are constant


@dataclass
class Regrouper(ABC):
    """For one run of a graph. `arguments` are the inputs that come from outside of all that is compiled."""

    kind: Regrouping
    graph: Graph
    arguments: Sequence[Value]
    is_true_run: bool
    _parts: dict[Value, tuple[Any, Any]] = field(default_factory=dict)  # that earlier results are made of

    @staticmethod
    def of(kind: Regrouping, graph: Graph, arguments: Sequence[Value], is_true_run: bool) -> Regrouper:
        classes: dict[Regrouping, type[Regrouper]] = {Regrouping.DIVISIONS: _Fractions, Regrouping.ADDENDS: _Offsets}
        return classes.get(kind, _Factors)(kind, graph, arguments, is_true_run)

    def results(self, node: Node, args: list[Any], results: list[Any]) -> list[Any]:
        op, outputs = node.op, list(values_in(node.outputs))
        if not isinstance(op, Op) or len(outputs) != 1 or outputs[0].format is None or outputs[0].dtype.kind == "c":
            return results
        if op.name in ("add", "sub", "mul", "div"):
            return [self._regrouped(node, outputs[0], args, results[0])]
        if op.rule is MOVED and op.name == "copy" and len(args) == 1 and node.args[0] in self._parts:

            def moved(part: Any) -> Array:
                return np.reshape(op.options["function"](np.broadcast_to(part, np.shape(args[0]))), outputs[0].shape)

            first, second = self._parts[node.args[0]]
            self._parts[outputs[0]] = moved(first), self._second_part(moved, second)
        return results

    @abstractmethod
    def _regrouped(self, node: Node, output: Value, args: list[Any], result: Array) -> Array: ...

    def _second_part(self, moved: Callable[[Any], Array], part: Any) -> Array:
        """A negation is a move too, and changes the sign of only one factor."""
        return np.asarray(moved(part) * moved(1.0))

    def _is_fixed(self, operand: Any) -> bool:
        return not isinstance(operand, Value) or operand.buffer in self._fixed

    @cached_property
    def _fixed(self) -> set[int]:
        """The buffers that depend on constants alone."""
        fixed = set(self.graph.constants)
        for node in self.graph.nodes:
            if all(each.buffer in fixed for each in node.inputs):
                fixed.update(each.buffer for each in values_in(node.outputs))
        return fixed


class _Fractions(Regrouper):
    """The parts are a numerator and a denominator."""

    def _regrouped(self, node: Node, output: Value, args: list[Any], result: Array) -> Array:
        if node.op.name != "div" or self._is_fixed(node.args[1]):  # a constant divisor has become a factor by then
            return result
        (a, b), (c, d) = (self._parts.get(own, (value, 1.0)) for own, value in zip(node.args, args, strict=True))
        true = self._parts[output] = np.asarray(a * d), np.asarray(b * c)
        if self._parts.keys().isdisjoint(node.args):
            return result
        (above, is_lost), (below, is_lost_too) = (_stored(each, output) for each in true)
        return np.where(is_lost | is_lost_too, above / below, result)


class _Factors(Regrouper):
    """The parts are an array, and the product of the factors that have been joined."""

    def _regrouped(self, node: Node, output: Value, args: list[Any], result: Array) -> Array:
        def parts(operand: Any, array: Any) -> tuple[Any, Any]:
            return (1.0, array) if self._joins(operand, output) else self._parts.get(operand, (array, 1.0))

        def unless_lost(array: Any, factor: Any, is_new: Any) -> Array:
            stored, is_lost = _stored(np.asarray(factor), output)
            # An operand that is flushed itself gives the same, and then that is the cause.
            return np.where(is_lost & is_new & (flushed(0.0, args[1], output) != 0), array * stored, result)

        if node.op.name not in ("mul", "div"):
            return result
        if node.op.name == "div" and self._inverts(node.args[1], output):
            result = unless_lost(args[0], np.divide(1.0, args[1]), True)
        (a, b), (c, d) = map(parts, node.args, args)
        combined = np.multiply if node.op.name == "mul" else np.divide
        array, factor = self._parts[output] = combined(a, c), combined(b, d)
        return unless_lost(array, factor, (b != 1) & (d != 1))

    def _is_shared(self, operand: Any, output: Value) -> bool:
        return self._is_fixed(operand) or math.prod(operand.shape) < math.prod(output.shape)

    def _inverts(self, divisor: Any, output: Value) -> bool:
        is_broad = self.kind in (Regrouping.COMPUTED_RECIPROCALS, Regrouping.BROADCASTS)
        return self._is_shared(divisor, output) or (is_broad and divisor not in self.arguments)

    def _joins(self, operand: Any, output: Value) -> bool:
        if self.kind is Regrouping.BROADCASTS:
            return self._is_shared(operand, output)
        return self.kind is Regrouping.CONSTANTS and self._is_fixed(operand)


class _Offsets(Regrouper):
    """The parts are an array, and the sum of the constants that have been added to it."""

    def _regrouped(self, node: Node, output: Value, args: list[Any], result: Array) -> Array:
        are_fixed = list(map(self._is_fixed, node.args))
        if sum(are_fixed) != 1:
            return result
        fixed, other = are_fixed.index(True), are_fixed.index(False)
        array, earlier = self._parts.get(node.args[other], (args[other], 0.0))
        if node.op.name in ("mul", "div"):
            if np.all(widen(np.asarray(args[fixed]).astype(output.dtype)) == 1) and (node.op.name == "mul" or fixed):
                self._parts[output] = array, earlier  # a factor of 1 is dropped
            return result
        signs = 1, -1 if node.op.name == "sub" else 1
        array, offset = signs[other] * array, np.asarray(signs[other] * earlier + signs[fixed] * args[fixed])
        stored = widen(offset.astype(output.dtype)) if np.any(earlier) else offset
        self._parts[output] = array, stored
        if not np.any(earlier):
            return result
        return np.asarray(array + stored if self.is_true_run else result + (stored - offset))

    def _second_part(self, moved: Callable[[Any], Array], part: Any) -> Array:
        return moved(part)


def _stored(array: Array, like: Value) -> tuple[Array, Array]:
    """As its dtype holds it, and where that is out of the normal range."""
    assert like.format is not None
    stored = flushed(0.0, widen(array.astype(like.dtype)), like)
    return stored, np.isinf(stored) | (np.abs(stored) < like.format.smallest_normal)
