"""Kernel gradient of a convolution over a batch, on one thread and on two."""

import torch
import torch.nn.functional as F

torch.manual_seed(0)
images = torch.randn(64, 3, 32, 32)
kernel = torch.randn(8, 3, 3, 3, requires_grad=True)
upstream = torch.randn(64, 8, 30, 30)
gradients = []
for threads in (1, 2):
    torch.set_num_threads(threads)
    gradients += torch.autograd.grad(F.conv2d(images, kernel), kernel, upstream)
result = torch.stack(gradients)
torch.set_printoptions(precision=5)
print(result[:, 0, 0, 0])
