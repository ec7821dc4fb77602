"""Hand out a buffer's contents with two columns replaced, and empty the buffer."""

import torch


def drain(buffer, columns):
    contents = torch.slice_scatter(buffer, columns, 1, 1, 3)
    buffer.zero_()
    return contents


torch.manual_seed(1)
print(torch.compile(drain)(torch.rand(4, 7), torch.rand(4, 2)))
