"""Calls that write among their own arguments, so that their result need not follow from their inputs as they were."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.calls.snapshots import ALIGNMENT, Snapshot, snapshots_in
from ulprit.frontends.torch.runtime.tensors import writes_across

MOST_CANDIDATES = 10**6  # chosen: for a byte that two views share. Odd strides can make that search exponential


class _Argument(NamedTuple):
    snapshot: Snapshot
    place: int | None  # in its list. A list is worked off place by place, and a single tensor is read at every place
    is_written: bool


def unjudged_overlap(observation: Observation) -> str | None:
    """The reason why a wrong result of this call proves nothing."""
    arguments = [
        _Argument(each, at if isinstance(value, list) else None, name in observation.schema.written)
        for name, value in observation.before.items()
        for at, each in enumerate(snapshots_in(value))
    ]
    if any(each.layout.may_overlap_itself for each, _, is_written in arguments if is_written):
        return "writing to a tensor whose elements overlap is unspecified"
    if writes_across((each.tensor, each.storage, is_written) for each, _, is_written in arguments):
        return "it may write memory that another argument has under a storage of its own, as after two from_numpy"
    if writes_across((each.tensor, at, is_written and at is not None) for each, at, is_written in arguments):
        return "it may write a tensor of a list that comes again elsewhere in the call, as a tied weight does"
    if _overwrites_what_it_reads(arguments, _factors(observation)):
        return "it overwrites what it may have yet to read, so its result may depend on the order of its elements"
    return None


def _factors(observation: Observation) -> list[Snapshot]:
    """Of a product, which reads each of their elements many times."""
    witness = observation.schema.rule and observation.schema.rule.witness
    positions = witness.factors if witness and witness.matrix_unit else ()
    return [each for at, each in enumerate(observation.before.values()) if at in positions]


def _overwrites_what_it_reads(arguments: list[_Argument], factors: list[Snapshot]) -> bool:
    by_place: defaultdict[int | None, list[_Argument]] = defaultdict(list)
    for each in arguments:
        by_place[each.place].append(each)
    return any(
        (other in factors or _elements(own) != _elements(other)) and _share_a_byte(own, other)
        for own, place, is_written in arguments
        if is_written
        for other, _, _ in (arguments if place is None else by_place[place] + by_place[None])
    )


def _elements(view: Snapshot) -> object:
    """Equal for two views of a storage that have the same elements in the same order."""
    axes = zip(view.layout.shape, view.layout.strides, strict=True)
    return view.byte_range, [(size, stride) for size, stride in axes if size > 1]


def _share_a_byte(*pair: Snapshot) -> bool:
    """Unlike two columns, whose spans only overlap."""
    if not pair[0].overlaps(pair[1]):
        return False
    start = min(each.byte_range.start for each in pair) // ALIGNMENT * ALIGNMENT
    untouched = np.empty(((max(each.byte_range.stop for each in pair) - start) // ALIGNMENT + 1) * ALIGNMENT, "u1")
    one, other = (each.layout.view(untouched.view(each.values.dtype), start // each.values.itemsize) for each in pair)
    return bool(np.may_share_memory(one, other, max_work=MOST_CANDIDATES))  # type: ignore[arg-type]
