"""Which of the two sides' results, gradients and decisions stand for each other."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ulprit.errors import UsageError
from ulprit.judging.shadow.given import counterparts
from ulprit.judging.shadow.likeness import PLAIN, Alignment, aligned, as_numbers
from ulprit.judging.shadow.program import Program, Step, Term
from ulprit.judging.shadow.recording import Recording, Result
from ulprit.numerics.formats import Array

CLOSE_ROWS = 0.25  # chosen: a gap, up to which rows are taken for the same ones
ABOVE = (-1.5, -0.5, 0.5, 1.5)  # which every dtype holds
MOST_NAMED = 6  # chosen: results in one message


@dataclass(frozen=True)
class Pair:
    """`alignment` is None until their values have shown it."""

    own: Result
    other: Result
    alignment: Alignment | None = None


def _described(results: Sequence[Result]) -> str:
    named = [f"{each.name} {list(each.value.shape)}" for each in results]
    return ", ".join(named[:MOST_NAMED]) + f" and {len(named) - MOST_NAMED} more" * (len(named) > MOST_NAMED)


def _mismatch(own: Sequence[Result], other: Sequence[Result], what: str) -> UsageError:
    return UsageError(
        f"the results {what}: the candidate returns {_described(own)}, and the reference {_described(other)}. "
        "Wrap one in a function that returns what the other does."
    )


def of_results(own: Program, other: Program) -> tuple[list[Pair], list[str]]:
    """And the names of those that only one side has. A named result may be left over, like a pooled output."""
    mine, theirs = ([each for each in side.recording.results if each.of is None] for side in (own, other))
    by_name = {each.name: each for each in theirs}
    keyed = [all("'" in each.name for each in side) for side in (mine, theirs)]
    if all(keyed) and any(each.name in by_name for each in mine):
        pairs = [Pair(each, by_name[each.name]) for each in mine if each.name in by_name]
    elif len(mine) == len(theirs) or keyed[len(theirs) > len(mine)]:
        pairs = list(map(Pair, mine, theirs))
    else:
        raise _mismatch(mine, theirs, "differ in number")
    for pair in pairs:
        a, b = own.results[pair.own.name], other.results[pair.other.name]
        smaller = min(a, b, key=lambda each: each.size)
        may_be_rows = a.shape[-1:] == b.shape[-1:] and smaller.size == smaller.origin.size and a.format
        if a.size != b.size and not may_be_rows:
            raise _mismatch([pair.own], [pair.other], "differ in shape")
        if (a.format is None) != (b.format is None) and a.shape != b.shape:
            raise _mismatch([pair.own], [pair.other], "differ in shape and kind")
    paired = {id(each) for pair in pairs for each in (pair.own, pair.other)}
    sides = (("candidate", mine), ("reference", theirs))
    return pairs, [f"the {name}'s {each.name}" for name, side in sides for each in side if id(each) not in paired]


def alignment_of(pair: Pair, own: Array, other: Array) -> Alignment:
    if pair.alignment is not None or own.shape == other.shape:
        return pair.alignment or PLAIN
    found = aligned(other, own)
    if found is None or (found.rows and (found.gap > CLOSE_ROWS or np.any(np.diff(found.rows) <= 0))):
        raise _mismatch([pair.own], [pair.other], "differ in shape, and neither has the other's rows in their order")
    return found


def from_above(candidate: Recording, reference: Recording) -> tuple[dict[str, Array], dict[str, Array]]:
    """One gradient for each pair of results, in each side's layout. What only one side returns gets none."""
    sides: tuple[dict[str, Array], dict[str, Array]] = {}, {}
    for at, pair in enumerate(of_results(Program(candidate), Program(reference))[0]):
        if pair.own.value.format and pair.other.value.format:
            is_turned = pair.own.real.size > pair.other.real.size
            small, large = (pair.own, pair.other)[:: -1 if is_turned else 1]
            values = sides[is_turned][small.name] = np.random.default_rng([at, 1]).choice(ABOVE, small.real.shape)
            way = alignment_of(Pair(large, small), as_numbers(large.real), as_numbers(small.real))
            sides[not is_turned][large.name] = way.of(values, np.zeros(large.real.shape, values.dtype))
    return sides


def of_gradients(own: Program, other: Program) -> tuple[list[Pair], list[str]]:
    """By the values of their weights. Equal weights, like zeroed biases, go by name and then in their order of use."""
    mine, theirs = (_in_order_of_use(each) for each in (own, other))
    pairs, taken = list[Pair](), Counter[Term]()
    for term, result in mine.items():
        free, filled = [each for each in theirs if taken[each] < each.size], 0
        for each, way in counterparts(term, free):
            pairs.append(Pair(result, theirs[each], way))
            taken[each] += min(term.size, each.size)
            if (filled := filled + each.size) >= term.size:
                break
    paired = {id(each) for pair in pairs for each in (pair.own, pair.other)}
    sides = (("candidate", mine), ("reference", theirs))
    return pairs, [f"{e.name} in the {name}" for name, side in sides for e in side.values() if id(e) not in paired]


def _in_order_of_use(program: Program) -> dict[Term, Result]:
    order = {name: at for at, name in reversed(list(enumerate(each.name for each in program.given)))}
    found = [(program.of_gradients[each.name], each) for each in program.recording.results if each.of is not None]
    return dict(sorted(found, key=lambda pair: order.get(pair[0].name, len(order))))


def twin_steps(own: Program, other: Program) -> Iterator[tuple[Step, Step]]:
    """Decisions, and ops that cannot be lifted, that both sides have in the same turn."""
    theirs = {each.note.turn: each for each in other.steps if each.note.turn is not None}
    return ((each, theirs[each.note.turn]) for each in own.steps if each.note.turn in theirs)
