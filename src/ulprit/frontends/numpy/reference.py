"""References that are written in NumPy. They run on arrays that pass each operation through the noise."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ulprit.judging.jitter import numpy_steps as steps
from ulprit.judging.jitter.noise import Noise
from ulprit.numerics.formats import Array, format_of, is_float
from ulprit.rules.call import map_arrays

EXACT = frozenset(
    [
        "reshape",
        "ravel",
        "transpose",
        "swapaxes",
        "moveaxis",
        "squeeze",
        "expand_dims",
        "broadcast_to",
        "broadcast_arrays",
        "concatenate",
        "stack",
        "hstack",
        "vstack",
        "split",
        "array_split",
        "tile",
        "repeat",
        "flip",
        "roll",
        "pad",
        "take",
        "take_along_axis",
        "put_along_axis",
        "where",
        "select",
        "tril",
        "triu",
        "diag",
        "diagonal",
        "copy",
        "copyto",
        "zeros_like",
        "ones_like",
        "full_like",
        "empty_like",
        "max",
        "min",
        "amax",
        "amin",
        "clip",
        "sort",
        "real",
        "imag",
        "nan_to_num",
        "round",
        "around",
        "sliding_window_view",
        "atleast_1d",
        "atleast_2d",
        "append",
        "delete",
        "insert",
        "fill_diagonal",
    ]
)
PICKING = frozenset({"argmax", "argmin", "argsort", "argpartition"})
SUMS = frozenset({"sum", "cumsum", "trace"})
BILINEAR = frozenset({"dot", "vdot", "inner", "outer", "tensordot", "kron", "convolve", "correlate"})
AS_FUNCTIONS = SUMS | PICKING | {"mean", "var", "std", "prod", "cumprod", "dot"}


def _leaves(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _leaves(change, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_leaves(change, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return change(value)


def _plain(value: Any) -> Any:
    def unwrapped(item: Any) -> Any:
        if isinstance(item, np.dtype) or (isinstance(item, type) and issubclass(item, np.inexact)):
            return steps.wide(np.empty(0, item)).dtype
        return item.values if isinstance(item, Jittered) else item

    return _leaves(unwrapped, value)


class Jittered(NDArrayOperatorsMixin):
    """No subclass of ndarray, since `np.asarray` would strip that off unnoticed."""

    def __init__(self, values: Array, noise: Noise) -> None:
        self.values, self._noise = values, noise

    def _wrapped(self, result: Any) -> Any:
        def wrapped(item: Any) -> Any:
            is_real = isinstance(item, np.ndarray | np.generic) and item.dtype.kind in "fc"
            return Jittered(steps.wide(np.asarray(item)), self._noise) if is_real else item

        return _leaves(wrapped, result)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        self._noise.is_blind = True
        return np.array(self._noise.hidden_input(self.values), _plain(dtype))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
        noise, name, operands = self._noise, ufunc.__name__, list(inputs)
        if noise.changes_inputs:
            operands = [noise.scalar(float(each)) if isinstance(each, float) else each for each in operands]
            operands = map_arrays(noise.given, steps.wide(operands))
        args = steps.wide(_plain(operands))
        function = partial(getattr(ufunc, method), **_plain(options))
        if method == "at":
            function(*_plain(inputs))
            self.values[...] = noise.hidden_result(self.values)
            return None
        if out is not None and "where" in options:
            function = partial(function, out=_plain(out[0]).copy())
        if name == "matmul":
            result = steps.multilinear(noise, function, args)
        elif method == "__call__" or name in steps.EXACT_UFUNCS:
            result = steps.elementwise(noise, name, function, args)
        elif name == "add" and method != "outer":
            result = steps.multilinear(noise, lambda terms: function(terms, *args[1:]), args[:1])
        else:
            result = steps.hidden(noise, function, args)
        if out is None:
            return self._wrapped(result)
        noise.is_blind = noise.is_blind or not isinstance(out[0], Jittered)
        _plain(out[0])[...] = result
        return out[0]

    def __array_function__(self, function: Any, types: Any, given: Any, named: Any) -> Any:
        noise, name, args = self._noise, function.__name__, _plain(list(given))
        if name in ("mean", "var", "std") and set(named) <= {"axis", "keepdims", "ddof", "dtype"} and len(given) <= 2:
            return _moment(name, *given, **named)
        call = partial(function, **_plain(named))
        if name in ("round", "around"):
            args = map_arrays(noise.at_an_edge, args)
        if name in EXACT:
            return self._wrapped(call(*args))
        if name in PICKING:
            return call(noise.untied(args[0]), *args[1:])
        if name in SUMS | BILINEAR or (name == "einsum" and isinstance(args[0], str)):
            start, end = (1, len(args)) if name == "einsum" else (0, 1 + (name in BILINEAR))
            factors = steps.wide(args[start:end])
            return self._wrapped(steps.multilinear(noise, lambda *own: call(*args[:start], *own, *args[end:]), factors))
        if name in ("prod", "cumprod"):
            return self._wrapped(steps.product(noise, call(*args), steps.longest_axis(args)))
        result = steps.hidden(noise, call, args)
        if name in ("svd", "eigh", "eig", "qr") and hasattr(result, "_asdict"):
            result = result._make(
                noise.free_sign(each, field in ("Vh", "R")) if each.ndim == args[0].ndim else each
                for field, each in result._asdict().items()
            )
        elif name == "qr" and isinstance(result, np.ndarray):
            result = noise.free_sign(result, are_rows=True)
        return self._wrapped(result)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in AS_FUNCTIONS:
            return partial(getattr(np, name), self)
        found = getattr(self.values, name)
        if not callable(found):
            return self._wrapped(found)
        self._noise.is_blind = self._noise.is_blind or name in ("item", "tolist")
        return lambda *args, **options: self._wrapped(found(*_plain(args), **_plain(options)))

    def astype(self, dtype: Any, **options: Any) -> Any:
        own, noise = format_of(np.dtype(dtype)), self._noise
        if own is None:
            return noise.at_an_edge(self.values).astype(dtype)
        values = self.values.astype(steps.wide(np.empty(0, dtype)).dtype)
        if own.bits < noise.stored.bits:
            noise.nominal = own
            values, noise.nominal = noise.step(values, noise.arithmetic().step * np.abs(values)), None
        return Jittered(values, noise)

    def __getitem__(self, index: Any) -> Any:
        return self._wrapped(self.values[_plain(index)])

    def __setitem__(self, index: Any, value: Any) -> None:
        self.values[_plain(index)] = _plain(value)

    def __iter__(self) -> Iterator[Any]:
        return map(self._wrapped, self.values)

    def __len__(self) -> int:
        return len(self.values)

    def __bool__(self) -> bool:
        return bool(self.values)

    def __int__(self) -> int:
        return int(self.values)

    def __float__(self) -> float:
        return float(self.__array__())


def _moment(name: str, x: Any, axis: Any = None, keepdims: bool = False, ddof: int = 0, dtype: Any = None) -> Any:
    if name != "mean":
        centred = abs(x - _moment("mean", x, axis, keepdims=True))
        x = centred * centred
    total = np.sum(x, axis, keepdims=keepdims)
    mean = total / (x.size // max(total.size, 1) - ddof)
    return np.sqrt(mean) if name == "std" else mean


def evaluate(function: Callable[..., Sequence[Any]], args: Sequence[Any], noise: Noise) -> list[Array | None]:
    """`function` returns a flat list. Where it has let values escape, it counts as one more step without a rule."""

    def copied(each: Array) -> Any:
        return Jittered(noise.given(steps.wide(each).copy()), noise) if is_float(each) else each.copy()

    given = map_arrays(copied, args)
    results = [None if each is None else steps.wide(np.asarray(_plain(each))) for each in function(*given)]
    return [noise.hidden_result(each) if noise.is_blind and each is not None else each for each in results]


def evaluate_whole(function: Callable[..., Sequence[Array]], args: Sequence[Any], noise: Noise) -> list[Array | None]:
    """For a reference whose steps cannot be seen at all."""
    return list(
        steps.hidden(noise, lambda *own: steps.wide(list(function(*own))), map_arrays(np.copy, steps.wide(args)))
    )
