"""What a frontend hands over: a function's graph, and what its real run has shown."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from ulprit.judging.graph import Graph, Node, Value
from ulprit.judging.shadow.likeness import gap
from ulprit.numerics.formats import Array
from ulprit.report.findings import Where
from ulprit.report.source_lines import where

LIKE_SCORES = 0.25  # chosen: a gap, far above that of rounding


@dataclass(frozen=True)
class Place:
    """`line` is the innermost outside the framework, which for a library's model is the library's."""

    op: str
    line: tuple[str, int] = ("<unknown>", 0)
    module: str | None = None
    backward_of: str | None = None
    written: Where | None = None  # in a stored shadow, whose source may be on another machine

    def where(self, root: Path) -> Where:
        return self.written or where(self.line, root)


@dataclass(frozen=True)
class Note:
    """On one node. `samples` and `kept` have an entry for each of its outputs.

    `kept` are real results: those of a decision, or all that is known of a node that has a `refusal`.
    """

    place: Place
    samples: Sequence[Array | None] = ()
    kept: Sequence[Array | None] = ()
    refusal: str | None = None  # why it cannot be lifted
    is_drawn: bool = False  # the refusal is for random numbers
    rearranges: bool = False  # it casts, copies, repeats or cuts its one input
    overwrites: bool = False  # its first input, which it does not read
    copies_memory: bool = False  # all of it, as bytes, from its second input to its first
    parameters: Sequence[str] = ()  # the names of its arguments
    turn: Hashable = None  # equal for the same decision, or op that cannot be lifted, on both sides
    axis: int | None = None  # along which a decision picks the values that it also returns
    scores: Array | None = None  # a sample of what it picks from
    is_led: bool = False  # it was given the other side's pick
    follows_an_export: bool = False  # the program has read a rounded number from its tensors before

    def has_scores_like(self, scores: Array | None) -> bool:
        """Only then are two decisions of one turn the same one."""
        if self.scores is None or scores is None or scores.shape != self.scores.shape:
            return False
        return gap(self.scores, scores) <= LIKE_SCORES

    def decides_as(self, other: Note) -> bool:
        return np.array_equal(np.asarray(self.kept[-1]), np.asarray(other.kept[-1]))


@dataclass(frozen=True)
class Result:
    """A returned array. A gradient has the weight or argument that it is `of`."""

    name: str
    value: Value
    real: Array
    of: Value | None = None


@dataclass
class Recording:
    """`read` gives a value of one of the `given` buffers, in its own dtype and, where it can, without a copy."""

    graph: Graph
    read: Callable[[Value], Array]
    given: dict[int, str]  # each with its name, if it has one
    notes: dict[Node, Note]
    results: list[Result]
    device: str
    views: dict[Value, Place] = field(default_factory=dict)  # where each was taken
    weights: set[int] = field(default_factory=set)  # given buffers that are known to be trained
    imported: set[int] = field(default_factory=set)  # given buffers that were made during the call, from host values
    left_out: list[str] = field(default_factory=list)  # results that are no arrays
    rounds_literals: bool = False  # to the dtype of the step that uses them
    arguments: set[int] = field(default_factory=set)  # given buffers that are inputs, though their names do not tell
    ends: list[Value] | None = None  # of a whole program: what it has computed, and neither used nor read
    is_cut_short: bool = False

    @cached_property
    def decisions(self) -> dict[Hashable, Note]:
        return {each.turn: each for each in self.notes.values() if each.turn is not None and each.refusal is None}
