"""One equation of a jaxpr on its way into a Graph, and the kinds of entry in the table of primitives."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from ulprit.frontends.jax import hooks
from ulprit.frontends.jax.values import type_of
from ulprit.judging.graph import Flow, Graph, Op, Value
from ulprit.numerics.formats import DType, format_of
from ulprit.rules.maps import CHAINED, EXACT, MOVED, MULTIPLIED, SUMMED
from ulprit.rules.rule import Rule

CALLS = frozenset(
    ["jit", "pjit", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"]
)


def callee(equation: Any, args: list[Any]) -> tuple[Any, list[Any]] | None:
    """The jaxpr that it only calls, and which of its arguments that gets."""
    name, p = equation.primitive.name, equation.params
    if name == "custom_linear_solve":
        lengths = p["const_lengths"]
        return p["jaxprs"].solve, args[lengths.matvec + lengths.vecmat :][: lengths.solve] + args[sum(lengths) :]
    return (p.get("jaxpr") or p["call_jaxpr"], args) if name in CALLS else None


def equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        inner = callee(equation, [])
        yield from [equation] if inner is None else equations(inner[0])


def inlined(
    closed: Any,
    args: list[Any],
    constant: Callable[[Any, Any], Any],
    results: Callable[[Any, list[Any]], list[Any]],
    within: Callable[[Any], AbstractContextManager[Any]] = nullcontext,
) -> list[Any]:
    """A jaxpr's outputs, through its calls, each `within`. `constant` gets a literal or a variable, and its value."""
    jaxpr = getattr(closed, "jaxpr", closed)
    constants = map(constant, jaxpr.constvars, getattr(closed, "consts", ()))
    values = dict(zip([*jaxpr.invars, *jaxpr.constvars], [*args, *constants], strict=True))

    def read(atoms: list[Any]) -> list[Any]:
        return [constant(each, each.val) if hooks.is_literal(each) else values[each] for each in atoms]

    for equation in jaxpr.eqns:
        inner = callee(equation, given := read(equation.invars))
        if inner is None:
            found = results(equation, given)
        else:
            with within(equation):
                found = inlined(*inner, constant, results, within)
        values.update(zip(equation.outvars, found, strict=True))
    return read(jaxpr.outvars)


@dataclass(frozen=True)
class Equation:
    """`args` are the graph's values, and Python floats for literals. `body` translates a jaxpr of its parameters."""

    source: Any
    graph: Graph
    args: list[Any]
    body: Callable[[Any], Graph]

    @property
    def params(self) -> dict[str, Any]:
        return {**self.source.params, "result_shape": self.types[0][0] if self.types else ()}

    @property
    def types(self) -> list[tuple[tuple[int, ...], DType]]:
        return [type_of(each.aval) for each in self.source.outvars]

    @property
    def gives_floats(self) -> bool:
        return any(format_of(dtype) for _, dtype in self.types)

    def add(
        self, op: Op | Flow, *args: Any, types: Sequence[tuple[tuple[int, ...], DType]] | None = None
    ) -> list[Value]:
        """With the equation's own results, unless other `types` are given."""
        return self.graph.add(op, args, self.types if types is None else types)

    def as_xla_adds(self, op: Op) -> Op:
        return op.adding_in(self.types[0][1])

    def op(self, name: str, family: Rule, function: Callable[..., Any], **options: Any) -> Op:
        """`function` takes the parameters, and then arrays. On integers every op is exact."""
        params, family = self.params, family if self.gives_floats or family is MOVED else EXACT
        options = {} if family is EXACT else options
        return Op.of_family(
            name, family, lambda *args, **way: function(params, *map(np.asarray, args), **way), **options
        )


Entry: TypeAlias = Callable[[Equation], list[Value]]


def routine(name: str, kernel: Callable[..., Any] | None = None, is_approximation: bool = False) -> Entry:
    """An op of the vocabulary that takes the same arguments. A kernel makes it quicker, and defines it on integers."""

    def translated(e: Equation) -> list[Value]:
        if kernel is not None and not e.gives_floats:
            return exact(name, lambda p, *args: kernel(*args))(e)
        is_real = isinstance(kernel, np.ufunc) and not any("D" in each for each in kernel.types)
        own = None if is_real and e.types[0][1].kind == "c" else kernel
        op = Op.named(name, own and (lambda *args: own(*map(np.asarray, args))))
        return e.add(replace(op, is_approximation=is_approximation), *e.args)

    return translated


def expanded(name: str, kernel: Callable[..., Any]) -> Entry:
    """A routine op that XLA expands into a formula of simpler ones, where other libraries have a kernel."""
    return routine(name, kernel, is_approximation=True)


def exact(name: str, function: Callable[..., Any], family: Rule = EXACT, has_two_ways: bool = False) -> Entry:
    return lambda e: e.add(replace(e.op(name, family, function), has_two_ways=has_two_ways), *e.args)


def moving(function: Callable[..., Any]) -> Entry:
    return exact("copy", function, MOVED)


def summing(function: Callable[..., Any]) -> Entry:
    return lambda e: e.add(e.as_xla_adds(e.op("sum", SUMMED, function)), *e.args)


def multiplying(name: str, function: Callable[..., Any], terms: int | None = None) -> Entry:
    return lambda e: e.add(e.op(name, MULTIPLIED, function, terms=terms), *e.args)


def chaining(name: str, function: Callable[..., Any], terms: Callable[[Equation], int]) -> Entry:
    return lambda e: e.add(e.op(name, CHAINED, function, terms=terms(e)), *e.args)


def hidden(
    name: str, function: Callable[..., Any], has_two_ways: bool = False, is_approximation: bool = False
) -> Entry:
    """An op without a rule."""
    return lambda e: e.add(
        replace(e.op(name, MOVED, function), rule=None, has_two_ways=has_two_ways, is_approximation=is_approximation),
        *e.args,
    )
