import torch
from scoreboard.catalogue import real_fault
from torch.nn import functional


@real_fault("imprecise", "soft_margin_loss", "soft_margin_loss_backward")
def soft_margin_loss_overflows():
    """It forms exp(−target·input), which float16 cannot hold beyond 11. The loss is infinite and its gradient NaN."""
    x = torch.tensor([-12.0], dtype=torch.float16, requires_grad=True)
    loss = functional.soft_margin_loss(x, torch.ones_like(x))
    loss.backward()
    return (loss.item(), x.grad.item()), (12.0, -1.0)
