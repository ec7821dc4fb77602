"""Attention in which the queries compete for each key."""

import torch

torch.manual_seed(1)
attend = torch.compile(lambda q, k, v: torch.softmax(q @ k.transpose(-2, -1) / 3.0, -2) @ v)
print(attend(torch.randn(1, 2, 12, 8), torch.randn(1, 2, 12, 8), torch.randn(1, 2, 12, 8)))
