import pytest
import torch
from checking import accusations, checked


def half_filled(dtype=torch.float32):
    buffer = torch.empty(2, 4, dtype=dtype)
    buffer[0] = 1
    return buffer


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_sum_over_a_half_filled_buffer(dtype):
    [finding] = accusations(checked(lambda: half_filled(dtype).sum()))
    assert (finding.kind, finding.op) == ("uninitialized-read", "aten.sum.default")


@pytest.mark.parametrize(
    "carry",
    [
        lambda x: torch.cat([x, x]).T.contiguous(),
        lambda x: x.bfloat16(),
        lambda x: torch.zeros(2, 4).copy_(x),
        lambda x: x.index_fill_(1, torch.tensor([0]), 2.0),
    ],
)
def test_copies_pass_unwritten_memory_on_to_the_op_that_uses_it(carry):
    assert [each.op for each in accusations(checked(lambda: carry(half_filled()).exp()))] == ["aten.exp.default"]


def filled_through_numpy():
    buffer = torch.empty(4)
    buffer.numpy()[:] = 0
    return buffer + 1


@pytest.mark.parametrize(
    "program",
    [
        lambda: half_filled()[0].sum(),
        lambda: half_filled().index_select(0, torch.tensor([0])).sum(),
        lambda: torch.where(torch.tensor([[True], [False]]), half_filled(), 0).sum(),
        lambda: half_filled().index_fill_(0, torch.tensor([1]), 2.0).sum(),
        lambda: torch.addmm(torch.empty(2, 2), torch.ones(2, 2), torch.ones(2, 2), beta=0).sum(),
        lambda: torch.empty(4).normal_().sum(),
        lambda: torch.add(torch.ones(4), 1, out=torch.empty(4)).sum(),
        lambda: torch.ones_like(torch.empty(4)).sum(),
        lambda: repr(torch.empty(4).half()),
        filled_through_numpy,
    ],
)
def test_unwritten_memory_that_does_not_matter(program):
    report = checked(program)
    assert not accusations(report), str(report)
