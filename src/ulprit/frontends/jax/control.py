"""Loops, branches, and reductions by a function of the user's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ulprit.containment import clock
from ulprit.errors import NoJudgement
from ulprit.frontends.jax import hooks
from ulprit.frontends.jax.equations import Entry, Equation, equations
from ulprit.frontends.jax.primitives import PRIMITIVES
from ulprit.frontends.jax.windows import pooled
from ulprit.judging.graph import Flow, Graph, Value
from ulprit.numerics.formats import Array
from ulprit.rules.maps import in_float64
from ulprit.verdicts import Kind

LONGEST_LOOP = 3.0  # chosen: seconds: a loop may never end in float64

Run: TypeAlias = Callable[[Graph, Sequence[Array]], list[Array]]


def _flow(
    drive: Callable[..., list[Array]], bodies: Callable[[dict[str, Any]], Sequence[Any]], has_a_condition: bool = False
) -> Entry:
    """`drive` takes the equation and its translated bodies, and then what a `Flow` is given. A condition is first."""

    def translated(e: Equation) -> list[Value]:
        own = list(map(e.body, bodies(e.params)))
        condition = own[0] if has_a_condition else None
        return e.add(Flow(e.source.primitive.name, partial(drive, e, own), condition), *e.args)

    return translated


def split(args: Sequence[Any], first: int, second: int) -> tuple[list[Any], list[Any], list[Any]]:
    """A loop's operands: two groups of these lengths, and the rest."""
    return list(args[:first]), list(args[first : first + second]), list(args[first + second :])


def turns(scan: dict[str, Any]) -> range:
    return range(scan["length"])[:: -1 if scan["reverse"] else 1]


def chosen(branches: Sequence[Any], index: Any) -> Any:
    return branches[int(np.clip(index, 0, len(branches) - 1))]


def _scan(e: Equation, bodies: list[Graph], run: Run, *args: Array) -> list[Array]:
    constants, carry, sequences = split(args, *hooks.scan_groups(e.params))
    count = len(carry)
    stacked = [in_float64(np.zeros(*each)) for each in e.types[count:]]
    for at in turns(e.params):
        results = run(bodies[0], [*constants, *carry, *(each[at] for each in sequences)])
        carry = results[:count]
        for stack, result in zip(stacked, results[count:], strict=True):
            stack[at] = result
    return [*carry, *stacked]


def _while(e: Equation, bodies: list[Graph], run: Run, *args: Array) -> list[Array]:
    """Under vmap each element stops by itself."""
    of_the_condition, of_the_body, carry = split(args, e.params["cond_nconsts"], e.params["body_nconsts"])
    deadline = clock.process_time() + LONGEST_LOOP
    while clock.process_time() < deadline:
        [goes_on] = run(bodies[0], [*of_the_condition, *carry])
        if not goes_on.any():
            return carry
        pairs = zip(run(bodies[1], [*of_the_body, *carry]), carry, strict=True)
        carry = [np.where(goes_on.T, new.T, old.T).T if goes_on.ndim else new for new, old in pairs]
    raise NoJudgement(f"its loop does not end within {LONGEST_LOOP:g} s of the reference", Kind.INCONCLUSIVE)


def _cond(e: Equation, bodies: list[Graph], run: Run, *args: Array) -> list[Array]:
    return run(chosen(bodies, args[0]), args[1:])


def can_fold(p: dict[str, Any]) -> bool:
    """Whether the function that a reduction is given can take whole arrays in place of its scalars."""
    shapes = (each.aval.shape for equation in equations(p["jaxpr"]) for each in equation.outvars)
    is_defined = all(each.primitive.name in PRIMITIVES for each in equations(p["jaxpr"]))
    return is_defined and not any(shapes) and not p.get("consts")


def _folded(body: Graph, starts: Sequence[Array], rows: Sequence[Array], run: Run) -> list[Array]:
    """Along the last axis, in pairs. XLA may take any order and repeat the start, so neither may matter."""

    def fold(rows: Sequence[Array], repeats: int) -> list[Array]:
        length = 2 ** (rows[0].shape[-1] + repeats - 1).bit_length() if repeats else rows[0].shape[-1]
        padding = [(0, 0)] * (rows[0].ndim - 1) + [(0, length - rows[0].shape[-1])]
        rows = [np.pad(each, padding, constant_values=start) for each, start in zip(rows, starts, strict=True)]
        while (half := rows[0].shape[-1] // 2) > 0:
            paired = run(body, [each[..., at : 2 * half : 2] for at in (0, 1) for each in rows])
            pairs = zip(paired, rows, strict=True)
            rows = [
                np.append(np.broadcast_to(new, old[..., :half].shape), old[..., 2 * half :], -1) for new, old in pairs
            ]
        return [each[..., 0] for each in rows]

    results, others = fold(rows, 1), fold([each[..., ::-1] for each in rows], 0 if rows[0].shape[-1] else 1)
    if not all(map(np.array_equal, results, others)):
        raise NoJudgement("its reduction depends on the order, which XLA leaves open", Kind.INCONCLUSIVE)
    return results


def _reduce(e: Equation, bodies: list[Graph], run: Run, *args: Array) -> list[Array]:
    operands, starts, axes = args[: len(args) // 2], args[len(args) // 2 :], e.params["dimensions"]
    moved = (np.moveaxis(each, axes, range(-len(axes), 0)) for each in operands)
    return _folded(bodies[0], starts, [_with_one_last_axis(each, len(axes)) for each in moved], run)


def _reduce_window(e: Equation, bodies: list[Graph], run: Run, *args: Array) -> list[Array]:
    operands, starts = args[: len(args) // 2], args[len(args) // 2 :]
    views = (pooled(e.params, each, start)[0] for each, start in zip(operands, starts, strict=True))
    return _folded(bodies[0], starts, [_with_one_last_axis(each, operands[0].ndim) for each in views], run)


def _with_one_last_axis(x: Array, count: int) -> Array:
    return x.reshape(*x.shape[: x.ndim - count], math.prod(x.shape[x.ndim - count :]))


FLOWS = {
    "scan": _flow(_scan, lambda p: [p["jaxpr"]]),
    "while": _flow(_while, lambda p: [p["cond_jaxpr"], p["body_jaxpr"]], has_a_condition=True),
    "cond": _flow(_cond, lambda p: p["branches"]),
}
FOLDS = {
    "reduce": _flow(_reduce, lambda p: [p["jaxpr"]]),
    "reduce_window": _flow(_reduce_window, lambda p: [p["jaxpr"]]),
}
