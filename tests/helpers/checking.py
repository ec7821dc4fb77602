"""Helpers for tests that run a small program under the check."""

import ulprit
from ulprit import simulator


def checked(program, *args, **kwargs):
    with ulprit.check(quiet=True, diagnose=0) as report:
        program(*args, **kwargs)
    return report


def checked_with(kernels, program, *args, **kwargs):
    """With some of the simulated device's kernels replaced."""
    with simulator.replaced(kernels):
        return checked(program, *args, **kwargs)


def accusations(report):
    return [finding for finding in report.findings if finding.verdict != "unchecked"]


def assert_sound(program, *args, **kwargs):
    """Every call of the program is judged by a rule of its own, and passes."""
    report = checked(program, *args, **kwargs)
    assert not report.findings, str(report)
    assert set(report.coverage.references) == {"rule"}, str(report)


def assert_caught(kernels, program, *args, verdict="bug", **kwargs):
    """The replaced op, and no other, gets this verdict. Returns its first finding."""
    report = checked_with(kernels, program, *args, **kwargs)
    assert report.verdict == verdict, str(report)
    assert {finding.op.split(".")[1] for finding in accusations(report)} <= {op.split(".")[0] for op in kernels}, str(
        report
    )
    return report.findings[0]
