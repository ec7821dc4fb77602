"""From two functions to one report."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ulprit.commands.equivalent.answer import Wording
from ulprit.commands.equivalent.sides import Check, Recorded
from ulprit.containment import signals
from ulprit.containment.failures import failure_of
from ulprit.errors import UsageError
from ulprit.frontends.recorded import Inputs
from ulprit.judging.shadow.accuracy import Measured
from ulprit.judging.shadow.comparison import compare
from ulprit.judging.shadow.outcome import SIDES, Outcome, outcome_of
from ulprit.judging.shadow.picks import decide_alike
from ulprit.judging.shadow.results import from_above
from ulprit.report.ignore import KnownFindings
from ulprit.report.model import Report
from ulprit.report.source_lines import calling_line


def as_inputs(args: Any, kwargs: Mapping[str, Any] | None) -> Inputs:
    """One array stands for itself alone, and a mapping, as a tokenizer gives, for keywords."""
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise UsageError(f"kwargs must be a dict, not a {type(kwargs).__name__}.")
    if isinstance(args, Mapping):
        return Inputs((), {**args, **(kwargs or {})})
    if not (isinstance(args, list | tuple) or hasattr(args, "shape")):
        raise UsageError(f"args must be the tuple of the inputs, not a {type(args).__name__}.")
    return Inputs(tuple(args) if isinstance(args, list | tuple) else (args,), dict(kwargs or {}))


def equivalent(candidate: Any, reference: Any, inputs: Inputs, gradients: bool, check: Check) -> Report:
    sides: list[Recorded] = []
    try:
        for name, function in zip(SIDES[::-1], (reference, candidate), strict=True):
            sides.insert(0, Recorded(name, function, inputs, gradients, check))
        outcome = _outcome(sides[0], sides[1], gradients)
    except Exception as error:
        if isinstance(error, UsageError) or signals.is_from_a_handler(error):
            raise
        outcome = Outcome.without_a_comparison(failure_of(error))
    for side in sides:
        for report in side.reports:
            report.amend(lambda each, name=side.name: replace(each, run=name))  # type: ignore[misc]
    reports = [report for side in sides for report in side.reports]
    of_kernels, screened = [e for report in reports for e in report.findings], [e.name for e in sides if not e.reports]
    ledger = Wording(
        outcome, sides[0].recording.device if sides else "", Path.cwd(), of_kernels, screened, calling_line(Path.cwd())
    ).ledger()
    return Report([ledger, *(each for report in reports for each in report.ledgers)], KnownFindings())


def _outcome(own: Recorded, other: Recorded, gradients: bool) -> Outcome:
    if gradients:
        for side, above in zip((own, other), from_above(own.recording, other.recording), strict=True):
            side.record_gradients(above)
    led = None if decide_alike(own.recording, other.recording) else partial(own.led_by, other.recording)
    found = compare(own.recording, other.recording, led)
    with np.errstate(all="ignore"):
        measured = Measured.both(found)
        suspects = [mine.is_suspect(theirs) for mine, theirs in (measured, measured[::-1])]
    for side in (
        each for each, is_suspect in zip((own, other), suspects, strict=True) if is_suspect and not each.reports
    ):
        side.check_its_kernels()
    kernels = [each.verdict for side in (own, other) for report in side.reports for each in report.findings]
    return outcome_of(found, measured, own.recording, kernels)
