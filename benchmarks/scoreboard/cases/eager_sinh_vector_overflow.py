"""Hyperbolic sine on a grid close to the top of the float32 range."""

import torch

torch.manual_seed(0)
grid = torch.linspace(88.5, 89.3, 37)
result = torch.sinh(grid)
print(result)
