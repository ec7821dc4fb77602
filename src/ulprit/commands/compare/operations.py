"""What `--op` can be. A file does not say which convention its program followed, so an op may have several readings."""

from __future__ import annotations

import difflib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import scipy.linalg

from ulprit.commands.compare import matlab_integers, matlab_numbers, plain_dft
from ulprit.commands.compare.plain_dft import Transform
from ulprit.commands.compare.summands import SUMMANDS
from ulprit.errors import UsageError
from ulprit.numerics.arithmetic import arithmetic, shortcut
from ulprit.numerics.ball import Ball, distance
from ulprit.numerics.error_shape import EVEN_SPREAD
from ulprit.numerics.formats import Array, is_float, widen
from ulprit.numerics.sums import BAND_WIDTH, contract
from ulprit.rules import RULES
from ulprit.rules.call import Call, Output
from ulprit.rules.rule import Outputs, Rule, Witness


@dataclass(frozen=True)
class Reading:
    call: Call
    rule: Rule
    convention: str = ""
    doubt: Callable[[], str | None] = lambda: None  # why a result that the rule rejects may still be right


@dataclass(frozen=True)
class Given:
    inputs: Sequence[Array]
    results: Sequence[Array]
    axis: int | None
    is_from_matlab: bool

    def axes(self) -> list[int]:
        """The usual one first."""
        x = self.inputs[0]
        if self.axis is not None and not -x.ndim <= self.axis < x.ndim:
            raise UsageError(f"--axis {self.axis} is beyond the input's {x.ndim} axes, which count from 0.")
        long = [axis for axis, size in enumerate(x.shape) if size != 1] or [0]
        return [self.axis % x.ndim] if self.axis is not None else long if self.is_from_matlab else long[::-1]

    def rule(self, name: str) -> Rule:
        """As the language of the result's file defines it."""
        kind = self.results[0].dtype.kind
        own = {} if kind == "b" else (matlab_integers if kind in "iu" else matlab_numbers).DEFINITIONS
        return own[name] if self.is_from_matlab and name in own else RULES[name]


Reader: TypeAlias = Callable[[Given], Iterator[Reading]]


def fitted(result: Array, shape: Sequence[int]) -> Array | None:
    """A row, a column and a plain vector are all the same."""
    is_alike = [size for size in result.shape if size != 1] == [size for size in shape if size != 1]
    return result.reshape(shape) if is_alike else None


def _reading(
    rule: str | Rule, args: Sequence[Any], results: Sequence[Array | None], convention: str = "", **options: Any
) -> Iterator[Reading]:
    """None if a result does not have the shape for it."""
    if all(each is not None for each in results):
        outputs = tuple(Output("the result" if not at else f"result {at}", each) for at, each in enumerate(results))
        rule = RULES[rule] if isinstance(rule, str) else rule
        summands = next((each for name, each in SUMMANDS.items() if RULES[name] is rule), None)
        yield Reading(
            Call("compare", tuple(args), outputs, options, is_saved=True, summands=summands), rule, convention
        )


def _product(given: Given) -> Iterator[Reading]:
    a, b = given.inputs
    if given.is_from_matlab and 1 in (a.size, b.size):
        yield from _elementwise("mul", given)
        return
    a, b = a.reshape(1, -1) if a.ndim < 2 else a, b.reshape(-1, 1) if b.ndim < 2 else b
    if b.shape[:-1] == (1,) != a.shape[-1:]:
        b = b.T
    if a.shape[-1] == b.shape[-2]:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        result = fitted(given.results[0], (*batch, a.shape[-2], b.shape[-1]))
        yield from _reading("matmul" if batch else "mm", (a, b), [result])


def _dot(given: Given) -> Iterator[Reading]:
    a, b = (each.ravel() for each in given.inputs)
    if a.size == b.size:
        yield from _reading("vdot" if given.is_from_matlab else "dot", (a, b), [fitted(given.results[0], ())])


def _elementwise(rule: str, given: Given) -> Iterator[Reading]:
    """MATLAB lines up the first axes, and NumPy the last. A result that is complex has left the real domain."""
    inputs, result = list(given.inputs), given.results[0]
    if given.is_from_matlab:
        ndim = max(each.ndim for each in inputs)
        inputs = [each.reshape(each.shape + (1,) * (ndim - each.ndim)) if each.ndim > 1 else each for each in inputs]
    if is_float(result) and not any(map(np.iscomplexobj, inputs)) and rule in {*matlab_numbers.DOMAINS, "pow"}:
        if given.is_from_matlab and matlab_numbers.goes_complex(rule, inputs):
            result = _as_complex(result)
        inputs = list(map(_as_complex, inputs)) if np.iscomplexobj(result) else inputs
    shape = np.broadcast_shapes(*(each.shape for each in inputs))
    yield from _reading(given.rule(rule), inputs, [fitted(result, shape)])


def _as_complex(x: Array) -> Array:
    return x.astype(np.complex128 if x.real.itemsize == 8 else np.complex64)


def _reduction(name: str, before: tuple[Any, ...], given: Given) -> Iterator[Reading]:
    [x], result, rule = given.inputs, given.results[0], given.rule(name)
    if result.size == 1 and given.axis is None:
        yield from _reading(
            rule, (x.ravel("F" if given.is_from_matlab else "C"), *before, 0, False), [result.reshape(())]
        )
    for axis in given.axes() if x.ndim and (result.size > 1 or given.axis is not None) else ():
        kept = fitted(result, np.delete(x.shape, axis).tolist())
        if (
            result.ndim != x.ndim
            or result.shape[axis] == 1
            or result.shape[0] == 1 == x.ndim - 1 != given.is_from_matlab
        ):
            yield from _reading(rule, (x, *before, axis, False), [kept], f"along axis {axis}")


def _norm(given: Given) -> Iterator[Reading]:
    """Of a matrix, MATLAB's is the largest singular value, and NumPy's that of all elements."""
    [a], result = given.inputs, given.results[0]
    of_elements = list(_reduction("norm", (2,), given))
    if a.ndim != 2 or min(a.shape) < 2 or result.size != 1 or not is_float(result) or not np.isfinite(a).all():
        yield from of_elements
        return
    values, nothing = scipy.linalg.svdvals(widen(a)).astype(result.real.dtype), np.zeros(0, result.dtype)
    rest = np.minimum(values[1:], result.real.flat[0])  # the rule wants them all, in order
    results = [nothing, np.append(result.real, rest), nothing]
    spectral = _reading("_linalg_svd", (a, False, False), results, "as the largest singular value", driver=None)
    frobenius = [replace(each, convention="as the Frobenius norm") for each in of_elements]
    yield from [*spectral, *frobenius] if given.is_from_matlab else [*frobenius, *spectral]


def _along_an_axis(name: str, after: tuple[Any, ...], given: Given) -> Iterator[Reading]:
    [x], rule = given.inputs, given.rule(name)
    for axis in given.axes():
        yield from _reading(rule, (x, axis, *after), [fitted(given.results[0], x.shape)], f"along axis {axis}")


def _fft(way: Transform, count: int, given: Given) -> Iterator[Reading]:
    """`count` axes are transformed, or all of them for 0."""
    [x], result = given.inputs, given.results[0]
    x, result = (each.astype(np.result_type(result, np.complex64)) for each in (x, result))
    every, is_forward = list(range(x.ndim)), way is Transform.FORWARD
    for axes in (
        [[axis] for axis in given.axes()]
        if count == 1
        else [every[:count] if count and given.is_from_matlab else every[-count:]]
    ):
        arguments, convention = (x, axes, 0 if is_forward else 2, is_forward), f"along axis {axes[0]}" * (count == 1)
        for each in _reading("_fft_c2c", arguments, [fitted(result, x.shape)], convention):
            yield replace(each, doubt=partial(plain_dft.doubt, x, axes, way, result.reshape(x.shape)))


def _error_of_an_fft(a: Array, b: Array) -> float:
    """4·u·√(3·log₂N)·(‖a‖‖b‖/√N + max|a*b|), for a convolution of N elements by three transforms.

    Each transform has log₂N rounds, whose errors are spread evenly, or stay with the largest value. Like the typical
    band of a sum this is statistical. It does not hold for twiddle factors that come from a recurrence.
    """
    from scipy import signal

    whole = signal.fftconvolve(a, b)
    size = np.linalg.norm(a) * np.linalg.norm(b) / math.sqrt(whole.size) + np.abs(whole).max()
    u = arithmetic().accumulator.u
    return float(np.nan_to_num(BAND_WIDTH * u * math.sqrt(3 * math.log2(2 * whole.size)) * size, posinf=0))


def _convolution(given: Given) -> Iterator[Reading]:
    x, taps = (each.ravel() if each.size == max(each.shape, default=1) else each for each in given.inputs)
    if x.ndim != taps.ndim:
        x, taps = map(np.atleast_2d, given.inputs)
    sizes = list(zip(x.shape, taps.shape, strict=True))
    windows = {
        "in full": [slice(0, n + k - 1) for n, k in sizes],
        "where it is valid": [slice(min(n, k) - 1, max(n, k)) for n, k in sizes],
        "of the same size": [slice((start := (k - (not given.is_from_matlab)) // 2), start + n) for n, k in sizes],
    }
    for convention, window in windows.items():

        def define(a: Ball, b: Ball, window: Any = tuple(window), *, got: Outputs) -> Ball:
            from scipy import signal  # it takes a second to load

            convolve = partial(signal.convolve, method="direct")
            result = contract(lambda left, right: convolve(left, right)[window], a, b, min(a.size, b.size))
            if result.is_integer or not shortcut("an FFT spreads the rounding errors of large values over the result"):
                return result
            # Its noise reaches most elements, so the bound is lowered to what the bulk of the errors bears out.
            bulk = np.quantile(distance(widen(got[0]), result.value), 0.75, method="lower") if result.size else 0.0
            return result.widened(min(_error_of_an_fft(a.value, b.value), EVEN_SPREAD * float(bulk)))

        result = fitted(given.results[0], [each.stop - each.start for each in window])
        yield from _reading(Rule(define, Witness((0, 1))), (x, taps), [result], convention)


def _layer_convolution(given: Given) -> Iterator[Reading]:
    (x, w), result = given.inputs, given.results[0]
    if x.ndim == w.ndim == result.ndim == 4 and result.shape[:2] == (len(x), len(w)) and x.shape[1] % w.shape[1] == 0:
        for stride, padding in ((stride, padding) for stride in (1, 2, 3, 4) for padding in range(max(w.shape[2:]))):
            if result.shape[2:] == tuple(
                (n + 2 * padding - k) // stride + 1 for n, k in zip(x.shape[2:], w.shape[2:], strict=True)
            ):
                geometry = [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], x.shape[1] // w.shape[1]
                yield from _reading(
                    "convolution", (x, w, None, *geometry), [result], f"with stride {stride} and padding {padding}"
                )


def _square(given: Given) -> Array:
    a = given.inputs[0]
    if a.ndim != 2 or a.shape[0] != a.shape[1]:
        raise UsageError(f"this op takes a square matrix, and its first input has the shape {list(a.shape)}.")
    return a


_NO_ERROR = np.zeros((), np.int32)


def _solve(given: Given) -> Iterator[Reading]:
    """The rule sizes its allowance by an LU factorisation, which the file does not have."""
    a, b = _square(given), given.inputs[1]
    b = b.reshape(-1, 1) if b.size == len(a) else b
    if b.ndim == 2 and len(b) == len(a):
        packed, pivots = scipy.linalg.lu_factor(
            a.astype(np.result_type(given.results[0], np.float32)), check_finite=False
        )
        results = [fitted(given.results[0], b.shape), packed, pivots + 1, _NO_ERROR]
        yield from _reading("_linalg_solve_ex", (a, b), results, left=True, check_errors=False)


def _inverse(given: Given) -> Iterator[Reading]:
    a = _square(given)
    yield from _reading("linalg_inv_ex", (a,), [fitted(given.results[0], a.shape), _NO_ERROR], check_errors=False)


def _cholesky(given: Given) -> Iterator[Reading]:
    a = _square(given)
    if (factor := fitted(given.results[0], a.shape)) is not None:
        is_upper = np.count_nonzero(np.triu(factor)) > np.count_nonzero(np.tril(factor))
        yield from _reading("cholesky", (a, is_upper), [factor])


def _qr(given: Given) -> Iterator[Reading]:
    [a], (q, r) = given.inputs, _factors(given, 2, "FILE:Q+R")
    if q.shape == (len(a), len(r)) and r.shape[1:] == a.shape[1:]:
        yield from _reading("linalg_qr", (a, "reduced" if len(r) == min(a.shape) else "complete"), [q, r])


def _lu(given: Given) -> Iterator[Reading]:
    [a], (lower, upper, p) = given.inputs, _factors(given, 3, "FILE:L+U+P")
    for convention, matrix in [("as P·A = L·U", p.T), ("as A = P·L·U", p)][:: 1 if given.is_from_matlab else -1]:
        if p.shape == (len(a),) * 2 and lower.shape == (len(a), len(upper)) and upper.shape[1:] == a.shape[1:]:
            yield from _reading("linalg_lu", (a,), [matrix.astype(lower.dtype), lower, upper], convention, pivot=True)


def _values(result: Array, count: int) -> Array | None:
    """From a vector, or from the diagonal matrix that MATLAB gives."""
    return fitted(result if result.size == count or result.ndim != 2 else np.diagonal(result), (count,))


def _svd(given: Given) -> Iterator[Reading]:
    [a], nothing = given.inputs, np.zeros(0, given.results[0].dtype)
    if len(given.results) == 1:
        yield from _reading(
            "_linalg_svd", (a, False, False), [nothing, _values(given.results[0], min(a.shape)), nothing], driver=None
        )
        return
    u, s, v = _factors(given, 3, "FILE:S or FILE:U+S+V")
    vh, is_full = v.conj().T if given.is_from_matlab else v, u.size + v.size == a.shape[0] ** 2 + a.shape[1] ** 2
    yield from _reading("_linalg_svd", (a, is_full, True), [u, _values(s, min(a.shape)), vh], driver=None)


def _eigenpairs(given: Given) -> list[Array | None]:
    values, *vectors = given.results[:: -1 if given.is_from_matlab else 1]
    return [_values(values, len(_square(given))), *vectors]


def _eigh(given: Given) -> Iterator[Reading]:
    a, results = _square(given), _eigenpairs(given)
    yield from _reading("_linalg_eigh", (a, "L", len(results) > 1), [*results, np.zeros(0, a.dtype)][:2])


def _eig(given: Given) -> Iterator[Reading]:
    if (results := _eigenpairs(given))[0] is not None:
        dtype = np.result_type(results[0], np.complex64)
        yield from _reading("linalg_eig", (_square(given),), [np.asarray(each, dtype) for each in results])


def _factors(given: Given, count: int, example: str) -> Sequence[Array]:
    if len(given.results) != count or any(each.ndim > 2 for each in given.results):
        raise UsageError(f"this op has {count} results. Give them together, as in {example}.")
    return given.results


_UNARY = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
_UNARY += " erf erfc erfinv lgamma digamma sigmoid relu silu abs neg reciprocal floor ceil round trunc"
# By name: how many inputs it takes, and its readings.
OPERATIONS: dict[str, tuple[int, Reader]] = {
    "matmul": (2, _product),
    "dot": (2, _dot),
    "conv": (2, _convolution),
    "conv2d": (2, _layer_convolution),
    **{name: (1, partial(_reduction, name, ())) for name in ("sum", "mean", "prod")},
    "max": (1, partial(_reduction, "amax", ())),
    "min": (1, partial(_reduction, "amin", ())),
    "norm": (1, _norm),
    **{name: (1, partial(_along_an_axis, name, ())) for name in ("cumsum", "cumprod")},
    **{name: (1, partial(_along_an_axis, f"_{name}", (False,))) for name in ("softmax", "log_softmax")},
    **{way.value + end: (1, partial(_fft, way, n)) for way in Transform for end, n in (("", 1), ("2", 2), ("n", 0))},
    "solve": (2, _solve),
    "inv": (1, _inverse),
    "chol": (1, _cholesky),
    "qr": (1, _qr),
    "lu": (1, _lu),
    "svd": (1, _svd),
    "eigh": (1, _eigh),
    "eig": (1, _eig),
    **{name: (2, partial(_elementwise, name)) for name in ("add", "sub", "mul", "div", "pow", "atan2", "hypot")},
    "mod": (2, partial(_elementwise, "remainder")),
    "rem": (2, partial(_elementwise, "fmod")),
    **{name: (1, partial(_elementwise, name)) for name in _UNARY.split()},
}
OTHER_NAMES = {
    "mm": "matmul",
    "mtimes": "matmul",
    "gemm": "matmul",
    "plus": "add",
    "minus": "sub",
    "times": "mul",
    "rdivide": "div",
    "power": "pow",
    "mldivide": "solve",
    "cholesky": "chol",
    "conv2": "conv",
    "convolve": "conv",
    "gammaln": "lgamma",
    "psi": "digamma",
    "fix": "trunc",
    "uminus": "neg",
    "remainder": "mod",
    "fmod": "rem",
    "multiply": "mul",
    "subtract": "sub",
    "divide": "div",
    "inverse": "inv",
}


def operation_named(name: str, inputs: int) -> str:
    own = OTHER_NAMES.get(name.lower(), name.lower())
    if own not in OPERATIONS:
        guess = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(own, OPERATIONS, 1))
        raise UsageError(
            f"--op {name} is unknown.{guess} There are: {', '.join(OPERATIONS)}. --reference takes any other."
        )
    if inputs != OPERATIONS[own][0]:
        raise UsageError(f"--op {name} takes {OPERATIONS[own][0]} of --input, and got {inputs}.")
    return own


def readings(op: str, given: Given) -> list[Reading]:
    """Empty if the shapes fit none."""
    dtype = given.results[0].real.dtype
    inputs = [each if is_float(each) or not is_float(given.results[0]) else each.astype(dtype) for each in given.inputs]
    try:
        return list(OPERATIONS[op][1](Given(inputs, given.results, given.axis, given.is_from_matlab)))
    except ValueError:  # they do not broadcast
        return []
