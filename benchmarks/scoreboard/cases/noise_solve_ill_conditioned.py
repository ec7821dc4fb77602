"""Solve a linear system with an 8x8 Hilbert matrix."""

import torch

torch.manual_seed(0)
index = torch.arange(8)
matrix = 1 / (index[:, None] + index[None, :] + 1.0)
rhs = torch.randn(8)
result = torch.linalg.solve(matrix, rhs)
print(result)
