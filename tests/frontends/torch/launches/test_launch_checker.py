"""What a launch that is not looked at costs, and what it makes the rest of the check forget."""

import pytest
import torch
import triton_kernels as kernels
from triton_kernels import IS_INTERPRETED, randn

import ulprit
from ulprit.frontends.torch.launches import checker
from ulprit.frontends.torch.launches.launch import Launch
from ulprit.frontends.torch.runtime import devices
from ulprit.frontends.torch.screening import planner
from ulprit.frontends.torch.watcher import frontend

pytestmark = [] if IS_INTERPRETED else [pytest.mark.gpu]


def test_a_launch_that_is_too_large_is_neither_warmed_up_nor_waited_for(monkeypatch):
    x, steps = randn(1000), []
    monkeypatch.setattr(checker, "MOST_BYTES", 1000)
    monkeypatch.setattr(Launch, "fix_the_grid", steps.append)
    monkeypatch.setattr(devices, "wait_for", steps.append)
    with ulprit.check(quiet=True) as report:
        kernels.added(x, x, x)
    assert ([each.kind for each in report.findings], steps) == (["too-large"], [])


def test_a_kernel_that_takes_a_weight_leaves_no_fold_of_it(monkeypatch):
    monkeypatch.setattr(planner, "WARM_UP_ELEMENTS", 0)
    weight, x = torch.nn.Parameter(randn(1024, 1024)), randn(64, 1024)
    with ulprit.check(quiet=True, skip="triton.*"), torch.no_grad():
        for _ in range(3):
            x @ weight
        folds = frontend().pipeline.screener.folds
        assert folds.has(weight)
        kernels.added(x[0], x[0], weight[0])
        assert not folds.has(weight)
