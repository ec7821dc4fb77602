import torch
from scoreboard.catalogue import real_fault
from torch.nn import functional


@real_fault("imprecise", "soft_margin_loss", "soft_margin_loss_backward")
def soft_margin_loss_overflows():
    """In float16 the loss is infinite and its gradient NaN once −target·input is beyond 11.

    The op forms exp(−target·input), which overflows.
    """
    x = torch.tensor([-12.0], dtype=torch.float16, requires_grad=True)
    loss = functional.soft_margin_loss(x, torch.ones_like(x))
    loss.backward()
    return (loss.item(), x.grad.item()), (12.0, -1.0)
