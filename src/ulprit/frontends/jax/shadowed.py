"""JAX's part of a stored shadow. Each executable is run once more, an equation at a time."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import jax
import numpy as np

from ulprit.errors import NoJudgement
from ulprit.frontends.jax import control, hooks
from ulprit.frontends.jax.equations import equations
from ulprit.frontends.jax.primitives import PRIMITIVES
from ulprit.frontends.jax.recording import Both, Walk, is_unrolled
from ulprit.frontends.jax.translation import translated
from ulprit.frontends.jax.values import device_of, is_key, name_of, to_numpy, type_of
from ulprit.frontends.jax.watcher import frontend
from ulprit.frontends.stored.log import Log
from ulprit.judging.graph import Graph, Node, Op, Value
from ulprit.judging.shadow.recording import Note, Place
from ulprit.numerics.formats import format_of
from ulprit.report.source_lines import Owner, owner_of
from ulprit.session.event import Site
from ulprit.session.guard import contained

ROUNDS_LITERALS = True
around_its_kernels = nullcontext


def nodes_of_a_call(call: list[Any]) -> list[Node]:
    if call[1].primitive.name not in PRIMITIVES:
        raise NoJudgement(f"this ulprit does not know the primitive {call[1].primitive.name}")
    translated(graph := Graph(_count=call[0]), *call[1:])
    return graph.nodes


def _as_data(value: Any) -> Any:
    """As much of a parameter as a translation reads."""
    if isinstance(value, enum.Enum):
        return int(value) if isinstance(value, int) and type(value).__name__ != "FftType" else _named(value)
    if value is None or isinstance(value, int | float | str | np.number):
        return value
    if isinstance(value, tuple | list):
        return getattr(value, "_make", tuple)(map(_as_data, value))
    return value if isinstance(value, np.dtype) else _named(value)


def _named(value: Any) -> SimpleNamespace:
    return SimpleNamespace(name=name if isinstance(name := getattr(value, "name", None), str) else None)


def _typed(atom: Any) -> SimpleNamespace:
    shape, dtype = type_of(atom.aval)
    return SimpleNamespace(aval=SimpleNamespace(shape=shape, dtype=dtype))


def _draws(equation: Any) -> bool:
    return equation.primitive.name.startswith(("random_", "threefry", "rng_")) or any(
        is_key(each.aval) for each in (*equation.invars, *equation.outvars)
    )


class _Program(Walk):
    def __init__(self, log: Log) -> None:
        super().__init__()
        self._log, log.notes = log, self.notes
        self._values: dict[int, Value] = {}  # by the identity of arrays that are alive
        self._drawn: dict[int, str] = {}
        self._line, self._read = Place.line, set[Value]()

    def around(self, name: str, jaxpr: Any, args: Sequence[Any], call: Callable[[], Any]) -> Any:
        outputs: list[Value | float | None] = []
        if self._log.is_open:
            with contained(frontend().unwatched, self._log.shadow.give_up):
                outputs = self._before(name, jaxpr, args)  # since the arguments may be donated
        results = call()
        if self._log.is_open:
            with contained(frontend().unwatched, self._log.shadow.give_up):
                self._after(name, outputs, results)
        return results

    def _before(self, name: str, jaxpr: Any, args: Sequence[Any]) -> list[Value | float | None]:
        """None for each result that is drawn from nothing but keys."""
        self._line = Site.here().line
        given = [*jaxpr.in_avals, *(each.aval for each in jaxpr.jaxpr.constvars)]
        has_data = any(format_of(type_of(each)[1]) and each.size > 1 for each in given)
        if not has_data and any(map(_draws, equations(jaxpr))):
            return [None] * len(jaxpr.out_avals)
        return [each.value for each in self.through(jaxpr, list(map(self._known, jaxpr.in_avals, args)))]

    def _after(self, name: str, outputs: Sequence[Value | float | None], results: Sequence[Any]) -> None:
        place = Place(name, self._line)
        for value, real in zip(outputs, results, strict=True):
            if isinstance(value, Value):
                self._follow(self._values, real, value)
                self._log.last, self._log.device = (value, partial(np.asarray, real), place), name_of(device_of([real]))
            elif value is None:
                self._follow(self._drawn, real, f"the array drawn at {self._log.at(place)}")

    def _follow(self, table: dict[int, Any], array: Any, entry: Any) -> None:
        with suppress(TypeError):  # a Python number
            weakref.finalize(array, table.pop, id(array), None)
            table[id(array)] = entry

    def _known(self, aval: Any, real: Any) -> Both:
        """A Python number that meets an array is an argument of that op."""
        if type(real) is float or (np.ndim(real) == 0 and isinstance(real, np.floating)):
            return Both(float(real), jax.numpy.asarray(real, aval.dtype))
        return Both(self._values[id(real)], real) if id(real) in self._values else self.given(aval, real)

    def constant(self, atom: Any, real: Any) -> Both:
        return Both(self._values[id(real)], real) if id(real) in self._values else super().constant(atom, real)

    def given(self, aval: Any, real: Any) -> Both:
        array = to_numpy(real, aval)
        value, log = self.graph.new(array.shape, array.dtype), self._log
        log.given[value.buffer] = self._drawn.get(id(real), ""), log.shadow.keep(array)
        log.imported.update([value.buffer] * log.has_results)
        log.arguments.update([value.buffer] * (id(real) in self._drawn))
        if isinstance(real, jax.Array):  # one of NumPy's may be written
            self._follow(self._values, real, value)
        return Both(value, real)

    def _place(self, equation: Any) -> Place:
        place = super()._place(equation)
        return (
            place
            if owner_of(place.line[0]) is not Owner.PLUMBING and place.line[1]
            else replace(place, line=self._line)
        )

    def _equation(self, equation: Any, given: list[Both]) -> list[Both]:
        if equation.effects and not equation.outvars:  # a print
            return []
        if equation.effects and not (is_unrolled(equation) or equation.primitive.name == "cond"):
            raise NoJudgement(f"its {equation.primitive.name} has effects, and cannot be run twice")
        if _draws(equation):
            reals = hooks.bound(equation, [each.real for each in given])
            return [self.given(each.aval, real) for each, real in zip(equation.outvars, reals, strict=True)]
        if equation.primitive.name == "cond":
            with self._within(equation):
                return self.through(control.chosen(equation.params["branches"], given[0].real), given[1:])
        return super()._equation(equation, given)

    def _translated(self, equation: Any, args: list[Any]) -> list[Value]:
        if (name := equation.primitive.name) not in PRIMITIVES:
            raise NoJudgement(f"its primitive {name} is not kept in a stored shadow")
        source = SimpleNamespace(
            primitive=SimpleNamespace(name=name),
            params={key: _as_data(each) for key, each in equation.params.items()},
            invars=list(map(_typed, equation.invars)),
            outvars=list(map(_typed, equation.outvars)),
        )
        call, count = [self.graph._count, source, args], len(self.graph.nodes)
        values = translated(self.graph, source, args)
        self._log.calls |= {node: (call, at) for at, node in enumerate(self.graph.nodes[count:])}
        while self.graph.constants:
            number, array = self.graph.constants.popitem()
            self._log.given[number] = "", self._log.shadow.keep(array)
        return values

    def _moved(self, at: int | None, sources: Sequence[Both], real: Any, place: Place) -> Both:
        op = Op.named("stack" if at is None else "select_copy")
        args = [[each.value for each in sources], 0] if at is None else [sources[0].value, 0, at]
        [value] = self.graph.add(op, args, [type_of(real)])
        self.notes[self.graph.nodes[-1]] = Note(place, rearranges=True)
        return Both(value, real)

    def note_read(self, array: Any) -> None:
        value = self._values.get(id(array))
        if value is None or value.buffer in self._log.given or value in self._read or not self._log.is_open:
            return
        with contained(frontend().unwatched, self._log.shadow.give_up):
            if value.format or value.size > 1:
                self._read.add(value)
                self._log.note_result(value, np.asarray(array), Place("the program's reading", Site.here().line))


@contextmanager
def recording(log: Log) -> Iterator[None]:
    program, watcher = _Program(log), frontend()

    def noting(array: Any) -> None:
        if watcher.is_watching():
            program.note_read(array)

    with patch.object(watcher, "around", program.around), hooks.telling_of_reads(noting):
        yield
