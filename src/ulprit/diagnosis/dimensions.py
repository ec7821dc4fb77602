"""Which sizes of a call belong together. No op is known here: they are found by asking which changes are valid."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ulprit.diagnosis.experiments import CHECKED_ELEMENTS
from ulprit.diagnosis.trial import Operand, Trial

MOST_SLOTS_TO_SPLIT = 7  # chosen: all subsets of that many are tried
SMALLEST_SIZE_ARGUMENT = 4  # chosen: a smaller integer is as likely an axis, a mode or a stride


class Slot(NamedTuple):
    """An operand's axis, or an integer argument. `position` is None for one that is not in a list."""

    name: str
    position: int | None
    is_axis: bool


@dataclass(frozen=True)
class Dimension:
    slots: tuple[Slot, ...]

    def size_in(self, trial: Trial) -> int:
        return _sizes(trial)[self.slots[0]]

    def resized(self, trial: Trial, size: int) -> Trial:
        old = self.size_in(trial)
        if size == old:
            return trial

        def resize(leaf: Any) -> Any:
            if not isinstance(leaf, Operand):
                return leaf
            twins = [each.name for each in trial.operands if each.is_twin_of(leaf)]
            axes = {slot.position for slot in self.slots if slot.is_axis and slot.name in twins}
            shape = tuple(size if axis in axes else each for axis, each in enumerate(leaf.shape))
            return replace(leaf, shape=shape, limit=size if leaf.limit == old and self._has_data(trial) else leaf.limit)

        result = trial.mapped(resize)
        arguments = [(name, self._argument(name, value, size, trial, result)) for name, value in result.arguments]
        return replace(result, arguments=tuple(arguments))

    def _has_data(self, trial: Trial) -> bool:
        """Whether indices could point into it: shortening a list of indices alone leaves their range."""
        return any(not slot.is_axis or trial.operand(slot.name).limit is None for slot in self.slots)

    def _argument(self, name: str, value: Any, size: int, before: Trial, after: Trial) -> Any:
        if isinstance(value, tuple):
            return tuple(size if Slot(name, at, False) in self.slots else item for at, item in enumerate(value))
        if Slot(name, None, False) in self.slots:
            return size
        # An argument like group norm's H times W follows the axes that it is the product of.
        old, new = before.operands[0].shape, after.operands[0].shape
        for axis in range(len(old) - 1) if _is_size(value) and Slot(name, None, False) not in _sizes(before) else ():
            if value == math.prod(old[axis:]):
                return math.prod(new[axis:])
        return value

    def __str__(self) -> str:
        names: dict[int | None, list[str]] = defaultdict(list)
        for slot in self.slots:
            if slot.is_axis:
                names[slot.position].append(slot.name)
        return " = ".join(f"dim {axis} of {_listed(each)}" for axis, each in list(names.items())[:2])


def _listed(names: list[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more" if len(names) > 3 else ", ".join(names)


def _is_size(value: object) -> bool:
    return type(value) is int and value >= SMALLEST_SIZE_ARGUMENT


def _sizes(trial: Trial) -> dict[Slot, int]:
    """The axes of each distinct view, and the integer arguments that equal one of them."""
    sizes = {}
    for position, operand in enumerate(trial.operands):
        if not any(operand.is_twin_of(earlier) for earlier in trial.operands[:position]):
            sizes.update({Slot(operand.name, axis, True): size for axis, size in enumerate(operand.shape)})
    axes = set(sizes.values())
    for name, value in trial.arguments:
        items = enumerate(value) if isinstance(value, tuple) else [(None, value)]
        sizes.update({Slot(name, at, False): item for at, item in items if _is_size(item) and item in axes})
    return sizes


def find_dimensions(trial: Trial, is_valid: Callable[[Trial], bool]) -> list[Dimension]:
    """The smallest groups of equal sizes that can change on their own, the largest sizes first."""
    equal: dict[int, list[Slot]] = defaultdict(list)
    for slot, size in _sizes(trial).items():
        equal[size].append(slot)
    found = []
    for size in sorted((size for size in equal if size > 1), reverse=True):
        groups: list[tuple[Slot, ...]] = []
        for slots in _subsets(equal[size]):
            if any(set(slots) & set(group) for group in groups) or not any(slot.is_axis for slot in slots):
                continue
            # Both ways, since many kernels overlook an operand that is longer than the others.
            sides = (size - 1, size // 2), (size + 1, 2 * size)
            if all(any(is_valid(Dimension(slots).resized(trial, other)) for other in side) for side in sides):
                groups.append(slots)
        # A large call's validity rests on its shape function alone, which may accept sizes that disagree.
        if trial.elements > CHECKED_ELEMENTS and all(len(slots) == 1 for slots in groups) and len(groups) > 1:
            groups.append(tuple(equal[size]))
        found += [Dimension(_with_twins(trial, slots)) for slots in sorted(groups, key=len, reverse=True)]
    return found


def _with_twins(trial: Trial, slots: tuple[Slot, ...]) -> tuple[Slot, ...]:
    """Twins keep one size even after they have been given memory of their own."""
    twins = [
        slot._replace(name=other.name)
        for slot in slots
        if slot.is_axis
        for other in trial.operands
        if other.is_twin_of(trial.operand(slot.name))
    ]
    return tuple(dict.fromkeys([*slots, *twins]))


def _subsets(slots: list[Slot]) -> Iterator[tuple[Slot, ...]]:
    if len(slots) <= MOST_SLOTS_TO_SPLIT:
        for count in range(1, len(slots)):
            yield from itertools.combinations(slots, count)
    else:
        for position in dict.fromkeys(slot.position for slot in slots):
            yield tuple(slot for slot in slots if slot.position == position)
    yield tuple(slots)
