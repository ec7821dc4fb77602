"""Every planted fault and lawful variation of the scoreboard."""

import pkgutil

import pytest
import torch
from checking import accusations, checked
from scoreboard.catalogue import Mechanism
from scoreboard.simulated import FAULTS, VARIATIONS

from ulprit import rules


def in_tiers(cases):
    """Every fifth is quick, but for a recurrence of hundreds of steps."""
    are_slow = (bool(at % 5) or "chaotic" in str(each) for at, each in enumerate(cases))
    return [
        pytest.param(each, marks=[pytest.mark.slow] * is_slow) for each, is_slow in zip(cases, are_slow, strict=True)
    ]


@pytest.mark.parametrize("case", in_tiers(FAULTS), ids=str)
def test_fault_is_blamed_on_its_own_op_alone(case):
    report = checked(case.run)
    assert report.verdict in case.verdicts, str(report)
    assert all(case.is_culprit(finding.op) for finding in accusations(report)), str(report)


@pytest.mark.parametrize("case", in_tiers(FAULTS), ids=str)
def test_program_passes_without_its_fault(case):
    report = checked(case.run, planted=False)
    assert report.verdict in ("exact", "rounding"), str(report)


@pytest.mark.parametrize("case", in_tiers(VARIATIONS), ids=str)
def test_variation_is_no_bug(case):
    report = checked(case.run)
    assert report.verdict in case.verdicts, str(report)
    assert not [
        finding for finding in report.findings if finding.verdict == "unchecked" and case.is_culprit(finding.op)
    ]


def test_every_mechanism_and_family_has_a_fault_in_32_and_in_16_bits():
    shared = {"call", "maps", "parts", "rule", "splits", "traits"}
    families = {module.name for module in pkgutil.iter_modules(rules.__path__)} - shared
    # The CPU has no 16-bit FFT, and only some processors have a 16-bit RNN kernel.
    lacking = {"fourier"} if torch.ops.mkldnn._is_mkldnn_bf16_supported() else {"fourier", "recurrent"}
    for width, expected in ((4, families), (2, families - lacking)):
        cases = [case for case in FAULTS if case.dtype.itemsize == width]
        assert {case.mechanism for case in cases} == set(Mechanism)
        assert {case.family for case in cases} == expected
