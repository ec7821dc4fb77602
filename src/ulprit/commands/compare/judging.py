"""One saved result against its op or its reference."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ulprit.commands.compare.operations import Given, Reading, fitted, readings
from ulprit.commands.verify.assertion import named
from ulprit.errors import UsageError
from ulprit.frontends.arrays import flattened, stated
from ulprit.frontends.kernels import judged
from ulprit.judging.saved import judge_saved
from ulprit.numerics.comparison import Measure
from ulprit.numerics.noise import Model, Noise
from ulprit.rules.call import described
from ulprit.verdicts import Judgement, Verdict

SPLITS = (2, 3, 4, 8)  # chosen: devices over which a result may have been divided
BY_NUMPY = (
    "it is right as NumPy defines the op, and a .mat file is held to MATLAB's defaults. Save it as .npy if need be"
)
BY_MATLAB = "it is right as MATLAB defines the op, and only a .mat file is held to that"


@dataclass(frozen=True)
class Judged:
    judgement: Judgement
    convention: str = ""
    evidence: list[str] = field(default_factory=list)
    has_a_witness: bool = False


def by_its_op(op: str, given: Given, subject: str) -> Judged:
    """Of several readings the one that fits best counts, and is named."""
    found = []
    for reading in readings(op, given):
        found.append((_judged(reading), reading))
        if not found[-1][0].problems:
            break
    if not found:
        inputs, results = (" and ".join(described(each)) for each in (given.inputs, given.results))
        raise UsageError(f"the shapes do not match: {op} of {inputs} cannot give {subject}, which is {results}.")
    judgement, reading = min(found, key=lambda pair: _badness(pair[0]))
    measures = [each.measure for each in judgement.problems if each.verdict is Verdict.BUG and each.measure]
    evidence = [line for each in measures for line in _parts(each)]
    if measures and _fits_the_other_language(op, given, reading):
        evidence.append(BY_NUMPY if given.is_from_matlab else BY_MATLAB)
    return Judged(judgement, reading.convention, evidence, reading.rule.witness is not None)


def _fits_the_other_language(op: str, given: Given, own: Reading) -> bool:
    others = readings(op, replace(given, is_from_matlab=not given.is_from_matlab))
    differing = (each for each in others if each.rule is not own.rule and not (each.rule.witness and own.rule.witness))
    with suppress(TypeError):  # the other language does not define the op for these types
        return any(not _judged(each).problems for each in differing)
    return False


def _badness(judgement: Judgement) -> tuple[int, int]:
    return judgement.verdict is Verdict.BUG, sum(
        each.example.wrong if each.example else 0 for each in judgement.problems
    )


def _parts(measure: Measure) -> list[str]:
    """Whether the wrong elements keep to one of a few equal parts, and stretch over most of it."""
    ratios = measure.ratio if measure.frame is None else measure.frame.ratios
    if ratios is None or ratios.ndim != 2 or measure.is_property:
        return []
    for axis, noun in ((1, "columns"), (0, "rows")):
        struck, size = np.flatnonzero(np.max(ratios, 1 - axis) > 1), ratios.shape[axis]
        for count in SPLITS:
            length = -(-size // count)
            part = int(struck[0]) // length
            if size > 2 * count and struck[-1] // length == part and struck[-1] - struck[0] >= 0.8 * length - 1:
                which = ("the first half", "the second half")[part] if count == 2 else f"part {part + 1} of {count}"
                span = f"{part * length} to {min(size, (part + 1) * length) - 1}"
                return [
                    f"only {which} of the {noun} is wrong ({span}). If the work was split, suspect that part's device"
                ]
    return []


def by_a_reference(function: Callable[..., Any], given: Given, subject: str) -> Judged:
    def flat(*args: Any) -> list[Any]:
        return flattened(function(*args))

    try:
        expected = stated(flat, given.inputs).evaluate(Noise(Model(), 0))
    except Exception as error:
        raise UsageError(f"the reference fails on these inputs: {type(error).__name__}: {error}") from None
    results = [fitted(own, np.shape(true)) for own, true in zip(given.results, expected, strict=False)]  # type: ignore[arg-type]
    if len(expected) != len(given.results) or any(each is None for each in results):
        shapes = " and ".join(str(list(np.shape(each))) for each in expected)  # type: ignore[arg-type]
        own = " and ".join(described(given.results))
        raise UsageError(f"the shapes do not match: the reference gives {shapes}, and {subject} is {own}.")
    outcome = judged(named([each for each in results if each is not None]), flat, given.inputs)
    measures = [each.measure for each in outcome.judgement.problems if each.verdict is Verdict.BUG and each.measure]
    weakness = f"it could miss an error of {outcome.missable:.1g} of the largest value" if outcome.missable else ""
    weakness = "though zeros would pass too" if outcome.is_weak else weakness
    return Judged(outcome.judgement, weakness, [line for each in measures for line in _parts(each)])


def _judged(reading: Reading) -> Judgement:
    return judge_saved(reading.call, reading.rule, reading.doubt)
