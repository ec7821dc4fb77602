"""A jaxpr as a Graph."""

from __future__ import annotations

from functools import partial
from typing import Any

from ulprit.errors import NoJudgement
from ulprit.frontends.jax import control, hooks, linalg
from ulprit.frontends.jax.equations import Equation, inlined
from ulprit.frontends.jax.primitives import PRIMITIVES
from ulprit.frontends.jax.values import is_opaque, to_jax, to_numpy, type_of
from ulprit.judging.graph import Graph, Op, Value
from ulprit.numerics.formats import format_of, is_float, widen


def judged_graph(closed: Any) -> Graph:
    return linalg.in_one_node(closed, graph_of(closed))


def graph_of(closed: Any, outer: Graph | None = None) -> Graph:
    """`outer` is the graph of whose loop or branch this is a body."""
    graph = Graph(on_trust=set() if outer is None else outer.on_trust)
    graph.inputs = [graph.new(*type_of(each.aval)) for each in getattr(closed, "jaxpr", closed).invars]
    try:
        graph.outputs = inlined(closed, graph.inputs, partial(_constant, graph), partial(translated, graph))
    except NoJudgement as refusal:
        if outer is None:
            raise
        graph.refusal = refusal
    if outer is not None:
        outer.may_pivot |= graph.may_pivot
        outer.has_indices |= graph.has_indices
    return graph


def _constant(graph: Graph, atom: Any, value: Any) -> Value | float:
    array = to_numpy(value, atom.aval)
    if hooks.is_literal(atom) and is_float(array) and array.dtype.kind != "c" and not array.ndim:
        return float(widen(array))
    return graph.new(array.shape, array.dtype, array)


def translated(graph: Graph, equation: Any, given: list[Any]) -> list[Value]:
    e = Equation(equation, graph, given, partial(graph_of, outer=graph))
    name, avals = e.source.primitive.name, [each.aval for each in (*e.source.invars, *e.source.outvars)]
    e.graph.may_pivot |= name == "lu"
    e.graph.has_indices |= name.startswith(("gather", "scatter", "dynamic_"))
    has_floats = any(format_of(type_of(each)[1]) for each in avals)
    if name in control.FLOWS or (name in control.FOLDS and not has_floats and control.can_fold(e.params)):
        return {**control.FLOWS, **control.FOLDS}[name](e)
    if name in PRIMITIVES and not any(map(is_opaque, avals)):
        return PRIMITIVES[name](e)
    if e.source.effects:
        raise NoJudgement(f"its primitive {name} has no reference")
    if has_floats:
        return e.add(Op(name, None), *e.args)

    def bound(*args: Any) -> list[Any]:
        results = e.source.primitive.bind(*map(to_jax, args, avals), **e.source.params)
        return list(map(to_numpy, results if e.source.primitive.multiple_results else [results], avals[len(args) :]))

    e.graph.on_trust.add(name)
    return e.add(Op(name, None, bound), *e.args)
