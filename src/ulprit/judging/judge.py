"""One op is held to the bounds of its rule, and a graph of many to its jittered runs.

A hand-written kernel, in `kernel.py`, and a result from a file, in `saved.py`, have further excuses.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.judging.bounds.blockwise import Limits
from ulprit.judging.bounds.verdict import OpJudge
from ulprit.judging.bounds.witness import WitnessResult
from ulprit.judging.graph import Graph, Node, Op, Value, map_values
from ulprit.judging.jitter.band import Band
from ulprit.judging.jitter.evaluation import Jitter
from ulprit.judging.jitter.fit import CodeUnderTest
from ulprit.judging.jitter.liberties import with_liberties
from ulprit.judging.jitter.verdict import Outcome, judge_function
from ulprit.numerics.comparison import WrongShapeError
from ulprit.numerics.error_shape import ENOUGH_ELEMENTS
from ulprit.numerics.formats import Array
from ulprit.numerics.noise import Model
from ulprit.rules import RULES
from ulprit.rules.attention.masks import mask_of
from ulprit.rules.call import Call, Output, named_outputs
from ulprit.rules.maps import MAPS
from ulprit.rules.rule import Reference, Rule
from ulprit.verdicts import Judgement, Kind, Problem, Verdict

REMEMBERED_SIGNATURES = 20_000  # chosen: a few megabytes
BROAD = 1 / 8  # chosen: of an output's elements. A wrong guess only costs time, since a verdict follows
NO_LIMITS = Limits()
EAGER_TOO = "it is far from its float64 reference, but so is the eager run: check that without compiling"


@dataclass(frozen=True)
class GraphRun:
    """A graph as a device has run it. `again` runs it on other inputs, and `signature` is as for a `Call`.

    Where a compiler is under test, `uncompiled` gives the run without it, for the output of that name.
    """

    graph: Graph
    inputs: Sequence[Array]
    outputs: Sequence[Output]
    code: CodeUnderTest
    again: Callable[[Sequence[Array]], Sequence[Array | None]] | None = None
    signature: Hashable = None
    uncompiled: Callable[[str], GraphRun] | None = None
    if_that_misfits_too: str = EAGER_TOO

    @property
    def reference(self) -> Reference:
        return Reference.FUNCTION if sole_node(self.graph) is None else Reference.RULE


class Judge:
    """Remembers what each signature's kernel has answered."""

    def __init__(self) -> None:
        self._answers: dict[Hashable, WitnessResult] = {}

    def of_call(self, call: Call, rule: Rule, limits: Limits = NO_LIMITS) -> Judgement:
        try:
            with np.errstate(all="ignore"):
                judgement = OpJudge(call, rule, limits, self._answers).decide()
            if (mask := mask_of(call)) is not None and any(each.is_a_fault for each in judgement.problems):
                mask.confirm(call)
            return judgement
        except NoJudgement as refusal:
            return Judgement.unchecked(refusal.kind, str(refusal))
        except WrongShapeError as error:
            return Judgement.of(Problem(Verdict.BUG, Kind.WRONG_METADATA, error.against("the op defines")))
        finally:
            if len(self._answers) > REMEMBERED_SIGNATURES:
                self._answers.clear()

    def of_graph(self, ran: GraphRun, limits: Limits = NO_LIMITS) -> Outcome:
        graph, node = ran.graph, sole_node(ran.graph)

        def by_its_rule() -> Outcome:
            assert node is not None and isinstance(node.op, Op) and node.op.rule is not None
            return Outcome(self.of_call(_as_a_call(node, ran), node.op.rule, limits))

        in_a_band = partial(judge_function, ran.outputs, code=ran.code)
        outcome = with_liberties(graph, ran.inputs, ran.outputs, ran.code, in_a_band, by_its_rule if node else None)
        for problem in (each for each in outcome.judgement.problems if each.verdict is Verdict.BUG):
            # The compiler is not to blame for a faulty kernel that it calls, nor for a term that the band lacks.
            other = ran.uncompiled and problem.example and ran.uncompiled(problem.example.array)
            if other and self.of_graph(other).judgement.verdict is Verdict.BUG:
                doubt = Problem(Verdict.UNCHECKED, Kind.INCONCLUSIVE, ran.if_that_misfits_too, problem.example)
                return Outcome(Judgement.of(doubt))
        if graph.on_trust and not outcome.judgement.problems:
            trusted = " and ".join(sorted(graph.on_trust))
            reason = f"its primitive {trusted} has no reference and was taken on trust. The rest of it shows no fault"
            return Outcome(Judgement.unchecked(Kind.NO_REFERENCE, reason))
        return outcome


def misfits(ran: GraphRun) -> bool:
    """Whether it errs beyond rounding. That is no verdict, and takes far fewer runs than ruling out excuses.

    Jumps take the most runs and seldom reach many elements, so they are sought only where few misfit.
    """
    with np.errstate(all="ignore"):
        band = Band(Jitter(ran.graph, ran.inputs, ran.code), Model(ran.code.floor))
        measures = band.settle(ran.outputs, with_jumps=False).measures
        is_broad = any(each.wrong_count >= max(ENOUGH_ELEMENTS, BROAD * each.got.size) for each in measures)
        return is_broad or not band.settle(ran.outputs).fits


def sole_node(graph: Graph) -> Node | None:
    """Of a graph that is one op on its inputs, with a rule that bounds every kernel of that op."""
    if len(graph.nodes) != 1 or graph.may_decompose:
        return None
    [node] = graph.nodes
    if (
        not isinstance(op := node.op, Op)
        or op.rule is None
        or op.is_approximation
        or list(node.outputs) != graph.outputs
    ):
        return None
    usual = RULES.get(op.name)
    may_transform = usual is not None and usual.witness is not None and usual.witness.transforms
    return None if op.rule in MAPS and (op.rule.witness is None or may_transform) else node


def _as_a_call(node: Node, ran: GraphRun) -> Call:
    assert isinstance(node.op, Op)
    arrays = ran.graph.constants | {own.buffer: each for own, each in zip(ran.graph.inputs, ran.inputs, strict=True)}

    def rerun(args: Sequence[Any], *, same_memory: bool = True) -> Call:
        assert ran.again is not None
        given = {own.buffer: each for own, each in zip(node.args, args, strict=True) if isinstance(own, Value)}
        inputs = [given.get(each.buffer, arrays[each.buffer]) for each in ran.graph.inputs]
        return _as_a_call(node, replace(ran, inputs=inputs, outputs=named_outputs(ran.again(inputs)), signature=None))

    # The witness has to choose each of its factors.
    is_free = all(each in ran.graph.inputs for each in node.inputs) and float not in map(type, node.args)
    args, outputs = map_values(lambda each: arrays[each.buffer], list(node.args)), ran.outputs
    options, is_repeatable = dict(node.op.options), ran.again is not None and is_free
    return Call(node.op.name, tuple(args), tuple(outputs), options, ran.signature, rerun if is_repeatable else None)
