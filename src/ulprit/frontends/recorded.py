"""What every framework needs to record a call for its shadow."""

from __future__ import annotations

import copy
import dataclasses
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulprit.errors import UsageError
from ulprit.judging.shadow.recording import Recording
from ulprit.numerics.formats import Array

DEEPEST = 64  # chosen: containers within containers


class OtherFrameworkError(Exception):
    """The function has returned another framework's arrays."""


def named_leaves(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if depth > DEEPEST:
        raise UsageError(f"{name[:40]}… is nested more than {DEEPEST} deep, or contains itself.")
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping | type):
        value = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from named_leaves(f"{name}[{key!r}]", item, depth + 1)
    elif value is not None:
        yield name, value


@dataclass(frozen=True)
class Inputs:
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @property
    def leaves(self) -> list[tuple[str, Any]]:
        return [*named_leaves("args", self.args), *named_leaves("kwargs", self.kwargs)]

    def copied(self, change: Callable[[Any], Any] = lambda array: array) -> Inputs:
        """With each array changed. A cache among them is copied, since a call adds to it. Models are not."""
        leaves = (each for _, each in self.leaves)
        kept = {
            id(each): each if callable(each) else change(each)
            for each in leaves
            if callable(each) or hasattr(each, "shape")
        }
        try:
            return Inputs(*copy.deepcopy((self.args, self.kwargs), kept))
        except (TypeError, RuntimeError) as error:
            raise UsageError(
                f"the arguments cannot be copied for each side: {error}. Bind that one in a closure."
            ) from error


@dataclass(frozen=True)
class Request:
    """`checking` goes around each real run. If it is `led_by` another recording, it takes that one's decisions."""

    function: Callable[..., Any]
    inputs: Inputs
    modules: Sequence[Any] = ()
    above: Mapping[str, Array] | None = None  # by result, its gradient from above, if gradients are wanted
    checking: Callable[[], AbstractContextManager[Any]] = nullcontext
    led_by: Recording | None = None
    named_arrays: Sequence[tuple[str, Any]] = ()  # that the function closes over

    def called(self, inputs: Inputs) -> dict[str, Any]:
        """Its results by name. Python's and NumPy's random streams are put back."""
        streams = random.getstate(), np.random.get_state()
        try:
            return dict(named_leaves("result", self.function(*inputs.args, **inputs.kwargs)))
        finally:
            random.setstate(streams[0])
            np.random.set_state(streams[1])


def gradient_of(name: str) -> str:
    return f"the gradient of {name}"
