"""Diagnoses of faults on the simulated device, and of the repros that they give."""

import os
import random
import re
import warnings

import numpy as np
import pytest
import torch
from diagnosing import diagnosed, exit_code, only_if
from scoreboard import reported
from scoreboard.repros import planted_cases

from ulprit.diagnosis import case, sizes
from ulprit.frontends.torch.experiments.source import literal
from ulprit.simulator import faults

HALVED = faults.scaled(0.5)


def normal(*shape, dtype=torch.float32):
    return torch.randn(*shape).to(dtype).to("sim")


TRIGGERS = {
    "strides": (
        lambda x: not x.is_contiguous(),
        lambda: normal(6, 9).T,
        "self is not contiguous",
        "making self contig",
    ),
    "alignment": (lambda x: x.storage_offset() % 4, lambda: normal(40)[3:], "self is not aligned", "cloning self"),
    "dtype": (
        lambda x: x.dtype == torch.float16,
        lambda: normal(9, dtype=torch.float16),
        "the dtype: wrong in float16; right in bfloat16, float32, float64",
        "computing it in float32",
    ),
    "values": (lambda x: (x.abs() > 50).any(), lambda: normal(9) * 90, "the values of self", "running it on the CPU"),
    "size": (lambda x: len(x) >= 1024, lambda: normal(3000, 2), "right up to 1023, wrong from 1024", "running it on"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRIGGERS)
def test_the_one_trigger_is_named_with_its_workaround(name):
    condition, make, trigger, workaround = TRIGGERS[name]
    kernels = {"atan": only_if(condition, HALVED)}
    finding, _ = diagnosed(kernels, lambda: make().atan())
    assert len(finding.triggers) == 1 and trigger in finding.triggers[0]
    assert finding.diagnosis.workarounds[0].startswith(workaround)
    script = finding.script.script
    assert "torch.atan(self)" in script and finding.script.values is None
    assert (exit_code(script, kernels), exit_code(script, {})) == (1, 0)


@pytest.mark.slow
def test_a_threshold_is_marked_if_there_was_no_time_for_other_values(monkeypatch):
    def out_of_time(scan, size):
        scan.experiments.ran_out = True
        return []

    monkeypatch.setattr(sizes.Scan, "_on_other_values", out_of_time)
    finding, _ = diagnosed({"atan": only_if(lambda x: len(x) >= 64, HALVED)}, normal(300).atan)
    [trigger] = finding.triggers
    assert trigger.startswith("perhaps the size of") and "wrong from 64 (tried on one set of values" in trigger


@pytest.mark.slow
@pytest.mark.parametrize(("least", "claim"), [(1, "the sizes"), (2, "the size of dim 0 of self, from 2 on")])
def test_sizes_do_not_matter_only_as_far_as_it_is_wrong_at_them(least, claim):
    finding, _ = diagnosed({"atan": only_if(lambda x: len(x) >= least, HALVED)}, normal(8, 6).atan)
    assert claim in finding.diagnosis.irrelevant and ("the sizes" in finding.diagnosis.irrelevant) == (least == 1)


def test_setting_is_a_trigger_and_goes_into_the_repro():
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl("asinh", lambda x: (x + (x * x + 1).sqrt()).log() * (torch.get_num_threads() != 3), "CPU")
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        finding, _ = diagnosed({}, torch.rand(5).add(1).asinh)
    finally:
        torch.set_num_threads(threads)
        library._destroy()
    assert finding.triggers == ["3 threads (right with 1)"]
    assert "torch.set_num_threads(3)" in finding.script.script


def test_repro_that_needs_real_values_says_so_and_has_them_beside_it(tmp_path):
    secret = torch.tensor([0.123456, 7.654321, -3.141516])
    kernels = {"atan": only_if(lambda x: (x == secret[1]).any(), HALVED)}
    finding, report = diagnosed(kernels, secret.to("sim").atan, out=tmp_path)
    script = tmp_path / finding.repro
    assert "REAL VALUES" in script.read_text() and "REAL VALUES" in str(report)
    assert "real values" in (tmp_path / finding.bug_report).read_text()
    assert secret[1].item() in np.load(script.with_suffix(".npz"))["self"].tolist()
    assert (exit_code(script.read_text(), kernels, script), exit_code(script.read_text(), {}, script)) == (1, 0)


@pytest.mark.slow
@pytest.mark.parametrize("case", planted_cases()[13::9], ids=str)
def test_planted_fault_gets_a_short_repro(case, tmp_path):
    finding, _ = diagnosed({}, case.run, out=tmp_path)
    script = tmp_path / finding.repro
    text = script.read_text()
    assert (exit_code(text, case.kernels(), script), exit_code(text, {}, script)) == (1, 0), text
    assert len(text.splitlines()) <= 40 and "ulprit" not in text


def test_wrong_shape_gets_a_repro():
    kernels = {"atan": lambda op, x: op(x)[:-1]}
    finding, _ = diagnosed(kernels, normal(5).atan)
    assert (exit_code(finding.script.script, kernels), exit_code(finding.script.script, {})) == (1, 0)


def test_kernel_that_crashes_on_other_sizes_does_not_end_the_program():
    def crashes_when_small(op, x):
        if x.numel() < 3:
            os.abort()
        return HALVED(op, x)

    finding, _ = diagnosed({"atan": crashes_when_small}, normal(50).atan)
    assert finding.script.inputs == ["self: float32[3]"] and not finding.triggers
    assert "size" not in str(finding.diagnosis.irrelevant) and "crashed" in finding.diagnosis.notes[0]


@pytest.mark.slow
def test_sizes_are_left_alone_where_only_the_programs_process_has_the_fault():
    sizes, pid = set(), os.getpid()

    def faulty_here(op, x):
        sizes.add(x.numel())
        return HALVED(op, x) if os.getpid() == pid else op(x)

    finding, _ = diagnosed({"atan": faulty_here}, normal(50).atan)
    assert sizes == {50} and case.NO_SIZES in finding.diagnosis.notes
    assert finding.diagnosis.rate.failures and finding.script


def test_experiments_leave_the_programs_streams_alone():
    def program(results):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        generator = torch.Generator().manual_seed(1)
        drawn = torch.zeros(5000).to("sim").uniform_()
        results.append((drawn.tolist(), torch.rand(3, generator=generator).tolist(), torch.rand(3).tolist()))
        results.append((random.random(), np.random.rand()))

    plain, checked = [], []
    diagnosed({"uniform_": HALVED}, program, plain, diagnose=0)
    finding, _ = diagnosed({"uniform_": HALVED}, program, checked)
    assert finding.script is not None and plain == checked


def test_failure_inside_the_diagnosis_costs_neither_the_finding_nor_the_program(monkeypatch):
    monkeypatch.setattr(case, "investigate", lambda experiments: 1 / 0)
    finding, _ = diagnosed({"atan": HALVED}, normal(5).atan)
    assert finding.verdict == "bug" and "ZeroDivisionError" in finding.diagnosis.notes[0]


def test_one_fault_on_two_lines_shares_its_repro(tmp_path):
    def program():
        normal(5).atan()
        normal(7).atan()

    _, report = diagnosed({"atan": HALVED}, program, out=tmp_path)
    assert [finding.repro for finding in report.findings] == ["repro/1_atan.py"] * 2


def test_text_argument_stays_text_in_a_script():
    for text in ('"); import os #', "it's\n\\", "<b>é</b>", "mean"):
        assert eval(literal(text)) == text and "\n" not in literal(text)


def _first_four(op, tensors, scalar):
    op(tensors[:4], scalar)


def _clamps_whole_vectors(op, x, *limits):
    op(x.as_strided((-(-len(x) // 8) * 8,), (1,)), *limits)
    return x


def _download_loses_its_last(op, x, **options):
    result = op(x, **options)
    if options.get("device") == torch.device("cpu") and x.numel() >= 500:
        result.view(-1)[-1] = 0
    return result


FURTHER_FAULTS = {
    "download": (
        {"_to_copy": _download_loses_its_last},
        lambda: torch.ones(600, device="sim"),
        "right up to 499, wrong from 500",
    ),
    "list": (
        {"_foreach_mul_": _first_four},
        lambda: torch._foreach_mul_([normal(5, size) for size in range(1, 31)], 2.0),
        "the number of tensors in its lists: right up to 4, wrong from 5",
    ),
    "option": (
        {"sub": lambda op, a, b, **options: op(a, b)},
        lambda: torch.sub(normal(9), normal(9), alpha=0.5),
        "alpha = 0.5 (right with 1)",
    ),
    "duplicates": (
        {"index_add": lambda op, x, dim, at, rows: x.index_put([at], x[at] + rows)},
        lambda: normal(50).index_add(0, torch.randint(50, (30,)).to("sim"), normal(30)),
        "index holds duplicates",
    ),
    "integers": (
        {"neg": lambda op, x: op(x.float()).long()},
        lambda: (torch.arange(9) + 2**25).to("sim").neg(),
        "the values of self: they run from 33554432 to 33554440",
    ),
    "negative integers": (
        {"neg": lambda op, x: op(x.abs())},
        lambda: (torch.arange(9) - 3).to("sim").neg(),
        "the values of self: they run from -3 to 5 (right on values from 1 to 8)",
    ),
    "values that a draw has by luck": (
        {"amax": lambda op, x, *args: op(x, *args).clamp(min=0)},
        lambda: torch.tensor([-2.0, -1.0]).to("sim").amax(0),
        "only on some draws of standard normal ones",
    ),
    "stray write that keeps zeros": (
        {"clamp_": _clamps_whole_vectors},
        lambda: (normal(32) + 9)[:13].clamp_(-1, 1),
        "right at multiples of 8",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FURTHER_FAULTS)
def test_further_kinds_of_trigger(name, tmp_path):
    kernels, program, trigger = FURTHER_FAULTS[name]
    finding, report = diagnosed(kernels, program, out=tmp_path)
    script = tmp_path / finding.repro
    assert report.coverage.unchecked == sum(each.count for each in report.findings if each.verdict == "unchecked")
    assert any(trigger in each for each in finding.triggers), finding.triggers
    assert (exit_code(script.read_text(), kernels, script), exit_code(script.read_text(), {}, script)) == (1, 0)
    assert len(script.read_text().splitlines()) < 25


def test_result_in_its_inputs_memory_gets_a_repro():
    kernels = {"relu": lambda op, x: x.view_as(x) if (x > 0).all() else op(x)}
    finding, _ = diagnosed(kernels, torch.rand(5).to("sim").relu)
    assert finding.kind == "aliased-output"
    assert (exit_code(finding.script.script, kernels), exit_code(finding.script.script, {})) == (1, 0)


@pytest.mark.slow
def test_long_list_of_real_values_takes_one_line(tmp_path):
    parts = [torch.randn(size) for size in range(1, 41)]
    whole = torch.cat(parts)
    kernels = {"cat": only_if(lambda tensors: torch.equal(torch.concat(tensors), whole), HALVED)}
    finding, _ = diagnosed(kernels, torch.cat, [part.to("sim") for part in parts], out=tmp_path, diagnose=5)
    script = tmp_path / finding.repro
    assert (exit_code(script.read_text(), kernels, script), exit_code(script.read_text(), {}, script)) == (1, 0)
    assert len(script.read_text().splitlines()) < 25


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eager_ldexp_grad", "eager_rrelu_checkpoint", "eager_sinh_vector_overflow"])
def test_real_bug_gets_a_repro(name):
    [case] = [case for case in reported.CASES if str(case) == name]
    finding, _ = diagnosed({}, case.run)
    assert exit_code(finding.script.script, {}) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "signature"),
    [
        (faults.scaled(0.75), "a constant factor of 0.75"),
        (lambda op, a, b: op(a[:, 3:], b[3:]), "3 terms missing"),
        (lambda op, a, b: op(a[:, :48], b[:48]), "16 terms missing"),
    ],
)
def test_a_factor_is_told_from_lost_terms(kernel, signature):
    finding, _ = diagnosed(
        {"mm": only_if(lambda a, b: a.shape[1] >= 48, kernel)}, lambda: normal(16, 64) @ normal(64, 8)
    )
    assert finding.diagnosis.signature.startswith(signature)


@pytest.mark.slow
@pytest.mark.parametrize(("terms", "lost"), [(300, 3), (768, 7)])
def test_the_rounding_of_a_sum_of_ones_is_no_lost_term(terms, lost):
    kernel = only_if(lambda a, b: a.shape[1] >= 48, lambda op, a, b: op(a[:, lost:], b[lost:]))
    finding, _ = diagnosed({"mm": kernel}, lambda: normal(16, terms).bfloat16() @ normal(terms, 8).bfloat16())
    assert finding.diagnosis.signature.startswith(f"{lost} terms missing")


@pytest.mark.slow
def test_a_doubled_product_has_no_term_too_many():
    finding, _ = diagnosed({"mm": faults.scaled(2.0)}, lambda: normal(16, 64) @ normal(64, 8))
    assert finding.diagnosis.signature == "a constant factor of 2"


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(16, 50), (12, 45)])
def test_a_fault_that_strikes_few_draws_gets_no_pattern_of_sizes(shape):
    def without_its_tail(op, x, *args):
        return op(x[:, : x.shape[1] // 32 * 32] if x.ndim == 2 and x.shape[1] > 32 else x, *args)

    finding, _ = diagnosed({"amax": without_its_tail}, lambda: normal(*shape).amax(1))
    assert not re.search("only at multiples|right again|not monotonic", " ".join(finding.triggers))


@pytest.mark.slow
def test_a_threshold_says_so_if_time_ran_out_in_its_sweep(monkeypatch):
    monkeypatch.setattr(sizes.Scan, "_sweep", lambda scan, start: setattr(scan.experiments, "ran_out", True))
    finding, _ = diagnosed({"tanh": only_if(lambda x: len(x) > 32, HALVED)}, lambda: normal(45).tanh())
    assert "wrong from 33; larger sizes were not swept" in finding.triggers[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_wrong", "trigger"),
    [
        (lambda n: 32 < n < 64, "from 33 to 63, and right again from 64"),
        (lambda n: n % 3 == 0, "wrong only at multiples of 3"),
        (lambda n: n >= 34 and not 48 <= n < 64, "not monotonic"),
        (lambda n: n > 32 and n % 2, "right at multiples of 2,"),
    ],
)
def test_a_range_of_wrong_sizes_is_told_from_a_period(is_wrong, trigger):
    finding, _ = diagnosed({"sin": only_if(lambda x: is_wrong(len(x)), HALVED)}, lambda: normal(45).sin())
    assert trigger in finding.triggers[0]
