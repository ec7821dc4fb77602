"""The inverse of a matrix that is singular but for rounding."""

import torch


def inverse(small):
    large = torch.nn.functional.interpolate(small, size=12, mode="bilinear", align_corners=True)
    return torch.linalg.inv(large[0, 0] + 2e-6 * torch.eye(12))


torch.manual_seed(1)
print(torch.compile(inverse)(torch.randn(1, 1, 4, 4)))
