"""A robust loss whose threshold grows with each call."""

import torch


@torch.compile
def robust(x, width):
    return torch.nn.functional.huber_loss(x * width, torch.ones_like(x), delta=3 * width)


for width in (0.25, 0.75, 1.25, 1.75):
    print(robust(torch.linspace(-9, 9, 50), width))
