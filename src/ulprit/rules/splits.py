"""The table of where ops can be cut into independent parts. Each family fills it from its own `splits.py`.

Elementwise ops need no entry, and an op without one stays whole. Every grain and count of terms in those files is
chosen: it trades a part's memory against the overhead of more parts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from ulprit.numerics.formats import Array
from ulprit.rules.call import Call, is_array
from ulprit.rules.parts import Split, letters
from ulprit.rules.rule import RULES

Splitter: TypeAlias = Callable[[Call], Sequence[Split]]

SPLITS: dict[str, Splitter] = {}


def splits(ops: str) -> Callable[[Splitter], Splitter]:
    def register(splitter: Splitter) -> Splitter:
        SPLITS.update(dict.fromkeys(ops.split(), splitter))
        return splitter

    return register


def attach() -> None:
    for op, splitter in SPLITS.items():
        RULES[op] = replace(RULES[op], splits=splitter)


def same_for_all(call: Call, labels: str, **settings: int) -> list[Split]:
    """For ops whose arrays all have the same axes."""
    args = [labels if is_array(value) else "" for value in call.args]
    return [Split(args, [labels] * len(call.outputs), **settings)]  # type: ignore[arg-type]


def along(position: int | str) -> Splitter:
    """Each line along the axis that this argument or option names is a call of its own."""

    def splitter(call: Call) -> list[Split]:
        arrays = [each for each in call.args if is_array(each)]
        labels = letters(arrays[0].ndim, [call.options[position] if isinstance(position, str) else call.args[position]])
        alike = all(each.ndim == len(labels) for each in arrays) and all(
            len({each.shape[axis] for each in arrays}) == 1 for axis, label in enumerate(labels) if label != "."
        )
        return same_for_all(call, labels) * alike

    return splitter


def planes(axes: int) -> Splitter:
    """The op mixes only the last `axes` axes."""
    return lambda call: same_for_all(call, letters(call.args[0].ndim, range(-axes, 0)))


def uniform(call: Call, grain: int = 2**21, position: int = 0) -> list[Split]:
    """The argument at `position` has the result's shape, or lists it."""
    like = call.args[position]
    labels = letters(like.ndim if is_array(like) else len(like))
    return [Split([""] * position + [labels], [labels], grain=grain)]


def streamed(call: Call) -> list[Split]:
    """For a rule that reads its inputs piecemeal and has small results."""
    return [Split((), (), streams=True)]


def places(length: int) -> Array:
    """To stand in for an argument, so that the rule learns which places along an axis its part has."""
    return np.arange(length, dtype=np.int32 if length < 2**31 else np.int64)


def span_of(given: int | Array) -> slice:
    """What a length, or a part of its `places`, covers."""
    return slice(int(given[0]), int(given[-1]) + 1) if isinstance(given, np.ndarray) else slice(0, given)
