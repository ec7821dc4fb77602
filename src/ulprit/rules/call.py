"""One execution of one op, as plain arrays. Frontends make these; rules and the judge read them."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Protocol, TypeGuard

import numpy as np

from ulprit.numerics.formats import FLOAT32, Array, DType, Format, format_of
from ulprit.numerics.nested import leaves, map_leaves


class Unread:
    """Stands for an array that is still in a device's memory. Slicing it fetches just that part."""

    def __init__(self, shape: tuple[int, ...], dtype: DType, fetch: Callable[[tuple[slice, ...]], Array]) -> None:
        self.shape, self.dtype, self._fetch = shape, dtype, fetch
        self.ndim, self.size = len(shape), math.prod(shape)

    def __getitem__(self, index: tuple[slice, ...]) -> Array:
        return self._fetch(index)

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        return self._fetch(())


def is_array(value: object) -> TypeGuard[Array]:
    return isinstance(value, (np.ndarray, Unread))


def distinct(array: Array) -> Array:
    """With length one along each axis that only repeats its memory."""
    if 0 not in array.strides:
        return array
    return array[tuple(slice(None if stride else 1) for stride in array.strides)]


@dataclass(frozen=True)
class Output:
    """An array that the op returned or wrote into. `before` is what that memory held, where it is known."""

    name: str
    value: Array | None
    before: Array | None = None
    is_gradient: bool = False
    path: str | None = None  # to it, in a result that is a tree of arrays


def result_names(count: int) -> list[str]:
    return ["the result"] if count == 1 else [f"result {at}" for at in range(count)]


def named_outputs(results: Sequence[Array | None]) -> list[Output]:
    return list(map(Output, result_names(len(results)), results))


class Rerun(Protocol):
    def __call__(self, args: Sequence[Any], *, same_memory: bool = True) -> Call:
        """Run the op again on the same device, on private copies of these positional arguments.

        With `same_memory` they get the strides and aliasing of the original call. Values that share
        memory then overwrite each other, so only the returned call says what the op really received.
        """


@dataclass(frozen=True)
class Terms:
    """What one element of a result adds up, in float64, and what then becomes of the total."""

    values: Array
    finish: Callable[[Array], Array] = np.asarray


Summands = Callable[[tuple[int, ...]], Terms]  # by the element's index


@dataclass(frozen=True)
class Call:
    """`args` and `options` are the inputs as they were before the op ran.

    `outputs` holds what the op returned, followed by the other arguments that it may write.
    """

    op: str
    args: tuple[Any, ...]
    outputs: tuple[Output, ...]
    options: dict[str, Any] = field(default_factory=dict)
    signature: Hashable = None  # equal for calls that take the same path through a kernel
    rerun: Rerun | None = None
    rounding_mode: str | None = None  # of the unit that ran it, when known and not to nearest
    is_saved: bool = False  # it comes from a file, so no question can be put to the device
    summands: Callable[..., Terms] | None = None  # of a saved result that is a plain sum: by `args`, then the index

    @cached_property
    def storage(self) -> Format:
        """The format that the op computes for: its outputs', unless all of its inputs are narrower."""
        outputs = _formats(output.value for output in self.outputs)
        arrays = [array for array in arrays_in(self.args) if format_of(array.dtype)]
        # Scalars do not take part in type promotion when there is an array.
        inputs = _formats(array for array in arrays if array.ndim) or _formats(arrays)
        asked_for_a_type = any(isinstance(value, np.dtype) for value in (*self.args, *self.options.values()))
        if inputs and not (outputs and asked_for_a_type):
            outputs.append(max(inputs, key=lambda each: each.bits))
        return min(outputs, key=lambda each: each.bits, default=FLOAT32)

    def with_arrays(self, change: Callable[[Array], Array]) -> Call:
        """This call with `change` applied to every input and output array."""
        outputs = tuple(
            Output(output.name, map_arrays(change, output.value), map_arrays(change, output.before))
            for output in self.outputs
        )
        options = map_arrays(change, dict(self.options))
        return replace(
            self, args=map_arrays(change, self.args), options=options, outputs=outputs, rerun=None, summands=None
        )


arrays_in, map_arrays = partial(leaves, (np.ndarray, Unread)), partial(map_leaves, np.ndarray)


def _formats(arrays: Iterable[Array | None]) -> list[Format]:
    dtypes: list[DType] = [array.dtype for array in arrays if array is not None]
    return [found for found in map(format_of, dtypes) if found is not None]


def described(arrays: Sequence[Array]) -> list[str]:
    return [f"{each.dtype.name}{list(each.shape)}" for each in arrays]
