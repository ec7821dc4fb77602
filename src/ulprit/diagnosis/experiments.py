"""Runs trials within a time budget, often enough for the fault's rate, and only if they are valid calls."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from scipy import special

from ulprit.containment import clock
from ulprit.diagnosis.trial import HOST, Trial
from ulprit.numerics.comparison import Measure
from ulprit.numerics.formats import Array, widen
from ulprit.report.diagnosis import Rate

ENOUGH_FAILURES = 20  # they give the rate to within about a half
MOST_REPEATS = 3000  # they rule out a rate of 1 in 400, at the chance of `MISSED`
RATE_COST = 2  # chosen: a few repeats, in units of one judged run: those that give the same bits are not judged again
PROVISIONAL_RUNS = 2  # chosen: until a rate is known
MISSED = 0.001  # chosen: the chance that repeats at the lowest plausible rate all pass
CLEAR = 16  # chosen: error over allowance
CHEAP_ELEMENTS = 2**20  # chosen: up to here a trial is run without a look at the time it takes
CHECKED_ELEMENTS = 2**18  # chosen: up to here, a change of shape is tried on the host before it counts as valid


@dataclass(frozen=True)
class Misfit:
    """The worst element of a failing run, with what a script needs to test for it."""

    output: str
    index: tuple[int, ...]
    expected: complex
    error: float
    allowance: float
    largest_allowance: float
    difference: complex | None  # got minus expected, if it has one size in all wrong elements
    is_property: bool

    @staticmethod
    def of(measure: Measure) -> Misfit:
        index = np.unravel_index(np.argmax(measure.ratio), measure.ratio.shape)
        errors, expected = measure.error[measure.wrong], widen(np.asarray(measure.expected[index])).item()
        with np.errstate(all="ignore"):
            is_even = errors.size > 0 and bool(np.ptp(errors) <= 0.1 * errors.max() < math.inf)
        return Misfit(
            measure.name,
            measure.place(index),
            expected,
            float(measure.error[index]),
            float(measure.allowance[index]),
            float(np.max(measure.allowance)),
            widen(np.asarray(measure.got[index])).item() - expected if is_even else None,
            measure.is_property,
        )

    @staticmethod
    def without_measure() -> Misfit:
        """For a failure that no element shows, like a wrong shape."""
        return Misfit("", (), 0, math.inf, 0.0, 0.0, None, is_property=False)

    @staticmethod
    def of_one_term(like: Misfit | None) -> Misfit:
        """What to look for on factors of ±1, where sums are exact."""
        return replace(like or Misfit.without_measure(), error=1.0, allowance=0.1, largest_allowance=0.1)

    @property
    def ratio(self) -> float:
        return self.error / self.allowance if self.allowance else math.inf


@dataclass(frozen=True)
class TrialOutcome:
    """What the repeats of one trial showed. With no run at all, nothing is known."""

    runs: int = 0
    failures: int = 0  # runs with the failure under study, visible in their own results
    misfit: Misfit | None = None
    is_hidden: bool = False  # the kernel failed the exact witness, although these values do not show it
    is_otherwise_wrong: bool = False
    is_imprecise: bool = False  # where the failure under study is a bug
    is_complete: bool = False  # it was repeated as often as was asked

    @property
    def is_wrong(self) -> bool:
        return self.failures > 0 or self.is_hidden

    @property
    def is_acceptable(self) -> bool:
        return self.is_complete and not (self.is_wrong or self.is_otherwise_wrong)

    @property
    def is_right(self) -> bool:
        return self.is_acceptable and not self.is_imprecise


@dataclass(frozen=True)
class Setting:
    """A setting of the framework that selects kernels: its value in the program, and another."""

    name: str
    value: Any
    other: Any
    as_trigger: str
    as_workaround: str


@dataclass(frozen=True)
class Subject:
    """The failing call, as a frontend hands it over."""

    trial: Trial
    values: Mapping[str, Array]
    seconds: float  # that running and judging it took
    misfit: Misfit | None = None
    factors: Sequence[str] = ()  # the operands that are multiplied and summed
    addends: Sequence[str] = ()
    settings: Sequence[Setting] = ()
    other_devices: Sequence[str] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of the arguments that may be left out
    is_wrong_result: bool = False  # as opposed to a broken contract, or lost precision
    is_random: bool = False
    is_elementwise: bool = False
    is_imprecise: bool = False
    is_derivative: bool = False  # the formula is under study, and the op itself is right
    has_linked_inputs: bool = False  # they must agree with each other, like a backward op's saved results
    dislikes_ties: bool = False
    has_strides: bool = True
    defines_every_call: bool = False  # that has valid shapes, so no changed call is nonsense
    may_resize: bool = True  # not where a kernel that crashes on another size would end the program


class Harness(Protocol):
    """A way of running trials. A trial on the host must not be able to harm the program."""

    def has_valid_shapes(self, trial: Trial) -> bool: ...

    def run(self, trial: Trial, runs: int, failures: int, deadline: float) -> TrialOutcome:
        """Repeat until there are that many runs or failures, or until `clock.monotonic()` passes the deadline."""


def rate_of(failures: int, runs: int) -> Rate:
    low = special.betaincinv(failures, runs - failures + 1, 0.025) if failures else 0.0
    high = special.betaincinv(failures + 1, runs - failures, 0.975) if failures < runs else 1.0
    return Rate(failures, runs, float(low), float(high))


@dataclass
class Experiments:
    harness: Harness
    subject: Subject
    budget: float
    rate: Rate | None = None  # of the trial that is being worked on
    has_recurred: bool = False
    ran_out: bool = False  # some experiment was left out or cut short for lack of time
    _outcomes: dict[Trial, TrialOutcome] = field(default_factory=dict)
    _controls: dict[Trial, TrialOutcome] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.deadline = clock.monotonic() + self.budget
        self.clarity = min(CLEAR, self.subject.misfit.ratio / 2) if self.subject.misfit else 1.0
        if self.subject.misfit is not None:  # the program has run it, and it may be too large to run again
            self._outcomes[self.subject.trial] = TrialOutcome(1, 1, self.subject.misfit, is_complete=True)

    @contextmanager
    def share(self, part: float) -> Iterator[None]:
        """Lets one step take at most this part of the time that is left."""
        whole, now = self.deadline, clock.monotonic()
        self.deadline = now + part * (whole - now)
        try:
            yield
        finally:
            self.deadline = whole

    @property
    def repeats(self) -> int:
        """How many passes in a row rule the fault out: ln(0.001) / ln(1 − p), at the low end p of its rate."""
        chance = self.rate.low if self.rate and self.rate.low else rate_of(1, 1).low
        return min(MOST_REPEATS, math.ceil(math.log(MISSED) / math.log1p(-chance)))

    def measure_rate(self, trial: Trial) -> TrialOutcome:
        if not self._has_time(RATE_COST * trial.elements):
            return TrialOutcome()
        outcome = self._run(trial, MOST_REPEATS, ENOUGH_FAILURES)
        if outcome.runs:
            self.rate = rate_of(outcome.failures, outcome.runs)
        if outcome.failures:
            self._outcomes[trial] = outcome
        return outcome

    def outcome(self, trial: Trial, runs: int | None = None) -> TrialOutcome:
        # Until a rate is known, a pass only steers the search, and is not reported.
        runs, known = runs or (self.repeats if self.rate else PROVISIONAL_RUNS), self._outcomes.get(trial)
        if known is None or (known.runs < runs and not (known.failures or known.is_otherwise_wrong)):
            known = self._outcomes[trial] = self._guarded(trial, runs)
        return known

    def shows(self, trial: Trial, runs: int | None = None) -> bool:
        """Whether it fails visibly, and about as clearly as the program's call or far beyond the allowance."""
        misfit = self.outcome(trial, runs).misfit
        return misfit is not None and misfit.ratio >= self.clarity

    def is_valid(self, trial: Trial) -> bool:
        """Some shape functions check little, so a small trial is also put to the host's kernel."""
        if not self._has_time(0) or not self.harness.has_valid_shapes(trial):
            return False
        return trial.elements > CHECKED_ELEMENTS or self._is_lawful(trial)

    def _guarded(self, trial: Trial, runs: int) -> TrialOutcome:
        """A changed call may be nonsense. That could crash a device, and any kernel may get nonsense wrong."""
        if trial.content == self.subject.trial.content:
            return self._run(trial, runs)
        if not self._has_time(trial.elements) or not self.harness.has_valid_shapes(trial):
            return TrialOutcome()
        if trial.elements > CHECKED_ELEMENTS // 4 and all(each.name in self._summands for each in trial.operands):
            return self._run(trial, runs)  # a product takes any values, and its shapes have been checked
        if trial.device != HOST:
            return self._run(trial, runs) if self._is_lawful(trial) else TrialOutcome()
        outcome = self._run(trial, runs)
        return outcome if not outcome.is_wrong or self._is_lawful(trial) else TrialOutcome()

    def _is_lawful(self, trial: Trial) -> bool:
        """Whether some other kernel gets it right. Where none gets even the program's call right, that says nothing."""
        if self.subject.is_derivative or self.subject.defines_every_call:
            return True
        if any(self.control(each).is_acceptable for each in self._stand_ins(trial)):
            return True
        if self._has_a_control or not self._has_time(0):
            return False
        has_indices = any(each.is_index and each.shape for each in trial.operands)
        if trial.device != HOST and not self.control(trial.on_host()).runs:  # the host lacks the op, or refuses this
            return not (has_indices or self.subject.has_linked_inputs or self._host_has_the_op)
        if not self.control(trial.on_host()).runs:
            return False
        return not self.subject.has_linked_inputs or all(each.fill is None for each in trial.operands if each.is_index)

    @property
    def _summands(self) -> Sequence[str]:
        return () if self.subject.has_linked_inputs else (*self.subject.factors, *self.subject.addends)

    @cached_property
    def _has_a_control(self) -> bool:
        stand_ins = self._stand_ins(self.subject.trial)
        return self.subject.trial.elements > CHEAP_ELEMENTS or any(
            self.control(each).is_acceptable for each in stand_ins
        )

    @cached_property
    def _host_has_the_op(self) -> bool:
        return self.control(self.subject.trial.on_host()).runs > 0

    def _stand_ins(self, trial: Trial) -> list[Trial]:
        host = replace(trial.on_host(), settings=())
        return [each for each in dict.fromkeys([host, host.widened(), host.widened().plain()]) if each != trial]

    def control(self, trial: Trial) -> TrialOutcome:
        """One run on the host."""
        if trial not in self._controls:
            outcome = self._run(trial, 1)
            if not (outcome.runs or self._has_time(trial.elements)):
                return outcome
            self._controls[trial] = outcome
        return self._controls[trial]

    def _has_time(self, elements: int) -> bool:
        share = elements / max(self.subject.trial.elements, 1)
        expected = self.subject.seconds * share if elements > CHEAP_ELEMENTS else 0.0
        fits = clock.monotonic() + expected < self.deadline
        self.ran_out = self.ran_out or not fits
        return fits

    def _run(self, trial: Trial, runs: int, failures: int = 1) -> TrialOutcome:
        if not self._has_time(trial.elements):
            return TrialOutcome()
        outcome = self.harness.run(trial, runs, failures, self.deadline)
        self.has_recurred = self.has_recurred or (outcome.failures > 0 and trial.device == self.subject.trial.device)
        if not outcome.is_complete and (failures == 1 or not outcome.runs):
            self._has_time(0)
        return outcome
