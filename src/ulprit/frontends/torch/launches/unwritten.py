"""Unwritten memory through a launch: what it leaves so, and what it computes from it, are followed as an op's are."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ulprit.frontends.torch.contracts.unwritten.memory import MARKERS, UnwrittenMemory
from ulprit.frontends.torch.contracts.unwritten.suspects import Suspect
from ulprit.frontends.torch.launches.memory import Region, whole_storage
from ulprit.frontends.torch.launches.rehearsal import Rehearsal
from ulprit.frontends.torch.runtime.tensors import numpy_dtype
from ulprit.judging.contract import unwritten_read
from ulprit.judging.launches.footprint import changes, covered
from ulprit.numerics.bits import bits_of
from ulprit.numerics.formats import Array
from ulprit.verdicts import Problem


class Passage:
    """Make it before the launch, and before `memory` forgets the launch's tensors."""

    def __init__(self, memory: UnwrittenMemory, regions: Sequence[Region]) -> None:
        self._memory, self._regions = memory, regions
        self.flags: dict[int, Array] = {}
        self._markers: dict[int, Array] = {}
        self._origins: dict[int, str] = {}
        for at, region in enumerate(regions):
            shadow = memory.unwritten_in(region.first) if _can_be_followed(region) else None
            # Whatever has written some of it unseen may have computed the marker's value for the rest.
            if shadow is not None and not np.any(shadow.flags & (bits_of(region.before) != bits_of(shadow.held))):
                self.flags[at], self._markers[at], self._origins[at] = shadow.flags.copy(), shadow.held, shadow.origin

    def follow(self, rehearsal: Rehearsal, launch: str, suspected: Callable[[Problem], Suspect]) -> None:
        """After the program's own launch, which is described as `launch`."""
        copied = {at: flags & self._holds_a_marker(rehearsal.results[at]) for at, flags in rehearsal.dependent.items()}
        computed = {at: flags & ~copied[at] for at, flags in rehearsal.dependent.items() if (flags & ~copied[at]).any()}
        written = {at for at, each in enumerate(self._regions) if changes(each.before, rehearsal.results[at]).any()}
        for at, flags in rehearsal.left_unwritten.items():
            region, origin = self._regions[at], self._origins[at]
            own = covered(region.places, flags.size)
            if (left := np.count_nonzero(flags & own)) and (at in written or not origin):
                origin = f"{launch} has left {left:,} of {np.count_nonzero(own):,} elements of {region.name} unwritten"
            self._memory.left_unwritten(
                whole_storage(region.first, region.first.dtype), flags, self._markers[at], origin
            )
        if not (computed := {at: flags for at, flags in computed.items() if _can_be_followed(self._regions[at])}):
            return
        origins = [self._origins[at] for at in self.flags if self._regions[at].name in rehearsal.sources]
        count = sum(int(np.count_nonzero(each)) for each in computed.values())
        suspect = suspected(unwritten_read(rehearsal.sources or ["its arguments"], count, origins))
        for at, flags in computed.items():
            region = self._regions[at]
            storage, others = whole_storage(region.first, region.first.dtype), [each[at] for each in rehearsal.might_be]
            # Beside a sound result it may be scratch, so then it counts only if a later op uses it.
            self._memory.made_dependent(storage, flags, region.read(), others, suspect, written <= computed.keys())

    def _holds_a_marker(self, values: Array) -> Array:
        """As a plain copy of unwritten memory does, which computes nothing."""
        markers = (each.astype(values.dtype) for each in self._markers.values())
        return np.asarray(np.any([bits_of(values) == bits_of(each) for each in markers if values.dtype in _FLOATS], 0))


_FLOATS = [numpy_dtype(each) for each in MARKERS]


def _can_be_followed(region: Region) -> bool:
    return region.is_typed and region.is_one_storage
