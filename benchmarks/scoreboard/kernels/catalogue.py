"""How a kernel is registered, and the references that several share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Kernel:
    function: Callable
    reference: Callable
    shapes: tuple
    dtype: torch.dtype
    mistake: str | None

    @property
    def language(self):
        return self.function.__module__.rpartition(".")[2].removeprefix("in_")

    def __str__(self):
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.language}-{self.function.__name__}-{self.mistake or 'sound'}-{dtype}".replace(" ", "_")

    @property
    def run(self):
        return partial(self.function, mistake=self.mistake)

    def inputs(self):
        draws = torch.Generator().manual_seed(0)
        return tuple(torch.randn(shape, generator=draws).to(self.dtype) for shape in self.shapes)


KERNELS: list[Kernel] = []


def kernel(reference, shapes, mistakes, dtypes=FLOATS):
    def register(function):
        KERNELS.extend(Kernel(function, reference, shapes, each, one) for each in dtypes for one in (None, *mistakes))
        return function

    return register


def softmax(x):
    return x.softmax(-1)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def rms_norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight


def causal_attention(q, k, v):
    scores = q @ k.mT / q.shape[-1] ** 0.5
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf).softmax(-1) @ v
