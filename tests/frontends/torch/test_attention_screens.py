"""Fused attention once the warm-up is over, on stand-ins for the accelerators' kernels."""

import pytest
import torch
from checking import accusations
from fused_attention import EFFICIENT, FLASH, MPS, PLUG_IN, aligned_bias, attend, inputs, kernels

import ulprit
from ulprit import simulator
from ulprit.frontends.torch.screening import host, planner
from ulprit.frontends.torch.watcher import frontend


@pytest.fixture
def judged(monkeypatch):
    """The attention ops that the host judges."""
    monkeypatch.setattr(planner, "WARM_UP_ELEMENTS", 0)
    monkeypatch.setattr(planner, "AUDIT_SHARE", 1e-9)
    monkeypatch.setattr(planner, "SMALL_REPLAYS", 3)
    ops, judge = [], host.Host.judge

    def noted(self, observation, result, event, *args):
        ops.extend([event.op] * ("attention" in event.op))
        judge(self, observation, result, event, *args)

    monkeypatch.setattr(host.Host, "judge", noted)
    return ops


def steps(count, *args):
    for _ in range(count):
        attend(*args)
        frontend().pipeline.settle()


def small(dtype=torch.bfloat16):
    """With one tile of keys, so that the order of the atomics does not matter."""
    return inputs(dtype, batch=1, lengths=(37, 37))


@pytest.mark.parametrize(
    ("op", "rate"), [(FLASH, 0), (FLASH, 0.1), (EFFICIENT, 0), (EFFICIENT, 0.1), (PLUG_IN, 0), (MPS, 0)]
)
def test_unwritten_results_and_draws_raise_no_suspicion(judged, op, rate):
    q, k, v, g = small()
    with simulator.replaced(kernels()), ulprit.check(quiet=True, diagnose=0) as report:
        steps(8, op, q, k, v, g, rate, False, None if op == FLASH else aligned_bias(q, k))
    assert not report.findings, str(report)
    assert len(judged) == len(set(judged))


@pytest.mark.parametrize("room", [8, 2**15])
def test_copies_keep_the_alignment_of_a_bias(judged, room):
    """In float32 the factors' precision is measured too. A corner of a large mask is copied without its gaps."""
    q, k, v, g = small(torch.float32)
    bias = aligned_bias(q, k, room)
    with simulator.replaced(kernels()), ulprit.check(quiet=True, diagnose=0) as report:
        steps(8, EFFICIENT, q, k, v, g, 0.0, False, bias)
    assert not report.findings, str(report)
    assert len(judged) == 2


def test_experiments_keep_the_alignment_of_a_bias():
    q, k, v, _ = small()
    bias, op = aligned_bias(q, k), getattr(torch.ops.aten, EFFICIENT)
    with simulator.replaced(kernels(scale_factor=1.2)), ulprit.check(quiet=True, diagnose=2) as report:
        op(q, k, v, bias, True, 0.1)
    [finding] = accusations(report)
    assert finding.verdict == "bug" and finding.diagnosis.rate.failures, str(report)


def test_dropout_is_a_signature_of_its_own(judged):
    arrays = small()
    with simulator.replaced(kernels(has_gain=False)), ulprit.check(quiet=True, diagnose=0) as report:
        steps(2, FLASH, *arrays, 0.0)
        steps(1, FLASH, *arrays, 0.1)
    assert len(accusations(report)) == 2, str(report)


def test_a_fault_that_begins_late_is_judged_with_the_draws_of_its_call(judged):
    arrays = small()
    with simulator.replaced(kernels()), ulprit.check(quiet=True, diagnose=0) as report:
        steps(2, FLASH, *arrays, 0.1)
        with simulator.replaced(kernels(forward={"has_gain": False})):
            steps(3, FLASH, *arrays, 0.1)
    assert {each.op for each in accusations(report)} == {f"aten.{FLASH}.default"}, str(report)
