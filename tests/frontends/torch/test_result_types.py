"""A meta function's word is not enough for a wrong dtype."""

import pytest
import torch
from checking import accusations, checked

from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.contracts.metadata import ResultTypes
from ulprit.frontends.torch.runtime.host_state import STANDARD

aten = torch.ops.aten
HALF, SINGLE, WHOLE = torch.ones(2, 2).bfloat16(), torch.ones(2, 2), torch.ones(2, 2, dtype=torch.int32)


def test_a_gradient_has_its_inputs_dtype_whatever_the_meta_function_says():
    x = torch.randn(2, 16, 4, 4).bfloat16().requires_grad_()
    assert not accusations(checked(lambda: torch.nn.GroupNorm(4, 16)(x).float().square().sum().backward()))


@pytest.mark.parametrize(
    ("op", "args", "options", "wrong"),
    [
        (aten.cos.default, (SINGLE,), {}, torch.float64),
        (aten.cos.default, (WHOLE,), {}, torch.float64),
        (aten.add.Tensor, (HALF, SINGLE), {}, torch.bfloat16),
        (aten.add.Tensor, (WHOLE, WHOLE), {}, torch.int64),
        (aten.mm.default, (HALF, HALF), {}, torch.float32),
        (aten.sum.default, (HALF,), {"dtype": torch.float32}, torch.bfloat16),
    ],
)
def test_on_the_cpu_type_promotion_is_the_second_witness(op, args, options, wrong):
    observation, result = Observation(op, args, options, STANDARD), op(*args, **options)
    assert ResultTypes().wrong_type(observation, result) is None
    assert ResultTypes().wrong_type(observation, result.to(wrong)).kind == "wrong-metadata"
