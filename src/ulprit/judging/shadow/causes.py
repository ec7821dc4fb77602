"""Names a difference, by an experiment: the one change with which the two stretches agree."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.judging.shadow import activations, masks
from ulprit.judging.shadow.floor import Floor, literal_format, scalars_of, with_scalars
from ulprit.judging.shadow.given import alignments
from ulprit.judging.shadow.likeness import agree, as_numbers, differing, hold_the_same, tamed
from ulprit.judging.shadow.numbers import are_one_constant, both, follow_their_dtypes, number, of_other_values
from ulprit.judging.shadow.program import Step, Term, map_terms
from ulprit.judging.shadow.values import Parting, Stretch
from ulprit.numerics.formats import Array, Format
from ulprit.verdicts import Kind, Verdict

MOST_EXPERIMENTS = 24  # chosen: of each kind
FEWEST_FITTED = 3  # chosen: elements that differ
SECANT_STEPS = 12  # chosen: they double the digits each, or nearly

SHAPES = {"dtype", "device", "layout", "pin_memory", "memory_format", "function"}


@dataclass(frozen=True)
class Cause:
    """In `words`, "here" is the candidate and "there" the reference. `proof` says what has been shown."""

    words: str
    proof: str
    step: Step | None = None
    other: Step | None = None
    kind: Kind = Kind.DIFFERENT_FORMULA
    verdict: Verdict = Verdict.BUG


def name_of(term: Term) -> str:
    if term.origin.step is None:
        return term.origin.name or f"a {term.origin.dtype.name}{list(term.origin.shape)} constant"
    place = term.origin.step.place
    return f"the result of {term.origin.step.name}" + f" in {place.module}" * bool(place.module)


class Causes:
    def __init__(self, parting: Parting, floor: Floor) -> None:
        self._parting, self._own, self._other, self._floor = parting, parting.own, parting.other, floor
        pairs = itertools.product(self._own.computing, self._other.computing)
        self._twins = [(a, b) for a, b in pairs if a.name == b.name and _shapes(a) == _shapes(b)][:MOST_EXPERIMENTS]

    def first(self) -> Cause | None:
        for kind in (self._masks, self._arguments, self._activations, self._inputs, self._constants, self._factor):
            with suppress(NoJudgement, ValueError, TypeError):  # an experiment may give a step what it cannot take
                if (cause := next(kind(), None)) is not None:
                    return cause
        return next(self._first_steps(), None)

    def _first_steps(self) -> Iterator[Cause]:
        """Another argument may change a shape, so that no experiment can take it."""
        own, other = (
            [e for e in each.computing if not e.results[0].is_a_table][:1] for each in (self._own, self._other)
        )
        for a, b in (pair for pair in zip(own, other, strict=False) if pair in self._twins):
            mine, theirs = _plain_arguments(a), _plain_arguments(b)
            if told := [
                f"{_label(e)} is {both(mine[e], theirs[e])}" for e in mine if mine[e] != theirs.get(e, mine[e])
            ]:
                yield Cause(f"in {a.name}, {'; '.join(told)}", "that is their first step, and may not be all", a, b)

    def _mends(self, got: Array, wanted: Array | None = None) -> bool:
        return self._floor.covers(got, self._parting.wanted if wanted is None else wanted)

    def _are_alike(self, own: float, other: float, stored: Format) -> bool:
        mine, theirs = (each.values.program.working for each in (self._own, self._other))
        return are_one_constant(own, other, stored) or follow_their_dtypes(own, other, mine, theirs)

    def _arguments(self) -> Iterator[Cause]:
        for own, other in self._twins:
            mine, theirs = _plain_arguments(own), _plain_arguments(other)
            if not (names := [each for each in mine if each in theirs and mine[each] != theirs[each]]):
                continue
            inputs = dict(zip(other.inputs, own.inputs, strict=True))
            args, options = map_terms(inputs.get, [other.args, other.options])
            swapped = replace(own, node=other.node, args=args, options=options)
            if self._mends(self._own.replayed(instead=lambda step, a=own, b=swapped: b if step is a else step)):  # type: ignore[misc]
                values = [(mine[each], theirs[each]) for each in names]
                is_lawful = all(
                    isinstance(a, float)
                    and isinstance(b, float)
                    and self._are_alike(a, b, literal_format(self._own, own))
                    for a, b in values
                )
                labels = map(_label, names)
                words = "; ".join(f"{label} is {both(*pair)}" for label, pair in zip(labels, values, strict=True))
                words = activations.difference(self._own, self._other) or f"in {own.name}, {words}"
                cause = Cause(words, "with the reference's argument, they agree", own, other)
                yield replace(cause, verdict=Verdict.ROUNDING) if is_lawful else cause

    def _masks(self) -> Iterator[Cause]:
        own, other = masks.visible(self._own, self._other), masks.visible(self._other, self._own)
        if own is None or other is None or not all(map(masks.is_one_attention, (self._own, self._other))):
            return
        if words := masks.difference(own[1], other[1]):
            yield Cause(words, "the masks were compared", own[0], other[0])
        rows = differing(self._parting.got, self._parting.wanted).any(-1)
        if (words := masks.empty_row(own[1], other[1])) and rows.mean() <= (~own[1].any(-1)).mean():
            proof = "no more rows differ than are masked entirely. Leave padded positions out of the results"
            yield Cause(f"{words}, and the two make different things of that", proof, own[0], other[0])

    def _activations(self) -> Iterator[Cause]:
        if words := activations.difference(self._own, self._other):
            yield Cause(words, "each side's values are those of that function")

    def _inputs(self) -> Iterator[Cause]:
        mine, theirs = (_operands(each) for each in (self._own, self._other))
        swaps = [
            [(a, b) for a, b in zip(own.inputs, other.inputs, strict=True) if a in mine and b in theirs]
            for own, other in self._twins
        ]
        if [each.name for each in self._own.computing] == [each.name for each in self._other.computing] and len(
            mine
        ) == len(theirs):
            swaps.append(list(zip(mine, theirs, strict=True)))
        singles = sorted(itertools.product(mine, theirs), key=lambda pair: -pair[0].size)
        for swap in [*swaps, *([each] for each in singles if each[0].is_given or each[0].is_a_table)][
            : 8 * MOST_EXPERIMENTS
        ]:
            new = {a: values for a, b in swap if (values := self._in_place_of(a, b)) is not None}
            if new and self._mends(self._own.replayed(lambda term, array, new=new: new.get(term, array))):  # type: ignore[misc]
                causes = [self._of_an_input(a, b, new[a], mine[a], theirs[b]) for a, b in swap if a in new]
                first, *rest = sorted(causes, key=lambda each: each.verdict.rank)
                more = [name_of(a) for a in new if name_of(a) not in first.words]
                yield (
                    replace(first, proof=f"with the reference's values in it and in {', '.join(more)}, they agree")
                    if rest
                    else first
                )

    def _in_place_of(self, own: Term, other: Term) -> Array | None:
        """The other's values in its shape, if they are others."""
        mine, theirs = self._own.values[own], self._other.values[other]
        if (own.format is None, own.dtype.kind == "c") != (other.format is None, other.dtype.kind == "c"):
            return None
        if mine.shape != theirs.shape:
            way = next(alignments(theirs, mine, math.inf if own.size == other.size else 0.5), None)
            theirs = mine if way is None else way.of(theirs, mine)
        return None if agree(mine, theirs) else theirs

    def _of_an_input(self, own: Term, other: Term, theirs: Array, step: Step, its_twin: Step) -> Cause:
        mine, name = self._own.values[own], name_of(own)
        kind = Kind.DIFFERENT_DATA if own.is_given and other.is_given else Kind.DIFFERENT_FORMULA
        cause = Cause(
            "",
            f"with the values of the reference's {name_of(other).removeprefix('the ')}, they agree",
            step,
            its_twin,
            kind,
        )
        if mine.ndim >= 2 and agree(mine, np.swapaxes(theirs, -1, -2)):
            return replace(cause, words=f"{name} is the other's transpose")
        if hold_the_same(mine, theirs):
            words = f"{name} has the reference's values in another order"
            return replace(cause, words=words, step=step if own.is_given else _reordering(own, step))
        if kind is Kind.DIFFERENT_FORMULA and not (own.is_a_table and other.is_a_table):
            return replace(cause, words=f"{step.name} takes {name} here, and {name_of(other)} there")
        words, verdict = of_other_values(own, mine, theirs)
        maker = own.origin.step if own.is_a_table and own.origin.step else step
        return replace(cause, words=f"{name} {words}", verdict=verdict, step=maker)

    def _constants(self) -> Iterator[Cause]:
        """A fused op hides its constants, so each is fitted."""
        theirs = {each: step for step in self._other.computing for each in scalars_of(step)}
        mine = {each: step for step in self._own.computing for each in scalars_of(step)}
        for stretch, known, others in ((self._own, mine, theirs), (self._other, theirs, mine)):
            for value, step in sorted(known.items(), key=lambda each: each[0] in others)[:MOST_EXPERIMENTS]:
                if value and (fitted := self._fitted(stretch, value, step)) is not None:
                    yield from self._of_a_constant(stretch, step, value, fitted, others)

    def _of_a_constant(
        self, stretch: Stretch, step: Step, value: float, fitted: float, others: dict[float, Step]
    ) -> Iterator[Cause]:
        """A fit has few digits where the constant has a small effect, and to one number any constant can be fitted."""
        near = (each for each in others if each != value and math.isclose(each, fitted, rel_tol=1e-3))
        written = next((each for each in near if self._mends(*self._ends(stretch, step, value, each))), None)
        if written is None and np.count_nonzero(differing(self._parting.got, self._parting.wanted)) < FEWEST_FITTED:
            return
        fitted, partner = (
            (fitted * (abs(fitted) > 1e-12 * abs(value)) + 0.0, None) if written is None else (written, others[written])
        )
        pair, steps = ((value, fitted), (step, partner)) if stretch is self._own else ((fitted, value), (partner, step))
        name = next((name for name, each in _plain_arguments(step).items() if each == value), "")
        words = f"in {step.name}, {_label(name)} is {'in effect ' * (written is None)}{both(*pair)}"
        cause = Cause(words, "with that one constant changed, they agree", *steps)
        yield (
            replace(cause, verdict=Verdict.ROUNDING) if self._are_alike(*pair, literal_format(stretch, step)) else cause
        )

    def _ends(self, stretch: Stretch, step: Step, value: float, trial: float) -> tuple[Array, Array]:
        end = stretch.replayed(instead=lambda each: with_scalars(each, {value: trial}) if each is step else each)
        return (end, self._parting.wanted) if stretch is self._own else (self._parting.got, end)

    def _fitted(self, stretch: Stretch, value: float, step: Step) -> float | None:
        parting, ends = self._parting, partial(self._ends, stretch, step, value)

        def residual(pair: tuple[Array, Array]) -> Array:
            return np.asarray(tamed(pair[0]) - tamed(pair[1])).real.ravel()

        last, trial, before = value, value * (1 + 2.0**-6), residual((parting.got, parting.wanted))
        for turn in range(SECANT_STEPS):
            now = residual(pair := ends(trial))
            slope = (now - before) / (trial - last)
            if not 0 < (squares := slope @ slope) < math.inf or abs(slope @ now) < 0.5 * math.sqrt(
                squares * (now @ now)
            ):
                return trial if turn and self._mends(*pair) else None
            last, before, trial = trial, now, trial - float(slope @ now / squares)
            trial = (
                last / 16 if trial * value < 0 and turn < 3 and abs(value) < 2**-8 else trial
            )  # an eps stays positive
            if abs(trial - last) <= 1e-10 * abs(last):
                break
        return trial if self._mends(*ends(trial)) else None

    def _factor(self) -> Iterator[Cause]:
        got, wanted = as_numbers(self._parting.got), as_numbers(self._parting.wanted)
        if got.size > 1 and (size := np.vdot(tamed(wanted), tamed(wanted)).real):
            factor = float(np.vdot(tamed(wanted), tamed(got)).real / size)
            if factor and self._mends(got / factor):
                yield Cause(f"the result is {number(factor)} times the reference's", "that holds in every element")
            if self._mends(got - (offset := float(np.mean(tamed(got) - tamed(wanted)).real))):
                yield Cause(f"the result is the reference's plus {number(offset)}", "that holds in every element")
        if hold_the_same(got, wanted):
            yield Cause("the result has the reference's values in another order", "they were compared when sorted")

    def other_ops(self) -> str:
        """What can be said without an experiment."""
        own, other = (
            Counter(step.name for step in each.computing if not step.results[0].is_a_table)
            for each in (self._own, self._other)
        )
        if set(own) == {"zeros_like"}:
            return "it gives only zeros here, as where no gradient arrives"
        only = [", ".join(each) for each in (own - other, other - own)]
        if all(only):
            return f"it computes {only[0]} where the reference computes {only[1]}"
        if any(only):
            return f"only the {'candidate' if only[0] else 'reference'} has {only[0] or only[1]} here"
        return "the same ops give other results here" if own else "they have other values here"


def _label(argument: str) -> str:
    return "the constant" if argument in ("other", "self", "") or argument.isdigit() else argument


def _shapes(step: Step) -> list[tuple[int, ...]]:
    return [each.shape for each in step.inputs]


def _plain_arguments(step: Step) -> dict[str, Any]:
    names = [*step.note.parameters, *map(str, range(len(step.args)))]
    named = dict(zip(names, step.args, strict=False)) | step.options
    plain = {name: each for name, each in named.items() if name not in SHAPES and "Term" not in repr(type(each))}
    return {
        name: float(each) if isinstance(each, float) else map_terms(lambda _: None, each)
        for name, each in plain.items()
    }


def _operands(stretch: Stretch) -> dict[Term, Step]:
    """What its computing steps take from outside, as they take it, and the tables that it makes for them."""
    inputs, found = {each.origin for each in stretch.inputs}, dict[Term, Step]()
    for step in (each for each in stretch.computing if not each.results[0].is_a_table or stretch.end.is_a_table):
        for term in step.inputs:
            if term.origin in inputs or (term.is_a_table and not stretch.end.is_a_table):
                found.setdefault(term, step)
    return found


def _reordering(term: Term, user: Step) -> Step:
    """Layers take views of their own inputs and results, so the outermost module on the way is to blame."""
    steps = [user]
    while term.step is not None and term.source is not None:
        steps, term = [*steps, term.step], term.source
    return min([*steps, term.step or user], key=lambda each: (each.place.module or "").count("."))
