"""A graph on given inputs, in float64, with every step jittered."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ulprit.containment import clock
from ulprit.errors import NoJudgement
from ulprit.judging.graph import Flow, Graph, Node, Op, Value, map_values, values_in
from ulprit.judging.jitter.fit import CodeUnderTest
from ulprit.judging.jitter.rewrites import Liberties, Rewritten
from ulprit.judging.jitter.steps import Step
from ulprit.numerics.formats import Array, DType, format_of
from ulprit.numerics.noise import Model, Noise
from ulprit.rules import traits
from ulprit.rules.maps import in_float64
from ulprit.verdicts import Kind

LOOP_SECONDS = 20.0  # chosen: what a user will wait for the loops of one call, in all of its runs together
FREE_TURNS = 128  # chosen: a loop over a model's layers is never cut short
SPARE_TURNS = 8  # chosen: beyond twice those of the true run, for loops that are short
UNKNOWN_CODE = CodeUnderTest()


class _Schedule:
    def __init__(self, graph: Graph, is_a_body: bool) -> None:
        self.nodes = graph.needed()
        has_gradient = any(each.op.name == traits.SOFTMAX_BACKWARD for each in self.nodes)
        ops, scaling = (each for each in self.nodes if isinstance(each.op, Op)), set(_scaling_bits(self.nodes))
        self.steps = {each: Step(each, not is_a_body, has_gradient, scales_bits=each in scaling) for each in ops}
        last_use = {each.buffer: node for node in self.nodes for each in (*node.inputs, *values_in(node.outputs))}
        kept = {each.buffer for each in values_in(graph.outputs)}
        self.dying: dict[Node, list[int]] = {node: [] for node in self.nodes}
        for buffer in last_use.keys() - kept:
            self.dying[last_use[buffer]].append(buffer)
        self.written = {each.buffer for node in self.nodes for each in values_in(node.outputs)}
        self.constants = {buffer: in_float64(each) for buffer, each in graph.constants.items()}


def _scaling_bits(nodes: Sequence[Node]) -> Iterator[Node]:
    """The steps that shift or scale a bit cast of integers by scalars, and the steps that compute those scalars."""
    drawn, makers = set[int](), dict[int, Node]()
    for node in nodes:
        outputs = [each.buffer for each in values_in(node.outputs)]
        arrays = [each for each in node.inputs if math.prod(each.shape) > 1]
        if node.op.name == traits.BIT_CAST and not any(each.format for each in node.inputs):
            drawn.update(outputs)
        elif node.op.name in traits.ONE_ROUNDING and not arrays:
            makers.update(dict.fromkeys(outputs, node))
        elif node.op.name in traits.ONE_ROUNDING and len(arrays) == 1 and arrays[0].buffer in drawn:
            drawn.update(outputs)
            yield from [node, *(makers[each.buffer] for each in node.inputs if each.buffer in makers)]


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
        with self.graph.around(), np.errstate(all="ignore"):
            return self._run(self.graph, inputs, noise, liberties)

    def require_time(self) -> None:
        if self._loop_seconds > LOOP_SECONDS:
            raise NoJudgement(f"its loops take the reference over {LOOP_SECONDS:g} s", Kind.INCONCLUSIVE)

    def _run(self, graph: Graph, inputs: Sequence[Any], noise: Noise, liberties: Liberties) -> list[Any]:
        if graph.refusal is not None:
            raise graph.refusal
        if (schedule := self._schedules.get(graph)) is None:
            schedule = self._schedules[graph] = _Schedule(graph, is_a_body=True)
        memory = _Memory(graph, schedule, noise)
        rewritten = Rewritten(graph, liberties, graph.inputs if graph is self.graph else (), noise)
        for value, array in zip(graph.inputs, inputs, strict=True):
            memory.write(value, array)
        for node in schedule.nodes:
            args = map_values(memory.read, list(node.args))
            if isinstance(node.op, Flow):
                results = self._driven(node.op, args, noise, liberties)
            else:
                options = map_values(memory.read, dict(node.op.options))
                noise.reach(node)
                results = rewritten.results(schedule.steps[node], node, args, options, noise)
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
        raw, dtype = self._buffer(value.buffer).view(np.uint8), _wide(value.dtype)
        return value.within(raw[: raw.size - raw.size % dtype.itemsize].view(dtype))

    def read(self, value: Value) -> Array:
        return self._buffer(value.buffer) if value.view is None else value.signed(self._viewed(value))

    def write(self, value: Value, array: Any) -> None:
        array = np.asarray(array)
        if value.view is None:
            self.arrays[value.buffer] = array.astype(_wide(value.dtype), copy=False)
        elif array.size == np.prod(value.shape):  # scratch memory may have any size
            self._viewed(value)[...] = value.signed(array.reshape(value.shape))
        elif value.dtype != np.uint8 and 0 not in (*array.shape, *value.shape):
            raise NoJudgement("the shape of a result depends on rounding", Kind.INCONCLUSIVE)


def _wide(dtype: DType) -> DType:
    return dtype if format_of(dtype) is None else np.dtype(np.complex128 if dtype.kind == "c" else np.float64)
