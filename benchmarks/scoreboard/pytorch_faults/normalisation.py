import torch
from scoreboard.catalogue import real_fault
from torch.nn import functional


@real_fault("imprecise", "native_layer_norm_backward")
def layer_norm_gradients_are_added_up_in_16_bits():
    """In 16 bits, the gradients of the weight and the bias stop growing when there are many rows.

    Each thread adds up its rows in the input's type.
    """
    x = torch.randn(1024 * torch.get_num_threads(), 8, dtype=torch.bfloat16)
    weight, bias = (torch.ones(8, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
    functional.layer_norm(x, (8,), weight, bias).sum().backward()
    return bias.grad[0].item() / len(x), 1.0


@real_fault("imprecise", "native_group_norm", reported=40302)
def channels_last_group_norm_takes_one_pass():
    """A channels-last input with a large mean is normalised to the wrong spread.

    In this layout the variance is E[x²] − E[x]², which cancels.
    """
    x = (1000 + torch.randn(1, 8, 64, 64)).contiguous(memory_format=torch.channels_last)
    return round(functional.group_norm(x, 2).std().item(), 2), 1.0
