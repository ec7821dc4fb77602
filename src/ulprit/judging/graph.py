"""What a program asked of its framework, in the vocabulary of `ulprit.rules`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.formats import FLOAT32, Array, DType, Format, format_of
from ulprit.numerics.nested import leaves, map_leaves
from ulprit.rules import RULES
from ulprit.rules.rule import Rule


@dataclass(frozen=True)
class View:
    """Where an array lies in a buffer that other arrays may share and write. Strides and offset count elements."""

    strides: tuple[int, ...]
    offset: int
    is_conjugate: bool = False
    is_negated: bool = False


@dataclass(frozen=True)
class Value:
    """An array of the graph, with the dtype that the program gives it. Without a view it is all of its buffer."""

    buffer: int
    shape: tuple[int, ...]
    dtype: DType
    view: View | None = None

    @property
    def format(self) -> Format | None:
        return format_of(self.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def within(self, flat: Array) -> Array:
        """Its elements in a buffer's array, whose dtype may be a wider one."""
        assert self.view is not None
        if 0 in self.shape:
            return np.zeros(self.shape, flat.dtype)
        strides = [each * flat.itemsize for each in self.view.strides]
        return np.ndarray(self.shape, flat.dtype, flat.view(np.uint8), self.view.offset * flat.itemsize, strides)

    def signed(self, array: Array) -> Array:
        """From what is stored to what is meant, or back."""
        assert self.view is not None
        array = np.asarray(np.conj(array)) if self.view.is_conjugate else array
        return np.asarray(-array) if self.view.is_negated else array


@dataclass(frozen=True)
class Op:
    """`kernel` takes what the rule takes, and computes the same in float64 without a bound.

    It is far quicker, and it is all there is of an op without a rule. An op that `has_two_ways` may lawfully go either
    way where no result shows which, as where writes collide. Its function gets `way`: 0 usually, or of either sign.
    """

    name: str
    rule: Rule | None
    kernel: Callable[..., Any] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    has_two_ways: bool = False
    is_approximation: bool = False  # a library builds it from a formula, and documents no accuracy
    first_wins: bool = False  # among equal elements, as in a stable sort

    def adding_in(self, dtype: DType) -> Op:
        """As XLA does. Other libraries add 16-bit numbers in float32."""
        own = format_of(dtype)
        is_narrow = own is not None and own.bits < FLOAT32.bits
        return replace(self, rule=replace(self.rule, adds_in_its_dtype=True)) if self.rule and is_narrow else self

    @staticmethod
    def named(name: str, kernel: Callable[..., Any] | None = None) -> Op:
        return Op(name, RULES.get(name), kernel)

    @staticmethod
    def of_family(name: str, family: Rule, function: Callable[..., Any], **options: Any) -> Op:
        """For one of `ulprit.rules.maps`."""
        return Op(name, family, lambda *args, function, **_: function(*args), {"function": function, **options})


@dataclass(frozen=True)
class Flow:
    """A loop or a branch. `drive` takes a function that evaluates a body on inputs, and then the node's arguments."""

    name: str
    drive: Callable[..., Sequence[Any]]
    condition: Graph | None = None  # the body that says whether a loop goes on


@dataclass(frozen=True, eq=False)
class Node:
    """Arguments are values, plain constants, and lists of those. `outputs` are in the order of the rule's results."""

    op: Op | Flow
    args: Sequence[Any]
    outputs: Sequence[Value | None] = ()

    @property
    def inputs(self) -> list[Value]:
        return list(values_in([self.args, dict(self.op.options) if isinstance(self.op, Op) else []]))


@dataclass(eq=False)
class Graph:
    """An eager op is a graph of one node. A compiled function and a reference are graphs of many."""

    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)  # values, constants, and None for what is not judged
    constants: dict[int, Array] = field(default_factory=dict)  # by buffer
    buffers: dict[int, tuple[int, DType]] = field(default_factory=dict)  # the length and dtype of those with views
    on_trust: set[str] = field(default_factory=set)  # ops without a rule that the framework under test evaluates
    refusal: NoJudgement | None = None  # why a body has no translation, which matters only if it is entered
    may_decompose: bool = False  # a compiler may take even one op apart, so that no kernel's bound holds for it
    may_pivot: bool = False  # any of equal pivots may be taken, in it or in a body
    has_indices: bool = False  # integers say which elements are read or written, in it or in a body
    stepwise: Graph | None = None  # the graph that gives its values, where its one node only tests residuals
    around: Callable[[], AbstractContextManager[Any]] = nullcontext  # its kernels run inside this
    _count: int = 0

    @staticmethod
    def of_one(op: Op, inputs: Sequence[Array], results: Sequence[tuple[tuple[int, ...], DType]]) -> Graph:
        """`results` are the shape and dtype of each."""
        graph = Graph()
        graph.inputs = [graph.new(each.shape, each.dtype) for each in inputs]
        graph.outputs = graph.add(op, graph.inputs, results)
        return graph

    def new(self, shape: tuple[int, ...], dtype: DType, constant: Array | None = None) -> Value:
        self._count += 1
        if constant is not None:
            self.constants[self._count] = constant
        return Value(self._count, shape, dtype)

    def add(self, op: Op | Flow, args: Sequence[Any], results: Sequence[tuple[tuple[int, ...], DType]]) -> list[Value]:
        outputs = [self.new(*each) for each in results]
        self.nodes.append(Node(op, args, outputs))
        return outputs

    def taking(self, inputs: Sequence[Value]) -> Graph:
        """With these constants as its inputs. A buffer that is seen in one way only needs no view."""
        buffers = {each.buffer for each in inputs}
        seen = {*inputs, *values_in([self.outputs, *([each.inputs, each.outputs] for each in self.nodes)])}
        ways = Counter(each.buffer for each in seen)
        filled = buffers | {each.buffer for node in self.nodes for each in {*values_in(node.outputs)} - {*node.inputs}}
        whole = {buffer for buffer in filled if ways[buffer] == 1}
        plain = partial(map_values, lambda each: replace(each, view=None) if each.buffer in whole else each)

        def with_plain_values(node: Node) -> Node:
            op = replace(node.op, options=plain(dict(node.op.options))) if isinstance(node.op, Op) else node.op
            return Node(op, plain(list(node.args)), plain(list(node.outputs)))

        constants = {number: each for number, each in self.constants.items() if number not in buffers}
        nodes = list(map(with_plain_values, self.nodes))
        return replace(self, inputs=plain(list(inputs)), nodes=nodes, outputs=plain(self.outputs), constants=constants)

    def needed(self) -> list[Node]:
        """The nodes on which its outputs depend."""
        live, needed = {each.buffer for each in values_in(self.outputs)}, []
        for node in reversed(self.nodes):
            if any(each.buffer in live for each in values_in(node.outputs)):
                needed.append(node)
                live.update(each.buffer for each in (*node.inputs, *values_in(node.outputs)))
        return needed[::-1]


values_in, map_values = partial(leaves, Value), partial(map_leaves, Value)
