"""A cast to float16 that the compiler leaves out."""

import torch

torch.manual_seed(1)
print(torch.compile(lambda x, y: x.clamp(min=0.3).half() * 2.3 + y)(30 * torch.randn(64), torch.randn(64)))
