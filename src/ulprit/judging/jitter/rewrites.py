"""One run of a graph as a compiler may have rewritten it. `liberties.py` decides what that excuses."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from itertools import repeat
from typing import Any, TypeAlias

import numpy as np

from ulprit.judging.graph import Graph, Node, Op, Value, values_in
from ulprit.judging.jitter.flushing import flushed
from ulprit.judging.jitter.regrouping import Regrouper, Regrouping
from ulprit.judging.jitter.steps import Step
from ulprit.numerics.ball import Radius, distance
from ulprit.numerics.formats import Array, complex_of, is_float, widen
from ulprit.numerics.nested import leaves
from ulprit.numerics.noise import Model, Noise, finite
from ulprit.rules import traits
from ulprit.rules.maps import MOVED

# A small product of matrices becomes products of elements, and those selections.
PRODUCTS = ("mul", "mm", "matmul")


class Masks(Enum):
    """The factors of 0 and 1 whose products become selections, in the order in which they are tried."""

    CAST_FROM_BOOLEANS = auto()
    ALL = auto()  # a compiler may see through more than casts


Results: TypeAlias = "Sequence[Array | None]"
Selections: TypeAlias = Masks | frozenset[Hashable]  # or the very products


@dataclass(frozen=True)
class Liberties:
    """What a compiler has done to every step, beyond rounding it."""

    flushed: float | None = None  # the zero by which subnormal numbers are multiplied
    selects: Selections | None = None  # a product with a mask is 0 where the mask is, whatever the other factor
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

    def _masked_factor(self, node: Node, args: list[Any], noise: Noise) -> int | None:
        """The position of a factor from which the other, a mask, selects."""
        selects = self._liberties.selects
        if node.op.name not in PRODUCTS or not any(each.format for each in values_in(node.outputs)):
            return None
        for at in (at for at in (0, 1) if np.isin(args[1 - at], (0, 1)).all()):
            is_chosen = selects is Masks.ALL or node.args[1 - at] in self._booleans
            masked = args[1 - at] == 0 if node.op.name == "mul" else np.any(args[1 - at] == 0)
            hides_a_nan = bool(np.any(masked & ~np.isfinite(args[at])))
            if hides_a_nan or (node.op.name == "mul" and np.any(masked & np.signbit(np.real(args[at])))):
                noise.masked_products[node] = hides_a_nan or noise.masked_products.get(node, False)
                is_chosen = node in selects if isinstance(selects, frozenset) else is_chosen
            if is_chosen:
                return at
        return None

    def _stepped(self, step: Step, node: Node, args: list[Any], options: dict[str, Any], noise: Noise) -> list[Any]:
        assert isinstance(node.op, Op)
        liberties, name = self._liberties, node.op.name
        if liberties.pivots and name == traits.LU:
            return list(options["function"](*args, way=liberties.pivots))
        if liberties.selects is not None:
            self._follow_booleans(node)
            if (at := self._masked_factor(node, args, noise)) is not None and name == "mul":
                args = _with(args, at, np.where(args[1 - at] == 0, 0.0, args[at]))  # which also makes 0 of −0
            elif at is not None and not np.isfinite(args[at]).all():
                [result] = self._flushed(step, node, _with(args, at, finite(args[at])), options, noise)
                # A step of its own, since the other remembers the radii of its true run.
                exactly = partial(Step(node), options=options, noise=Noise(Model(), 0))
                return [result + _selected_infinities(lambda factors: exactly(factors)[0], args, at)]
        return self._flushed(step, node, args, options, noise)

    def _flushed(self, step: Step, node: Node, args: list[Any], options: dict[str, Any], noise: Noise) -> list[Any]:
        assert isinstance(node.op, Op)
        liberties = self._liberties
        if liberties.flushed is None or node.op.rule is MOVED:
            return step(args, options, noise, liberties)
        args = [flushed(liberties.flushed, *pair) for pair in zip(args, node.args, strict=True)]
        results = zip(step(args, options, noise, liberties), node.outputs, strict=True)
        return [flushed(liberties.flushed, *pair) for pair in results]


def _with(args: list[Any], at: int, value: Any) -> list[Any]:
    return [*args[:at], value, *args[at + 1 :]]


def _selected_infinities(product: Callable[[list[Any]], Any], args: list[Any], at: int) -> Any:
    """What the terms add that are not finite and that the mask lets through."""
    if np.iscomplexobj(args[at]):
        parts = (_selected_infinities(product, _with(args, at, part(args[at])), at) for part in (np.real, np.imag))
        return complex_of(*parts)
    places = {np.inf: np.isposinf(args[at]), -np.inf: np.isneginf(args[at]), np.nan: np.isnan(args[at])}
    counts = {value: product(_with(args, at, np.asarray(where, float))) for value, where in places.items()}
    return sum(np.where(count != 0, value, 0.0) for value, count in counts.items())


def _opened(zero: float, op: str, args: list[Any], result: Any) -> Any:
    """Only a term of −0 leaves the sign open, which a product makes of 0 and a negative factor.

    Each part of a complex result may be such a sum.
    """
    if np.iscomplexobj(result):
        return complex_of(*(np.where(part == 0, zero, part) for part in (result.real, result.imag)))
    terms = leaves((np.ndarray, float), args) if op in traits.OPEN_ZEROS and is_float(result) else ()
    is_open = any(np.any(np.signbit(np.real(each)) & ((each == 0) | (op in traits.CONTRACTIONS))) for each in terms)
    return np.where(result == 0, zero, result) if is_open else result


def changed(first: Results, *others: Results, slack: Iterable[Radius] = repeat(0.0)) -> list[Array | bool]:
    """Of each output: where any other run differs from the first."""
    return [
        true is not None and np.any([distance(widen(true), widen(np.asarray(each))) > least for each in rest], 0)
        for (true, *rest), least in zip(zip(first, *others, strict=True), slack, strict=False)
    ]
