"""Blocked kernels in PyTorch. They compute in float32 and round once, unless the mistake is not to."""

import torch
import torch.nn.functional as F

from scoreboard.kernels import catalogue
from scoreboard.kernels.catalogue import kernel


@kernel(torch.mm, [(40, 1030), (1030, 50)], ["lost tail", "narrow accumulator", "overwritten sum", "unwritten row"])
def matmul(a, b, mistake):
    narrow = torch.float16 if a.dtype == torch.float32 else a.dtype
    total, block = torch.zeros(len(a), b.shape[1]), 8
    for start in range(0, a.shape[1] - block * (mistake == "lost tail"), block):
        total = total * (mistake != "overwritten sum" or start != block)
        total = total + a[:, start : start + block].float() @ b[start : start + block].float()
        total = total.to(narrow).float() if mistake == "narrow accumulator" else total
    out, rows = torch.empty(total.shape, dtype=a.dtype), len(a) - (mistake == "unwritten row")
    out[:rows] = total[:rows]
    return out


@kernel(catalogue.softmax, [(6, 1000)], ["missing rescale", "tail mask", "no maximum"])
def online_softmax(x, mistake):
    padded = F.pad(x.float(), (0, -x.shape[1] % 128), value=0 if mistake == "tail mask" else -torch.inf)
    peak, total = torch.full((len(x), 1), -torch.inf), 0
    for block in padded.split(128, 1):
        new = torch.zeros_like(peak) if mistake == "no maximum" else torch.maximum(peak, block.amax(1, keepdim=True))
        total = total * (1 if mistake == "missing rescale" else (peak - new).exp()) + (block - new).exp().sum(1, True)
        peak = new
    return ((x.float() - peak).exp() / total).to(x.dtype)


@kernel(catalogue.causal_attention, [(2, 70, 32)] * 3, ["missing rescale", "mask off by one", "lost key", "no scale"])
def flash_attention(q, k, v, mistake):
    rows = torch.arange(q.shape[1])[:, None]
    peak, total, out = torch.full((*q.shape[:2], 1), -torch.inf), 0, 0
    for keys in torch.arange(k.shape[1] - (mistake == "lost key")).split(16):
        scores = q.float() @ k[:, keys].float().mT * (1 if mistake == "no scale" else q.shape[-1] ** -0.5)
        scores = scores.masked_fill(keys > rows + (mistake == "mask off by one"), -torch.inf)
        new = torch.maximum(peak, scores.amax(-1, keepdim=True))
        weights, rescale = (scores - new).exp(), (peak - new).exp()
        total, peak = total * rescale + weights.sum(-1, keepdim=True), new
        out = out * (1 if mistake == "missing rescale" else rescale) + weights.to(v.dtype).float() @ v[:, keys].float()
    return (out / total).to(q.dtype)


@kernel(lambda x: x.cumsum(1), [(4, 3000)], ["lost carry", "narrow accumulator", "exclusive"])
def scan(x, mistake):
    narrow = torch.float16 if x.dtype == torch.float32 else x.dtype
    carry, parts = 0, []
    for number, block in enumerate(x.float().split(16, 1)):
        parts.append(carry + block.cumsum(1))
        carry = parts[-1][:, -2:-1] if mistake == "lost carry" and number == 63 else parts[-1][:, -1:]
        carry = carry.to(narrow).float() if mistake == "narrow accumulator" else carry
    return (torch.cat(parts, 1) - x * (mistake == "exclusive")).to(x.dtype)


@kernel(catalogue.layer_norm, [(8, 100), (100,), (100,)], ["lost epsilon", "tail mask", "epsilon outside the root"])
def layer_norm(x, weight, bias, mistake):
    mean = x.float().mean(1, keepdim=True)
    centred = F.pad(x.float(), (0, 28 * (mistake == "tail mask"))) - mean
    variance = centred.square().sum(1, keepdim=True) / x.shape[1]
    deviation = (
        variance.sqrt() + 1e-5 * (mistake != "lost epsilon")
        if mistake and "epsilon" in mistake
        else (variance + 1e-5).sqrt()
    )
    return ((x.float() - mean) / deviation * weight + bias).to(x.dtype)


@kernel(lambda x, w: F.conv1d(x, w, padding=2), [(2, 8, 90), (6, 8, 5)], ["wrong stride", "lost halo"])
def convolution(x, w, mistake):
    padded, taps = F.pad(x.float(), (2, 2)), w.float()
    taps = taps.reshape(6, 5, 8).mT if mistake == "wrong stride" else taps
    tiles = [padded[..., start : start + 36].clone() for start in range(0, x.shape[-1], 32)]
    tiles[1][..., 0] *= mistake != "lost halo"
    return torch.cat([torch.einsum("bclk,ock->bol", tile.unfold(2, 5, 1), taps) for tile in tiles], -1).to(x.dtype)
