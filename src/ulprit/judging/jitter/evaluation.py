"""A graph on given inputs, in float64, with every step jittered."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ulprit.containment import clock
from ulprit.errors import NoJudgement
from ulprit.judging.graph import Flow, Graph, Node, Op, Value, map_values, values_in
from ulprit.judging.jitter.fit import CodeUnderTest
from ulprit.judging.jitter.steps import Step
from ulprit.numerics.formats import FLOAT32, Array, DType, complex_of, format_of, is_float, widen
from ulprit.numerics.nested import leaves
from ulprit.numerics.noise import Model, Noise, finite
from ulprit.rules import traits
from ulprit.rules.maps import MOVED, in_float64
from ulprit.verdicts import Kind

LOOP_SECONDS = 20.0  # chosen: what a user will wait for the loops of one call, in all of its runs together
FREE_TURNS = 128  # chosen: a loop over a model's layers is never cut short
SPARE_TURNS = 8  # chosen: beyond twice those of the true run, for loops that are short
UNKNOWN_CODE = CodeUnderTest()


@dataclass(frozen=True)
class Liberties:
    """What a compiler has done to every step, beyond rounding it."""

    flushed: float | None = None  # the zero by which subnormal numbers are multiplied
    selects: bool = False  # a product with a mask is 0 where the mask is, whatever the other factor
    joins_divisions: bool = False  # a/b/c is a/(b·c), and a/(b/c) is (a·c)/b
    inverts_scalars: bool = False  # a/c is a·(1/c)
    joins_scalars: bool = False  # so too, and a·b·c is a·(b·c)
    open_zero: float | None = None  # what a step gives for a zero whose sign is open
    pivots: float = 0.0  # its sign says whether the first or the last of equal ones wins


class _Schedule:
    def __init__(self, graph: Graph, is_a_body: bool) -> None:
        self.nodes = graph.needed()
        has_gradient = any(each.op.name == traits.SOFTMAX_BACKWARD for each in self.nodes)
        self.steps = {each: Step(each, not is_a_body, has_gradient) for each in self.nodes if isinstance(each.op, Op)}
        last_use = {each.buffer: node for node in self.nodes for each in (*node.inputs, *values_in(node.outputs))}
        kept = {each.buffer for each in values_in(graph.outputs)}
        self.dying: dict[Node, list[int]] = {node: [] for node in self.nodes}
        for buffer in last_use.keys() - kept:
            self.dying[last_use[buffer]].append(buffer)
        self.written = {each.buffer for node in self.nodes for each in values_in(node.outputs)}
        self.constants = {buffer: in_float64(each) for buffer, each in graph.constants.items()}


class Jitter:
    """An `Evaluation` that returns the graph's outputs.

    Jitter never settles as rounding does, so under a shortcut's a loop may wait for ever. With `ends_loops`, such runs
    end it well after the true one. The lawful runs never do, since a sound loop may go on up to a limit of its own.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Array] = (),
        code: CodeUnderTest = UNKNOWN_CODE,
        *,
        ends_loops: bool = False,
    ) -> None:
        self._ends_loops, self.has_stalled = ends_loops, False  # under a shortcut
        self.graph, self.inputs, self._code = graph, inputs, code
        self._schedules = {graph: _Schedule(graph, is_a_body=False)}
        self._loop_seconds, self._true_turns = 0.0, dict[Graph, int]()

    def __call__(self, noise: Noise, liberties: Liberties | None = None) -> list[Array | None]:
        liberties = liberties or Liberties()
        if liberties.flushed is None and noise.model.flushes and self._code.may_flush:
            liberties = replace(liberties, flushed=0.0)
        inputs = [noise.given(in_float64(each)) if noise.changes_inputs else each for each in self.inputs]
        with self.graph.around():
            return self._run(self.graph, inputs, noise, liberties)

    def require_time(self) -> None:
        if self._loop_seconds > LOOP_SECONDS:
            raise NoJudgement(f"its loops take the reference over {LOOP_SECONDS:g} s", Kind.INCONCLUSIVE)

    def _run(self, graph: Graph, inputs: Sequence[Any], noise: Noise, liberties: Liberties) -> list[Any]:
        if graph.refusal is not None:
            raise graph.refusal
        if (schedule := self._schedules.get(graph)) is None:
            schedule = self._schedules[graph] = _Schedule(graph, is_a_body=True)
        memory, fractions, scaled = _Memory(graph, schedule, noise), dict[Any, Any](), dict[Any, Any]()
        for value, array in zip(graph.inputs, inputs, strict=True):
            memory.write(value, array)
        for node in schedule.nodes:
            args = map_values(memory.read, list(node.args))
            if isinstance(node.op, Flow):
                results = self._driven(node.op, args, noise, liberties)
            else:
                options = map_values(memory.read, dict(node.op.options))
                noise.reach(node)
                results = _taking(liberties, schedule.steps[node], node, args, options, noise)
            if liberties.joins_divisions and node.op.name == "div":
                results = [_joined(node, args, results[0], fractions)]
            if (liberties.inverts_scalars or liberties.joins_scalars) and node.op.name in ("mul", "div"):
                results = [_scaled(node, args, results[0], scaled if liberties.joins_scalars else {})]
            if liberties.open_zero is not None and isinstance(node.op, Op) and node.op.rule is not MOVED:
                results = [_opened(liberties.open_zero, node.op.name, args, each) for each in results]
            for output, result in zip(node.outputs, results, strict=False):
                if output is not None and result is not None:
                    memory.write(output, result)
            for buffer in schedule.dying[node]:
                memory.arrays.pop(buffer, None)
        return [each if each is None else np.asarray(map_values(memory.read, each)) for each in graph.outputs]

    def _driven(self, flow: Flow, args: list[Any], noise: Noise, liberties: Liberties) -> Sequence[Any]:
        turns, asked = itertools.count(), itertools.count()
        may_stall = flow.condition is not None and not noise.is_true and noise.model != Model(self._code.floor)

        def run(body: Graph, inputs: Sequence[Any]) -> list[Any]:
            self.require_time()
            if body is flow.condition:
                if noise.is_true:
                    self._true_turns[body] = max(next(asked), self._true_turns.get(body, 0))
                elif (
                    may_stall
                    and self._ends_loops
                    and next(asked) > 2 * self._true_turns.get(body, math.inf) + SPARE_TURNS
                ):
                    return [np.asarray(False)]
            if body is flow.condition or next(turns) < FREE_TURNS:
                return self._run(body, inputs, noise, liberties)
            start = clock.process_time()
            results = self._run(body, inputs, noise, liberties)
            self._loop_seconds += clock.process_time() - start
            return results

        try:
            return flow.drive(run, *map(np.asarray, args))
        except NoJudgement:
            self.has_stalled |= may_stall
            raise


class _Memory:
    def __init__(self, graph: Graph, schedule: _Schedule, noise: Noise) -> None:
        self._graph, self._schedule, self._noise = graph, schedule, noise
        self.arrays: dict[int, Array] = {}

    def _buffer(self, number: int) -> Array:
        if number not in self.arrays:
            if (constant := self._schedule.constants.get(number)) is None:
                length, dtype = self._graph.buffers[number]
                self.arrays[number] = np.zeros(length, _wide(dtype))
            else:
                constant = self._noise.given(constant) if self._noise.changes_inputs else constant
                self.arrays[number] = constant.copy() if number in self._schedule.written else constant
        return self.arrays[number]

    def _viewed(self, value: Value) -> Array:
        assert value.view is not None
        if value.format != format_of(self._graph.buffers[value.buffer][1]):
            raise NoJudgement("it reads the bits of floating-point numbers", Kind.INCONCLUSIVE)
        dtype, raw = _wide(value.dtype), self._buffer(value.buffer).view(np.uint8)
        if 0 in value.shape:
            return np.zeros(value.shape, dtype)
        strides = [each * dtype.itemsize for each in value.view.strides]
        return np.ndarray(value.shape, dtype, raw, value.view.offset * dtype.itemsize, strides)

    def read(self, value: Value) -> Array:
        return self._buffer(value.buffer) if value.view is None else _signed(value, self._viewed(value))

    def write(self, value: Value, array: Any) -> None:
        array = np.asarray(array)
        if value.view is None:
            self.arrays[value.buffer] = array.astype(_wide(value.dtype), copy=False)
        elif array.size == np.prod(value.shape):  # scratch memory may have any size
            self._viewed(value)[...] = _signed(value, array.reshape(value.shape))
        elif value.dtype != np.uint8 and 0 not in (*array.shape, *value.shape):
            raise NoJudgement("the shape of a result depends on rounding", Kind.INCONCLUSIVE)


def _wide(dtype: DType) -> DType:
    return dtype if format_of(dtype) is None else np.dtype(np.complex128 if dtype.kind == "c" else np.float64)


def _signed(value: Value, array: Array) -> Array:
    assert value.view is not None
    array = np.asarray(np.conj(array)) if value.view.is_conjugate else array
    return np.asarray(-array) if value.view.is_negated else array


def _taking(
    liberties: Liberties, step: Step, node: Node, args: list[Any], options: dict[str, Any], noise: Noise
) -> list[Any]:
    assert isinstance(node.op, Op)
    rule, gives_floats = node.op.rule, any(each.format for each in values_in(node.outputs))
    if liberties.pivots and node.op.name == traits.LU:
        return list(options["function"](*args, way=liberties.pivots))
    if liberties.selects and gives_floats and node.op.name == "mul":
        args = [np.where(other == 0, 0.0, own) if _is_mask(other) else own for own, other in (args, args[::-1])]
    elif liberties.selects and gives_floats and node.op.name in ("mm", "matmul"):  # a small one becomes such products
        args = [finite(own) if _is_mask(other) else own for own, other in (args, args[::-1])]
    if liberties.flushed is None or rule is MOVED:
        return step(args, options, noise, liberties)
    args = [_flushed(liberties.flushed, *pair) for pair in zip(args, node.args, strict=True)]
    return [
        _flushed(liberties.flushed, *pair)
        for pair in zip(step(args, options, noise, liberties), node.outputs, strict=True)
    ]


def _joined(node: Node, args: list[Any], quotient: Array, fractions: dict[Any, Any]) -> Array:
    """It differs only where a product leaves the format's range. `fractions` are the earlier quotients' two parts."""
    [output] = values_in(node.outputs)
    if output.format is None or output.dtype.kind == "c":
        return quotient
    (a, b), (c, d) = (fractions.get(own, (value, 1.0)) for own, value in zip(node.args, args, strict=True))
    true = fractions[output] = np.asarray(a * d), np.asarray(b * c)
    if fractions.keys().isdisjoint(node.args):
        return quotient
    stored = [_flushed(0.0, widen(each.astype(output.dtype)), output) for each in true]
    is_lost = [np.isinf(own) | (np.abs(own) < output.format.smallest_normal) for own in stored]
    return np.where(is_lost[0] | is_lost[1], stored[0] / stored[1], quotient)


def _scaled(node: Node, args: list[Any], result: Array, scaled: dict[Any, Any]) -> Array:
    """It differs only where the one factor leaves the normal range. `scaled` has earlier results' array and factor."""
    [output] = values_in(node.outputs)
    pairs = list(zip(node.args, args, strict=True))
    (source, array), (_, scalar) = pairs[::-1] if node.op.name == "mul" and not _is_scalar(args[1]) else pairs
    if output.format is None or output.dtype.kind == "c" or not _is_scalar(scalar):
        return result
    own = np.ravel(scalar)[0]
    array, earlier = scaled.get(source, (array, 1.0))
    factor = np.asarray(earlier * own if node.op.name == "mul" else earlier / own)
    scaled[output] = array, factor
    if factor == own or output.format.smallest_normal <= abs(factor) <= output.format.largest:
        return result
    return np.broadcast_to(array * _flushed(0.0, widen(factor.astype(output.dtype)), output), output.shape)


def _is_scalar(operand: Any) -> bool:
    """Or a broadcast one."""
    return np.size(operand) > 0 and bool(np.all(operand == np.ravel(operand)[0]))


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
