"""Screens for work that comes whole, like a JAX executable: a repeat and a known answer, compared on the device."""

from __future__ import annotations

import math
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from ulprit.judging.problems import presumed_after
from ulprit.numerics.formats import Array, is_float
from ulprit.rules.rule import Reference
from ulprit.session.budget import Account, Budget
from ulprit.session.cadence import CALL, LONGEST_PERIOD, REPLAY_PERIOD, Cadence
from ulprit.session.limits import ORDINARY, USELESS, Limit
from ulprit.verdicts import Judgement, Kind, Verdict

# Chosen. The host judges calls that raised no suspicion for 10 s, and then for this share of the time.
AUDIT_PERCENT, AUDIT_RESERVE_SECONDS = 5, 200.0
KEPT_ANSWERS, LEAST_ANSWER = 2**28, 2**18  # chosen: bytes of the device's memory, and what any answer counts as
OF_THE_VALUES = {Kind.INCONCLUSIVE, Kind.REDUCED_PRECISION, Kind.UNSTABLE_ALGORITHM}  # which leave room for a bug
ON_A_REPEAT = "this result is of ulprit's own repeat of the call, on copies of the same inputs"
ON_A_REPLAY = (
    "this result is of ulprit's own replay of a call like it, which gave other bits earlier in the run. "
    "It counts as one call here, and the program's calls before it may have been wrong unseen"
)

Arrays = Sequence[Any]  # on the device


class Resident(Protocol):
    """A computation as its device runs it. Calls share a profile if they have the same `code` and `place`."""

    code: Any
    is_repeatable: bool

    def place(self, args: Arrays) -> Hashable: ...

    def saved(self, args: Arrays) -> Arrays:
        """They outlast the call."""

    def copied(self, arrays: Arrays) -> Arrays:
        """They outlast the program's own."""

    def again(self, args: Arrays) -> Arrays: ...

    def gap(self, results: Arrays, others: Arrays) -> float:
        """Zero only for the same bits. Otherwise the largest difference in any array, over its largest element."""

    def are_dull(self, results: Arrays) -> bool:
        """As `answers.are_dull`. The host has just read them."""

    def ranges(self, args: Arrays) -> dict[int, Sequence[float]]:
        """The `range_of` each one of floating point."""


def size_in_bytes(arrays: Arrays) -> int:
    return sum(getattr(each, "nbytes", 0) for each in arrays)


def range_of(library: Any, array: Any) -> Sequence[Any]:
    """Its largest finite size, and 2 if it has other elements too. `library` is NumPy or one like it."""
    finite = library.isfinite(array)
    return library.max(library.abs(array), where=finite, initial=0), library.where(finite.all(), 0, 2)


@dataclass(frozen=True)
class Run:
    args: Arrays
    results: Arrays

    @property
    def nbytes(self) -> int:
        return size_in_bytes([*self.args, *self.results])


@dataclass(eq=False)
class Profile:
    is_new: bool = True
    presumed: Judgement | None = None  # of calls that raise no suspicion. None: it is not screened
    reference: Reference | None = None
    answer: Run | None = None
    gap: Limit = field(default_factory=lambda: Limit(0.0, USELESS))
    ranges: dict[tuple[int, int], Limit] = field(default_factory=dict)
    varies: bool = False  # lawfully
    is_in_doubt: bool = False  # the host has had no time for its latest suspicion
    failures: int = 0  # of screens in a row, as for lack of memory
    passes: int = 0  # calls that may go by before the next screen
    unanswered: int = 0  # calls since the known answer was replayed

    def range(self, position: int, which: int) -> Limit:
        return self.ranges.setdefault((position, which), Limit(0.0, math.inf))


@dataclass(frozen=True)
class Suspicion:
    """`differing` are ulprit's own runs, each with its gap and a sentence on where it comes from."""

    differing: list[tuple[Run, float, str]]
    is_for_the_host: bool


class Payer:
    """To a budget, it stands for work that has no `code` of its own."""


class Screens:
    def __init__(self, budget: Budget | None) -> None:
        self._profiles: weakref.WeakKeyDictionary[Any, dict[Hashable, Profile]] = weakref.WeakKeyDictionary()
        self.unscreened: defaultdict[str, Payer] = defaultdict(Payer)  # by op
        self._cadence, self._has_a_budget = Cadence(), budget is not None
        self._answers: OrderedDict[Profile, int] = OrderedDict()  # with their bytes, the latest in use last
        self.audits = Account(AUDIT_PERCENT, AUDIT_RESERVE_SECONDS) if budget is None else Account(budget.percent / 5)

    def profile(self, code: Any, place: Hashable) -> Profile:
        places = self._profiles.setdefault(code, {})
        return places.get(place) or places.setdefault(place, Profile())

    def adopt(self, profile: Profile, resident: Resident, run: Run, inputs: Sequence[Array], found: Judgement) -> None:
        """The host has judged this run, whose arguments are those `inputs`."""
        profile.presumed, profile.is_in_doubt, profile.unanswered = None, False, 0
        if found.verdict is Verdict.BUG or not {each.kind for each in found.problems} <= OF_THE_VALUES:
            return
        for position, array in enumerate(inputs):
            for which, reading in enumerate(range_of(np, array) if is_float(array) else ()):
                profile.range(position, which).clear(float(reading), at_once=True)
        if run.nbytes <= KEPT_ANSWERS and (profile.answer is None or not resident.are_dull(run.results)):
            self._keep(profile, Run(resident.copied(run.args), resident.copied(run.results)))
        profile.presumed = presumed_after(found)

    def _keep(self, profile: Profile, answer: Run) -> None:
        profile.answer, self._answers[profile] = answer, max(answer.nbytes, LEAST_ANSWER)
        self._answers.move_to_end(profile)
        while sum(self._answers.values()) > KEPT_ANSWERS:
            self._answers.popitem(last=False)[0].answer = None

    def look_at(self, profile: Profile, resident: Resident, run: Run) -> Suspicion:
        """Screens the program's run, and sets how many of the next go by."""
        own = [(Run(run.args, resident.again(run.args)), run.results, ON_A_REPEAT)]
        profile.unanswered += LONGEST_PERIOD if self._has_a_budget else 1
        is_due = profile.unanswered >= REPLAY_PERIOD
        if is_due and (answer := profile.answer) is not None:
            own.append((Run(answer.args, resident.again(answer.args)), answer.results, ON_A_REPLAY))
            self._keep(profile, answer)
            profile.unanswered, is_due = 0, False
        gaps = [(each, resident.gap(each.results, others), how) for each, others, how in own]
        are_usual = [
            profile.range(position, which).admits(reading) or reading <= ORDINARY
            for position, readings in resident.ranges(run.args).items()
            for which, reading in enumerate(readings)
        ]
        period = 1 if self._has_a_budget else self._cadence.calls_until_the_next(CALL + 4 * run.nbytes, 0)
        profile.passes = period - 1 if is_due else min(period, REPLAY_PERIOD - profile.unanswered) - 1
        differing = [each for each in gaps if not profile.gap.admits(each[1])]
        return Suspicion(differing, bool(differing) or is_due or profile.is_in_doubt or not all(are_usual))
