"""The caller's arguments as one flat list, and what is declared of each array in it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ulprit.errors import UsageError
from ulprit.frontends.arrays import flattened, framework_of, with_items


def called(function: Callable[..., Any], values: Sequence[Any], keywords: Sequence[str]) -> Any:
    """The last values are those of the keywords."""
    count = len(values) - len(keywords)
    return function(*values[:count], **dict(zip(keywords, values[count:], strict=True)))


class Leaves:
    """Tuples, lists and dicts that hold arrays are opened. `positions` has each leaf's among the caller's arguments."""

    def __init__(self, args: Sequence[Any], written: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._args, self._written, self._keywords = [*args, *kwargs.values()], written, list(kwargs)
        labels = [*(f"args[{at}]" for at in range(len(args))), *(f"kwargs[{each!r}]" for each in kwargs)]
        found = [(at, *pair) for at, each in enumerate(self._args) for pair in _opened(labels[at], each)]
        self.positions: list[int] = [at for at, _, _ in found]
        self.names: list[str] = [name for _, name, _ in found]
        self.values: list[Any] = [value for _, _, value in found]

    def call(self, function: Callable[..., Any], values: Sequence[Any]) -> Any:
        """On the arguments, with other leaves."""
        rest = iter(values)
        args = [_rebuilt(each, rest) for each in self._args]
        written = [args[at] for at in self._written]
        before, result = _arrays_in(written), called(function, args, self._keywords)
        if list(map(id, before)) != list(map(id, _arrays_in(written))):
            raise UsageError("an array in a container of inplace or outputs was replaced: write into it, as by copy_")
        return _in_the_order_of(list(_dicts_in(written)), result)


def _arrays_in(value: Any) -> list[Any]:
    return [each for each in flattened(value) if hasattr(each, "shape")]


def _dicts_in(value: Any) -> Iterator[dict[Any, Any]]:
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
        yield from _dicts_in(item)


def _in_the_order_of(written: list[dict[Any, Any]], result: Any) -> Any:
    """A returned dict is judged in the order of its sorted keys, and a written one in its own."""
    if isinstance(result, dict):
        alike = (list(each) for each in written if result.keys() <= each.keys())
        keys = min(alike, key=len, default=sorted(result, key=str))
        result = [result[key] for key in keys if key in result]
    return [_in_the_order_of(written, item) for item in result] if isinstance(result, list | tuple) else result


def _holds_arrays(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple) and any(map(framework_of, flattened(value)))


def _opened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not _holds_arrays(value):
        yield name, value
        return
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        yield from _opened(f"{name}[{key!r}]", item)


def _rebuilt(like: Any, leaves: Iterator[Any]) -> Any:
    if not _holds_arrays(like):
        return next(leaves)
    if isinstance(like, Mapping):
        return with_items(like, {key: _rebuilt(item, leaves) for key, item in like.items()})
    items = [_rebuilt(item, leaves) for item in like]
    return items if isinstance(like, list) else getattr(like, "_make", tuple)(items)


class Contract:
    """What the caller has declared, by position."""

    def __init__(self, outputs: Iterable[Any], inplace: Iterable[Any], ranges: Mapping[Any, tuple[float, float]]):
        self.outputs, self.inplace = ([e] if isinstance(e, int | str) else list(e) for e in (outputs, inplace))
        self.ranges = ranges

    def by_position(self, count: int, keywords: Sequence[str]) -> Contract:
        """Keywords follow the `count` other arguments."""
        if unknown := [
            e for e in (*self.outputs, *self.inplace, *self.ranges) if isinstance(e, str) and e not in keywords
        ]:
            raise UsageError(f"{unknown[0]!r} is not the position of an array in args, nor a key of kwargs")

        def place(key: Any) -> Any:
            return count + keywords.index(key) if isinstance(key, str) else key

        ranges = {place(key): each for key, each in self.ranges.items()}
        return Contract(map(place, self.outputs), map(place, self.inplace), ranges)

    @property
    def written(self) -> list[int]:
        return sorted({*self.outputs, *self.inplace})

    def of_leaves(self, leaves: Leaves, arrays: Collection[int]) -> Contract:
        """By the places of the leaves that are arrays. What is declared of a container holds for each in it."""
        positions = {at: leaves.positions[at] for at in arrays}
        for position in (*self.outputs, *self.inplace, *self.ranges):
            if position not in positions.values():
                known = sorted(set(positions.values()))
                raise UsageError(f"{position!r} is not the position of an array in args: those are {known}")
        for position, bounds in self.ranges.items():
            if np.shape(bounds) != (2,) or not bounds[0] <= bounds[1]:
                raise UsageError(f"the range of argument {position} must be (lowest, highest), not {bounds!r}")
        outputs, inplace = (
            [at for at, own in positions.items() if own in each] for each in (self.outputs, self.inplace)
        )
        return Contract(outputs, inplace, {at: self.ranges[own] for at, own in positions.items() if own in self.ranges})
