"""Helpers for tests of the diagnosis."""

import contextlib
import io
from unittest import mock

import ulprit
from ulprit import simulator


def diagnosed(kernels, program, *args, **options):
    """The first finding and its report. The budget is ample, so that a slow machine gets the same answers."""
    with (
        mock.patch("ulprit.api.try_repros"),
        simulator.replaced(kernels),
        ulprit.check(quiet=True, **{"diagnose": 600, **options}) as report,
    ):
        program(*args)
    return report.findings[0], report


def exit_code(script, kernels, file="repro.py"):
    """Of a repro, run in this process with these kernels planted."""
    with simulator.replaced(kernels), contextlib.redirect_stdout(io.StringIO()):
        try:
            exec(script, {"__file__": str(file)})
        except SystemExit as ending:
            return ending.code
    return 0


def only_if(condition, faulty):
    return lambda op, *args, **kwargs: faulty(op, *args, **kwargs) if condition(*args) else op(*args, **kwargs)
