"""Total over channels of a feature map, in stored and in reversed channel order."""

import torch

torch.manual_seed(0)
features = torch.randn(48, 6, 6) * 100
result = torch.stack([features.sum(0), features.flip(0).sum(0)])
torch.set_printoptions(precision=6)
print(result[:, 0])
