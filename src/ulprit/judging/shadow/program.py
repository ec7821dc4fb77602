"""A recording as pure steps. Each array is made once, so any of them can be replaced, and any step run again."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.judging.graph import Node, Op, Value, View, map_values, values_in
from ulprit.judging.shadow.recording import Note, Place, Recording
from ulprit.numerics.formats import FLOAT64, Array, DType, Format, format_of
from ulprit.numerics.nested import leaves, map_leaves
from ulprit.rules import traits
from ulprit.rules.maps import in_float64
from ulprit.verdicts import Kind


@dataclass(eq=False)
class Term:
    """One array, with the dtype that the program gives it. One that is given has no step, and can be `read`."""

    number: int
    shape: tuple[int, ...]
    dtype: DType
    step: Step | None = None
    read: Callable[[], Array] | None = None
    name: str = ""
    sample: Array | None = None  # of the real run
    is_imported: bool = False
    is_a_weight: bool = False
    is_an_argument: bool = False
    is_transposed: bool = False  # a given matrix, as the step takes it

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def format(self) -> Format | None:
        return format_of(self.dtype)

    @cached_property
    def source(self) -> Term | None:
        """The one that it only rearranges."""
        return self.step.inputs[0] if self.step is not None and self.step.rearranges else None

    @cached_property
    def origin(self) -> Term:
        return self if self.source is None else self.source.origin

    @property
    def is_given(self) -> bool:
        """A weight, a table or an argument, in any layout or dtype."""
        return self.origin.step is None

    @property
    def is_new(self) -> bool:
        """Whether it is computed, and has another collection of values than any earlier term."""
        return not self.is_given and self.size > 0 and (self.source is None or self.size < self.source.size)

    @cached_property
    def is_a_table(self) -> bool:
        """Whether it comes from positions and a few constants alone, like a mask or rotary angles."""
        if self.step is None:
            is_a_vector = max(self.shape, default=1) == self.size
            return self.format is None or (is_a_vector and not (self.is_an_argument or self.is_a_weight))
        return self.step.note.refusal is None and all(each.is_a_table for each in self.step.inputs)


@dataclass(eq=False)
class Step:
    """One of the recording's nodes, or a `function` that stands for a view or for a write into one.

    A decision has a further output, `free`: what it would be on lifted values.
    """

    number: int
    name: str
    note: Note
    args: list[Any]
    options: dict[str, Any]
    node: Node | None = None
    function: Callable[..., Array] | None = None
    outputs: list[Term | None] = field(default_factory=list)
    free: Term | None = None

    @cached_property
    def inputs(self) -> list[Term]:
        return list(terms_in([self.args, self.options]))

    @cached_property
    def results(self) -> list[Term]:
        return list(terms_in([self.outputs, self.free]))

    @property
    def place(self) -> Place:
        return self.note.place

    @property
    def rearranges(self) -> bool:
        return self.note.rearranges and len(self.inputs) == 1


terms_in, map_terms = partial(leaves, Term), partial(map_leaves, Term)


class Program:
    """Only steps that reach a result or a decision are kept."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self._count = recording, 0
        self._steps: list[Step] = []
        self._latest: dict[int, tuple[Term, Value]] = {}  # by buffer: its contents, and how they lie in it
        self._writes: dict[int, list[tuple[Value, Term, Place]]] = {}  # into parts of a buffer, since it was last read
        self._copies: dict[int, int] = {}  # by buffer, the one whose bytes it has got
        self._seen: dict[tuple[Term | None, Value], Term] = {}
        self.of_gradients = {each.name: self._read(each.of) for each in recording.results if each.of is not None}
        for node in recording.graph.nodes:
            self._add(node, recording.notes[node])
        self.results = {each.name: self._read(each.value) for each in recording.results}
        self.ends = [self._read(each) for each in recording.ends or ()]
        self.decisions = [each for each in self._steps if each.free is not None]
        self.steps = ancestry([*self.results.values(), *self.ends, *(each.results[-1] for each in self.decisions)])
        used = [*(each for step in self.steps for each in step.inputs), *self.results.values(), *self.ends]
        self.given = list(dict.fromkeys(each for each in used if each.step is None))
        self.every_given = list(dict.fromkeys([*self.given, *(e for e in self._seen.values() if e.step is None)]))
        self.shares: dict[Term, float] = {}  # of the other side's given terms, that it has too

    @cached_property
    def working(self) -> Format:
        """The dtype that it is in: that of most of its products, or else of most of its steps or of its results."""
        own = [each for each in self.steps if not each.rearranges]
        products = [each for each in own if each.name in traits.CONTRACTIONS and not each.results[0].is_a_table]
        formats = Counter(term.format for step in products or own for term in step.results if term.format)
        of_results = [each.format for each in self.results.values() if each.format] * (not products)
        return min([each for each, _ in formats.most_common(1)] + of_results, key=lambda e: e.bits, default=FLOAT64)

    @cached_property
    def rows(self) -> float:
        """That its products usually have."""
        results = (each.results[0] for each in self.steps if each.name in traits.CONTRACTIONS)
        counts = [math.prod(each.shape[:-1]) for each in results if any(e.is_given for e in each.step.inputs)]  # type: ignore[union-attr]
        return float(np.median(counts)) if counts else 0.0

    def _term(self, like: Value, **more: Any) -> Term:
        self._count += 1
        term = Term(self._count, like.shape, like.dtype, **more)
        _ = term.origin, term.is_a_table  # in order, or the first use would recurse through the whole program
        return term

    def _step(self, name: str, note: Note, args: Sequence[Any], like: Value, function: Callable[..., Array]) -> Term:
        self._steps.append(step := Step(len(self._steps), name, note, list(args), {}, function=function))
        step.outputs.append(term := self._term(like, step=step))
        return term

    def _add(self, node: Node, note: Note) -> None:
        if note.copies_memory:
            target, source = (each.buffer for each in node.inputs)
            self._merge_writes(source)
            self._writes.pop(target, None)
            self._copies[target] = self._copies.get(source, source)
            self._latest.pop(target, None)
            if source in self._latest:
                self._latest[target] = self._latest[source][0], replace(self._latest[source][1], buffer=target)
            return
        args = list(node.args)
        if note.overwrites:  # or each write into a part would need all earlier ones
            args[0] = self._step("empty", Note(Place("empty")), [], args[0], partial(_zeros, args[0]))
        args, options = map_values(self._read, [args, dict(getattr(node.op, "options", {}))])
        self._steps.append(step := Step(len(self._steps), node.op.name, note, args, options, node))
        samples = [*note.samples, *[None] * len(node.outputs)]
        step.outputs = [
            self._term(each, step=step, sample=own) if each else None
            for each, own in zip(node.outputs, samples, strict=False)
        ]
        if note.kept and note.refusal is None and isinstance(node.op, Op):
            step.free = self._term(list(values_in(node.outputs))[-1], step=step)
        for value, term in zip(node.outputs, step.outputs, strict=True):
            if value is not None and term is not None and term.size:
                self._write(value, term, note.place)

    def _read(self, value: Value) -> Term:
        if (writes := self._writes.get(value.buffer)) and writes[-1][0] == value:
            return writes[-1][1]
        self._merge_writes(value.buffer)
        term, layout = self._latest.get(value.buffer, (None, None))
        value = value if term else replace(value, buffer=self._copies.get(value.buffer, value.buffer))
        if term is not None and (value == layout or value.view is None):
            return term
        if (term, value) not in self._seen:
            self._seen[term, value] = self._first_read(value, term, layout)
        return self._seen[term, value]

    def _first_read(self, value: Value, term: Term | None, layout: Value | None) -> Term:
        recording = self.recording
        if term is None and value.buffer in recording.given:
            read, name = partial(recording.read, value), recording.given[value.buffer]
            strides = value.view.strides if value.view and len(value.shape) == 2 else (1, 1)
            marks = {
                "is_imported": value.buffer in recording.imported,
                "is_a_weight": value.buffer in recording.weights,
                "is_an_argument": name.startswith(("args[", "kwargs[")) or value.buffer in recording.arguments,
            }
            return self._term(value, read=read, name=name, is_transposed=strides[0] < strides[1], **marks)
        if term is None or layout is None or 0 in value.shape:
            return self._step("empty", Note(Place("empty")), [], value, partial(_zeros, value))
        if value.format != layout.format or (value.format is None and value.dtype.itemsize != layout.dtype.itemsize):
            raise NoJudgement(
                f"it reads the bits of computed {layout.dtype.name} as {value.dtype.name}", Kind.INCONCLUSIVE
            )
        assert term.step is not None
        note = Note(recording.views.get(value, term.step.place), rearranges=True)
        return self._step("view", note, [term], value, partial(_viewed, layout, value))

    def _write(self, value: Value, term: Term, place: Place) -> None:
        length, dtype = self.recording.graph.buffers.get(value.buffer, (0, value.dtype))
        if value.view is None or term.size * value.dtype.itemsize == length * dtype.itemsize:
            self._latest[value.buffer] = term, value
            self._writes.pop(value.buffer, None)
        else:
            self._writes.setdefault(value.buffer, []).append((value, term, place))

    def _merge_writes(self, buffer: int) -> None:
        """Those into parts of it become one step, when it is next read."""
        if writes := self._writes.pop(buffer, None):
            (length, dtype), (values, terms, places) = self.recording.graph.buffers[buffer], zip(*writes, strict=True)
            own = values[0].dtype
            whole = Value(buffer, (length * dtype.itemsize // own.itemsize,), own, View((1,), 0))
            merged = self._step(
                "write", Note(places[-1]), [self._read(whole), *terms], whole, partial(_written, values)
            )
            self._latest[buffer] = merged, whole


def _zeros(like: Value) -> Array:
    return np.asarray(in_float64(np.zeros(like.shape, like.dtype)))


def _viewed(layout: Value, value: Value, array: Array) -> Array:
    assert layout.view is not None
    order = sorted(range(array.ndim), key=layout.view.strides.__getitem__, reverse=True)
    flat = np.ascontiguousarray(layout.signed(array).transpose(order)).reshape(-1)
    return value.signed(value.within(flat if value.dtype == layout.dtype else _as_wide(flat, value)))


def _written(values: Sequence[Value], old: Array, *parts: Array) -> Array:
    whole = np.array(in_float64(old))
    for value, part in zip(values, parts, strict=True):
        value.within(_as_wide(whole, value))[...] = value.signed(part)
    return whole


def _as_wide(flat: Array, value: Value) -> Array:
    """Complex numbers may be seen as pairs of real ones."""
    return np.asarray(in_float64(flat).view(in_float64(np.zeros(0, value.dtype)).dtype))


def ancestry(terms: Iterable[Term], stops: Callable[[Term], bool] = lambda term: False) -> list[Step]:
    """The steps that make these terms, in order, back to those at which it `stops`."""
    found, waiting = set[Step](), list(terms)
    while waiting:
        if (step := waiting.pop().step) is not None and step not in found:
            found.add(step)
            waiting += [each for each in step.inputs if not stops(each)]
    return sorted(found, key=lambda each: each.number)
