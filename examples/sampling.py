"""A small transformer with seeded weights picks tokens. An optional argument is the batch size."""

import sys

import numpy as np
import torch

rows, draws = int(sys.argv[1]) if sys.argv[1:] else 1, np.random.default_rng(0)
with torch.device("meta"):
    table, head = torch.nn.Embedding(500, 256), torch.nn.Linear(256, 500)
    blocks = [torch.nn.TransformerEncoderLayer(256, 4, 1024, 0, "gelu", batch_first=True) for _ in range(3)]
model = torch.nn.Sequential(table, *blocks, head)
weights = {name: draws.normal("norm" in name, 0.1, each.shape) for name, each in model.state_dict().items()}
model.load_state_dict({name: torch.from_numpy(np.float32(each)) for name, each in weights.items()}, assign=True)
torch.backends.mha.set_fastpath_enabled(False)

tokens = torch.from_numpy(draws.integers(500, size=(rows, 1)))
with torch.no_grad():
    for _ in range(4):
        tokens = torch.cat([tokens, model(tokens)[:, -1:].argmax(-1)], 1)
print(tokens[0].tolist())
