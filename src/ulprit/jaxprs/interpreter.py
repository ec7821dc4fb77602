"""A jaxpr in float64 NumPy, with every step jittered."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ulprit.core.formats import Array, format_of
from ulprit.core.rule import NoJudgement
from ulprit.fused.noise import Noise
from ulprit.jaxprs import hooks
from ulprit.jaxprs.primitives import DEFINITIONS
from ulprit.verdicts import Kind

CALLS = frozenset(
    ["jit", "pjit", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"]
)
LOOP_SECONDS = 3.0


def is_key(value: Any) -> bool:
    return bool(jax.numpy.issubdtype(getattr(value, "dtype", np.float32), jax.dtypes.extended))


def to_host(value: Any) -> Any:
    """Random keys stay JAX's."""
    return value if is_key(value) else np.array(value)


def inner_jaxpr(equation: Any) -> Any:
    params = equation.params
    return params.get("jaxpr") or params.get("call_jaxpr") if equation.primitive.name in CALLS else None


def equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        inner = inner_jaxpr(equation)
        yield from [equation] if inner is None else equations(inner)


def evaluate(closed: Any, args: Sequence[Any], noise: Noise) -> list[Array | None]:
    """An `Evaluation`, once it is given its jaxpr and arguments."""
    try:
        return [None if is_key(each) else np.asarray(each) for each in _run(closed, args, noise)]
    except np.linalg.LinAlgError as error:
        raise NoJudgement(f"its reference fails on these inputs: {error}", Kind.INCONCLUSIVE) from error


def _typed(value: Any, aval: Any) -> Any:
    if is_key(aval):
        return value
    value = np.asarray(value)
    if aval.dtype == jax.dtypes.float0:
        return np.zeros(aval.shape, bool)
    own = format_of(aval.dtype)
    return value.astype(
        aval.dtype if own is None else np.complex128 if aval.dtype.kind == "c" else np.float64, copy=False
    )


def _run(closed: Any, args: Sequence[Any], noise: Noise) -> list[Any]:
    jaxpr, constants = getattr(closed, "jaxpr", closed), [to_host(each) for each in getattr(closed, "consts", ())]
    given = zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True)
    values = {variable: _typed(each, variable.aval) for variable, each in given}
    last_use = {
        atom: at
        for at, each in enumerate([*jaxpr.eqns, None])
        for atom in (each.invars if each else jaxpr.outvars)
        if not hooks.is_literal(atom)
    }

    def read(atom: Any) -> Any:
        return _typed(np.asarray(atom.val, atom.aval.dtype), atom.aval) if hooks.is_literal(atom) else values[atom]

    for at, equation in enumerate(jaxpr.eqns):
        results = _step(equation, [read(each) for each in equation.invars], noise)
        results = results if equation.primitive.multiple_results else [results]
        values.update({to: _typed(each, to.aval) for to, each in zip(equation.outvars, results, strict=True)})
        for atom in equation.invars:
            if not hooks.is_literal(atom) and last_use[atom] == at:
                values.pop(atom, None)
    return [read(each) for each in jaxpr.outvars]


def _step(equation: Any, args: list[Any], noise: Noise) -> Any:
    name, p = equation.primitive.name, equation.params
    if (inner := inner_jaxpr(equation)) is not None:
        return _run(inner, args, noise)
    if name in _CONTROL:
        return _CONTROL[name](p, args, noise, equation)
    avals = [each.aval for each in (*equation.outvars, *equation.invars)]
    if name not in DEFINITIONS or any(map(is_key, avals)):
        if any(not is_key(each) and format_of(each.dtype) for each in avals) or equation.effects:
            raise NoJudgement(f"its primitive {name} has no reference")
        return equation.primitive.bind(*args, **p)  # random bits and the like, which are taken on trust
    formats = [own for each in avals if each.dtype != jax.dtypes.float0 and (own := format_of(each.dtype))]
    noise.nominal = formats[0] if formats else None
    source = avals[-1].dtype if avals else np.dtype(bool)
    own = format_of(source)
    facts = {"source_dtype": source, "source_bits": own.bits if own else 8 * source.itemsize}
    return DEFINITIONS[name](noise, {**p, **facts, "primitive": name, "result_shape": avals and avals[0].shape}, *args)


def _scan(p: dict[str, Any], args: list[Any], noise: Noise, equation: Any) -> list[Any]:
    first, count = p["num_consts"], p["num_carry"]
    constants, carry, sequences = args[:first], args[first : first + count], args[first + count :]
    stacked = [_typed(np.zeros(each.aval.shape), each.aval) for each in equation.outvars[count:]]
    for at in range(p["length"])[:: -1 if p["reverse"] else 1]:
        results = _run(p["jaxpr"], [*constants, *carry, *(each[at] for each in sequences)], noise)
        carry = results[:count]
        for stack, result in zip(stacked, results[count:], strict=True):
            if is_key(result):
                raise NoJudgement("it stacks random keys in a scan")
            stack[at] = result
    return [*carry, *stacked]


def _while(p: dict[str, Any], args: list[Any], noise: Noise, equation: Any) -> list[Any]:
    """Under vmap each element stops by itself."""
    first, second = p["cond_nconsts"], p["cond_nconsts"] + p["body_nconsts"]
    carry, deadline = args[second:], time.process_time() + LOOP_SECONDS
    while time.process_time() < deadline:
        [goes_on] = _run(p["cond_jaxpr"], [*args[:first], *carry], noise)
        if not goes_on.any():
            return carry
        pairs = zip(_run(p["body_jaxpr"], [*args[first:second], *carry], noise), carry, strict=True)
        carry = [np.where(goes_on.T, new.T, old.T).T if goes_on.ndim else new for new, old in pairs]
    raise NoJudgement(f"its loop does not end within {LOOP_SECONDS:g} s of the reference", Kind.INCONCLUSIVE)


def _cond(p: dict[str, Any], args: list[Any], noise: Noise, equation: Any) -> list[Any]:
    return _run(p["branches"][int(np.clip(args[0], 0, len(p["branches"]) - 1))], args[1:], noise)


def _linear_solve(p: dict[str, Any], args: list[Any], noise: Noise, equation: Any) -> list[Any]:
    lengths = p["const_lengths"]
    first = lengths.matvec + lengths.vecmat
    return _run(p["jaxprs"].solve, [*args[first : first + lengths.solve], *args[sum(lengths) :]], noise)


_CONTROL = {"scan": _scan, "while": _while, "cond": _cond, "custom_linear_solve": _linear_solve}
