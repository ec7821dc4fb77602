"""Whether two programs are the same function, from their stored shadows."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ulprit.commands.equivalent.answer import Wording
from ulprit.containment.failures import failure_of
from ulprit.errors import UsageError
from ulprit.frontends.stored.loading import load
from ulprit.judging.shadow.accuracy import Measured
from ulprit.judging.shadow.comparison import compare
from ulprit.judging.shadow.outcome import Outcome, outcome_of
from ulprit.report.findings import Finding, Where
from ulprit.report.ledger import Ledger
from ulprit.report.sections import Section
from ulprit.verdicts import Verdict


def of_shadows(folders: Sequence[Path], of_kernels: Sequence[Finding], of_traces: Ledger | None) -> Ledger:
    """The traces tell why the real runs differ, if they are the same function."""
    own, other = map(load, folders)
    try:
        found = compare(own, other, None)
        with np.errstate(all="ignore"):
            outcome = outcome_of(found, Measured.both(found), own, [each.verdict for each in of_kernels])
    except UsageError:
        raise
    except Exception as error:
        outcome = Outcome.without_a_comparison(failure_of(error))
    ledger = Wording(outcome, own.device, Path.cwd(), of_kernels, (), Where(str(folders[0]), 0)).ledger()
    answer, differ = ledger.answer, any(each.verdict is Verdict.BUG for each in outcome.findings)
    answer.divergences = (of_traces.answer.divergences if of_traces else None) or []
    answer.is_answered = differ or not answer.doubts
    if of_traces and not differ and answer.divergences and answer.divergences[0]["verdict"] is not None:
        ledger.sections += of_traces.sections[:1]
    sides = f"A is {folders[0]}: the candidate, or “here”. B is {folders[1]}: the reference, or “there”."
    ledger.sections.insert(0, Section("Runs", [sides]))
    return ledger
