"""One fused SGD step on a bfloat16 weight vector under a squared-error loss."""

import torch

torch.manual_seed(0)
start = torch.randn(75).to(torch.bfloat16)
target = torch.randn(75).to(torch.bfloat16)
weight = torch.nn.Parameter(start.clone())
optimizer = torch.optim.SGD([weight], lr=0.25, fused=True)
(weight - target).square().sum().backward()
optimizer.step()
result = weight.detach()
print(result)
