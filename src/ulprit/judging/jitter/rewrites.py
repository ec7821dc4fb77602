"""One run of a graph as a compiler may have rewritten it. `liberties.py` decides what that excuses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from ulprit.judging.graph import Graph, Node, Op, Value, values_in
from ulprit.judging.jitter.flushing import flushed
from ulprit.judging.jitter.regrouping import Regrouper, Regrouping
from ulprit.judging.jitter.steps import Step
from ulprit.numerics.formats import complex_of, is_float
from ulprit.numerics.nested import leaves
from ulprit.numerics.noise import Noise, finite
from ulprit.rules import traits
from ulprit.rules.maps import MOVED


class Masks(Enum):
    """The factors of 0 and 1 whose products become selections, in the order in which they are tried."""

    CAST_FROM_BOOLEANS = auto()
    ALL = auto()  # a compiler may see through more than casts


@dataclass(frozen=True)
class Liberties:
    """What a compiler has done to every step, beyond rounding it."""

    flushed: float | None = None  # the zero by which subnormal numbers are multiplied
    selects: Masks | None = None  # a product with a mask is 0 where the mask is, whatever the other factor
    regrouping: Regrouping | None = None
    follows_moves: bool = False  # it regroups across reshapes and the like, as a compiler does across some
    open_zero: float | None = None  # what a step gives for a zero whose sign is open
    pivots: float = 0.0  # its sign says whether the first or the last of equal ones wins


class Rewritten:
    def __init__(self, graph: Graph, liberties: Liberties, arguments: Sequence[Value], noise: Noise) -> None:
        self._liberties, kind = liberties, liberties.regrouping
        self._regrouper = None if kind is None else Regrouper.of(kind, graph, arguments, noise.is_true)
        self._booleans: set[Value] = set()  # cast to numbers, and since then only moved

    def results(self, step: Step, node: Node, args: list[Any], options: dict[str, Any], noise: Noise) -> list[Any]:
        assert isinstance(node.op, Op)
        liberties, name = self._liberties, node.op.name
        results = self._stepped(step, node, args, options, noise)
        if self._regrouper is not None and (liberties.follows_moves or node.op.rule is not MOVED):
            results = self._regrouper.results(node, args, results)
        if liberties.open_zero is not None and node.op.rule is not MOVED:
            results = [_opened(liberties.open_zero, name, args, each) for each in results]
        return results

    def _follow_booleans(self, node: Node) -> None:
        is_moved = isinstance(node.op, Op) and node.op.rule is MOVED
        if node.inputs and all(each.dtype == bool or (is_moved and each in self._booleans) for each in node.inputs):
            self._booleans.update(values_in(node.outputs))

    def _selected(self, node: Node, args: list[Any]) -> list[Any]:
        name = node.op.name
        if name not in ("mul", "mm", "matmul") or not any(each.format for each in values_in(node.outputs)):
            return args
        are_masks = [
            (self._liberties.selects is Masks.ALL or value in self._booleans) and np.isin(array, (0, 1)).all()
            for value, array in zip(node.args, args, strict=True)
        ]
        # A small product of matrices becomes products of elements.
        return [
            own if not is_masked else np.where(other == 0, 0.0, own) if name == "mul" else finite(own)
            for own, other, is_masked in zip(args, args[::-1], are_masks[::-1], strict=True)
        ]

    def _stepped(self, step: Step, node: Node, args: list[Any], options: dict[str, Any], noise: Noise) -> list[Any]:
        assert isinstance(node.op, Op)
        liberties, name = self._liberties, node.op.name
        if liberties.pivots and name == traits.LU:
            return list(options["function"](*args, way=liberties.pivots))
        if liberties.selects is not None:
            self._follow_booleans(node)
            args = self._selected(node, args)
        if liberties.flushed is None or node.op.rule is MOVED:
            return step(args, options, noise, liberties)
        args = [flushed(liberties.flushed, *pair) for pair in zip(args, node.args, strict=True)]
        results = zip(step(args, options, noise, liberties), node.outputs, strict=True)
        return [flushed(liberties.flushed, *pair) for pair in results]


def _opened(zero: float, op: str, args: list[Any], result: Any) -> Any:
    """Only a term of −0 leaves the sign open, which a product makes of 0 and a negative factor.

    Each part of a complex result may be such a sum.
    """
    if np.iscomplexobj(result):
        return complex_of(*(np.where(part == 0, zero, part) for part in (result.real, result.imag)))
    terms = leaves((np.ndarray, float), args) if op in traits.OPEN_ZEROS and is_float(result) else ()
    is_open = any(np.any(np.signbit(np.real(each)) & ((each == 0) | (op in traits.CONTRACTIONS))) for each in terms)
    return np.where(result == 0, zero, result) if is_open else result
