"""One fused SGD step on bfloat16 weights. PyTorch 2.13's CPU kernel leaves most of them as they were."""

import torch

torch.manual_seed(0)
model = torch.nn.Linear(75, 1, bias=False, dtype=torch.bfloat16)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=True)
model(torch.randn(16, 75, dtype=torch.bfloat16)).square().mean().backward()
optimizer.step()
