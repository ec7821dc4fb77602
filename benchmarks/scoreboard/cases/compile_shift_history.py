"""Push a new row into a delay line."""

import torch


def push(line):
    line[1:] = line[:-1].clone()
    return line


torch.manual_seed(1)
print(torch.compile(push)(torch.rand(6, 5)))
