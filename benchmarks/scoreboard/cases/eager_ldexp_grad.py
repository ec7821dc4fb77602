"""Gradient of a weighted sum of values rescaled by integer powers of two."""

import torch

torch.manual_seed(0)
values = torch.randn(7, requires_grad=True)
exponents = torch.arange(-3, 4)
weights = torch.randn(7)
(torch.ldexp(values, exponents) * weights).sum().backward()
result = values.grad
print(result)
