"""Average a bfloat16 volume down to a 2x2x2 grid."""

import torch
import torch.nn.functional as F

torch.manual_seed(0)
volume = torch.rand(1, 2, 24, 24, 24).to(torch.bfloat16)
result = F.adaptive_avg_pool3d(volume, 2)
print(result.flatten())
