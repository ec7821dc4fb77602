"""Attention over a short sequence in which one query holds a missing value."""

import torch
import torch.nn.functional as F

torch.manual_seed(0)
query, key, value = (torch.randn(1, 1, 5, 8) for _ in range(3))
query[0, 0, 2, 3] = float("nan")
result = F.scaled_dot_product_attention(query, key, value)
print(result[0, 0])
