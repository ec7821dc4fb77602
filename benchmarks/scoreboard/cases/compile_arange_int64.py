"""Byte offsets of large records."""

import torch

print(torch.compile(lambda base: base + torch.arange(12) * torch.tensor([900_000_000]))(torch.tensor([64])))
