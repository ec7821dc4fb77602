"""The words in which every part of ulprit states a result."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ulprit.numerics.comparison import Measure


class Word(str, Enum):
    """An enumeration whose members compare equal to their strings, and print as them."""

    def __str__(self) -> str:
        return str(self.value)

    def __repr__(self) -> str:
        return repr(self.value)

    __hash__ = str.__hash__  # Enum's own is written in Python, and these are in the key of every call


class Verdict(Word):
    """What a result amounts to. Members are ordered from the worst to no judgement at all."""

    BUG = "bug"
    IMPRECISE = "imprecise"
    ROUNDING = "rounding"
    EXACT = "exact"
    UNCHECKED = "unchecked"

    @property
    def rank(self) -> int:
        return list(Verdict).index(self)


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """The worst verdict reached, which is `unchecked` only when nothing was checked."""
    return min(verdicts, key=lambda verdict: verdict.rank, default=Verdict.UNCHECKED)


class Kind(Word):
    """How a result is wrong, or why it got no judgement."""

    WRONG_RESULT = "wrong-result"
    MUTATED_INPUT = "mutated-input"
    ALIASED_OUTPUT = "aliased-output"
    STRAY_WRITE = "stray-write"
    UNWRITTEN_OUTPUT = "unwritten-output"
    UNINITIALIZED_READ = "uninitialized-read"
    NON_FINITE = "non-finite"
    WRONG_METADATA = "wrong-metadata"
    WRONG_GRADIENT = "wrong-gradient"
    DIFFERENT_FORMULA = "different-formula"
    DIFFERENT_DATA = "different-data"
    CRASH = "crash"
    HANG = "hang"
    REDUCED_PRECISION = "reduced-precision"
    UNSTABLE_ALGORITHM = "unstable-algorithm"
    NO_REFERENCE = "no-reference"
    INCONCLUSIVE = "inconclusive"
    NOT_OBSERVABLE = "not-observable"
    SKIPPED = "skipped"
    TOO_LARGE = "too-large"
    CHECK_FAILED = "check-failed"


class Cause(Word):
    """The family of shortcut behind an `imprecise` result, which tells what switch to look at."""

    OPERANDS = "narrow-operands"
    ACCUMULATOR = "narrow-accumulator"
    INTERMEDIATES = "narrow-intermediates"
    STORAGE = "narrow-storage"
    LONG_SUM = "long-sum"
    FLUSH = "flush-to-zero"
    ROUNDING_MODE = "rounding-mode"
    OVERFLOW = "intermediate-overflow"
    FORMULA = "unstable-formula"
    APPROXIMATION = "approximation"
    REPLAY = "changed-replay"  # of a doubt that comes from a known answer, and from no call of the program
    INTERNAL = "internal-error"  # of a failed check, which unlike a lack of memory is no known limit


class Circumstance(Enum):
    """What a later stage has to know of a problem, beyond its kind."""

    EARLIER_RESULT = auto()  # it shares memory with that, and not with an input
    FORWARD_MODE = auto()  # of a derivative
    ON_MARKERS = auto()  # the call reads memory that was never written, and that ulprit has marked


@dataclass(frozen=True)
class Example:
    """The worst element of one array. Values are text, since JSON has no NaN, complex or 64-bit integer."""

    array: str
    index: list[int]
    got: str
    expected: str
    wrong: int
    elements: int
    error: float | None = None
    allowance: float | None = None
    error_over_allowance: float | None = None


@dataclass(frozen=True)
class Problem:
    """One thing that is wrong with a call, or the reason why it could not be judged."""

    verdict: Verdict
    kind: Kind
    summary: str
    example: Example | None = None
    evidence: list[str] = field(default_factory=list)
    cause: Cause | None = None
    bits_lost: int | None = None
    culprit: str | None = None  # another op than the one that was being checked
    measure: Measure | None = field(default=None, compare=False, repr=False)  # may view the program's live memory
    circumstance: Circumstance | None = None
    is_on_witness: bool = False  # the measure is of the exact witness, and the call's own values hide the fault

    @property
    def is_a_doubt(self) -> bool:
        """Whether a result errs by more than rounding, where nothing tells a shortcut from a mistake."""
        return self.verdict is Verdict.UNCHECKED and self.example is not None

    @property
    def is_a_fault(self) -> bool:
        """A bug, or a visible loss of precision that no setting asks for. These are diagnosed and healed."""
        if self.verdict is Verdict.IMPRECISE and self.measure is not None:
            is_asked_for = self.cause in (Cause.OPERANDS, Cause.FLUSH, Cause.ROUNDING_MODE)
            return not is_asked_for and bool(self.measure.wrong.any())
        return self.verdict is Verdict.BUG


@dataclass(frozen=True)
class Judgement:
    """The outcome for one call."""

    verdict: Verdict
    problems: tuple[Problem, ...] = ()
    closeness: float = field(default=0.0, compare=False)  # the largest error over allowance of a call that passed
    is_sample: bool = field(default=False, compare=False)  # only some of its elements were judged

    @staticmethod
    def of(*problems: Problem) -> Judgement:
        return Judgement(worst(problem.verdict for problem in problems), problems)

    @staticmethod
    def unchecked(kind: Kind, reason: str) -> Judgement:
        return Judgement.of(Problem(Verdict.UNCHECKED, kind, reason))

    @staticmethod
    def failed(reason: str) -> Judgement:
        return Judgement.of(Problem(Verdict.UNCHECKED, Kind.CHECK_FAILED, reason, cause=Cause.INTERNAL))

    @staticmethod
    def combine(parts: Iterable[Judgement]) -> Judgement:
        """One outcome for a call judged in parts. A part without judgement keeps the whole from passing."""
        parts = list(parts)
        problems: dict[tuple[Verdict, Kind], Problem] = {}
        for part in parts:
            for problem in part.problems:
                problems.setdefault((problem.verdict, problem.kind), problem)
        is_sample = any(part.is_sample for part in parts)
        if problems:
            return replace(Judgement.of(*problems.values()), is_sample=is_sample)
        verdict = worst(part.verdict for part in parts) if parts else Verdict.EXACT
        return Judgement(verdict, (), max((part.closeness for part in parts), default=0.0), is_sample)
