"""Total energy of a flat patch, by an all-ones convolution and by a plain sum."""

import torch
import torch.nn.functional as F

torch.manual_seed(0)
energy = torch.full((1, 1, 70, 70), 0.0037)
result = torch.stack([F.conv2d(energy, torch.ones(1, 1, 70, 70)).squeeze(), energy.sum()])
torch.set_printoptions(precision=6)
print(result)
