"""Group-normalise channels-last pressure maps given in hectopascals."""

import torch
import torch.nn.functional as F

torch.manual_seed(0)
pressure = 1013 + torch.randn(2, 8, 24, 24)
pressure = pressure.contiguous(memory_format=torch.channels_last)
result = F.group_norm(pressure, num_groups=2)
print(result[0, :, 0, 0])
