"""Extra launches on private copies. They come before the program's own, which a stray write may not survive."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.frontends.torch.contracts.unwritten.shadows import OTHER_CONTENTS
from ulprit.frontends.torch.launches.launch import Launch, Order
from ulprit.frontends.torch.launches.memory import Region
from ulprit.frontends.torch.launches.stage import Stage, made_up
from ulprit.judging.launches import variation
from ulprit.judging.launches.footprint import Place, beyond_the_storage, changes, covered
from ulprit.judging.launches.variation import Freedom, differences
from ulprit.numerics.formats import Array
from ulprit.verdicts import Kind, Problem

# Chosen: pairs of launches before a difference is put down to its cause. A kernel that gives one of two results by
# chance passes them once in 4⁴ times, after three launches that it passes once in four.
CONFIRMATIONS = 4
BACKWARDS = "Triton's interpreter ran the programs of the second launch in the opposite order, as a device may"
IN_HALVES = "in the second launch, neither half of the grid saw the other's writes, as when they run at the same time"
UNSTEADY = "its results vary from launch to launch, so it cannot be told what they depend on"


class _StrayWriteError(Exception):
    def __init__(self, problem: Problem) -> None:
        self.problem = problem


class Rehearsal:
    """Four launches where nothing is amiss: as given, again, and twice with other contents where none are promised.

    The interpreter runs one program after another, so there the repeat is made twice, in orders that show a race.
    `unwritten` flags the elements that were never written, by the region's number. What lies in the arguments named
    in `scratch` may vary.
    """

    def __init__(
        self,
        launch: Launch,
        regions: Sequence[Region],
        freedom: Freedom,
        unwritten: Mapping[int, Array],
        scratch: Collection[str],
    ) -> None:
        self._regions, self._freedom, self._unwritten = regions, freedom, unwritten
        self._stage: Stage | None = Stage(launch, regions)
        self._repeats = {BACKWARDS * launch.is_interpreted: partial(Stage.launched, order=Order(is_backwards=True))}
        # Atomics order the programs, and on another device the interpreter works on copies of its own.
        is_in_place = launch.is_interpreted and all(each.first.is_cpu for each in regions)
        if is_in_place and not (freedom.has_atomics or launch.reinterprets):
            self._repeats[IN_HALVES] = partial(Stage.launched_in_halves)
        self._judged = [at for at, each in enumerate(regions) if not set(each.tensors) <= set(scratch)]
        self._side = 1  # on which other guards lie
        self.results: list[Array] = []  # of the first launch
        self.has_varied = False  # lawfully
        self.left_unwritten: dict[int, Array] = {}
        self.dependent: dict[int, Array] = {}  # elements that follow what the unwritten ones hold
        self.might_be: list[list[Array]] = []  # the results for each of the other contents
        self.sources: list[str] = []  # the arguments whose unwritten elements they follow

    def problem(self) -> Problem | None:
        """The first that shows, since it may bring about the others."""
        try:
            return self._problem()
        except _StrayWriteError as error:
            return error.problem
        finally:
            self._stage = None

    def _problem(self) -> Problem | None:
        self.results, everywhere = self._launched(), range(len(self._regions))
        for how, repeat in reversed(self._repeats.items()):
            if (problem := self._variation(self._launched(run=repeat), how)) is not None:
                return problem
        other = self._launched(everywhere, self._unwritten)
        left = {at: flags & self._is_untouched(at, other) for at, flags in self._unwritten.items()}
        if self._differences(other, left):
            beside = self._launched(everywhere) if self._unwritten else other
            if found := self._differences(beside):
                return self._confirmed(beside, everywhere, ()) or self._read_beyond(beside, found)
            if (problem := self._confirmed(other, (), self._unwritten)) is not None:
                return problem
            self._note_the_dependence(other, left)
        self._side = -1
        if found := self._differences(below := self._launched(everywhere)):
            return self._confirmed(below, everywhere, ()) or self._read_beyond(below, found)
        self.left_unwritten = {at: flags for at, flags in left.items() if flags.any()}
        return None

    def _contents(self, at: int, which: int) -> Array:
        before = self._regions[at].before
        return np.where(self._unwritten[at], made_up(OTHER_CONTENTS[which], before.dtype, before.size), before)

    def _launched(
        self,
        guards: Collection[int] = (),
        filled: Collection[int] = (),
        which: int = 0,
        run: Callable[[Stage, list[Array]], list[Array]] = Stage.launched,
    ) -> list[Array]:
        """With other `guards` around some regions, and other contents in the unwritten elements of those `filled`."""
        assert self._stage is not None
        copies = self._stage.copies
        images = [
            copy.image(self._contents(at, which) if at in filled else copy.region.before, self._side * (at in guards))
            for at, copy in enumerate(copies)
        ]
        results = run(self._stage, images)
        for copy, image, result in zip(copies, images, results, strict=True):
            if (problem := beyond_the_storage(copy.region.name, image, result, copy.storage)) is not None:
                raise _StrayWriteError(problem)
        return [result[copy.storage] for copy, result in zip(copies, results, strict=True)]

    def _is_untouched(self, at: int, other: list[Array]) -> Array:
        """It takes both launches, since a kernel may compute the marker's value."""
        return ~changes(self._regions[at].before, self.results[at]) & ~changes(self._contents(at, 0), other[at])

    def _differences(
        self, other: list[Array], left: Mapping[int, Array] | None = None, first: list[Array] | None = None
    ) -> dict[int, Array]:
        found = {at: differences((first or self.results)[at], other[at], self._freedom) for at in self._judged}
        found = {at: flags & ~left[at] if left and at in left else flags for at, flags in found.items()}
        return {at: flags for at, flags in found.items() if flags.any()}

    def _shown(self, other: list[Array], found: dict[int, Array]) -> tuple[str, Array, Array, Array]:
        """The first argument that has all of its region's differences, or else that region."""
        at, flags = next(iter(found.items()))
        region = self._regions[at]
        holders = (each for each in region.places if not (flags & ~covered([each], flags.size)).any())
        place = next(holders, Place(f"{region.name}'s storage", flags.shape, (1,), 0))
        return place.name, place.of(self.results[at]), place.of(other[at]), place.of(flags)

    def _variation(self, again: list[Array], how: str = "") -> Problem | None:
        if found := self._differences(again):
            return variation.unrepeatable(*self._shown(again, found), self._freedom, how)
        self.has_varied |= any(changes(self.results[at], again[at]).any() for at in self._judged)
        return None

    def _confirmed(self, other: list[Array], guards: Collection[int], filled: Collection[int]) -> Problem | None:
        """Returns only if both results recur, or with the problem that the first does not."""
        for _ in range(CONFIRMATIONS):
            if (problem := self._variation(self._launched())) is not None:
                return problem
            if self._differences(self._launched(guards, filled), first=other):
                raise NoJudgement(UNSTEADY, Kind.INCONCLUSIVE)
        return None

    def _read_beyond(self, beside: list[Array], found: dict[int, Array]) -> Problem:
        sources = []
        with suppress(NoJudgement):
            sources = [each.name for at, each in enumerate(self._regions) if self._differences(self._launched([at]))]
        return variation.reads_beyond(*self._shown(beside, found), sources, 3 + 2 * CONFIRMATIONS)

    def _note_the_dependence(self, other: list[Array], left: Mapping[int, Array]) -> None:
        self.dependent = self._differences(other, left)
        self.might_be = [other, self._launched((), self._unwritten, which=1)]
        for at in self._unwritten:
            if len(self._unwritten) == 1 or self._differences(self._launched((), [at]), left):
                self.sources.append(self._regions[at].name)
