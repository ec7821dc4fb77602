"""Experiments on any `Computation`: its fewest ops, and then trials of those on other inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ulprit.containment import clock
from ulprit.diagnosis import values
from ulprit.diagnosis.case import Case, Explanation, TrialCase
from ulprit.diagnosis.computation import Computation, Source, listed
from ulprit.diagnosis.experiments import Misfit, Subject
from ulprit.diagnosis.repro import CLOSE, Check, ReproWriter, number, value_checks
from ulprit.diagnosis.runner import KnownResults, Runner, Sandboxed
from ulprit.diagnosis.shrink import fewest
from ulprit.diagnosis.trial import HOST, Operand, Trial, anchor_of, with_limits
from ulprit.errors import NoJudgement
from ulprit.judging.graph import Graph, Op
from ulprit.judging.jitter.evaluation import Jitter
from ulprit.judging.judge import GraphRun, Judge, misfits, sole_node
from ulprit.numerics.formats import Array
from ulprit.numerics.noise import Model
from ulprit.numerics.spread import MOST_RUNS, Spread
from ulprit.processes.sandbox import Fork, Fresh, holds_a_driver
from ulprit.report.findings import GraphOp
from ulprit.rules.call import result_names
from ulprit.settings import Response
from ulprit.verdicts import Judgement, Kind, Problem, Verdict

FEWEST_SHARE = 0.7  # chosen: of the budget, at most. The op is worth more than its triggers
MOST_LITERALS = 256  # chosen: expected values that a script may list
REPRO_MARGIN = 4  # chosen: times the largest allowance, so that a sound device is well clear of the limit
NOT_RUN = "no child process showed it, and in the program's own its loop might never end"


@dataclass
class ComputationCase(Case):
    """`seconds` is what the call and its check took."""

    computation: Computation
    inputs: Sequence[Array]
    device: str
    problem: Problem
    seconds: float
    unwatched: Callable[[], AbstractContextManager[Any]]
    environment: dict[str, Any]
    _statements: list[GraphOp] | None = None

    def explained(self, response: Response, root: Path, may_crash: bool) -> Explanation:
        start, notes = clock.monotonic(), []
        with self.unwatched():
            if self._statements is None and not self._cut_down(root, start + FEWEST_SHARE * response.seconds):
                notes.append(response.lacking("fewer ops may show it"))
            case = _VariedComputation(self)
        found = case.explained(
            replace(response, seconds=max(0.0, response.seconds - round(clock.monotonic() - start))), root, may_crash
        )
        self.left_sizes_out, diagnosis = case.left_sizes_out and not case.is_left_out, found.diagnosis
        if case.is_left_out:
            is_late = clock.monotonic() - start >= response.seconds - 1  # the trials' share is rounded to seconds
            notes += [NOT_RUN, *[response.lacking("a child process may show it")] * is_late]
        if found.triggers or diagnosis.sizes:
            taken = ", ".join(map(str, case.runner.subject.trial.operands))
            notes.append(f"the experiments began with {taken}")
        diagnosis = replace(diagnosis, notes=diagnosis.notes + notes, seconds=round(clock.monotonic() - start, 2))
        return replace(found, diagnosis=diagnosis, graph=self._statements or [])

    def _cut_down(self, root: Path, deadline: float) -> bool:
        """To the fewest ops that show the fault. Says whether it got to the end."""
        whole, inputs, unrolled = self.computation, self.inputs, self.computation.unrolled()

        def everything(of: Computation) -> list[int]:
            return list(range(len(of.statements(inputs))))

        def tried(of: Computation, chosen: list[int]) -> tuple[Computation, GraphRun]:
            part, own = of.part(chosen, inputs)
            if part.may_not_end:
                raise NoJudgement(NOT_RUN)
            return part, part.ran(own, part.run(own, self.device), self.device)

        def is_suspect(of: Computation, chosen: list[int]) -> bool:
            with suppress(NoJudgement):
                return misfits(tried(of, chosen)[1])
            return False

        def fails(of: Computation, chosen: list[int]) -> bool:
            started = clock.monotonic()
            with suppress(NoJudgement):
                part, ran = tried(of, chosen)
                for problem in Judge().of_graph(ran).judgement.problems:
                    if problem.is_a_fault and problem.verdict is self.problem.verdict:
                        self.computation, self.inputs, self.problem = part, ran.inputs, problem
                        self.seconds = clock.monotonic() - started
                        return True
            return False

        self.computation, self.inputs = whole.part(everything(whole), inputs)
        with suppress(Exception):  # the quick way, in which only the last part gets a verdict
            of = unrolled or whole
            if len(kept := everything(of)) > 1 and is_suspect(of, kept):
                kept, is_fewest = fewest(kept, partial(is_suspect, of), deadline)
                # One op's rule is stricter than the band that has led here.
                alone = [[at] for at in kept if is_fewest and len(kept) > 1 and self.problem.verdict is Verdict.BUG]
                for chosen in [*alone, kept]:
                    if chosen is not kept and clock.monotonic() > deadline:
                        is_fewest = False
                    elif fails(of, chosen):
                        self._statements = listed([of.statements(inputs)[at] for at in chosen], root)
                        return is_fewest
        with suppress(Exception):  # the function as it stands is still worth the experiments
            whole = unrolled if unrolled is not None and fails(unrolled, everything(unrolled)) else whole
        kept, is_fewest, statements = everything(whole), True, whole.statements(inputs)
        left_out = ", ".join(dict.fromkeys(whole.left_out(inputs)))
        is_shown = whole is unrolled or ((len(kept) > 1 or bool(left_out)) and fails(whole, kept))
        if left_out and not is_shown:
            raise NoJudgement(f"{left_out} cannot be written out, and the other ops were not seen to be at fault")
        if len(kept) > 1 and is_shown:
            kept, is_fewest = fewest(kept, partial(fails, whole), deadline)
        self._statements = listed([statements[at] for at in kept if len(statements) > 1 or unrolled], root)
        return is_fewest


class _Nowhere(Sandboxed):
    def _call(self, *_: Any) -> None:
        return None


class _VariedComputation(TrialCase):
    is_left_out = False

    def __init__(self, failure: ComputationCase) -> None:
        self._failure, computation = failure, failure.computation
        super().__init__(
            computation.name, _Runner(computation, _subject(failure), failure.problem), computation.variables
        )

    def harnesses(self, fork: Fork, fresh: Fresh, may_crash: bool, deadline: float) -> Iterator[Sandboxed]:
        child = fork if self._failure.computation.survives_a_fork and not holds_a_driver() else fresh
        if has_a_child := not may_crash and child.call(deadline, "is_ready"):
            yield Sandboxed(self.runner, child, child)
        self.is_left_out = self._failure.computation.may_not_end
        if not (self.is_left_out and has_a_child):
            fresh.close()
            yield (_Nowhere if self.is_left_out else Sandboxed)(self.runner, None, None)

    def writer(self, harness: Sandboxed, plugins: list[str], deadline: float) -> ReproWriter:
        return _Writer(harness, self.op, plugins, deadline, self._failure.computation)

    def undisturbed(self) -> AbstractContextManager[Any]:
        return self._failure.unwatched()

    def environment(self) -> dict[str, Any]:
        return self._failure.environment


def _subject(failure: ComputationCase) -> Subject:
    problem, measure = failure.problem, failure.problem.measure
    misfit = Misfit.without_measure() if measure is None else Misfit.of(measure)
    arrays, worst = {f"x{at}": each for at, each in enumerate(failure.inputs)}, () if measure is None else measure.shape
    operands = [
        (name, Operand(name, each.shape, each.dtype.name, name, anchor=anchor_of(each.shape, worst, misfit.index)))
        for name, each in arrays.items()
    ]
    graph = failure.computation.graph(failure.inputs)
    rule = node.op.rule if (node := sole_node(graph)) is not None and isinstance(node.op, Op) else None
    summed = (
        [node.args[at] for at in rule.witness.factors if at < len(node.args)] if node and rule and rule.witness else []
    )
    device = HOST if failure.device.partition(":")[0] == HOST else failure.device
    trial = Trial(tuple(operands), len(operands), device)
    trial = with_limits(trial, arrays) if graph.has_indices else trial
    for scalar in (each for each in trial.operands if not each.shape):  # a branch or a count must not follow a size
        trial = trial.with_view(scalar, limit=None)
    return Subject(
        trial,
        arrays,
        failure.seconds,
        None if problem.is_on_witness else misfit,
        factors=[name for name, each in zip(arrays, graph.inputs, strict=True) if each in summed],
        settings=failure.computation.settings,
        is_wrong_result=problem.kind is Kind.WRONG_RESULT,
        is_elementwise=bool(rule and rule.elementwise),
        is_imprecise=problem.verdict is Verdict.IMPRECISE,
        has_strides=False,
        defines_every_call=True,
    )


def _building(trial: Trial) -> list[str]:
    made = [(each, values.expression([each]) or f'data["{each.name}"]') for each in trial.operands]
    lines = [f'{each.name} = np.array({code}).astype("{each.dtype}")' for each, code in made]
    return values.seeding(trial, lines)


def _built(trial: Trial, subject: Subject) -> list[Array]:
    names: dict[str, Any] = {"np": np, "data": values.own_contents(trial, subject.values)}
    exec("\n".join(_building(trial)), names)
    return [names[each.name] for each in trial.operands]


def _blanks(trial: Trial) -> list[Array]:
    return [np.broadcast_to(np.zeros((), each.dtype), each.shape) for each in trial.operands]


class _Runner(Runner):
    def __init__(self, computation: Computation, subject: Subject, problem: Problem) -> None:
        super().__init__(subject, problem)
        self._computation, self.imports = computation, computation.imports

    def has_valid_shapes(self, trial: Trial) -> bool:
        return bool(self._computation.graph(_blanks(trial)))

    def applied(self, settings: Iterable[tuple[str, Any]]) -> AbstractContextManager[Any]:
        return self._computation.applied(settings)

    def prepared(self, trial: Trial) -> Callable[[], Judgement]:
        inputs, computation, known = _built(trial, self.subject), self._computation, KnownResults()

        def judged() -> Judgement:
            results = computation.run([each.copy() for each in inputs], trial.device)
            return known.judged(
                results, lambda: Judge().of_graph(computation.ran(inputs, results, trial.device)).judgement
            )

        return judged


@dataclass
class _Writer(ReproWriter):
    computation: Computation

    def _source(self, trial: Trial) -> Source:
        return self.computation.source(_blanks(trial), trial.device)

    def definitions(self, trial: Trial) -> list[str]:
        return list(self._source(trial).definitions)

    def building(self, trial: Trial, check: Check) -> list[str]:
        return [*_building(trial), *self._source(trial).body]

    def calls(self, trial: Trial, may_try: bool) -> Iterator[str]:
        yield ""  # `building` has made it

    def checks(self, trial: Trial, misfit: Misfit) -> Iterator[Check]:
        graph = self.computation.graph(_blanks(trial))
        if graph.stepwise is not None:
            with suppress(NoJudgement), np.errstate(all="ignore"):
                yield from _against_literals(graph.stepwise, _built(trial, self.harness.runner.subject))
        elif misfit.output in (names := result_names(len(graph.outputs))):
            got = f"np.array(result[{names.index(misfit.output)}].tolist())"
            for check in value_checks(got, trial, misfit, self._source(trial).baselines):
                yield replace(check, body=check.body[1:])


def _against_literals(graph: Graph, inputs: Sequence[Array]) -> Iterator[Check]:
    """A residual names no wrong element, so a small result that is unique is compared whole."""
    if not graph.may_pivot and len(graph.outputs) == 1 and math.prod(graph.outputs[0].shape) <= MOST_LITERALS:
        band = Spread(Jitter(graph, inputs), Model())
        band.grow(MOST_RUNS)
        numbers, limit = np.ravel(np.asarray(band.values[0])).tolist(), REPRO_MARGIN * np.max(band.radius(0), initial=0)
        expected = "# by the definition, in float64", f"expected = np.array([{', '.join(map(number, numbers))}])"
        yield Check(("return np.ravel(result[0].tolist())",), CLOSE.format(number(float(f"{limit:.1g}"))), expected)
