"""A margin loss over label lists of different lengths."""

import torch

torch.manual_seed(1)
labels = torch.tensor([[3, -1, -1, -1, -1], [0, 2, -1, -1, -1]])
print(torch.compile(torch.nn.MultiLabelMarginLoss(reduction="none"))(torch.randn(2, 5), labels))
