"""Real bugs and harmless programs from public reports."""

import pytest
import torch
from checking import checked
from scoreboard.reported import CASES, CONFIRMED_ON


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=str)
def test_case_gets_an_acceptable_verdict(case):
    if "jax" in case.file:
        pytest.importorskip("jax")
    if not case.is_harmless and not torch.__version__.startswith(CONFIRMED_ON):
        pytest.skip(f"this bug is confirmed on PyTorch {CONFIRMED_ON}")
    report = checked(case.run)
    assert case.is_answered_by(report), str(report)
