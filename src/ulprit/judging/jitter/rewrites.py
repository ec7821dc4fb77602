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
    """Of products and quotients. A result changes only where a new intermediate value leaves the normal range."""

    RECIPROCALS = auto()  # a/b is a·(1/b), where b is constant or broadcast
    CONSTANTS = auto()  # that, and a·b·c is a·(b·c), where b and c are constant
    BROADCASTS = auto()  # that, and where they are broadcast too
    DIVISIONS = auto()  # a/b/c is a/(b·c), and a/(b/c) is (a·c)/b


@dataclass(frozen=True)
class Liberties:
    """What a compiler has done to every step, beyond rounding it."""

    flushed: float | None = None  # the zero by which subnormal numbers are multiplied
    selects: bool = False  # a product with a mask is 0 where the mask is, whatever the other factor
    regrouping: Regrouping | None = None
    open_zero: float | None = None  # what a step gives for a zero whose sign is open
    pivots: float = 0.0  # its sign says whether the first or the last of equal ones wins


class Rewritten:
    def __init__(self, graph: Graph, liberties: Liberties) -> None:
        self._graph, self._liberties = graph, liberties
        self._parts: dict[Any, tuple[Any, Any]] = {}  # of earlier results: a fraction's two, or an array and its factor

    def results(self, step: Step, node: Node, args: list[Any], options: dict[str, Any], noise: Noise) -> list[Any]:
        assert isinstance(node.op, Op)
        liberties, name = self._liberties, node.op.name
        results = self._stepped(step, node, args, options, noise)
        if liberties.regrouping is not None and name in ("mul", "div"):
            [output] = values_in(node.outputs)
            regrouped = self._joined if liberties.regrouping is Regrouping.DIVISIONS else self._scaled
            if output.format is not None and output.dtype.kind != "c":
                results = [regrouped(node, output, args, results[0])]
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

    def _joined(self, node: Node, output: Value, args: list[Any], result: Array) -> Array:
        if node.op.name != "div":
            return result
        (a, b), (c, d) = (self._parts.get(own, (value, 1.0)) for own, value in zip(node.args, args, strict=True))
        true = self._parts[output] = np.asarray(a * d), np.asarray(b * c)
        if self._parts.keys().isdisjoint(node.args):
            return result
        (above, is_lost), (below, is_lost_too) = (_stored(each, output) for each in true)
        return np.where(is_lost | is_lost_too, above / below, result)

    def _scaled(self, node: Node, output: Value, args: list[Any], result: Array) -> Array:
        regrouping, divides = self._liberties.regrouping, node.op.name == "div"

        def parts(operand: Any, array: Any) -> tuple[Any, Any]:
            if regrouping is Regrouping.RECIPROCALS:
                return array, 1.0
            joins = self._is_shared(operand, output) if regrouping is Regrouping.BROADCASTS else self._is_fixed(operand)
            return (1.0, array) if joins else self._parts.get(operand, (array, 1.0))

        (a, b), (c, d) = map(parts, node.args, args)
        if divides:
            is_inverted = self._is_shared(node.args[1], output)
            c, d = (1.0, np.divide(1.0, args[1])) if is_inverted else (np.divide(1.0, args[1]), 1.0)
        array, factor = self._parts[output] = a * c, np.asarray(b * d)
        stored, is_lost = _stored(factor, output)
        is_new = (factor != b) & (factor != args[1])
        return np.where(is_lost & is_new, array * stored, result)

    def _is_fixed(self, operand: Any) -> bool:
        return not isinstance(operand, Value) or operand.buffer in self._sources[0]

    def _is_shared(self, operand: Any, output: Value) -> bool:
        """Whether it is constant, or has fewer values of its own than the output has elements."""
        return self._is_fixed(operand) or operand.buffer in self._sources[1] or _size(operand) < _size(output)

    @cached_property
    def _sources(self) -> tuple[set[int], set[int]]:
        """The buffers that depend on constants alone, and those that hold a broadcast."""
        fixed, broadcast = set(self._graph.constants), set[int]()
        for node in self._graph.nodes:
            for output in values_in(node.outputs):
                if all(each.buffer in fixed for each in node.inputs):
                    fixed.add(output.buffer)
                elif node.op.name in ("copy", "_to_copy") and len(node.inputs) == 1:
                    [source] = node.inputs
                    broadcast.update([output.buffer] * (source.buffer in broadcast or _size(source) < _size(output)))
        return fixed, broadcast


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
