"""Euclidean norm of eighty million uniform samples."""

import torch

torch.manual_seed(0)
samples = torch.rand(80_000_000)
result = torch.linalg.vector_norm(samples)
print(result)
