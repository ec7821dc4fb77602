"""Tells rounding from bugs when a GPU, accelerator or compiler gives a different answer."""

# Nothing here imports NumPy or a framework: `ulprit run` loads this before the checked program starts.
from ulprit.api import assert_correct, batch_dependence, check, equivalent, register_reference, verify
from ulprit.report.model import Coverage, Finding, Report
from ulprit.verdicts import Verdict
from ulprit.version import __version__

__all__ = [
    "Coverage",
    "Finding",
    "Report",
    "Verdict",
    "__version__",
    "assert_correct",
    "batch_dependence",
    "check",
    "equivalent",
    "register_reference",
    "verify",
]
