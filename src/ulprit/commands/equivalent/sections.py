"""What follows the findings: the real results, the casts, the first other pick, and the picture."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ulprit.judging.shadow.accuracy import Accuracy
from ulprit.judging.shadow.comparison import Comparison
from ulprit.judging.shadow.likeness import agree, gap
from ulprit.judging.shadow.outcome import SIDES, Outcome, describe
from ulprit.judging.shadow.picks import Flip
from ulprit.judging.shadow.recording import Place
from ulprit.report.findings import Where
from ulprit.report.sections import Curve, Plot, Section
from ulprit.report.text import plural
from ulprit.verdicts import Verdict

MOST_POINTS, MOST_ROUNDINGS, MOST_NAMES = 400, 8, 6  # chosen: what a page and a screen hold
LEAST_SHOWN = 1e-17  # a difference of zero is drawn here, below float64's last digit


@dataclass(frozen=True)
class Rounding:
    """`cost` is the difference that it makes where the two next agree, over the size of the values there."""

    summary: str
    where: Where | None
    module: str | None
    cost: float


def of(outcome: Outcome, root: Path, screened: Sequence[str]) -> Iterator[Section]:
    """`screened` are the sides whose kernels were not checked one by one."""
    if (found := outcome.comparison) is None:
        return
    section = _real_results(outcome, found)
    note = (
        f"Samples of each step raised no suspicion, so the kernels of the {' and the '.join(screened)} were not checked"
    )
    yield replace(
        section, lines=[*section.lines, *[f"{note} one by one. Inside ulprit.check() they are."] * bool(screened)]
    )
    if own := roundings(outcome, root):
        lines = [f"{each.summary}: costs {each.cost:.2g}{_at(each)}" for each in own[:MOST_ROUNDINGS]]
        lines += [f"and {len(own) - MOST_ROUNDINGS} more, in report.json"] * (len(own) > MOST_ROUNDINGS)
        yield Section("Where they round differently", lines)
    if outcome.flip is not None or outcome.rows:
        yield Section("Picks", [_of_picks(outcome, root)])
    left = [
        f"{name}'s {each}"
        for name, side in zip(("the candidate", "the reference"), (found.own, found.other), strict=True)
        for each in side.program.recording.left_out
    ]
    ends = zip(SIDES, found.unmatched_ends(), strict=True)
    left += dict.fromkeys(f"in the {name}, {each.name}" for name, side in ends for each in side)
    if left := [*found.unpaired_results, *left, *found.unpaired_gradients]:
        more = f"; and {len(left) - MOST_NAMES} more" * (len(left) > MOST_NAMES)
        yield Section("Not compared", ["; ".join(left[:MOST_NAMES]) + more])


def _at(each: Rounding) -> str:
    return f", in {each.module}" * bool(each.module) + f", at {each.where}" * bool(each.where)


def _real_results(outcome: Outcome, found: Comparison) -> Section:
    table = [["side", "dtype", "off by", "largest error", "in", "verdict"]]
    for name, each in zip(SIDES, outcome.accuracies, strict=True):
        if each is not None:
            table.append(
                [name, each.format.name, f"{each.error:.2g}", f"{each.largest:.2g}", each.result, _judged(each)]
            )
    lines = ["Each is against its own float64 run, by the norm of the error over that of the result."] * (
        len(table) > 1
    )
    lines += [
        f"{each.own.name} is compared with the reference's {each.other.name} in another layout."
        for each in found.pairs
        if each.own.of is None and each.alignment and not (each.alignment.is_plain or each.alignment.rows)
    ]
    lines += ["They return only integers, so what those were picked from was compared."] * (
        len(table) == 1 and bool(found.inner)
    )
    return Section("The real results", lines, table * (len(table) > 1), [_picture(outcome, found)])


def _judged(each: Accuracy) -> str:
    roundings = f"{each.error / each.format.u:.2g} times one rounding"
    if not each.is_finite:
        return "not finite"
    if each.is_exact:
        return "the true value, rounded once"
    if each.expected is None:
        return f"as the dtype gives: {roundings}"
    return f"{'as' if each.is_explained else 'MORE than'} the dtype gives: rounding each step gives {each.expected:.2g}"


def roundings(outcome: Outcome, root: Path) -> list[Rounding]:
    """The costliest first. Like ones in each layer are told once."""
    found, told = outcome.comparison, dict[object, Rounding]()

    def add(summary: str, place: Place | None, cost: float) -> None:
        at, module = (place.where(root), place.module) if place else (None, None)
        own = Rounding(summary, at, module, float(f"{cost:.3g}"))
        told.setdefault((place and (place.line, place.op), re.sub(r"\d+", "", summary)), own)

    for cast in found.casts if found else ():
        add(describe(cast), cast.step.place, cast.cost)
    for each in found.differences if found else ():
        if each.verdict in (Verdict.ROUNDING, Verdict.IMPRECISE):
            add(each.summary, each.own.at or each.other.at, each.gap)
    return sorted(told.values(), key=lambda each: -each.cost)


def place_of(flip: Flip) -> str:
    if flip.place is None:
        return f"position {flip.position}"
    return (
        f"call {flip.turn + 1} of {flip.place.op.removeprefix('aten.').partition('.')[0]}"
        + f", position {flip.position}" * any(flip.position)
    )


def _of_picks(outcome: Outcome, root: Path) -> str:
    if (flip := outcome.flip) is None:
        return f"In each of {plural(outcome.rows or 0, 'row')}, both real results have the same largest element."
    line = f" at {flip.place.where(root)}" if flip.place else ""
    notes = outcome.comparison.own.program.recording.notes.values() if outcome.comparison else ()
    led = " From there on, the candidate was given the reference's picks." * any(each.is_led for each in notes)
    return (
        f"At {place_of(flip)}{line}, the candidate picks {flip.candidate} and the reference {flip.reference}. "
        f"Their true scores are {abs(flip.margin):.2g} apart, and rounding moves that by about {flip.noise:.2g}: "
        f"{'a near-tie' if flip.is_a_near_tie else 'NOT a near-tie'}.{led}"
    )


def _picture(outcome: Outcome, found: Comparison) -> Plot:
    """A real difference is known where both sides lay a tensor out alike, since only samples are kept."""
    is_turned = found.walked is found.other
    own, other = (each.lifted.samples for each in (found.own, found.other)[:: -1 if is_turned else 1])
    matches = {b: a for a, b in found.matches.items()} if is_turned else found.matches
    terms = [each for each in matches if each.format and not (each.source or each.is_a_table) and each in found.mended]
    terms = [each for each in terms if each.step and each is each.step.results[0]]
    terms.sort(key=lambda each: each.number)
    numbers, stride = [each.number for each in terms], 1 + len(terms) // MOST_POINTS
    lifted, real = [], []
    for at, term in list(enumerate(terms))[::stride]:
        lifted.append((float(at), _height(gap(own[term], found.mended[term]))))
        partner = matches[term]
        if (
            term.sample is not None
            and partner.sample is not None
            and partner in other
            and agree(found.mended[term], other[partner])
        ):
            real.append((float(at), _height(gap(term.sample, partner.sample))))
    ticks = sorted({len(terms) * part // 3 - (part == 3) for part in range(4)}) if terms else []
    ends = [end for each in outcome.findings if each.verdict is Verdict.BUG and (end := each.ends[is_turned])]
    guides = [(float(np.searchsorted(numbers, each.number)), "they part") for each in ends[:1]]
    return Plot(
        "The difference through the layers",
        "Over the size of the values, at each tensor that both sides have. Rounding shows only in the real runs.",
        f"the {SIDES[is_turned]}'s tensors, in order",
        "difference",
        [],
        [(float(at), _label(terms[at].step.place, at)) for at in ticks if terms[at].step],  # type: ignore[union-attr]
        [(math.log10(LEAST_SHOWN), "0"), *((float(each), f"1e{each}" if each else "1") for each in (-12, -8, -4, 0))],
        guides,
        [Curve("real", real), Curve("in float64", lifted)],
    )


def _height(size: float) -> float:
    return round(math.log10(max(size, LEAST_SHOWN)), 2)


def _label(place: Place, at: int) -> str:
    """The layer's number says most, so a long path is cut behind that."""
    parts = (place.module or "").partition(" ")[0].split(".")[1:]
    numbered = (parts[max(0, index - 1) : index + 1] for index, each in enumerate(parts) if each.isdigit())
    return ".".join(next(numbered, parts[-1:]))[:16] or str(at)
