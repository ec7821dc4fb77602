"""A slice of benchmarks/transparency.py, and the programs that a mode alone would change."""

import gc
import time
import weakref
from unittest import mock

import pytest
import torch
from checking import accusations, checked, checked_with
from scoreboard.real_faults import is_known
from torch.utils._python_dispatch import TorchDispatchMode
from unchanged import modes, outcomes, programs

import ulprit
from ulprit.frontends.torch.screening import planner
from ulprit.simulator import faults

pytestmark = pytest.mark.filterwarnings("ignore")


def assert_unchanged(program):
    comparison = outcomes.compared(program)
    assert comparison.repeats and not comparison.differences
    assert not [each for each in comparison.alarms if not is_known(each)], str(comparison.report)
    return comparison


# Reading a lazy device's results cuts its graph, which can change a product's last bits.
@pytest.mark.slow
@pytest.mark.parametrize("mode", [each for each in modes.MODES if each != "lazy"])
def test_generated_programs(mode):
    first = 1000 + 10 * list(modes.MODES).index(mode)
    for seed in range(first, first + 2):
        assert_unchanged(lambda: modes.MODES[mode](*programs.generated(seed)))  # noqa: B023


@pytest.mark.parametrize("mode", ["backward", "autocast", "lazy"])
def test_screened_programs(mode):
    with mock.patch.multiple(planner, WARM_UP_ELEMENTS=0, AUDIT_SHARE=1e-9):
        comparison = assert_unchanged(lambda: [modes.MODES[mode](*programs.generated(100_032)) for _ in range(3)])
    assert comparison.report.coverage.screened


@pytest.mark.parametrize(
    ("mode", "steps"),
    [
        *(("autocast", [step]) for step in ("encoder", "cdist", "pinverse", "pinv", "custom_op")),
        ("autocast_and_inference", ["encoder", "pinverse"]),
        *((mode, ["spectral_norm", "eigenvalues"]) for mode in ("no_grad", "inference_mode")),
        ("backward", ["prod", "subclass", "padded_with_unwritten_rows", "std_of_one"]),
        ("trace", ["scalars", "subclass"]),
        ("forward_mode", ["scalars"]),
        ("lazy", ["written_through_a_view", "transposed"]),
        ("fsdp2", ["gelu"]),
    ],
)
def test_program_that_a_mode_would_change(mode, steps):
    comparison = assert_unchanged(lambda: modes.MODES[mode](*programs.generated(1, ["linear", *steps])))
    assert not comparison.has_raised or steps == ["pinv"]
    assert comparison.report.coverage.checked


def test_the_copies_of_fsdp2_are_judged_as_the_ops_that_they_call():
    report = assert_unchanged(lambda: modes.MODES["fsdp2"](*programs.generated(1, ["linear"]))).report
    assert not report.coverage.unchecked
    parts, out = [torch.randn(4, 3).to("sim"), torch.randn(5).to("sim")], torch.zeros(2, 9).to("sim")
    [finding] = accusations(
        checked_with({"_chunk_cat": faults.flipped_bit(0)}, torch.ops.fsdp.chunk_cat, parts, 0, 2, out=out)
    )
    assert (finding.verdict, finding.op) == ("bug", "aten._chunk_cat.out")


def test_autocast_inside_a_kernel_is_named_and_does_not_excuse_a_fault():
    x = torch.randn(40, 16)
    with torch.autocast("cpu"):
        [finding] = accusations(checked(torch.ops.aten._euclidean_dist, x, x + 1))
    assert finding.verdict == "imprecise" and "autocast" in finding.summary
    with torch.autocast("sim"):
        for kernel in faults.scaled(1.001), lambda op, x: op(x).double():
            assert checked_with({"exp": kernel}, x.to("sim").exp).verdict == "bug"
        only_there = {"exp": lambda op, x: op(x) * (not torch.is_autocast_enabled("sim"))}
        assert checked_with(only_there, x.to("sim").exp).verdict == "bug"


def test_a_bug_that_needs_the_programs_own_mode_stays_visible():
    class Passing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    def program():
        with Passing():
            return torch.linalg.pinv(torch.randn(6, 3, dtype=torch.complex64))

    comparison = outcomes.compared(program)
    assert not comparison.differences and comparison.report.verdict == "bug"


def test_an_error_in_a_backward_pass_on_a_device_written_in_python():
    def refusing(op, *args):
        raise ValueError("no such kernel")

    x = torch.ones(3).to("sim").requires_grad_()
    with pytest.raises(ValueError, match="no such kernel"):
        checked_with({"tanh_backward": refusing}, lambda: x.tanh().sum().backward())


def test_the_checkers_own_calls_print_no_warnings(capfd):
    checked(lambda: torch.ones(1, requires_grad=True).std())
    assert not capfd.readouterr().err


def test_the_programs_tensors_are_freed_without_the_garbage_collector():
    def program():
        x = torch.randn(4, 40)
        torch.nn.Linear(40, 3)(x).sum().backward()
        alive = weakref.ref(x.untyped_storage())
        del x
        assert alive() is None

    gc.disable()
    try:
        checked(program)
    finally:
        gc.enable()


def test_an_error_in_torchscript_keeps_its_message():
    function = torch.jit.trace(lambda x: x @ x, torch.ones(2, 2))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        checked(function, torch.ones(2, 3))


def test_a_mocked_clock_is_left_to_the_program():
    with ulprit.check(quiet=True) as report, mock.patch("time.monotonic", side_effect=[1, 2]):
        start = time.monotonic()
        torch.ones(3).exp()
        assert time.monotonic() - start == 1
    assert not report.findings
