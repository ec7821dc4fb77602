"""Midpoints of pixel coordinates held in bfloat16."""

import torch

torch.manual_seed(0)
left = torch.randint(600, 700, (8,)).to(torch.bfloat16)
right = torch.randint(700, 800, (8,)).to(torch.bfloat16)
result = (left + right) / 2
print(left, right, result, sep="\n")
