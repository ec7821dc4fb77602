"""One input row through a wide linear layer, alone and inside a batch."""

import torch
import torch.nn.functional as F

torch.manual_seed(0)
weight = torch.rand(512, 8192)
batch = torch.rand(16, 8192)
result = torch.stack([F.linear(batch[:1], weight)[0], F.linear(batch, weight)[0]])
torch.set_printoptions(precision=5)
print(result[:, :5])
