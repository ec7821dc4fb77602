"""Sound kernels that round after every step, to nearest or toward zero, on inputs that make roundings go together."""

import random

import numpy as np
import torch
import torch.nn.functional as F


def rounding(dtype, truncates):
    """A function from float64 to the dtype's values."""

    def rounded(x):
        near = x.to(dtype)
        if truncates:
            near = torch.where(near.double().abs() > x.abs(), torch.nextafter(near, torch.zeros_like(near)), near)
        return near.double()

    return rounded


class Arithmetic:
    """`r` rounds a step. Sums are sequential in float32 or wider, and rounded once more at their end."""

    def __init__(self, dtype, truncates):
        self.r, self._adding = (
            rounding(dtype, truncates),
            rounding(torch.promote_types(dtype, torch.float32), truncates),
        )

    def sum(self, x):
        total = torch.zeros_like(x[..., :1])
        for term in x.split(1, -1):
            total = self._adding(total + term)
        return total

    def mean(self, x):
        return self.r(self._adding(self.sum(x) / x.shape[-1]))

    def product(self, a, b):
        return self.r(self.sum(a[:, None, :] * b.T[None])[..., 0])

    def softmax(self, x):
        weights = self.r(self.r(x - x.amax(-1, keepdim=True)).exp())
        return self.r(weights * self.r(1 / self.r(self.sum(weights))))

    def rms_norm(self, x, weight):
        r = self.r
        return r(r(x * r(1 / r(r(self.mean(r(x * x)) + 1e-3).sqrt()))) * weight)

    def layer_norm(self, x, weight, bias):
        return self.r(self.rms_norm(self.r(x - self.mean(x)), weight) + bias)

    def attention(self, q, k, v):
        scale = self.r(torch.tensor(q.shape[-1] ** -0.5, dtype=torch.float64))
        return self.product(self.softmax(self.r(self.product(q, k.T) * scale)), v)

    def silu(self, x):
        return self.r(x * self.r(torch.sigmoid(x)))

    def decayed(self, x, times):
        for _ in range(times):
            x = self.r(x * self.r(torch.tensor(0.9, dtype=torch.float64)))
        return x


def _softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _rms_norm(x, w):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-3) * w[0]


# The kernel, and its reference in PyTorch and in NumPy.
KERNELS = {
    "softmax": (lambda a, x, w: a.softmax(x), lambda x, w: x.softmax(-1), lambda x, w: _softmax(x)),
    "product": (lambda a, x, w: a.product(x, w), torch.mm, np.matmul),
    "rms_norm": (lambda a, x, w: a.rms_norm(x, w[0]), lambda x, w: F.rms_norm(x, x.shape[-1:], w[0], 1e-3), _rms_norm),
    "layer_norm": (
        lambda a, x, w: a.layer_norm(x, w[0], w[1]),
        lambda x, w: F.layer_norm(x, x.shape[-1:], w[0], w[1], 1e-3),
        lambda x, w: _rms_norm(x - x.mean(-1, keepdims=True), w) + w[1],
    ),
    "attention": (
        lambda a, x, w: a.attention(x, w, w.T),
        lambda x, w: (x @ w.T * x.shape[-1] ** -0.5).softmax(-1) @ w.T,
        lambda x, w: _softmax(x @ w.T * x.shape[-1] ** -0.5) @ w.T,
    ),
    "residual": (
        lambda a, x, w: a.r(x + a.r(a.silu(a.product(x, w)) / 512)),
        lambda x, w: x + F.silu(x @ w) / 512,
        lambda x, w: x + x @ w / (1 + np.exp(-(x @ w))) / 512,
    ),
    "decay": (lambda a, x, w: a.decayed(x, 6), *[lambda x, w: x * 0.9 * 0.9 * 0.9 * 0.9 * 0.9 * 0.9] * 2),
}


def stepwise_case(seed):
    """The arguments of assert_correct."""
    draws, values = random.Random(seed), torch.Generator().manual_seed(seed)
    dtype = draws.choice([torch.float32, torch.float16, torch.bfloat16])
    rows, width = draws.choice([1, 5, 24]), draws.choice([8, 33, 96])
    kernel, *references = KERNELS[draws.choice(sorted(KERNELS))]
    x = torch.randn(draws.choice([1, rows, rows]), width, generator=values).expand(rows, width)
    x = (x * draws.choice([0, 0.02, 1, 1, 4]) + draws.choice([0, 0, 0.7, -3])).to(dtype)
    w = torch.randn(width, width, generator=values) * draws.choice([1, width**-0.5])
    w = draws.choice([w, w, w.abs()]).to(dtype)
    arithmetic = Arithmetic(dtype, truncates=draws.random() < 0.5)
    return kernel(arithmetic, x.double(), w.double()).to(dtype), draws.choice(references), (x, w)
