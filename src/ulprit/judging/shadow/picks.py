"""Where the two real runs first pick differently: a token, an expert, a class."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from ulprit.judging.shadow.comparison import Comparison
from ulprit.judging.shadow.likeness import PLAIN, as_numbers, rows_of, tamed
from ulprit.judging.shadow.program import Step
from ulprit.judging.shadow.recording import Place, Recording
from ulprit.judging.shadow.results import twin_steps
from ulprit.numerics.formats import Array, Format

DEVIATIONS = 6  # chosen: rounding errors have heavier tails than a normal distribution's
FEWEST_CHOICES = 16  # chosen: a last axis that may be a vocabulary


@dataclass(frozen=True)
class Flip:
    """`margin` is by how much the reference's true scores prefer its choice, and `noise` its deviation by rounding.

    Without a `place`, the choice is the largest element in a row of a result. `turn` counts that place's calls.
    """

    position: list[int]
    candidate: int
    reference: int
    margin: float
    noise: float
    place: Place | None = None
    turn: int = 0

    @property
    def is_a_near_tie(self) -> bool:
        return abs(self.margin) <= DEVIATIONS * self.noise


def decide_alike(candidate: Recording, reference: Recording) -> bool:
    shared = candidate.decisions.keys() & reference.decisions.keys()
    return all(candidate.decisions[turn].decides_as(reference.decisions[turn]) for turn in shared)


def _noise(real: Array, true: Array, score: float, stored: Format | None) -> float:
    """Of the difference of two scores. What a row shares changes no pick, and the largest are the coarsest."""
    last = float(stored.ulp(np.asarray(score))) / math.sqrt(12) if stored else 0.0
    return math.sqrt(2) * max(float(np.std((tamed(real) - tamed(true)).real)), last)


def in_the_results(found: Comparison) -> tuple[int, Flip | None] | None:
    """For the first result that may be logits: its number of rows, and the first with another largest element."""
    for pair in found.pairs:
        if (
            pair.own.of is None
            and pair.own.value.format
            and pair.own.real.dtype.kind != "c"
            and pair.own.real.size
            and _may_be_logits(found, pair.own.name)
        ):
            own, way = as_numbers(pair.own.real), pair.alignment or PLAIN
            mine = found.own.true(pair.own.name)
            other, theirs = way.of(as_numbers(pair.other.real), own), way.of(found.other.true(pair.other.name), mine)
            chosen = [rows_of(each).argmax(1) for each in (own, other)]
            if not (rows := np.flatnonzero(chosen[0] != chosen[1])).size:
                return len(way.rows) or len(chosen[0]), None
            at, (a, b) = rows[0], (int(each[rows[0]]) for each in chosen)
            scores = rows_of(theirs)[at]
            sides = (own, mine, pair.own.value.format), (other, theirs, pair.other.value.format)
            noise = math.hypot(
                *(_noise(rows_of(real)[at], rows_of(true)[at], scores[b], own) for real, true, own in sides)
            )
            position = list(map(int, np.unravel_index(at, own.shape[:-1]))) if own.ndim > 1 else []
            return len(way.rows) or len(chosen[0]), Flip(position, a, b, float(scores[b] - scores[a]), noise)
    return None


def _may_be_logits(found: Comparison, name: str) -> bool:
    """By its name, or since its last axis is as long as a table that tokens are looked up in."""
    program = found.own.program
    length, tables = (
        program.results[name].shape[-1:],
        (each for each in program.steps if each.name in ("embedding", "gather")),
    )
    is_a_vocabulary = any(each.inputs[0].is_given and each.inputs[0].shape[:1] == length for each in tables)
    return bool(length) and ("logits" in name or (length[0] >= FEWEST_CHOICES and is_a_vocabulary))


def in_the_program(found: Comparison, unled: Recording) -> Flip | None:
    """The first decision of the candidate's own run that is not the reference's. Up to there it ran as when led."""
    for own, other in twin_steps(found.own.program, found.other.program):
        if (
            own.free
            and own.note.has_scores_like(other.note.scores)
            and (note := unled.decisions.get(own.note.turn)) is not None
        ):
            flip = _of_a_step(found, own, other, np.asarray(note.kept[-1]))
            if flip is not None:
                earlier = [
                    each for each in found.own.program.decisions if each.place == own.place and each.number < own.number
                ]
                return replace(flip, place=own.place, turn=len(earlier))
    return None


def _of_a_step(found: Comparison, own: Step, other: Step, chosen: Array) -> Flip | None:
    theirs, source = np.asarray(other.note.kept[-1]), other.inputs[0]
    axis = dict(zip(other.note.parameters, other.args, strict=False)).get("dim", other.options.get("dim"))
    if source not in found.other.lifted.kept or np.array_equal(chosen, theirs):
        return None
    scores = found.other.lifted.kept[source]
    scores, axis = (scores.reshape(-1), 0) if axis is None else (scores, axis)
    chosen, theirs = (
        np.moveaxis(each if each.ndim == scores.ndim else np.expand_dims(each, axis), axis, -1)
        if each.size > 1
        else each.reshape((1,) * scores.ndim)
        for each in (chosen, theirs)
    )
    if not (places := np.argwhere(chosen != theirs)).size:
        return None
    index = tuple(places[0])
    row, a, b = np.moveaxis(scores, axis, -1)[index[:-1]], int(chosen[index]), int(theirs[index])
    noises = []
    for side, term in ((found.own, own.inputs[0]), (found.other, source)):
        real = next(
            (each for each in (term, term.origin) if each.sample is not None and each in side.lifted.samples), None
        )
        if real is not None and real.sample is not None:
            noises.append(_noise(real.sample, side.lifted.samples[real], row[b], term.origin.format))
    return Flip(list(map(int, index[:-1])), a, b, abs(float(row[b] - row[a])), math.hypot(*noises))
