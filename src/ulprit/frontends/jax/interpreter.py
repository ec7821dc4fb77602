"""A jaxpr in float64 NumPy, with every step jittered."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np

from ulprit.containment import clock
from ulprit.errors import NoJudgement
from ulprit.frontends.jax import hooks, threefry
from ulprit.frontends.jax.primitives import DEFINITIONS, MOVES, pooled
from ulprit.judging.jitter.noise import Noise
from ulprit.judging.jitter.runs import finite
from ulprit.numerics.formats import FLOAT32, Array, Format, format_of, is_float, widen
from ulprit.verdicts import Kind

CALLS = frozenset(
    ["jit", "pjit", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"]
)
LOOP_SECONDS = 3.0
SCAN_SECONDS, FREE_TURNS = 20.0, 128  # a scan over a model's layers is never cut short


@dataclass
class Notes:
    """What evaluations learn about a jaxpr."""

    on_trust: set[str] = field(default_factory=set)  # primitives without a definition, which JAX itself evaluated
    bits: dict[Hashable, Array] = field(default_factory=dict)  # random ones, which every run would draw alike
    scan_seconds: float = 0.0  # of all runs together, in the turns after the first few

    def require_time(self) -> None:
        if self.scan_seconds > SCAN_SECONDS:
            raise NoJudgement(f"its scans take the reference over {SCAN_SECONDS:g} s", Kind.INCONCLUSIVE)


@dataclass(frozen=True)
class _Run:
    noise: Noise
    notes: Notes
    flush: float | None  # the zero by which subnormal numbers are multiplied
    selects: bool  # a product with a mask is 0 where the mask is, whatever the other factor


def is_key(value: Any) -> bool:
    return bool(jax.numpy.issubdtype(getattr(value, "dtype", np.float32), jax.dtypes.extended))


def to_host(value: Any) -> Any:
    """Random keys stay JAX's."""
    return value if is_key(value) else np.array(value)


def is_opaque(value: Any) -> bool:
    """A key of another generator than the default one."""
    return is_key(value) and not threefry.is_threefry(value)


def to_numbers(value: Any) -> Array:
    if not threefry.is_threefry(value):
        return np.array(value)
    words = np.array(jax.random.key_data(value))
    return threefry.joined(words[..., 0], words[..., 1])


def inner_jaxpr(equation: Any) -> Any:
    params = equation.params
    return params.get("jaxpr") or params.get("call_jaxpr") if equation.primitive.name in CALLS else None


def equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        inner = inner_jaxpr(equation)
        yield from [equation] if inner is None else equations(inner)


def evaluate(
    closed: Any,
    args: Sequence[Any],
    noise: Noise,
    notes: Notes | None = None,
    flush: float | None = None,
    selects: bool = False,
) -> list[Array | None]:
    """An `Evaluation`, once it is given its jaxpr and arguments."""
    run = _Run(noise, notes or Notes(), 0.0 if flush is None and noise.model.flushes else flush, selects)
    args = [noise.given(widen(each)) if noise.changes_inputs and is_float(each) else each for each in args]
    try:
        return [None if is_key(each) else np.asarray(each) for each in _run(closed, args, run)]
    except np.linalg.LinAlgError as error:
        raise NoJudgement(f"its reference fails on these inputs: {error}", Kind.INCONCLUSIVE) from error


def _typed(value: Any, aval: Any) -> Any:
    if is_key(aval):
        return to_numbers(value).astype(np.uint64) if threefry.is_threefry(aval) else value
    value = np.asarray(value)
    if aval.dtype == jax.dtypes.float0:
        return np.zeros(aval.shape, bool)
    own = format_of(aval.dtype)
    return value.astype(
        aval.dtype if own is None else np.complex128 if aval.dtype.kind == "c" else np.float64, copy=False
    )


def _run(closed: Any, args: Sequence[Any], run: _Run) -> list[Any]:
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
        if not hooks.is_literal(atom):
            return values[atom]
        value = _typed(atom.val if is_key(atom.aval) else np.asarray(atom.val, atom.aval.dtype), atom.aval)
        if run.noise.changes_inputs and value.dtype == np.float64 and not value.ndim:
            return np.asarray(run.noise.scalar(float(value)))
        return value

    for at, equation in enumerate(jaxpr.eqns):
        results = _step(equation, [read(each) for each in equation.invars], run)
        results = results if equation.primitive.multiple_results else [results]
        values.update({to: _typed(each, to.aval) for to, each in zip(equation.outvars, results, strict=True)})
        for atom in equation.invars:
            if not hooks.is_literal(atom) and last_use[atom] == at:
                values.pop(atom, None)
    return [read(each) for each in jaxpr.outvars]


def _step(equation: Any, args: list[Any], run: _Run) -> Any:
    name, p = equation.primitive.name, equation.params
    if (inner := inner_jaxpr(equation)) is not None:
        return _run(inner, args, run)
    if name in _CONTROL:
        return _CONTROL[name](p, args, run, equation)
    avals = [each.aval for each in (*equation.outvars, *equation.invars)]
    formats = [own for each in avals if not is_key(each) and (own := _format_of(each))]
    is_defined = name in DEFINITIONS or (name in _FOLDS and not formats and _is_elementwise(p))
    if not is_defined or any(map(is_opaque, avals)):
        if formats or equation.effects:
            raise NoJudgement(f"its primitive {name} has no reference")
        run.notes.on_trust.add(name)
        return equation.primitive.bind(*map(_for_jax, args, avals[len(equation.outvars) :]), **p)
    if name in _FOLDS:
        return _FOLDS[name](p, args, run)
    run.noise.nominal = formats[0] if formats else None
    if name in ("lt", "le", "gt", "ge", "round") or (name == "convert_element_type" and not _format_of(avals[0])):
        args = list(map(run.noise.at_an_edge, args))
    elif name in ("eq", "ne") and formats:
        args = list(run.noise.equated(*args))
    elif name == "mul" and formats and run.selects:
        args = [_masked(*args), _masked(*args[::-1])]
    elif name == "dot_general" and formats and run.selects:  # a small one becomes such products
        args = [finite(own) if np.isin(other, (0, 1)).all() else own for own, other in (args, args[::-1])]
    source = np.dtype(bool) if not avals else np.dtype(np.uint64) if is_key(avals[-1]) else avals[-1].dtype
    own = format_of(source)
    facts = {"source_dtype": source, "source_bits": own.bits if own else 8 * source.itemsize}
    p = {**p, **facts, "primitive": name, "result_shape": avals and avals[0].shape}
    if name == "random_bits":
        key = args[0].tobytes(), p["bit_width"], p["result_shape"], args[0].shape
        if key not in run.notes.bits:
            run.notes.bits[key] = DEFINITIONS[name](run.noise, p, *args)
        return run.notes.bits[key]
    if run.flush is None or name in MOVES:
        return DEFINITIONS[name](run.noise, p, *args)
    flushed = partial(_flushed, run.flush)
    results = DEFINITIONS[name](run.noise, p, *map(flushed, args, avals[len(equation.outvars) :]))
    return list(map(flushed, results, avals)) if equation.primitive.multiple_results else flushed(results, avals[0])


def _masked(factor: Array, mask: Array) -> Array:
    return np.where(mask == 0, 0, factor) if np.isin(mask, (0, 1)).all() else factor


def _format_of(aval: Any) -> Format | None:
    return None if is_key(aval) or aval.dtype == jax.dtypes.float0 else format_of(aval.dtype)


def _for_jax(value: Any, aval: Any) -> Any:
    if not threefry.is_threefry(aval):
        return value
    return jax.random.wrap_key_data(threefry.DEFINITIONS["random_unwrap"]({}, value), impl="threefry2x32")


def _flushed(zero: float, value: Any, aval: Any) -> Any:
    """Narrower types are computed in float32, so only what is subnormal there is flushed."""
    if (own := _format_of(aval)) is None:
        return value
    value, least = np.array(value), min(own.smallest_normal, FLOAT32.smallest_normal)
    for part in (value.real, value.imag) if np.iscomplexobj(value) else (value,):
        part[np.abs(part) < least] *= zero
    return value


def _is_elementwise(p: dict[str, Any]) -> bool:
    """Whether the function that a reduction is given can take whole arrays in place of its scalars."""
    shapes = (each.aval.shape for equation in equations(p["jaxpr"]) for each in equation.outvars)
    is_defined = all(each.primitive.name in DEFINITIONS for each in equations(p["jaxpr"]))
    return is_defined and not any(shapes) and not p.get("consts")


def _folded(jaxpr: Any, starts: Sequence[Array], rows: Sequence[Array], run: _Run) -> list[Array]:
    """Along the last axis, in pairs. XLA may take any order and repeat the start, so neither may matter."""

    def fold(rows: Sequence[Array], repeats: int) -> list[Array]:
        length = 2 ** (rows[0].shape[-1] + repeats - 1).bit_length() if repeats else rows[0].shape[-1]
        padding = [(0, 0)] * (rows[0].ndim - 1) + [(0, length - rows[0].shape[-1])]
        rows = [np.pad(each, padding, constant_values=start) for each, start in zip(rows, starts, strict=True)]
        while (half := rows[0].shape[-1] // 2) > 0:
            paired = _run(jaxpr, [each[..., at : 2 * half : 2] for at in (0, 1) for each in rows], run)
            pairs = zip(paired, rows, strict=True)
            rows = [
                np.append(np.broadcast_to(new, old[..., :half].shape), old[..., 2 * half :], -1) for new, old in pairs
            ]
        return [each[..., 0] for each in rows]

    results, others = fold(rows, 1), fold([each[..., ::-1] for each in rows], 0 if rows[0].shape[-1] else 1)
    if not all(map(np.array_equal, results, others)):
        raise NoJudgement("its reduction depends on the order, which XLA leaves open", Kind.INCONCLUSIVE)
    return results


def _reduce(p: dict[str, Any], args: list[Any], run: _Run) -> list[Array]:
    operands, starts, axes = args[: len(args) // 2], args[len(args) // 2 :], p["dimensions"]
    moved = (np.moveaxis(each, axes, range(-len(axes), 0)) for each in operands)
    return _folded(p["jaxpr"], starts, [_with_one_last_axis(each, len(axes)) for each in moved], run)


def _reduce_window(p: dict[str, Any], args: list[Any], run: _Run) -> list[Array]:
    operands, starts = args[: len(args) // 2], args[len(args) // 2 :]
    views = (pooled(p, each, start)[0] for each, start in zip(operands, starts, strict=True))
    return _folded(p["jaxpr"], starts, [_with_one_last_axis(each, operands[0].ndim) for each in views], run)


def _with_one_last_axis(x: Array, count: int) -> Array:
    return x.reshape(*x.shape[: x.ndim - count], math.prod(x.shape[x.ndim - count :]))


def _scan(p: dict[str, Any], args: list[Any], run: _Run, equation: Any) -> list[Any]:
    first, count = p["num_consts"], p["num_carry"]
    constants, carry, sequences = args[:first], args[first : first + count], args[first + count :]
    if any(is_opaque(each.aval) for each in equation.outvars[count:]):
        raise NoJudgement("it stacks random keys in a scan")
    stacked = [_typed(np.zeros(each.aval.shape), each.aval) for each in equation.outvars[count:]]
    for turn, at in enumerate(range(p["length"])[:: -1 if p["reverse"] else 1]):
        run.notes.require_time()
        start = clock.process_time()
        results = _run(p["jaxpr"], [*constants, *carry, *(each[at] for each in sequences)], run)
        run.notes.scan_seconds += (clock.process_time() - start) * (turn >= FREE_TURNS)
        carry = results[:count]
        for stack, result in zip(stacked, results[count:], strict=True):
            stack[at] = result
    return [*carry, *stacked]


def _while(p: dict[str, Any], args: list[Any], run: _Run, equation: Any) -> list[Any]:
    """Under vmap each element stops by itself."""
    first, second = p["cond_nconsts"], p["cond_nconsts"] + p["body_nconsts"]
    carry, deadline = args[second:], clock.process_time() + LOOP_SECONDS
    while clock.process_time() < deadline:
        [goes_on] = _run(p["cond_jaxpr"], [*args[:first], *carry], run)
        if not goes_on.any():
            return carry
        pairs = zip(_run(p["body_jaxpr"], [*args[first:second], *carry], run), carry, strict=True)
        carry = [np.where(goes_on.T, new.T, old.T).T if goes_on.ndim else new for new, old in pairs]
    raise NoJudgement(f"its loop does not end within {LOOP_SECONDS:g} s of the reference", Kind.INCONCLUSIVE)


def _cond(p: dict[str, Any], args: list[Any], run: _Run, equation: Any) -> list[Any]:
    return _run(p["branches"][int(np.clip(args[0], 0, len(p["branches"]) - 1))], args[1:], run)


def _linear_solve(p: dict[str, Any], args: list[Any], run: _Run, equation: Any) -> list[Any]:
    lengths = p["const_lengths"]
    first = lengths.matvec + lengths.vecmat
    return _run(p["jaxprs"].solve, [*args[first : first + lengths.solve], *args[sum(lengths) :]], run)


_CONTROL = {"scan": _scan, "while": _while, "cond": _cond, "custom_linear_solve": _linear_solve}
_FOLDS = {"reduce": _reduce, "reduce_window": _reduce_window}
