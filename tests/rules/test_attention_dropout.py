"""Fused attention with dropout, on stand-ins for the accelerators' kernels."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from checking import accusations, checked_with
from fused_attention import (
    CUDNN,
    EFFICIENT,
    FLASH,
    LENGTH_FIRST,
    PACKED,
    PLUG_IN,
    aligned_bias,
    attend,
    inputs,
    kernels,
)

from ulprit import simulator
from ulprit.rules.attention import masks

aten = torch.ops.aten


def blamed(report):
    return {"backward" if "backward" in each.op else "forward" for each in accusations(report)}


@pytest.mark.parametrize(
    ("op", "dtype", "rate", "causal"),
    [
        (FLASH, torch.bfloat16, 0.1, True),
        (FLASH, torch.float16, 0.9, False),
        (FLASH, torch.bfloat16, 0.0, True),
        (EFFICIENT, torch.float32, 0.1, False),
        (EFFICIENT, torch.bfloat16, 0.3, True),
        (CUDNN, torch.float16, 0.25, False),
        (PLUG_IN, torch.bfloat16, 0.1, False),
        (PACKED, torch.float16, 0.2, True),
    ],
)
def test_sound_kernels_pass(op, dtype, rate, causal):
    q, k, v, g = inputs(dtype)
    bias = None if op in (FLASH, PACKED) else aligned_bias(q, k)
    report = checked_with(kernels(recomputes=op == PLUG_IN), attend, op, q, k, v, g, rate, causal, bias, True)
    assert report.verdict == "rounding" and not report.findings, str(report)


@pytest.mark.parametrize(
    ("fault", "rate"),
    [
        ({"scale_factor": 1.05}, 0.1),
        ({"scale_factor": 1.05}, 0.0),
        ({"has_gain": False}, 0.1),
        ({"has_gain": False, "rate_factor": 0}, 0.1),
        ({"rate_factor": 1.5}, 0.1),
        ({"causal_shift": 1}, 0.1),
        ({"causal_shift": -1}, 0.1),
        ({"pairs_by_remainder": True}, 0.1),
        ({"pairs_by_remainder": True}, 0.0),
        ({"lost_key": 5}, 0.1),
    ],
    ids=str,
)
@pytest.mark.parametrize("culprit", ["forward", "backward"])
def test_a_fault_is_blamed_on_its_own_pass(fault, rate, culprit):
    report = checked_with(kernels(**{culprit: fault}), attend, FLASH, *inputs(batch=1), rate, True)
    assert report.verdict == "bug" and blamed(report) == {culprit}, str(report)


@pytest.mark.parametrize("op", [FLASH, EFFICIENT, CUDNN, PLUG_IN, PACKED, LENGTH_FIRST])
def test_a_backward_pass_with_another_mask(op):
    report = checked_with(kernels(backward={"seed_shift": 7}), attend, op, *inputs(batch=1), 0.1)
    assert blamed(report) == {"backward"} and "its forward op keeps" in str(report), str(report)


@pytest.mark.parametrize(
    ("lost", "lengths", "causal"),
    [(np.s_[:, :, -1], (32, 32), False), (np.s_[:, :, 0], (40, 40), True), (np.s_[:], (1, 32), False)],
)
def test_a_short_row_that_is_lost_is_told_from_one_that_is_dropped(lost, lengths, causal):
    def losing(op, *args, **kwargs):
        results = kernels()[f"{FLASH}.default"](op, *args, **kwargs)
        results[0][lost] = 0
        return results

    work = partial(getattr(aten, FLASH), *inputs(lengths=lengths)[:3], 0.3, causal)
    assert checked_with({f"{FLASH}.default": losing}, work).verdict == "bug"
    assert checked_with(kernels(), work).verdict == "rounding"


@pytest.mark.parametrize(("factor", "verdict"), [(1e-9, "bug"), (1, "rounding"), (1.5, "bug")])
def test_the_rate_of_short_sequences_is_tested_over_all_heads(factor, verdict):
    work = partial(getattr(aten, FLASH), *inputs(batch=8, heads=(4, 4), lengths=(16, 16))[:3], 0.1)
    assert checked_with(kernels(rate_factor=factor), work).verdict == verdict


def test_the_last_key_of_a_causal_mask_must_not_be_lost():
    work = partial(getattr(aten, FLASH), *inputs(lengths=(40, 40))[:3], 0.1, True)
    assert "a key keeps no weight" in str(checked_with(kernels(lost_key=-1), work))


def test_a_rate_in_steps_of_one_byte_is_lawful():
    # It keeps 255 of 256 where 9,999 of 10,000 are asked for, which a million draws can tell apart.
    q, k, v, _ = inputs(batch=1, heads=(1, 1), lengths=(1024, 1024), size=128)
    report = checked_with(kernels(), getattr(aten, FLASH), q, k, v, 0.0001)
    assert report.verdict == "rounding", str(report)


@pytest.mark.parametrize("op", [FLASH, EFFICIENT])
def test_the_programs_draws_and_results_stay_as_they_are(op):
    arrays, runs = inputs(), []

    def program():
        torch.manual_seed(1)
        steps = [attend(op, *arrays, 0.1) for _ in range(2)]
        runs.append([*(each[at].cpu() for each in steps for at in (0, 2, 3)), torch.rand(3)])

    with simulator.replaced(kernels()):
        program()
    assert not checked_with(kernels(), program).findings
    assert all(map(torch.equal, *runs))


def test_draws_that_cannot_be_replayed_are_unchecked():
    report = checked_with(kernels(has_its_own_generator=True), attend, FLASH, *inputs(), 0.1)
    assert [each.verdict for each in report.findings] == ["unchecked"] * 2, str(report)
    assert "mask cannot be recovered" in str(report)


def test_a_mask_that_takes_too_many_probes_is_unchecked(monkeypatch):
    monkeypatch.setattr(masks, "MOST_PROBED", 1000)
    report = checked_with(kernels(), attend, FLASH, *inputs(), 0.1)
    assert [each.kind for each in report.findings] == ["too-large"] * 2, str(report)


@pytest.mark.parametrize(("op", "rest"), [(FLASH, (0.1, True)), (EFFICIENT, (None, True, 0.1))])
@pytest.mark.parametrize(("fault", "culprits"), [({}, set()), ({"seed_shift": 1}, {"backward"})])
def test_under_autograd(op, rest, fault, culprits):
    q, k, v, _ = (each.requires_grad_() for each in inputs(batch=1))
    report = checked_with(kernels(backward=fault), lambda: getattr(aten, op)(q, k, v, *rest)[0].sum().backward())
    assert blamed(report) == culprits and len(report.findings) == len(culprits), str(report)


@pytest.fixture
def another_thread():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield


def test_stray_draws_during_any_runs_get_no_kernel_accused(another_thread):
    def report_with(*spoiled):
        calls, given = itertools.count(), inputs(batch=1, heads=(1, 1), lengths=(24, 24))

        def interrupted(*args, **kwargs):
            is_first = next(calls) in spoiled
            torch.rand(int(is_first))  # as another thread might
            results = kernels()[f"{FLASH}.default"](*args, **kwargs)
            torch.rand(int(not is_first))  # so that every run leaves the same state
            return results

        return checked_with(kernels() | {f"{FLASH}.default": interrupted}, attend, FLASH, *given, 0.1), next(calls)

    undisturbed, runs = report_with()
    assert "mask" not in str(undisturbed) and runs > 6
    for spoiled in [*zip(range(runs)), *itertools.pairwise(range(runs))]:
        report, _ = report_with(*spoiled)
        assert not accusations(report) and "another seed" in str(report), (spoiled, str(report))


def test_a_device_without_a_random_state_is_unchecked(monkeypatch):
    monkeypatch.delattr(type(torch.sim), "set_rng_state")
    report = checked_with(kernels(), attend, FLASH, *inputs(), 0.1)
    assert [each.verdict for each in report.findings] == ["unchecked"] * 2, str(report)


@pytest.mark.parametrize(("has_other_draws", "verdict"), [(True, "unchecked"), (False, "bug")])
def test_a_result_that_does_not_recur_is_a_bug_only_if_its_seed_does(has_other_draws, verdict):
    sound, calls = kernels()[f"{FLASH}.default"], []

    def kernel(*args):
        calls.append(None)
        if len(calls) == 1 and has_other_draws:
            torch.rand(1)  # as another thread may
        results = sound(*args)
        results[0][0, 0, 0, 0] += len(calls) == 1
        return results

    report = checked_with({f"{FLASH}.default": kernel}, getattr(aten, FLASH), *inputs()[:3], 0.1)
    assert [each.verdict for each in report.findings] == [verdict], str(report)
