"""A function of JAX, recorded for its shadow: translated one equation at a time, and run beside that."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from ulprit.errors import NoJudgement, UsageError
from ulprit.frontends.jax import control, hooks
from ulprit.frontends.jax.equations import inlined
from ulprit.frontends.jax.translation import translated
from ulprit.frontends.jax.values import device_of, is_key, name_of, to_numpy, type_of
from ulprit.frontends.jax.watcher import frontend
from ulprit.frontends.recorded import Inputs, OtherFrameworkError, Request, gradient_of
from ulprit.judging.graph import Graph, Node, Op, Value
from ulprit.judging.shadow.likeness import sampled
from ulprit.judging.shadow.recording import Note, Place, Recording, Result
from ulprit.numerics.formats import Array, is_float
from ulprit.report.source_lines import owner_of
from ulprit.rules.maps import MOVED

LONGEST_SCAN = 256  # chosen: turns that are unrolled, so that a difference is found within one
REARRANGING = frozenset(
    {"reshape", "squeeze", "transpose", "broadcast_in_dim", "slice", "copy", "copy_p", "stop_gradient"}
)


@dataclass(frozen=True)
class Both:
    value: Value | float
    real: Any


def is_unrolled(equation: Any) -> bool:
    return bool(equation.primitive.name == "scan" and 0 < equation.params["length"] <= LONGEST_SCAN)


class Walk:
    def __init__(self) -> None:
        self.graph, self.notes, self._callers = Graph(), dict[Node, Note](), list[Any]()
        self._scopes: dict[Any, str] = {}  # of each scan, in its present turn
        self.sources: dict[int, Any] = {}  # by buffer, each given array

    def given(self, aval: Any, real: Any) -> Both:
        array = np.asarray(real) if isinstance(real, jax.Array) and not is_key(real) else to_numpy(real, aval)
        value = self.graph.new(array.shape, array.dtype, array)
        self.sources[value.buffer] = real
        return Both(value, real)

    def constant(self, atom: Any, real: Any) -> Both:
        if hooks.is_literal(atom) and not np.ndim(real) and jnp.issubdtype(atom.aval.dtype, jnp.floating):
            return Both(float(real), real)
        return self.given(atom.aval, real)

    def through(self, closed: Any, args: list[Both]) -> list[Both]:
        return inlined(closed, args, self.constant, self._equation, self._within)

    @contextmanager
    def _within(self, call: Any) -> Iterator[None]:
        self._callers.append(call)
        yield
        self._callers.pop()

    def _place(self, equation: Any) -> Place:
        """JAX's own jitted functions know nothing of their callers."""
        lines = [line for each in (equation, *self._callers[::-1]) for line in hooks.lines_of(each)] or [Place.line]
        scopes = [self._scopes.get(each) or hooks.scope_of(each) for each in (*self._callers, equation)]
        return Place(
            equation.primitive.name,
            min(lines, key=lambda each: owner_of(each[0]).value),
            ".".join(filter(None, scopes)) or None,
        )

    def _equation(self, equation: Any, given: list[Both]) -> list[Both]:
        name, place, count = equation.primitive.name, self._place(equation), len(self.graph.nodes)
        if is_unrolled(equation):
            return self._unrolled(equation, given, place)
        reals, args = hooks.bound(equation, [each.real for each in given]), [each.value for each in given]
        is_a_cast = name == "convert_element_type" and all(
            jnp.issubdtype(each.aval.dtype, jnp.floating) for each in (*equation.invars, *equation.outvars)
        )
        note = Note(place, rearranges=is_a_cast or name in REARRANGING)
        try:
            values = self._translated(equation, args)
            if any(
                isinstance(each.op, Op) and not (each.op.rule or each.op.kernel) for each in self.graph.nodes[count:]
            ):
                raise NoJudgement(f"its primitive {name} has no reference")
        except NoJudgement as refusal:
            del self.graph.nodes[count:]
            avals = [each.aval for each in equation.outvars]
            values = self.graph.add(Op(name, None), args, list(map(type_of, avals)))
            note = Note(place, kept=list(map(to_numpy, reals, avals)), refusal=f"{refusal}, and cannot be lifted")
        arrays = (np.asarray(each) if jnp.issubdtype(each.dtype, jnp.inexact) else None for each in reals)
        samples = {value: sampled(each) for value, each in zip(values, arrays, strict=False) if each is not None}
        for node in self.graph.nodes[count:]:
            self.notes[node] = replace(note, samples=[samples.get(each) if each else None for each in node.outputs])
        return list(map(Both, values, reals))

    def _translated(self, equation: Any, args: list[Any]) -> list[Value]:
        return translated(self.graph, equation, args)

    def _unrolled(self, equation: Any, given: list[Both], place: Place) -> list[Both]:
        constants, carry, sequences = control.split(given, *hooks.scan_groups(equation.params))
        turns: dict[int, list[Both]] = {}
        for at in control.turns(equation.params):
            taken = [self._moved(at, [each], each.real[at], place) for each in sequences]
            self._scopes[equation] = f"{hooks.scope_of(equation) or 'scan'}.{at}"
            with self._within(equation):
                results = self.through(equation.params["jaxpr"], [*constants, *carry, *taken])
            carry, turns[at] = results[: len(carry)], results[len(carry) :]
        columns = zip(*(turns[at] for at in sorted(turns)), strict=True)
        return [
            *carry,
            *(self._moved(None, each, jnp.stack([e.real for e in each]), place) for each in columns),
        ]

    def _moved(self, at: int | None, sources: Sequence[Both], real: Any, place: Place) -> Both:
        """One item of a sequence, or else all of the sources in one."""
        function = (lambda *x: np.stack(x)) if at is None else (lambda x: x[at])
        [value] = self.graph.add(
            Op.of_family("copy", MOVED, function), [each.value for each in sources], [type_of(real)]
        )
        self.notes[self.graph.nodes[-1]] = Note(place, rearranges=True)
        return Both(value, real)


def _results(request: Request, inputs: Inputs, left_out: list[str]) -> dict[str, Any]:
    leaves = request.called(inputs)
    results = {name: each for name, each in leaves.items() if isinstance(each, jax.Array)}
    left_out[:] = [f"{name}, a {type(each).__name__}" for name, each in leaves.items() if name not in results]
    if not results and any(hasattr(each, "__dlpack__") for each in leaves.values()):
        raise OtherFrameworkError
    if not results:
        raise UsageError("it returns no array")
    return results


def _with_gradients(closed: Any, trained: Sequence[int], given: Sequence[Array | None]) -> Any:
    """A function of its constants and arguments. The weights that it closes over are among the former."""
    count = len(closed.consts)

    def differentiated(*every: Any) -> list[Any]:
        def of_some(*some: Any) -> list[Any]:
            own = [dict(zip(trained, some, strict=True)).get(at, each) for at, each in enumerate(every)]
            return list(jaxpr_as_fun(closed.replace(consts=own[:count]))(*own[count:]))

        results, pull = jax.vjp(of_some, *(every[at] for at in trained))
        above = [
            jnp.asarray(np.zeros(each.shape) if own is None else own, each.dtype)
            if jnp.issubdtype(each.dtype, jnp.inexact)
            else np.zeros(each.shape, jax.dtypes.float0)
            for each, own in zip(results, given, strict=True)
        ]
        return [*results, *pull(above)]

    return differentiated


@contextmanager
def _keeping_attributes(modules: Sequence[Any]) -> Iterator[None]:
    """NNX empties a module before it finds that it may not update it within a trace."""
    parts = [part for each in modules for _, part in sys.modules["flax.nnx"].iter_graph(each) if is_of_nnx(part)]
    before = [dict(vars(each)) for each in parts]
    try:
        yield
    finally:
        for part, attributes in zip(parts, before, strict=True):
            vars(part).update(attributes)


def is_of_nnx(value: object) -> bool:
    return "flax.nnx" in sys.modules and isinstance(value, sys.modules["flax.nnx"].Module)


def recorded(request: Request) -> Recording:
    """Each run gets copies, since a jitted function may donate its arguments."""
    arrays = {name: each for name, each in request.inputs.leaves if isinstance(each, jax.Array)}
    left_out, names = list[str](), list[str]()

    def flat(*own: Any) -> list[Any]:
        given = dict(zip(map(id, arrays.values()), own, strict=True))
        results = _results(request, request.inputs.copied(lambda each: given.get(id(each), each)), left_out)
        names[:] = results
        return list(results.values())

    with frontend().unwatched(), _keeping_attributes(request.modules):
        closed, run, args = jax.make_jaxpr(flat)(*arrays.values()), flat, list(arrays.values())
        known = {id(each): name for name, each in request.named_arrays}
        labels, trained = list(arrays), list[int]()
        if request.above is not None:
            labels = [*(known.get(id(each), f"constant {at}") for at, each in enumerate(closed.consts)), *labels]
            args = [*closed.consts, *args]
            trained = [
                at
                for at, each in enumerate(args)
                if not is_key(each) and is_float(np.asarray(each)) and (isinstance(each, jax.Array))
            ]
            closed = jax.make_jaxpr(run := _with_gradients(closed, trained, list(map(request.above.get, names))))(*args)
        walk = Walk()
        inputs = list(map(walk.given, closed.in_avals, args))
        outputs = walk.through(closed, inputs)
        copies = [jnp.copy(each) if isinstance(each, jax.Array) and request.above is None else each for each in args]
    with request.checking():
        reals = run(*copies)
    graph, values = walk.graph, [each.value for each in inputs]
    given = {each.buffer: label for each, label in zip(values, labels, strict=True) if isinstance(each, Value)}
    given |= {
        number: known[id(real)] for number, real in walk.sources.items() if id(real) in known and number not in given
    }
    of: list[Any] = [*[None] * len(names), *(values[at] for at in trained)]
    results = []
    for name, output, real, aval, own in zip(
        [*names, *(gradient_of(labels[at]) for at in trained)], outputs, reals, closed.out_avals, of, strict=True
    ):
        array = to_numpy(real, aval)
        value = output.value if isinstance(output.value, Value) else graph.new(array.shape, array.dtype, array)
        results.append(Result(name, value, array, own))
    given = dict.fromkeys(graph.constants, "") | given
    device = name_of(device_of(reals))
    return Recording(
        graph,
        lambda value: graph.constants[value.buffer],
        given,
        walk.notes,
        results,
        device,
        left_out=left_out,
        rounds_literals=True,
    )
