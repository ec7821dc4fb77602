"""Seconds within the minute, of large time stamps."""

import torch

print(torch.compile(lambda t, m: t % m)(torch.linspace(1e9, 9e9, 64), torch.full((64,), 60.125)))
