"""Input gradient of a randomised leaky ReLU under activation checkpointing."""

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
x = torch.randn(4, 6, requires_grad=True)
y = checkpoint(lambda t: F.rrelu(t, training=True), x, use_reentrant=False)
y.sum().backward()
result = x.grad
print(result)
