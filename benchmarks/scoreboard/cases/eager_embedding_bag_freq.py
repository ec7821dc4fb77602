"""Frequency-scaled gradient of a bag-of-words embedding table."""

import torch
import torch.nn.functional as F

torch.manual_seed(0)
table = torch.randn(8, 4, requires_grad=True)
words = torch.tensor([[2, 2, 2, 5], [0, 2, 6, 5], [7, 0, 0, 4]])
upstream = torch.randn(3, 4)
bags = F.embedding_bag(words, table, mode="sum", scale_grad_by_freq=True)
bags.backward(upstream)
result = table.grad
print(result)
