"""--heal: the program goes on with what a sound kernel would have given it."""

import pytest
import torch

import ulprit
from ulprit import simulator
from ulprit.simulator import faults


def healed(kernels, program, heal=True):
    with simulator.replaced(kernels), ulprit.check(quiet=True, diagnose=0, heal=heal) as report:
        result = program()
    return result, report


def test_overwritten_input_and_wrong_result_are_both_put_right():
    mask, order = torch.arange(1011)[None] > 400, torch.randperm(1011)[None]
    on_device = mask.to("sim")
    kernels = {"scatter.src": faults.scatter_into_shared_input()}
    result, report = healed(kernels, lambda: on_device.scatter(1, order.to("sim"), on_device))
    assert torch.equal(result.cpu(), mask.scatter(1, order, mask)) and torch.equal(on_device.cpu(), mask)
    assert report.verdict == "bug" and [finding.healed for finding in report.findings] == [1, 1]
    assert report.findings[1].diagnosis.location.startswith("scattered")


def test_nothing_is_changed_unless_asked():
    result, report = healed({"neg": faults.scaled(2)}, torch.ones(3).to("sim").neg, heal=False)
    assert result.tolist() == [-2] * 3 and report.findings[0].healed is None


@pytest.mark.filterwarnings("ignore")
def test_result_that_is_its_inputs_buffer_gets_its_own():
    library = torch.library.Library("aten", "IMPL")
    x = torch.tensor([1.0, -2.0])
    library.impl("sgn", lambda given: given.div_(given.abs()), "CPU")
    try:
        result, _ = healed({}, x.sgn)
    finally:
        library._destroy()
    assert (result.tolist(), x.tolist()) == ([1, -1], [1, -2])


def test_memory_around_a_view_is_restored():
    whole = torch.arange(16.0).to("sim")
    kernels = {"fill_": lambda op, x, value: (op(x.as_strided((8,), (1,)), value), x)[1]}
    healed(kernels, lambda: whole[2:7].fill_(-1))
    assert whole.tolist() == [0, 1, *[-1] * 5, *range(7, 16)]


def test_strided_output_and_gradients_come_out_right():
    def program(device):
        torch.manual_seed(0)
        weight = torch.randn(6, 5).to(device).requires_grad_()
        (weight * 1).T.sigmoid_().square().sum().backward()
        return weight.grad.cpu()

    kernels = {"sigmoid_": faults.wrong_tail(2), "sigmoid_backward": faults.scaled(3)}
    gradient, report = healed(kernels, lambda: program("sim"))
    torch.testing.assert_close(gradient, program("cpu"))
    assert [finding.healed for finding in report.findings] == [1, 1]


def test_result_that_is_judged_by_its_residual_is_healed_too():
    a, b = torch.randn(8, 8) + 8 * torch.eye(8), torch.randn(8, 2)
    result, _ = healed({"_linalg_solve_ex": faults.scaled(1.1)}, lambda: torch.linalg.solve(a.to("sim"), b.to("sim")))
    torch.testing.assert_close(result.cpu(), torch.linalg.solve(a, b))


def test_random_draws_are_said_to_be_beyond_healing():
    _, report = healed({"uniform_": faults.scaled(2)}, torch.zeros(99).to("sim").uniform_)
    assert report.findings[0].healed == 0 and "healed     0 of those 1" in str(report)


def test_sound_results_keep_their_bits():
    x = torch.randn(50, 50)
    result, report = healed({}, lambda: (x @ x).softmax(1))
    assert torch.equal(result, (x @ x).softmax(1)) and not report.findings


def test_buffer_that_a_plugin_has_wrapped_twice_is_separated_too():
    x = torch.arange(4.0).to("sim")
    result, report = healed({"flip": lambda op, given, dims: given.copy_(op(given, dims)).view(4)}, lambda: x.flip(0))
    assert (result.tolist(), x.tolist()) == ([3, 2, 1, 0], [0, 1, 2, 3])
    assert {finding.kind: finding.healed for finding in report.findings} == {"mutated-input": 1, "aliased-output": 1}
