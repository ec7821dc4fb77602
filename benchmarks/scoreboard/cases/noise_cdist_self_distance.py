"""Distance from each of forty embeddings to itself."""

import torch

torch.manual_seed(0)
embeddings = 5 * torch.randn(40, 64)
result = torch.cdist(embeddings, embeddings).diagonal()
print(result)
