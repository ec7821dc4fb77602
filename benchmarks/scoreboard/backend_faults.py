"""Faults of real back ends, without ulprit. Given a name, it prints what the back end gives, and what the CPU does."""

import json
import sys

import torch
from torch.nn import functional

from scoreboard.backend_program import started

FAULTS = {}


def on(device):
    def register(function):
        FAULTS[function.__name__] = device, function
        return function

    return register


@on("lazy")
def statistics_follow_each_read(device):
    """Batch norm updates its running statistics once more for each read in a step. Only `--depth steps` shows it."""
    mean, variance = torch.zeros(1).to(device), torch.ones(1).to(device)
    y = functional.batch_norm(torch.tensor([[1.0], [3.0]]).to(device), mean, variance, training=True)
    y.sum().item()
    if device == "lazy":
        torch._lazy.mark_step()
    return mean


@on("xla")
def resizing_ignores_its_scale(device):
    """Bilinear resizing takes its scale from the sizes, and not from a `scale_factor` that leaves a remainder."""
    x = torch.tensor([[[[0.0, 1.0]]]]).to(device)
    return functional.interpolate(x, scale_factor=(1.0, 1.7), mode="bilinear")


@on("xla")
def maximum_of_all_reduces_nothing(device):
    """`amax` without a `dim` returns its input."""
    return torch.tensor([1.0, 3.0]).to(device).amax()


@on("xla")
def status_has_the_wrong_shape(device):
    """The `info` of `linalg.inv_ex`, which `inverse` calls, has an element for each of the matrix's."""
    return torch.tensor(torch.linalg.inv_ex(torch.eye(2).to(device)).info.numel())


@on("xla")
def biased_running_variance(device):
    """Batch norm keeps the biased variance. With thousands of values in a channel, ulprit takes that for a long sum."""
    mean, variance = torch.zeros(1).to(device), torch.ones(1).to(device)
    functional.batch_norm(torch.tensor([[1.0], [3.0]]).to(device), mean, variance, training=True, momentum=1.0)
    return variance


@on("xla")
def scatter_ignores_strides(device):
    """`as_strided_scatter` ignores the gaps between rows."""
    return torch.as_strided_scatter(torch.zeros(5).to(device), torch.ones(2, 2).to(device), [2, 2], [3, 1])


@on("xla")
def wrong_total_weight(device):
    """The by-product `total_weight` of `nll_loss` is wrong. Its backward op does not use it."""
    x, target = torch.zeros(3, 2).to(device), torch.zeros(3, dtype=torch.long).to(device)
    return torch.ops.aten.nll_loss_forward(x, target, None, 1, -100)[1]


@on("xla")
def copy_overwrites_self(device):
    """The functional `aten.copy` overwrites its `self`."""
    x = torch.zeros(1).to(device)
    torch.ops.aten.copy(x, torch.ones(1).to(device))
    return x


@on("xla")
def arange_is_too_long(device):
    """`arange(0, 1, 0.1)` has an element too many."""
    return torch.tensor(len(torch.arange(0, 1, 0.1, device=device)))


@on("xla")
def gradient_at_the_limits(device):
    """`hardtanh` and `relu6` pass a gradient at their very limits."""
    return torch.ops.aten.hardtanh_backward(torch.ones(2).to(device), torch.tensor([0.0, 6.0]).to(device), 0, 6)


@on("xla")
def wrong_gradient_of_elu(device):
    """The gradient of `elu` is wrong below zero."""
    return torch.ops.aten.elu_backward(torch.ones(2).to(device), 1, 1, 1, False, torch.tensor([-2, -0.5]).to(device))


@on("xla")
def strides_are_ignored(device):
    """`as_strided` gives a matrix's first column where its first row is asked for. It is left `unchecked`."""
    return (torch.arange(9.0).view(3, 3).to(device) * 2).as_strided((3,), (1,))


@on("xla")
def sums_in_16_bits(device):
    """On the CPU, sums and products in 16 bits accumulate in 16 bits: `imprecise`."""
    return torch.tensor([256.0, 1, 1, 1, 1], dtype=torch.bfloat16).to(device).sum()


@on("jax")
def wrong_divisor_in_pooling(device):
    """`avg_pool2d` with `ceil_mode` divides by too much at the edge."""
    return functional.avg_pool2d(torch.ones(1, 1, 2, 2).to(device), 3, 2, 1, ceil_mode=True)[0, 0, 1]


@on("jax")
def statistics_are_never_updated(device):
    """Batch norm in training leaves its running statistics as they are."""
    mean, variance = torch.zeros(1).to(device), torch.ones(1).to(device)
    functional.batch_norm(torch.tensor([[1.0], [3.0]]).to(device), mean, variance, training=True)
    return mean


@on("jax")
def ignored_addend_gives_nan(device):
    """`addmm` with `beta=0` passes on a NaN of the addend that it should ignore."""
    one = torch.ones(1, 1).to(device)
    return torch.addmm(one * torch.nan, one, one, beta=0)


@on("jax")
def attention_returns_other_levels(device):
    """The CPU's flash attention returns all weights in the place of the log-sum-exps."""
    x = torch.zeros(1, 1, 2, 8).to(device)
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(x, x, x)[1]


@on("jax")
def histogram_has_rounded_edges(device):
    """`histc` counts an integer in the bin below its own, because edges that could be exact are rounded."""
    return torch.histc(torch.tensor([-1.0]).to(device), 11, -6, 5)[4:6]


@on("jax")
def wrong_multilabel_loss(device):
    """`multilabel_margin_loss` is wrong where a row's labels end with −1."""
    return functional.multilabel_margin_loss(torch.zeros(1, 4).to(device), torch.tensor([[3, 0, -1, 1]]).to(device))


@on("jax")
def embedding_ignores_its_limit(device):
    """`embedding` ignores `max_norm`."""
    return functional.embedding(torch.tensor([0]).to(device), torch.full((1, 1), 3.0).to(device), max_norm=1.0)


@on("jax")
def masked_row_gives_nan(device):
    """Attention gives NaN for a query that sees no key, as in a left-padded batch."""
    x, mask = torch.ones(1, 1, 1, 1).to(device), torch.zeros(1, 1, dtype=torch.bool).to(device)
    return functional.scaled_dot_product_attention(x, x, x, mask)


@on("jax")
def wrong_grouped_transposed_convolution(device):
    """A transposed convolution with groups mixes up its weights."""
    weight = torch.arange(8.0).view(4, 2, 1, 1).to(device)
    return functional.conv_transpose2d(torch.ones(1, 4, 1, 1).to(device), weight, groups=2)


@on("jax")
def write_through_a_view_is_lost(device):
    """A write through most views never reaches their base."""
    x = torch.ones(1, 2).to(device)
    x.t().add_(1)
    return x


def shown(tensor):
    return ", ".join(f"{each:.4g}" for each in tensor.to("cpu").flatten().tolist())


if __name__ == "__main__":
    device, function = FAULTS[sys.argv[1]]
    right = shown(function("cpu"))
    started(device)
    print(json.dumps([shown(function(device)), right]))
