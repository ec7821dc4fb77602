"""A hand-written port of a transformer layer, in bfloat16, with two mistakes that its outputs do not show."""

import torch
import torch.nn.functional as F
from torch import nn

import ulprit


class Port(nn.Module):
    """It has its own names, splits the joined q, k and v, and spells out attention."""

    def __init__(self, layer):
        super().__init__()
        attention = layer.self_attn
        self.weights = nn.ParameterList(each.T.contiguous() for each in attention.in_proj_weight.chunk(3))
        self.biases = nn.ParameterList(attention.in_proj_bias.chunk(3))
        self.out, self.up, self.down = attention.out_proj, layer.linear1, layer.linear2

    def forward(self, x):
        normed = F.layer_norm(x, (64,))
        q, k, v = ((normed @ w + b).unflatten(-1, (4, 16)) for w, b in zip(self.weights, self.biases, strict=True))
        weights = (torch.einsum("bqhd,bkhd->bhqk", q, k) / 4).softmax(-1)
        x = x + self.out(torch.einsum("bhqk,bkhd->bqhd", weights, v).flatten(2))
        normed = F.layer_norm(x, (64,), eps=1e-6)
        return x + self.down(F.gelu(self.up(normed), approximate="tanh"))


torch.manual_seed(0)
original = nn.TransformerEncoderLayer(64, 4, 256, 0.0, "gelu", batch_first=True, norm_first=True).bfloat16()
x = torch.randn(2, 32, 64).bfloat16()
report = ulprit.equivalent(Port(original), original, (x,), out="ulprit-report")
raise SystemExit(report.verdict == "bug")
