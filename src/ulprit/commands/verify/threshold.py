"""Where a kernel is right at one length and wrong at another: the search for the size at which it turns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ulprit.diagnosis.dimensions import Dimension, Slot
from ulprit.diagnosis.experiments import Experiments, Subject
from ulprit.diagnosis.runner import Runner, Sandboxed
from ulprit.diagnosis.sizes import Scan
from ulprit.diagnosis.trial import HOST, Operand, Trial
from ulprit.numerics.formats import Array
from ulprit.report.findings import Finding
from ulprit.verdicts import Judgement, Problem

SECONDS = 10.0  # chosen: about what the other trials take together
Prepare = Callable[[int, int], Callable[[], Judgement]]  # for a length and a seed, what runs and judges the kernel


class _Resized(Runner):
    def __init__(self, arrays: dict[str, Array], length: int, problem: Problem, prepare: Prepare) -> None:
        operands = [Operand(name, each.shape, each.dtype.name, name) for name, each in arrays.items()]
        slots = (Slot(one.name, at, True) for one in operands for at, size in enumerate(one.shape) if size == length)
        self.dimension, self._prepare = Dimension(tuple(slots)), prepare
        trial = Trial(tuple((each.name, each) for each in operands), len(operands), HOST)
        super().__init__(Subject(trial, arrays, 0.0, defines_every_call=True), problem)

    def has_valid_shapes(self, trial: Trial) -> bool:
        return True

    def prepared(self, trial: Trial) -> Callable[[], Judgement]:
        return self._prepare(self.dimension.size_in(trial), trial.seed)


def with_its_threshold(
    finding: Finding, problem: Problem, arrays: dict[str, Array], lengths: tuple[int, int], prepare: Prepare
) -> Finding:
    """`lengths` are the given one, and the one that has shown the problem."""
    runner, (given, wrong) = _Resized(arrays, lengths[0], problem, prepare), lengths
    experiments = Experiments(Sandboxed(runner, None, None), runner.subject, SECONDS)
    scan = Scan(experiments, runner.dimension, runner.dimension.resized(runner.subject.trial, wrong), given)
    if not experiments.measure_rate(scan.trial).failures:
        return finding
    scan.search(thorough=True)
    scan.confirm()
    diagnosis = finding.diagnosis and replace(finding.diagnosis, sizes=[scan.result()] * scan.is_clear)
    return replace(finding, triggers=[*finding.triggers, *scan.triggers([])], diagnosis=diagnosis)
