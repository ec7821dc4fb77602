"""Bucket numbers of half-precision positions for buckets of width three."""

import torch

torch.manual_seed(0)
positions = torch.arange(2100, 2260, 2).to(torch.float16)
width = torch.full_like(positions, 3)
result = torch.floor_divide(positions, width)
print(result)
