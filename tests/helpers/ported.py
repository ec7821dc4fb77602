"""A small language model whose every choice is a setting, so that two of them can differ in one."""

import copy
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import nn

import ulprit

WIDTH, HEADS, WORDS = 32, 4, 48


@dataclass(frozen=True)
class Ways:
    is_fused: bool = True
    eps: float = 1e-5
    scale: float = 8**-0.5
    window: int = 6
    activation: object = F.gelu
    angles: torch.dtype = torch.float32
    merges_heads_wrongly: bool = False
    experts: int = 0


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(WIDTH) + 0.5)

    def forward(self, x):
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.ways.eps)).to(x.dtype) * self.weight


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, cache):
        ways, start = self.ways, cache[self][0].shape[2] if self in cache else 0
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        places = torch.arange(start, start + x.shape[1])
        angles = places[:, None].to(ways.angles) * (0.3 ** torch.arange(8.0)).to(ways.angles)
        q, k = (each * angles.cos().to(x.dtype) + each.flip(-1) * angles.sin().to(x.dtype) for each in (q, k))
        k, v = cache[self] = [torch.cat([old, new], 2) for old, new in zip(cache[self], (k, v))] if start else (k, v)  # noqa: B905
        distance = places[:, None] - torch.arange(k.shape[2])
        seen = (distance >= 0) & (distance < ways.window)
        if ways.is_fused:
            y = F.scaled_dot_product_attention(q, k, v, seen, scale=ways.scale)
        else:
            y = (q @ k.mT * ways.scale).masked_fill(~seen, torch.finfo(x.dtype).min).softmax(-1) @ v
        return self.out((y if ways.merges_heads_wrongly else y.transpose(1, 2)).reshape(x.shape))


class Feed(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return self.down(self.ways.activation(self.up(x)))


class Experts(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.router, self.each = nn.Linear(WIDTH, count), nn.ModuleList(Feed() for _ in range(count))

    def forward(self, x):
        rows = x.flatten(0, 1)
        shares, chosen = self.router(rows).softmax(-1).topk(2)
        result = torch.zeros_like(rows)
        for at, expert in enumerate(self.each):
            row, slot = torch.where(chosen == at)
            result.index_add_(0, row, expert(rows[row]) * shares[row, slot, None])
        return result.view_as(x)


class Layer(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.first, self.attention, self.second = Norm(), Attention(), Norm()
        self.feed = Experts(experts) if experts else Feed()

    def forward(self, x, cache):
        x = x + self.attention(self.first(x), cache)
        return x + self.feed(self.second(x))


class Model(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.layers = nn.ModuleList(Layer(experts) for _ in range(3))

    def forward(self, ids, cache=None):
        x, cache = self.words(ids), {} if cache is None else cache
        for layer in self.layers:
            x = layer(x, cache)
        return self.head(x)


def model(dtype=torch.bfloat16, **ways):
    torch.manual_seed(0)
    made = Model(ways.get("experts", 0)).to(dtype).eval()
    for each in made.modules():
        each.ways = Ways(**ways)
    return made


def changed(original, part="", **ways):
    """A copy that spells out its attention, with other ways in one part."""
    twin = copy.deepcopy(original)
    for each in twin.modules():
        each.ways = replace(each.ways, is_fused=False)
    for each in twin.get_submodule(part).modules():
        each.ways = replace(each.ways, **ways)
    return twin


def ids(rows=2, length=12):
    return torch.randint(WORDS, (rows, length), generator=torch.Generator().manual_seed(1))


def compared(candidate, reference, *args, **options):
    report = ulprit.equivalent(candidate, reference, args, quiet=True, **options)
    assert not report.own_failures, str(report)
    return report


def found(report):
    """Each finding's verdict, module and summary."""
    return [(e.verdict, (e.module or "").partition(" ")[0].removeprefix("Model."), e.summary) for e in report.findings]
