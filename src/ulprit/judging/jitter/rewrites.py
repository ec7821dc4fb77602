"""One run of a graph as a compiler may have rewritten it. `liberties.py` decides what that excuses."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np

from ulprit.judging.graph import Graph, Node, Op, Value, values_in
from ulprit.judging.jitter.steps import Step
from ulprit.numerics.formats import FLOAT32, Array, complex_of, is_float, widen
from ulprit.numerics.nested import leaves
from ulprit.numerics.noise import Noise, finite
from ulprit.rules import traits
from ulprit.rules.maps import MOVED


class Regrouping(Enum):
    """All but the last change a result only where a new intermediate value leaves the normal range."""

    RECIPROCALS = auto()  # a/b is a·(1/b)
    CONSTANTS = auto()  # that, and a·b·c is a·(b·c), where b and c are constant
    BROADCASTS = auto()  # that, and where they are broadcast too
    DIVISIONS = auto()  # a/b/c is a/(b·c), and a/(b/c) is (a·c)/b
    ADDENDS = auto()  # a + b + c is a + (b + c), where b and c are constant


@dataclass(frozen=True)
class Liberties:
    """What a compiler has done to every step, beyond rounding it."""

    flushed: float | None = None  # the zero by which subnormal numbers are multiplied
    selects: bool = False  # a product with a mask is 0 where the mask is, whatever the other factor
    regrouping: Regrouping | None = None
    open_zero: float | None = None  # what a step gives for a zero whose sign is open
    pivots: float = 0.0  # its sign says whether the first or the last of equal ones wins


class Rewritten:
    def __init__(self, graph: Graph, liberties: Liberties, is_a_body: bool) -> None:
        self._graph, self._liberties, self._arguments = graph, liberties, () if is_a_body else graph.inputs
        self._parts: dict[Any, tuple[Any, Any]] = {}  # of earlier results: a fraction's two, or an array and a constant

    def results(self, step: Step, node: Node, args: list[Any], options: dict[str, Any], noise: Noise) -> list[Any]:
        assert isinstance(node.op, Op)
        liberties, name = self._liberties, node.op.name
        results = self._stepped(step, node, args, options, noise)
        if liberties.regrouping is not None and name in ("mul", "div", "add", "sub"):
            [output] = values_in(node.outputs)
            if output.format is not None and output.dtype.kind != "c":
                results = [self._regrouped(node, output, args, results[0], noise)]
        if liberties.open_zero is not None and node.op.rule is not MOVED:
            results = [_opened(liberties.open_zero, name, args, each) for each in results]
        return results

    def _stepped(self, step: Step, node: Node, args: list[Any], options: dict[str, Any], noise: Noise) -> list[Any]:
        assert isinstance(node.op, Op)
        liberties, name = self._liberties, node.op.name
        if liberties.pivots and name == traits.LU:
            return list(options["function"](*args, way=liberties.pivots))
        if liberties.selects and any(each.format for each in values_in(node.outputs)):
            args = _selected(name, args)
        if liberties.flushed is None or node.op.rule is MOVED:
            return step(args, options, noise, liberties)
        args = [_flushed(liberties.flushed, *pair) for pair in zip(args, node.args, strict=True)]
        results = zip(step(args, options, noise, liberties), node.outputs, strict=True)
        return [_flushed(liberties.flushed, *pair) for pair in results]

    def _regrouped(self, node: Node, output: Value, args: list[Any], result: Array, noise: Noise) -> Array:
        if (regrouping := self._liberties.regrouping) is Regrouping.ADDENDS:
            return self._shifted(node, output, args, result, noise)
        if node.op.name not in ("mul", "div"):
            return result
        return (self._joined if regrouping is Regrouping.DIVISIONS else self._scaled)(node, output, args, result)

    def _shifted(self, node: Node, output: Value, args: list[Any], result: Array, noise: Noise) -> Array:
        are_fixed = [self._joins(each, output) for each in node.args]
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
        return np.asarray(array + stored if noise.is_true else result + (stored - offset))

    def _joined(self, node: Node, output: Value, args: list[Any], result: Array) -> Array:
        if node.op.name != "div" or self._joins(node.args[1], output):  # a constant divisor has become a factor by then
            return result
        (a, b), (c, d) = (self._parts.get(own, (value, 1.0)) for own, value in zip(node.args, args, strict=True))
        true = self._parts[output] = np.asarray(a * d), np.asarray(b * c)
        if self._parts.keys().isdisjoint(node.args):
            return result
        (above, is_lost), (below, is_lost_too) = (_stored(each, output) for each in true)
        return np.where(is_lost | is_lost_too, above / below, result)

    def _scaled(self, node: Node, output: Value, args: list[Any], result: Array) -> Array:
        def parts(operand: Any, array: Any) -> tuple[Any, Any]:
            return (1.0, array) if self._joins(operand, output) else self._parts.get(operand, (array, 1.0))

        def unless_lost(array: Any, factor: Any, is_new: Any) -> Array:
            stored, is_lost = _stored(np.asarray(factor), output)
            # An operand that is flushed itself gives the same, and then that is the cause.
            return np.where(is_lost & is_new & (_flushed(0.0, args[1], output) != 0), array * stored, result)

        # A compiler follows a broadcast through other ops and into loops, but not into its caller.
        is_opaque = node.args[1] in self._arguments and _size(node.args[1]) == _size(output)
        if node.op.name == "div" and not is_opaque:
            result = unless_lost(args[0], np.divide(1.0, args[1]), True)
        (a, b), (c, d) = map(parts, node.args, args)
        combined = np.multiply if node.op.name == "mul" else np.divide
        array, factor = self._parts[output] = combined(a, c), combined(b, d)
        return unless_lost(array, factor, (b != 1) & (d != 1))

    def _joins(self, operand: Any, output: Value) -> bool:
        if (regrouping := self._liberties.regrouping) is Regrouping.RECIPROCALS:
            return False
        is_fixed = not isinstance(operand, Value) or operand.buffer in self._fixed
        return is_fixed or (regrouping is Regrouping.BROADCASTS and _size(operand) < _size(output))

    @cached_property
    def _fixed(self) -> set[int]:
        """The buffers that depend on constants alone."""
        fixed = set(self._graph.constants)
        for node in self._graph.nodes:
            if all(each.buffer in fixed for each in node.inputs):
                fixed.update(each.buffer for each in values_in(node.outputs))
        return fixed


def _size(value: Value) -> int:
    return math.prod(value.shape)


def _stored(array: Array, like: Value) -> tuple[Array, Array]:
    """As its dtype holds it, and where that is out of the normal range."""
    assert like.format is not None
    stored = _flushed(0.0, widen(array.astype(like.dtype)), like)
    return stored, np.isinf(stored) | (np.abs(stored) < like.format.smallest_normal)


def _selected(op: str, args: list[Any]) -> list[Any]:
    if op == "mul":
        return [np.where(other == 0, 0.0, own) if _is_mask(other) else own for own, other in (args, args[::-1])]
    if op in ("mm", "matmul"):  # a small one becomes such products
        return [finite(own) if _is_mask(other) else own for own, other in (args, args[::-1])]
    return args


def _opened(zero: float, op: str, args: list[Any], result: Any) -> Any:
    """Only a term of −0 leaves the sign open, which a product makes of 0 and a negative factor.

    Each part of a complex result may be such a sum.
    """
    if np.iscomplexobj(result):
        return complex_of(*(np.where(part == 0, zero, part) for part in (result.real, result.imag)))
    terms = leaves((np.ndarray, float), args) if op in traits.OPEN_ZEROS and is_float(result) else ()
    is_open = any(np.any(np.signbit(np.real(each)) & ((each == 0) | (op in traits.CONTRACTIONS))) for each in terms)
    return np.where(result == 0, zero, result) if is_open else result


def _is_mask(factor: Array) -> bool:
    return bool(np.isin(factor, (0, 1)).all())


def _flushed(zero: float, array: Any, value: Any) -> Any:
    """Narrower types are computed in float32, so only what is subnormal there is flushed."""
    if not isinstance(value, Value) or (own := value.format) is None:
        return array
    array, least = np.array(array), min(own.smallest_normal, FLOAT32.smallest_normal)
    for part in (array.real, array.imag) if np.iscomplexobj(array) else (array,):
        part[(np.abs(part) < least) & (part != 0)] *= zero
    return array
