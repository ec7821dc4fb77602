"""Results that only an op's own backward op gets to see, on the simulated device."""

import torch
from checking import accusations, checked_with
from torch.nn import functional

import ulprit
from ulprit import simulator


def with_wrong(position):
    def forward(op, *args):
        results = list(op(*args))
        results[position] = results[position] + 1
        return tuple(results)

    return {"nll_loss_forward": forward}


def counting_for_itself(op, gradient, x, target, *rest):
    return op(gradient, x, target, *rest[:-1], torch.tensor(float(len(target))))


def train():
    x = torch.randn(8, 5).to("sim").requires_grad_()
    functional.nll_loss(x, torch.randint(5, (8,)).to("sim")).backward()


def blamed(report):
    return [each.op for each in accusations(report)]


def test_a_wrong_one_that_no_op_uses_is_only_noted():
    report = checked_with(with_wrong(1) | {"nll_loss_backward": counting_for_itself}, train)
    assert not blamed(report) and "by-product total_weight is wrong" in str(report), str(report)


def test_one_that_is_used_is_blamed_on_the_op_that_made_it():
    report = checked_with(with_wrong(1), train)
    assert blamed(report) == ["aten.nll_loss_forward.default"] and "has then used it" in str(report), str(report)


def test_a_wrong_main_result_is_a_bug_at_once():
    report = checked_with(with_wrong(0) | {"nll_loss_backward": counting_for_itself}, train)
    assert blamed(report) == ["aten.nll_loss_forward.default"], str(report)


def test_so_is_one_that_the_program_gets_to_see():
    x, target = torch.randn(8, 5).to("sim"), torch.randint(5, (8,)).to("sim")
    report = checked_with(with_wrong(1), lambda: torch.ops.aten.nll_loss_forward(x, target, None, 1, -100))
    assert report.verdict == "bug", str(report)


def test_and_one_whose_use_could_be_left_out():
    with simulator.replaced(with_wrong(1)), ulprit.check(quiet=True, diagnose=0, skip="*backward") as report:
        train()
    assert blamed(report) == ["aten.nll_loss_forward.default"], str(report)


def test_two_calls_with_the_same_wrong_one_are_told_apart():
    def two_losses():
        pairs = [(torch.randn(rows, 5).to("sim").requires_grad_(), torch.randint(5, (rows,))) for rows in (8, 5)]
        sum(functional.nll_loss(x, target.to("sim")) for x, target in pairs).backward()

    kernels = {"nll_loss_forward": lambda op, *args: (op(*args)[0], torch.zeros(()))}
    assert not blamed(checked_with(kernels | {"nll_loss_backward": counting_for_itself}, two_losses))
