"""The gradient of a pooling whose last window hangs over the edge."""

import torch

x = torch.linspace(0, 1, 100).reshape(1, 1, 10, 10).requires_grad_()
torch.compile(torch.nn.AvgPool2d(3, 2, ceil_mode=True))(x).square().sum().backward()
print(x.grad)
