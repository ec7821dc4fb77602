"""References that are written in NumPy.

NumPy has no graph to translate, and integers and masks leave as plain arrays. So the reference is run again for each
noise, on arrays that make a node of each operation and evaluate it at once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ulprit.errors import NoJudgement
from ulprit.frontends.numpy import functions
from ulprit.judging.graph import Node, Op
from ulprit.judging.jitter.steps import Step
from ulprit.numerics.formats import FLOAT64, Array, format_of, is_float
from ulprit.numerics.nested import like, map_leaves
from ulprit.numerics.noise import Noise
from ulprit.rules.call import arrays_in, map_arrays
from ulprit.rules.maps import ADDED, CHAINED, MULTIPLIED, SUMMED, in_float64
from ulprit.verdicts import Kind

AS_FUNCTIONS = functions.SUMS | functions.PICKING | {"mean", "var", "std", "prod", "cumprod", "dot"}


def _plain(value: Any) -> Any:
    def unwrapped(item: Any) -> Any:
        if isinstance(item, np.dtype) or (isinstance(item, type) and issubclass(item, np.inexact)):
            return in_float64(np.empty(0, item)).dtype
        return item.values if isinstance(item, Jittered) else item

    return map_leaves(object, unwrapped, value)


def _stepped(noise: Noise, op: Op, args: Sequence[Any]) -> Any:
    """Several results come back in a tuple or list of the function's own kind."""
    kernel, returned = op.kernel, list[Any]()

    def noting(*own: Any, **options: Any) -> Any:
        assert kernel is not None
        returned.append(kernel(*own, **options))
        return returned[-1]

    try:
        results = Step(Node(replace(op, kernel=noting), args))(args, dict(op.options), noise)
    except NoJudgement as refusal:  # on the true values, an error of the function's is the reference's own
        raise (refusal.__cause__ if noise.is_true and refusal.__cause__ else refusal) from None
    own = returned[-1] if returned else results[0] if len(results) == 1 else ()
    return like(own, results) if isinstance(own, list | tuple) else results[0]


class Jittered(NDArrayOperatorsMixin):
    """No subclass of ndarray, since `np.asarray` would strip that off unnoticed."""

    def __init__(self, values: Array, noise: Noise) -> None:
        self.values, self._noise = values, noise

    def _wrapped(self, result: Any) -> Any:
        def wrapped(item: Any) -> Any:
            is_real = isinstance(item, np.ndarray | np.generic) and item.dtype.kind in "fc"
            return Jittered(in_float64(np.asarray(item)), self._noise) if is_real else item

        return map_leaves(object, wrapped, result)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        self._noise.is_blind = True
        return np.array(self._noise.hidden_input(self.values), _plain(dtype))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
        noise, name = self._noise, ufunc.__name__
        operands = [float(each) if isinstance(each, float) else each for each in inputs]
        args = in_float64(_plain(map_arrays(noise.given, in_float64(operands)) if noise.changes_inputs else operands))
        function = partial(getattr(ufunc, method), **_plain(options))
        if method == "at":
            return self._at(ufunc, inputs[0], args)
        if out is not None and "where" in options:
            function = partial(function, out=_plain(out[0]).copy())
        is_exact = name in functions.EXACT_UFUNCS and not (name in ("absolute", "sign") and np.iscomplexobj(args[0]))
        if is_exact or all(each.endswith("?") for each in ufunc.types if "O" not in each):
            op = functions.exact(name, function)
        elif name == "matmul":
            op = Op.of_family(name, MULTIPLIED, function)
        elif method == "__call__" and "where" not in options:
            args = [np.asarray(each) if isinstance(each, list | tuple | np.generic) else each for each in args]
            op = functions.elementwise(name, function)
            op, args = (functions.elementwise("multiply", np.multiply), args * 2) if name == "square" else (op, args)
        elif name == "add" and method in ("reduce", "accumulate", "reduceat"):
            op = Op.of_family("sum", SUMMED, function)
        else:
            op = functions.hidden(name, function)
        result = _stepped(noise, op, args)
        if out is None:
            return self._wrapped(result)
        noise.is_blind = noise.is_blind or not isinstance(out[0], Jittered)
        _plain(out[0])[...] = result
        return out[0]

    def _at(self, ufunc: Any, given: Any, args: list[Any]) -> None:
        noise, target = self._noise, _plain(given)
        noise.is_blind = noise.is_blind or not isinstance(given, Jittered)
        if ufunc in (np.add, np.subtract) and is_float(target):
            op, terms = Op.of_family("sum", ADDED, partial(_applied_at, np.add)), ufunc(0.0, args[2])
            target[...] = _stepped(noise, op, [*args[:2], np.asarray(terms)])
        else:
            target[...] = noise.hidden_result(_applied_at(ufunc, *args))

    def __array_function__(self, function: Any, types: Any, given: Any, named: Any) -> Any:
        name, args = function.__name__, _plain(list(given))
        if name in ("mean", "var", "std") and set(named) <= {"axis", "keepdims", "ddof", "dtype"} and len(given) <= 2:
            return _moment(name, *given, **named)
        call = partial(function, **_plain(named))
        if name in functions.PICKING | {"round", "around"}:
            op = functions.exact(name, call)
        elif name in functions.EXACT_FUNCTIONS:  # some of these write an argument, or return a view of it
            return self._wrapped(call(*args))
        elif name in functions.SUMS | functions.PRODUCTS or (name == "einsum" and isinstance(args[0], str)):
            start, end = (1, len(args)) if name == "einsum" else (0, 1 + (name in functions.PRODUCTS))
            before, args, after = args[:start], in_float64(list(map(np.asarray, args[start:end]))), args[end:]
            name, family = ("sum", SUMMED) if len(args) == 1 else (name, MULTIPLIED)
            op = Op.of_family(name, family, lambda *own: call(*before, *own, *after))
        elif name in ("prod", "cumprod"):
            op = Op.of_family(
                name, CHAINED, call, terms=max((size for each in arrays_in(args) for size in each.shape), default=1)
            )
        else:
            op = functions.hidden(name, call)
        return self._wrapped(_stepped(self._noise, op, args))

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
        values = self.values.astype(in_float64(np.empty(0, dtype)).dtype)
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


def _applied_at(ufunc: Any, x: Array, *others: Any) -> Array:
    ufunc.at(result := x.copy(), *others)
    return result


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
        return Jittered(noise.given(in_float64(each).copy()), noise) if is_float(each) else each.copy()

    given = map_arrays(copied, args)
    results = [None if each is None else np.asarray(_plain(each)) for each in function(*given)]
    if not noise.is_blind:
        return list(in_float64(results))
    return [None if each is None else noise.hidden_result(each) for each in _as_the_truth(results, noise)]


def evaluate_whole(function: Callable[..., Sequence[Array]], args: Sequence[Any], noise: Noise) -> list[Array | None]:
    """For a reference whose steps cannot be seen at all."""
    op = functions.hidden("", lambda *own: _as_the_truth(list(function(*own)), noise))
    return list(_stepped(noise, op, map_arrays(np.copy, in_float64(args))))


def _as_the_truth(results: list[Any], noise: Noise) -> list[Any]:
    """Of steps that could not be seen, and so not be widened."""
    narrow = {own.name for each in arrays_in(results) if (own := format_of(each.dtype)) and own != FLOAT64}
    if narrow and noise.model.floor == FLOAT64:
        reason = f"its reference gives only {min(narrow)}, as JAX does without jax_enable_x64, and cannot judge float64"
        raise NoJudgement(reason, Kind.INCONCLUSIVE)
    noise.model.notes.has_a_narrow_truth |= bool(narrow)
    return list(in_float64(results))
