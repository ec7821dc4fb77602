"""One rank's verdict on what it got from a collective."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.judging.collectives.digests import Digest, Place, Reduction, block_length, places
from ulprit.judging.collectives.reductions import Fit, fits
from ulprit.numerics.formats import format_of
from ulprit.report.ledger import Method
from ulprit.verdicts import Example, Judgement, Kind, Problem, Verdict

Pieces = Mapping[Place, Digest]
MOST_NAMED = 8  # chosen: ranks in one sentence
# Chosen. So many errors of so many times their allowance seldom equal one rank's contribution by chance.
SHARP_ERRORS, SHARP = 3, 16.0
DIFFERENT_CALLS = "the ranks noted different calls, sizes or dtypes under one number"


@dataclass(frozen=True)
class Notes:
    """Of one call, by rank within the group. `gave` has every rank that this one depends on, and `got` those known."""

    reduction: Reduction | None
    seed: int
    own: int
    members: Sequence[int]  # their global ranks, by which they are named
    gave: Mapping[int, Pieces]
    got: Mapping[int, Pieces]

    def named(self, ranks: Iterable[int]) -> str:
        return named(self.members[each] for each in ranks)

    def given(self, place: Place) -> list[Digest]:
        got = self.got[self.own][place]
        found = [self.gave[each].get(place) for each in senders(place, len(self.members))]
        alike = [each for each in found if each is not None and each.size == got.size]
        if len(alike) < len(found):
            raise NoJudgement(DIFFERENT_CALLS, Kind.INCONCLUSIVE)
        for rank, each in zip(senders(place, len(self.members)), alike, strict=True):
            if each.dtype != got.dtype:
                own, other = self.named([self.own]), self.named([rank])
                reason = f"{own} takes for {got.dtype} what {other} gave as {each.dtype}, and nothing converts it"
                raise NoJudgement(reason, Kind.INCONCLUSIVE)
        return alike

    def copies(self, place: Place) -> dict[int, Digest]:
        """What each rank got there."""
        return {rank: pieces[place] for rank, pieces in sorted(self.got.items()) if place in pieces}


@dataclass(frozen=True)
class Outcome:
    judgement: Judgement
    method: Method = Method.FULL
    missable: float | None = None  # the largest error in one element that would pass, over its block's typical size
    blamed: int | None = None  # the one rank whose data a bug is shown to be in


def named(ranks: Iterable[int]) -> str:
    *most, last = numbers = [str(each) for each in sorted(ranks)]
    if len(numbers) > MOST_NAMED:
        most, last = numbers[:MOST_NAMED], f"{len(numbers) - MOST_NAMED} more"
    return f"ranks {', '.join(most)} and {last}" if most else f"rank {last}"


def senders(place: Place, size: int) -> Sequence[int]:
    return range(size) if place.sender is None else [place.sender]


def judge(notes: Notes) -> Outcome:
    with np.errstate(all="ignore"):
        outcomes = [(_reduced if place.sender is None else _moved)(notes, place) for place in notes.got[notes.own]]
    methods = {each.method for each in outcomes}
    return Outcome(
        Judgement.combine(each.judgement for each in outcomes),
        next((each for each in (Method.SAMPLE, Method.CHECKSUM) if each in methods), Method.FULL),
        max((each.missable for each in outcomes if each.missable is not None), default=None),
        next((each.blamed for each in outcomes if each.judgement.verdict is Verdict.BUG), None),
    )


def _bug(summary: str, evidence: Iterable[str], example: Example | None = None) -> Judgement:
    return Judgement.of(Problem(Verdict.BUG, Kind.WRONG_RESULT, summary, example, list(filter(None, evidence))))


def _moved(notes: Notes, place: Place) -> Outcome:
    got, (given,) = notes.got[notes.own][place], notes.given(place)
    if got.fingerprint == given.fingerprint:
        return Outcome(Judgement(Verdict.EXACT))
    sender = "it" if place.sender == notes.own else notes.named(senders(place, len(notes.members)))
    twins = [
        f"it is what {notes.named([rank])} sent" + ("" if at.receiver is None else f" to {notes.named([at.receiver])}")
        for rank, pieces in sorted(notes.gave.items())
        for at, each in pieces.items()
        if each.fingerprint == got.fingerprint
    ]
    right = [rank for rank, each in notes.copies(place).items() if each.fingerprint == given.fingerprint]
    summary = f"{notes.named([notes.own])} got other data than {sender} sent"
    return Outcome(
        _bug(summary, [f"the piece has {got.size:,} bytes", *twins[:1], *_elsewhere(notes, place, right)]),
        blamed=notes.own,
    )


def _elsewhere(notes: Notes, place: Place, right: list[int]) -> list[str]:
    """How the other ranks fared with the same piece."""
    if place.receiver is not None:
        return []
    copies = notes.copies(place)
    own = copies.pop(notes.own)
    same = [rank for rank, each in copies.items() if each.fingerprint == own.fingerprint]
    groups = {
        "got the same wrong data": same,
        "got a sound result": right,
        "got other wrong data": set(copies) - {*same, *right},
        "left no note of the result": set(range(len(notes.members))) - set(notes.got),
    }
    return [f"{notes.named(ranks)} {words}" for words, ranks in groups.items() if ranks]


def _is_wrong(found: list[Fit]) -> bool:
    return any(each.wrong.any() for each in found)


def _reduced(notes: Notes, place: Place) -> Outcome:
    assert notes.reduction is not None
    got, given = notes.got[notes.own][place], notes.given(place)
    found = fits(notes.reduction, given, got)
    others = {
        rank: each
        for rank, each in notes.copies(place).items()
        if each.fingerprint != got.fingerprint and (each.size, each.dtype) == (got.size, got.dtype)
    }
    sound = [rank for rank, each in others.items() if not _is_wrong(fits(notes.reduction, given, each))]
    if _is_wrong(found) and not others and not _is_wrong(fits(notes.reduction, given, got, truncates=True)):
        return Outcome(_doubt(notes, got, found))
    if _is_wrong(found):
        return _wrong_reduction(notes, place, found, sound)
    if sound and (disagreement := _disagreement(notes, place, sound)) is not None:
        return disagreement
    if any(each.undecided.any() for each in found):
        reason = "infinities, NaN or values at the end of the dtype's range hide some of its elements"
        return Outcome(Judgement.unchecked(Kind.INCONCLUSIVE, reason))
    rounds = format_of(got.dtype) is not None and notes.reduction not in (Reduction.MIN, Reduction.MAX)
    closeness = max(float(each.ratios.max(initial=0.0)) for each in found)
    passed = Judgement(Verdict.ROUNDING if rounds or not got.is_whole else Verdict.EXACT, closeness=closeness)
    if got.blocks is None:
        return Outcome(passed, Method.FULL if got.is_whole else Method.SAMPLE)
    return Outcome(passed, Method.CHECKSUM, _missable(got, found[1]) if rounds else 0.0)


def _doubt(notes: Notes, got: Digest, found: list[Fit]) -> Judgement:
    """Digests do not show the shape of the error, which would tell that shortcut from a fault."""
    reason = "it errs by more than rounding to nearest allows, but no more than a backend that truncates would"
    example = _example(got, found[0], notes.seed)
    return Judgement.of(Problem(Verdict.UNCHECKED, Kind.INCONCLUSIVE, reason, example, [_extent(got, found)]))


def _missable(got: Digest, fit: Fit) -> float:
    """An error passes only if it is within the allowance of what rounding has added to the checksum."""
    assert got.blocks is not None
    typical = got.blocks[1] / np.sqrt(block_length(got.size, got.blocks.shape[1]))
    return float(((fit.allowance + np.abs(fit.got - fit.expected)) / typical)[typical > 0].max(initial=0.0))


def _disagreement(notes: Notes, place: Place, sound: list[int]) -> Outcome | None:
    """An all-reduce promises every rank the same bits. `sound` got others, which are within the allowance too."""
    copies, size = notes.copies(place), len(notes.members)
    common, count = Counter(each.fingerprint for each in copies.values()).most_common(1)[0]
    evidence = ["an all-reduce has to give every rank the same bits", "by its digest alone, each result would pass"]
    if 2 * count <= size:
        summary = f"{notes.named([notes.own, *sound])} did not all get the same bits, and nothing shows whose are wrong"
        return Outcome(_bug(summary, evidence))
    if common == copies[notes.own].fingerprint:
        return None
    rest = notes.named(rank for rank, each in copies.items() if each.fingerprint == common)
    summary = f"{notes.named([notes.own])} got other bits than {rest}, which agree"
    return Outcome(_bug(summary, evidence), blamed=notes.own)


def _wrong_reduction(notes: Notes, place: Place, found: list[Fit], sound: list[int]) -> Outcome:
    got, size = notes.got[notes.own][place], len(notes.members)
    is_common = size > 1 and [each.fingerprint for each in notes.copies(place).values()] == [got.fingerprint] * size
    summary = f"all {size} ranks got the same" if is_common else f"{notes.named([notes.own])} got a"
    summary += f" wrong {'average' if notes.reduction is Reduction.AVG else notes.reduction}"
    evidence, is_a_sum = [_extent(got, found)], notes.reduction in (Reduction.SUM, Reduction.AVG) and size > 1
    if causes := _causes(notes, place, found) if is_a_sum else {}:
        told = [f"{'one of ' * (len(ranks) > 1)}{notes.named(ranks)} was {words}" for words, ranks in causes.items()]
        summary += f": it is as if the contribution of {', or that of '.join(told)}"
    elif is_a_sum:
        evidence.append("no one rank's contribution, lost or doubled, explains the error")
    if got.fingerprint == notes.gave[notes.own][place].fingerprint:
        evidence.append(f"the result is what {notes.named([notes.own])} gave itself")
    evidence += [] if is_common else _elsewhere(notes, place, sound)
    suspects = {rank for ranks in causes.values() for rank in ranks} if is_common else {notes.own}
    example = _example(got, found[0], notes.seed) if found[0].wrong.any() else None
    return Outcome(_bug(summary, evidence, example), blamed=suspects.pop() if len(suspects) == 1 else None)


def _causes(notes: Notes, place: Place, found: list[Fit]) -> dict[str, list[int]]:
    """One has to fit wherever the sum is wrong. Unless it fits the rest too, the errors have to be sharply defined."""
    assert notes.reduction is not None
    got, given, size = notes.got[notes.own][place], notes.given(place), len(notes.members)
    is_sharp = sum(int((each.wrong & (each.ratios > SHARP)).sum()) for each in found) >= SHARP_ERRORS
    fitting: dict[str, list[int]] = {}
    for words, count in (("lost", 0), ("counted twice", 2)):
        for rank in range(size):
            tried = fits(notes.reduction, given, got, np.where(np.arange(size) == rank, count, 1))
            tried = list(map(_after_both_sums, found, tried)) if is_sharp else tried
            pairs = zip(found, tried, strict=True)
            is_left = any((old.wrong & (new.wrong | new.undecided)).any() for old, new in pairs)
            if not is_left and (is_sharp or not _is_wrong(tried)):
                fitting.setdefault(words + " in places" * _is_wrong(tried), []).append(rank)
    return fitting


def _after_both_sums(whole: Fit, tried: Fit) -> Fit:
    """A contribution may go astray after it has been added, and then leaves the roundings of the whole sum behind."""
    is_near = np.abs(tried.got - tried.expected) <= whole.allowance + tried.allowance
    return replace(tried, wrong=tried.wrong & ~(is_near & (whole.allowance > 0)))


def _extent(got: Digest, found: list[Fit]) -> str:
    sample, *blocks = found
    parts = [f"{sample.wrong.sum():,} of {len(sample.wrong):,} {'sampled ' * (not got.is_whole)}elements are wrong"]
    for fit in (each for each in blocks if each.wrong.any()):
        length, wrong, worst = block_length(got.size, len(fit.wrong)), np.flatnonzero(fit.wrong), fit.ratios.argmax()
        span = f"{wrong[0] * length:,} to {min((wrong[-1] + 1) * length, got.size) - 1:,} of {got.size:,}"
        parts = [f"the checksums of {len(wrong)} of {-(-got.size // length)} blocks are wrong, within elements {span}"]
        if np.isfinite(ratio := fit.ratios[worst]):
            parts.append(f"the worst is off by {ratio * fit.allowance[worst]:.3g}, {ratio:.3g} times its allowance")
    return "; ".join(parts)


def _example(got: Digest, fit: Fit, seed: int) -> Example:
    at = int(np.where(fit.wrong, fit.ratios, -1.0).argmax())
    index, wrong = int(places(got.size, len(fit.got), seed)[at]), int(fit.wrong.sum())
    values = str(fit.got[at].item()), str(fit.expected[at].item())
    example = Example("the flattened result", [index], *values, wrong, len(fit.got))
    if not np.isfinite(ratio := float(fit.ratios[at])):
        return example
    allowance = float(fit.allowance[at])
    return replace(example, error=ratio * allowance, allowance=allowance, error_over_allowance=ratio)
