import torch
from scoreboard.catalogue import real_fault


@real_fault("bug", "_fused_sgd_", reported=191763)
def fused_sgd_skips_16_bit_weights():
    """The step leaves float16 and bfloat16 weights unchanged, except for each tensor's scalar tail."""
    weight = torch.zeros(64, dtype=torch.bfloat16, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], lr=0.25, fused=True).step()
    return weight[0].item(), -0.25
