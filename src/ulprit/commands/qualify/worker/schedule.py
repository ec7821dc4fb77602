"""Which case comes next. Each stream has an order that depends on nothing but its recipes, and a share of the time."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator, Mapping

from ulprit.commands.qualify.cases import SeededCase, Stream
from ulprit.commands.qualify.worker.draw import FIRST_SCENARIOS
from ulprit.commands.qualify.worker.large import LADDERS
from ulprit.commands.qualify.worker.recipes.recipe import Recipe

SHARES = {Stream.OWN: 0.6, Stream.OPS: 0.72, Stream.SOAK: 0.1, Stream.LARGE: 0.18}
SLICE = 1.0  # chosen: seconds for which a stream may run ahead
SOAK_LEAD = 2.5  # chosen: seconds, so that even a short search repeats each common op
RARER = 6  # chosen: a common op gets this many of its first rounds for each of another's


def rounds(stream: Stream, recipes: Mapping[str, Recipe], done: Mapping[str, int]) -> Iterator[SeededCase]:
    """Without end."""
    cases = [SeededCase(stream, name, dtype, 0) for name, each in recipes.items() for dtype in each.dtypes]
    cases.sort(key=lambda each: recipes[each.recipe].dtypes.index(each.dtype))  # every op's first dtype comes first

    def entry(position: int, number: int) -> tuple[int, int, int]:
        is_urgent = recipes[cases[position].recipe].is_common and number < len(FIRST_SCENARIOS)
        return (number + 1) * (1 if is_urgent else RARER), position, number

    waiting = sorted(entry(position, done.get(case.series, 0)) for position, case in enumerate(cases))
    while waiting:
        _, position, number = waiting[0]
        heapq.heapreplace(waiting, entry(position, number + 1))
        yield cases[position]._replace(round=number)


class Schedule:
    """`fits` says whether a large case has room in memory."""

    def __init__(
        self, streams: dict[Stream, Iterator[SeededCase]], seconds: float, fits: Callable[[SeededCase], bool]
    ) -> None:
        self._streams, self._fits, self._current = streams, fits, next(iter(streams))
        self._spent = {each: -SOAK_LEAD * (each is Stream.SOAK) for each in streams}
        self._for_large = seconds * SHARES[Stream.LARGE] / sum(SHARES[each] for each in streams)
        self._steps: list[tuple[float, float, SeededCase]] = []

    def climb(self, done: Mapping[str, int]) -> Iterator[SeededCase]:
        """The cheapest step first, until the next would overrun the share. A first dtype's product counts less."""
        starts = (SeededCase(Stream.LARGE, name, dtype, 0) for name, each in LADDERS.items() for dtype in each.dtypes)
        self._steps = [(0.0, 0.0, each) for each in starts if each.series not in done]
        while self._steps:
            _, expected, case = heapq.heappop(self._steps)
            if self._spent[Stream.LARGE] + expected <= self._for_large and self._fits(case):
                yield case

    def next(self) -> SeededCase | None:
        while self._spent:
            behind = min(self._spent, key=lambda each: self._spent[each] / SHARES[each])
            lead = self._spent.get(self._current, SLICE) - self._spent[behind] * SHARES[self._current] / SHARES[behind]
            self._current = behind if lead >= SLICE or self._current not in self._spent else self._current
            if (case := next(self._streams[self._current], None)) is not None:
                return case
            del self._spent[self._current]
        return None

    def charge(self, case: SeededCase, seconds: float, has_run: bool) -> None:
        if case.stream in self._spent:
            self._spent[case.stream] += seconds
        ladder = LADDERS[case.recipe] if case.stream is Stream.LARGE else None
        if ladder is not None and has_run and case.round + 1 < len(ladder.sizes):
            expected = seconds * ladder.growth(case.round + 1)
            urgency = 32 if ladder.is_product and case.dtype == ladder.dtypes[0] else 1
            heapq.heappush(self._steps, (expected / urgency, expected, case._replace(round=case.round + 1)))
