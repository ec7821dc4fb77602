"""The test of derivative formulas, on functions whose jumps are closer together than its first step."""

import numpy as np
import pytest
import torch
from checking import accusations, checked

from ulprit.judging.derivative import Differentiable, wrong_derivative


def problem(function, slope, x):
    def formula(direction, weights):
        return [weights[0] * slope * direction["x"]]

    point = Differentiable({"x": x}, lambda at: [function(at["x"])], formula, lambda name, v: v, 2.0**-16)
    return wrong_derivative(point, "backward")


def test_fine_saw_is_judged_by_the_slope_between_its_jumps():
    x = np.random.default_rng(0).uniform(1e5, 1e6, 100_000)
    assert problem(lambda x: x % 1, 1.0, x) is None
    assert problem(lambda x: x % 1, 1.01, x).kind == "wrong-gradient"


@pytest.mark.parametrize(
    "function", [torch.floor, torch.frac, lambda x: x.div(3, rounding_mode="floor"), lambda x: x % 2]
)
def test_steps_of_huge_numbers_are_not_taken_for_a_slope(function):
    x = torch.tensor([0.3, 1e9, 1e20], requires_grad=True)
    assert not accusations(checked(lambda: function(x).sum().backward()))
