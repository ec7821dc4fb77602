"""A factorisation or a solve that is called by itself, held to the residuals of its rule.

Residuals need the op's own operands and results. JAX wraps the primitive in a few steps that symmetrise, transpose and
mask, so those before it are repeated and those after it are undone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.linalg

from ulprit.errors import NoJudgement
from ulprit.frontends.jax.definitions import Parameters
from ulprit.frontends.jax.equations import equations
from ulprit.judging.graph import Graph, Node, Op, Value, map_values, values_in
from ulprit.numerics.formats import Array, widen
from ulprit.rules.linalg import lu, qr, spectra, substitution, symmetric
from ulprit.rules.linalg.matrices import MATRIX, is_finite, mirrored, row_order, transposed
from ulprit.rules.maps import EXACT, MOVED
from ulprit.rules.rule import Property, Rule
from ulprit.verdicts import Kind

WRAPPING = frozenset(
    {"transpose", "conj", "squeeze", "reshape", "broadcast_in_dim", "select_n", "iota", "ge"}
    | {"add", "div", "convert_element_type"}
)


def _qr(p: Parameters, a: Array, got: list[Any]) -> list[Property]:
    if got[0] is None:  # that mode has no rows of zeros
        rank = min(a.shape[-2:])
        zeros = Property("zeros below R", got[1][..., rank:, :], np.zeros_like(got[1][..., rank:, :]))
        return [*qr.qr(a, "r", got=[a, got[1][..., :rank, :]]), zeros]
    return qr.qr(a, "complete" if p["full_matrices"] else "reduced", got=got)


def _converged(a: Array, values: Array) -> Array:
    if values.size and np.any(np.isnan(values).all(-1) & is_finite(a)):
        raise NoJudgement("it gives NaN, which is how JAX says that an iteration has not converged", Kind.INCONCLUSIVE)
    return values


def _svd(p: Parameters, a: Array, got: list[Any]) -> list[Property]:
    values, u, vh = got if p["compute_uv"] else got * 3
    return spectra.svd(a, p["full_matrices"], p["compute_uv"], driver=None, got=[u, _converged(a, values), vh])


def _eigh(p: Parameters, a: Array, got: list[Any]) -> list[Property]:
    return spectra.eigh(a, "L" if p["lower"] else "U", got[0] is not None, got=[_converged(a, got[1]), got[0]])


def _cholesky(p: Parameters, a: Array, got: list[Any]) -> list[Property]:
    """JAX says with NaN that a matrix is not positive definite. The rule wants the minor at fault, or else the last."""
    a, factor, info = mirrored(a), np.tril(got[0]), np.zeros(a.shape[:-2], np.int64)  # the rest is scratch
    failed = (np.isnan(factor) == np.tri(a.shape[-1])).all(MATRIX) & (a.size > 0)
    for index in map(tuple, np.argwhere(failed)):
        [factorise] = scipy.linalg.get_lapack_funcs(["potrf"], [wide := widen(a[index])])
        info[index] = factorise(wide, lower=True)[1] or len(wide)
    return symmetric.cholesky(a, False, got=[factor, info])


def _lu(p: Parameters, a: Array, got: list[Any]) -> list[Property]:
    packed, pivots, order = got
    found = lu.lu_factor(a, pivot=True, check_errors=False, got=[packed, pivots + 1])
    return found if order is None else [*found, Property("the permutation", order, row_order(pivots + 1, a.shape[-2]))]


def _solve(p: Parameters, a: Array, b: Array, got: list[Any]) -> list[Property]:
    a = a.conj() if p["conjugate_a"] else a
    a, upper = transposed(a) if p["transpose_a"] else a, p["lower"] == p["transpose_a"]
    return substitution.solve_triangular(
        a, b, upper=upper, left=p["left_side"], unitriangular=p["unit_diagonal"], got=got
    )


# Each with its rule's name, and the position of a result that the rule can do without.
AUDITS: dict[str, tuple[str, Callable[..., list[Property]], int | None]] = {
    "qr": ("linalg_qr", _qr, 0),
    "svd": ("_linalg_svd", _svd, None),
    "eigh": ("_linalg_eigh", _eigh, 0),
    "cholesky": ("linalg_cholesky_ex", _cholesky, None),
    "lu": ("linalg_lu_factor_ex", _lu, 2),
    "triangular_solve": ("linalg_solve_triangular", _solve, None),
}


def _is_usual(p: Parameters) -> bool:
    is_stable = getattr(p.get("algorithm"), "name", "DEFAULT") in ("DEFAULT", "QR", "JACOBI")
    return is_stable and p.get("sort_eigenvalues", True) and not (p.get("pivoting") or p.get("subset_by_index"))


def _rounds(node: Node) -> bool:
    assert isinstance(node.op, Op)
    return node.op.rule is not MOVED and (node.op.rule is not EXACT or any(each.format for each in node.inputs))


def _is_repeatable(before: Graph) -> bool:
    """Casts, halving and one sum, all to the operand's dtype, leave a compiler no choice."""
    nodes = list(filter(_rounds, before.needed()))
    divisors = [each.args[1] for each in nodes if each.op.name == "div"]
    return (
        all(value.dtype == before.outputs[0].dtype for each in nodes for value in values_in(each.outputs))
        and all(np.all(map_values(lambda own: before.constants.get(own.buffer), each) == 2) for each in divisors)
        and max(len(divisors), sum(each.op.name == "add" for each in nodes)) <= 1
    )


def _run(graph: Graph, inputs: Sequence[Any]) -> list[Array]:
    """Whatever rounds does so to its own dtype."""
    arrays = graph.constants | {own.buffer: each for own, each in zip(graph.inputs, inputs, strict=True)}
    for node in graph.needed():
        assert isinstance(node.op, Op) and node.op.kernel is not None
        [output] = values_in(node.outputs)
        result = node.op.kernel(*map_values(lambda each: arrays[each.buffer], list(node.args)), **node.op.options)
        arrays[output.buffer] = np.asarray(result, output.dtype if _rounds(node) else None)
    return [np.asarray(arrays[each.buffer]) for each in graph.outputs]


def _undone(after: Graph, position: int, got: Sequence[Array]) -> tuple[Array, Array]:
    """One of the op's own results, and which of its elements have come out. Numbers show where each one goes."""
    own, zeros = after.inputs[position], [np.zeros(each.shape) for each in after.inputs]
    result, is_seen = np.zeros(zeros[position].size, own.dtype), np.zeros(zeros[position].size, bool)
    numbers = np.arange(result.size).reshape(own.shape) + 1 + 1j
    marked = _run(after, [*zeros[:position], numbers, *zeros[position + 1 :]])
    for marks, blank, values in zip(marked, _run(after, zeros), got, strict=True):
        if (kept := (widen(marks) - blank).real > 0).any():
            places = marks[kept].real.astype(np.int64) - 1
            result[places], is_seen[places] = np.where(marks.imag < 0, values.conj(), values)[kept], True
    return result.reshape(own.shape), is_seen.reshape(own.shape)


def in_one_node(closed: Any, graph: Graph) -> Graph:
    """If the jaxpr is one of `AUDITS` in its wrapping. Otherwise its graph stays as it is."""
    others = [each for each in equations(closed) if each.primitive.name not in WRAPPING]
    if len(others) != 1 or (primitive := others[0].primitive.name) not in AUDITS or not _is_usual(others[0].params):
        return graph
    (name, audit, spare), [core] = AUDITS[primitive], [each for each in graph.nodes if each.op.name == primitive]
    rest = [each for each in graph.nodes if each is not core]
    before = replace(graph, nodes=rest, outputs=list(core.args))
    after = replace(graph, nodes=rest, inputs=list(values_in(core.outputs)))
    read = {value for each in after.needed() for value in each.inputs}
    if (
        not all(isinstance(each, Value) for each in graph.outputs)
        or not _is_repeatable(before)
        or any(map(_rounds, after.needed()))
        or not {*read, *graph.outputs}.isdisjoint(graph.inputs)
        or any(each in read and not each.format for each in after.inputs)
    ):
        return graph
    blanks = [np.zeros(each.shape, each.dtype) for each in graph.outputs]
    seen = [_undone(after, at, blanks)[1] for at in range(len(after.inputs))]
    is_whole = [not (np.tril(~each) if audit is _cholesky else ~each).any() for each in seen]
    if not all(is_whole[at] or (at == spare and not each.any()) for at, each in enumerate(seen)):
        return graph

    def define(*inputs: Array, got: Sequence[Array]) -> list[Property]:
        operands = [each.astype(own.dtype) for each, own in zip(_run(before, inputs), core.args, strict=True)]
        results = [_undone(after, at, got)[0] for at in range(len(seen))]
        found = audit(others[0].params, *operands, [each if is_whole[at] else None for at, each in enumerate(results)])
        pairs = zip(got, _run(after, results), strict=True)
        return found + [Property("its masked and repeated elements", *pair) for pair in pairs]

    return replace(graph, nodes=[Node(Op(name, Rule(define)), graph.inputs, graph.outputs)], stepwise=graph)
