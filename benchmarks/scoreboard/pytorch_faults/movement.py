import math

import torch
from scoreboard.catalogue import real_fault
from torch.nn import functional


@real_fault("bug", "_embedding_bag_backward", "_embedding_bag_dense_backward", reported=190063)
def embedding_bag_divides_by_another_words_count():
    """With `scale_grad_by_freq`, a row of the gradient can be divided by another word's count instead of its own."""
    table = torch.zeros(3, 1, requires_grad=True)
    functional.embedding_bag(torch.tensor([[0, 0, 1, 2]]), table, mode="sum", scale_grad_by_freq=True).sum().backward()
    return table.grad.flatten().tolist(), [1.0, 1.0, 1.0]


@real_fault("bug", "_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag_max_loses_nan():
    """Mode "max" drops a NaN that is not first in its bag. It is documented as a lookup followed by `torch.max`."""
    bag = functional.embedding_bag(torch.tensor([[0, 1]]), torch.tensor([[1.0], [math.nan]]), mode="max")
    return math.isnan(bag.item()), True


@real_fault("imprecise", "embedding_dense_backward")
def embedding_gradient_is_added_up_in_bfloat16():
    """The gradient of a frequent word is too small. It is added up in bfloat16, and stalls at 256 times one term."""
    table = torch.zeros(1, 1, dtype=torch.bfloat16, requires_grad=True)
    functional.embedding(torch.zeros(1024, dtype=torch.long), table).sum().backward()
    return table.grad.item(), 1024.0


@real_fault("bug", "_segment_reduce_backward")
def tied_maxima_share_only_positive_gradients():
    """Each of a segment's tied maxima gets a negative gradient in full. Only a positive one is split between them."""
    data = torch.ones(2, requires_grad=True)
    torch.segment_reduce(data, "max", lengths=torch.tensor([2])).backward(torch.tensor([-1.0]))
    return data.grad.tolist(), [-0.5, -0.5]


@real_fault("bug", "as_strided_scatter")
def as_strided_scatter_gradient_is_inverted():
    """The gradient of `self` goes to the overwritten elements instead of those that are kept."""
    x = torch.ones(3, requires_grad=True)
    torch.as_strided_scatter(x, torch.zeros(1), (1,), (1,), 0).sum().backward()
    return x.grad.tolist(), [0.0, 1.0, 1.0]


@real_fault("imprecise", "linspace")
def long_float16_linspace_has_no_step():
    """In float16 with over 65,504 points, half of them equal the start and half the end. The step becomes zero."""
    return torch.linspace(0, 1, 100_001, dtype=torch.float16)[25_000].item(), 0.25


@real_fault("bug", "scatter_reduce", reported=196702)
def scatter_reduce_product_in_forward_mode():
    """With the reduction "prod", the forward-mode derivative comes out as zero."""
    x, index, factors = torch.tensor([5.0]).double(), torch.tensor([0, 0]), torch.tensor([2.0, 3.0]).double()
    return torch.func.jvp(lambda x: x.scatter_reduce(0, index, factors, "prod"), (x,), (x / x,))[1].item(), 6.0
