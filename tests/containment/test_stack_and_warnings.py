import sys
import warnings

import numpy as np
import pytest
import torch
from checking import checked


def deepest(work):
    """Runs it a few frames short of the recursion limit."""

    def descend():
        try:
            spare = descend()
        except RecursionError:
            return 12
        return spare - 1 if spare else work() or -1

    descend()


def test_a_program_near_the_recursion_limit_is_checked():
    limit, x, results = sys.getrecursionlimit(), torch.randn(4, 4), []
    report = checked(deepest, lambda: results.append((x @ x).softmax(0)))
    assert torch.equal(*results, (x @ x).softmax(0)) and sys.getrecursionlimit() == limit
    assert report.coverage.checked == 2 and not report.findings


def test_runaway_recursion_still_ends():
    limit, x, depths = sys.getrecursionlimit(), torch.ones(1), []

    def runaway():
        depths.append(x.view(1))
        assert len(depths) < limit
        runaway()

    with pytest.raises(RecursionError):
        checked(runaway)
    assert sys.getrecursionlimit() == limit


def test_a_warning_that_python_shows_once_is_shown_once():
    def program():
        for size in range(1, 4):
            warnings.warn("once", stacklevel=1)
            (torch.ones(size, 40, requires_grad=True) @ torch.ones(40, size)).sum().backward()

    checked(int)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        checked(program)
    assert len(caught) == 1


def test_the_programs_strictness_does_not_fail_the_check():
    with warnings.catch_warnings(), np.errstate(all="raise"):
        warnings.simplefilter("error")
        report = checked(lambda: (torch.zeros(3, requires_grad=True).log() * 0).half().exp())
    assert not report.findings
