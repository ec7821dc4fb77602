"""Every planted fault and lawful variation of the scoreboard."""

import pytest
from checking import accusations, checked
from scoreboard.simulated import FAULTS, VARIATIONS


@pytest.mark.parametrize("case", FAULTS, ids=str)
def test_fault_is_blamed_on_its_own_op_alone(case):
    report = checked(case.run)
    assert report.verdict in case.verdicts, str(report)
    assert all(case.is_culprit(finding.op) for finding in accusations(report)), str(report)


@pytest.mark.parametrize("case", FAULTS, ids=str)
def test_program_passes_without_its_fault(case):
    report = checked(case.run, planted=False)
    assert report.verdict in ("exact", "rounding"), str(report)


@pytest.mark.parametrize("case", VARIATIONS, ids=str)
def test_variation_is_no_bug(case):
    report = checked(case.run)
    assert report.verdict in case.verdicts, str(report)
    assert not [
        finding for finding in report.findings if finding.verdict == "unchecked" and case.is_culprit(finding.op)
    ]
