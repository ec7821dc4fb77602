"""Common ops on the real CPU kernels, on the values at the edges of each format. Prints each kind of alarm once.

python benchmarks/extremes.py [--rounds N] [--seed N] [--scalars] [NAME ...]
"""

import argparse
import itertools
import math
import random
import warnings
from contextlib import suppress

import torch
import torch.nn.functional as F

import ulprit

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
LARGE_INTEGERS = (2**63, 2**63 + 2**40 + 1, 2**64 - 1)


def palettes(dtype):
    info = torch.finfo(dtype)
    large = [info.max, -info.max, info.max / 1.5, -info.max / 3, math.sqrt(info.max) * 1.5, -math.sqrt(info.max)]
    small = [info.tiny, -info.tiny, info.tiny / 4, -info.tiny / 8, info.tiny * info.eps, math.sqrt(info.tiny) / 3]
    zeros, infinite = [0.0, -0.0], [math.inf, -math.inf]
    return {
        "large": large,
        "small": small + zeros,
        "infinite": infinite + zeros,
        "large and infinite": large + infinite,
        "small and infinite": small + infinite,
        "large and small": large + small,
        "mixed": [*large, *small, *zeros, *infinite, math.nan],
    }


def drawing(dtype, values, share):
    """A function of a shape, which gives normal numbers with this share of them replaced."""

    def draw(*shape):
        extreme = torch.tensor(values, dtype=torch.float64)[torch.randint(len(values), shape)]
        return torch.where(torch.rand(shape) < share, extreme, torch.randn(shape, dtype=torch.float64)).to(dtype)

    return draw


UNARY = """abs neg sign sgn sqrt rsqrt reciprocal square exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan
sinh cosh tanh asinh acosh atanh erf erfc erfinv lgamma digamma sigmoid logit floor ceil round trunc frac relu
nan_to_num sinc sum mean prod var std norm amax amin argmax median nansum"""
BINARY = """add sub mul div pow atan2 hypot maximum minimum fmax fmod remainder floor_divide copysign logaddexp xlogy
eq lt ge"""
ACTIVATIONS = """gelu silu mish elu selu celu softplus hardswish hardsigmoid hardtanh leaky_relu logsigmoid softsign
tanhshrink softshrink glu normalize"""
ALONG = "sum mean prod var std logsumexp softmax log_softmax cumsum cumprod logcumsumexp cummax sort max"
LOSSES = (
    "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits soft_margin_loss cosine_similarity"
)
ROWS = torch.tensor([0, 2, 2, 1, 0, 2])
# By name: a function, and the shapes of its arguments.
OPS = {
    **{name: (getattr(torch, name), (6, 12)) for name in UNARY.split()},
    **{name: (getattr(torch, name), (6, 12), (6, 12)) for name in BINARY.split()},
    **{name: (getattr(F, name), (6, 12)) for name in ACTIVATIONS.split()},
    **{f"{name} of rows": (lambda x, name=name: getattr(torch, name)(x, 1), (20, 4)) for name in ALONG.split()},
    **{name: (getattr(F, name), (2, 2), (2, 2)) for name in LOSSES.split()},
    "gelu by tanh": (lambda x: F.gelu(x, approximate="tanh"), (6, 12)),
    "scaled add": (lambda x, y: torch.add(x, y, alpha=3), (72,), (72,)),
    "addcmul": (lambda x, a, b: torch.addcmul(x, a, b, value=0.3), (72,), (72,), (72,)),
    "addcdiv": (lambda x, a, b: torch.addcdiv(x, a, b, value=0.3), (72,), (72,), (72,)),
    "lerp": (torch.lerp, (72,), (72,), (72,)),
    "clamp": (torch.clamp, (72,), (72,), (72,)),
    "casts": (lambda x: sum(x.to(each).float() for each in DTYPES), (72,)),
    "norms": (lambda x: x.norm(1, 1) + x.norm(2, 1) + x.norm(3, 1), (20, 4)),
    "mm": (torch.mm, (40, 4), (4, 40)),
    "small mm": (torch.mm, (5, 3), (3, 5)),
    "bmm": (torch.bmm, (2, 20, 20), (2, 20, 20)),
    "mv": (torch.mv, (20, 4), (4,)),
    "dot": (torch.dot, (4,), (4,)),
    "linear": (F.linear, (40, 4), (40, 4), (40,)),
    "scaled addmm": (lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=3), (9, 9), (9, 3), (3, 9)),
    "addr": (torch.addr, (6, 6), (6,), (6,)),
    "cross": (torch.linalg.cross, (20, 3), (20, 3)),
    "conv1d": (F.conv1d, (2, 2, 12), (4, 2, 2), (4,)),
    "conv2d": (lambda x, w: F.conv2d(x, w, padding=1), (2, 1, 6, 6), (4, 1, 3, 3)),
    "transposed conv2d": (F.conv_transpose2d, (2, 1, 4, 4), (1, 3, 2, 2)),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 2), (1, 2, 8, 8)),
    "adaptive_avg_pool2d": (lambda x: F.adaptive_avg_pool2d(x, 3), (1, 2, 5, 5)),
    "max_pool2d": (lambda x: F.max_pool2d(x, 2), (1, 2, 8, 8)),
    "bilinear resize": (lambda x: F.interpolate(x, (7, 7), mode="bilinear"), (1, 2, 4, 4)),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (4,), w, b), (20, 4), (4,), (4,)),
    "rms_norm": (lambda x, w: F.rms_norm(x, (4,), w), (20, 4), (4,)),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), (6, 4, 2), (4,), (4,)),
    "batch_norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), (4, 12), (12,), (12,)),
    "cross_entropy": (lambda x: F.cross_entropy(x, ROWS), (6, 3)),
    "nll_loss": (lambda x: F.nll_loss(x, ROWS), (6, 3)),
    "attention": (F.scaled_dot_product_attention, (2, 2, 3, 4), (2, 2, 3, 4), (2, 2, 3, 4)),
    "embedding": (lambda w: F.embedding(ROWS, w), (3, 12)),
    "embedding_bag": (lambda w: F.embedding_bag(ROWS.view(2, 3), w), (3, 12)),
    "index_add": (lambda x, y: x.index_add(0, ROWS, y), (3, 12), (6, 12)),
    "index_put": (lambda x, y: x.index_put((ROWS,), y, accumulate=True), (3, 12), (6, 12)),
    "scatter_add": (lambda x, y: x.scatter_add(0, ROWS[:, None].expand(6, 12), y), (3, 12), (6, 12)),
    "topk": (lambda x: x.topk(2), (20, 4)),
    "cdist": (torch.cdist, (6, 3), (6, 3)),
}

_WITH_A_NUMBER = """add sub mul div true_divide floor_divide remainder fmod pow eq ne lt le gt ge clamp_min clamp_max
copysign xlogy bitwise_and bitwise_or bitwise_xor __rsub__ __rtruediv__ __rpow__ __rmod__ __rfloordiv__ __lshift__
float_power new_tensor"""
WITH_A_SCALAR = {
    **{name: lambda x, s, name=name: getattr(x, name)(s) for name in _WITH_A_NUMBER.split()},
    **{
        name: lambda x, s, name=name: getattr(F, name)(x, s)
        for name in ("leaky_relu", "elu", "celu", "softplus", "hardshrink", "softshrink")
    },
    **{
        f"foreach {name}": lambda x, s, name=name: getattr(torch, f"_foreach_{name}")([x, x], s)
        for name in ("add", "mul", "div", "clamp_max", "maximum")
    },
    "alpha": lambda x, s: torch.add(x, x, alpha=s) - torch.sub(x, x, alpha=s),
    "addcmul": lambda x, s: torch.addcmul(x, x, x, value=s),
    "addcdiv": lambda x, s: torch.addcdiv(x, x, x, value=s),
    "addmm": lambda x, s: torch.addmm(x, x, x, beta=s, alpha=s),
    "addr": lambda x, s: torch.addr(x, x[0], x[0], beta=s, alpha=s),
    "lerp": lambda x, s: torch.lerp(x, x.T, s),
    "truncated division": lambda x, s: torch.div(x, s, rounding_mode="trunc"),
    "clamp": lambda x, s: x.clamp(1, s),
    "hardtanh": lambda x, s: F.hardtanh(x, 1, s),
    "threshold": lambda x, s: F.threshold(x, s, s) + F.threshold(x, 1, s),
    "fill": lambda x, s: x.clone().fill_(s),
    "full": lambda x, s: torch.full_like(x, s),
    "masked_fill": lambda x, s: x.masked_fill(torch.eye(4, dtype=torch.bool), s),
    "index_fill": lambda x, s: x.index_fill(0, ROWS, s),
    "index_add": lambda x, s: x.index_add(0, ROWS[:4], x, alpha=s),
    "scatter": lambda x, s: x.scatter(0, ROWS[None, :4], s),
    "scatter and add": lambda x, s: x.scatter(0, ROWS[None, :4], s, reduce="add"),
    "pad": lambda x, s: torch.constant_pad_nd(x, (1, 1), s),
    "where": lambda x, s: torch.where(torch.eye(4, dtype=torch.bool), x, s),
    "isin": torch.isin,
    "searchsorted": lambda x, s: torch.searchsorted(x[0].sort()[0], s),
    "arange": lambda x, s: torch.arange(0, s, s // 7, dtype=x.dtype),
    "linspace": lambda x, s: torch.linspace(0, s, 5, dtype=x.dtype),
    "histc": lambda x, s: torch.histc(x, 4, 0, s),
    "renorm": lambda x, s: x.renorm(2, 0, s),
    "as a tensor": lambda x, s: x * torch.tensor(s, dtype=torch.uint64),
    "item": lambda x, s: torch.tensor(s, dtype=torch.uint64).to(x.dtype).item(),
}


def bugs(program, *args):
    """An op may refuse its arguments."""
    with ulprit.check(quiet=True, diagnose=0) as report, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with suppress(RuntimeError, TypeError, OverflowError, ValueError):
            program(*args)
    return [each for each in report.findings if each.verdict == "bug" or each.kind == "check-failed"]


def with_its_gradient(function, args, draw):
    result = function(*args)
    result = result[0] if isinstance(result, tuple) else result
    if result.requires_grad:
        result.backward(draw(*result.shape or (1,)).reshape(result.shape).to(result.dtype))


def extreme_alarms(name, dtype, palette, seed):
    torch.manual_seed(seed)
    (function, *shapes), share = OPS[name], random.Random(seed).choice([0.1, 0.4, 0.9])
    draw = drawing(dtype, palettes(dtype)[palette], share)
    return bugs(with_its_gradient, function, [draw(*shape).requires_grad_() for shape in shapes], draw)


def scalar_alarms(name, dtype, scalar):
    torch.manual_seed(0)
    x = (5 * torch.randn(4, 4)).to(torch.int64 if dtype == torch.uint64 else dtype).to(dtype)
    return bugs(WITH_A_SCALAR[name], x, scalar)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scalars", action="store_true", help="Python integers from 2^63 to 2^64 instead")
    options, seen = parser.parse_args(), set()
    if options.scalars:
        dtypes = (*DTYPES, torch.complex64, torch.int64, torch.int32, torch.uint8, torch.uint64, torch.bool)
        alarms, cases = scalar_alarms, list(itertools.product(options.names or WITH_A_SCALAR, dtypes, LARGE_INTEGERS))
    else:
        kinds = itertools.product(options.names or OPS, DTYPES, palettes(torch.float32), range(options.rounds))
        alarms, cases = extreme_alarms, [(*each[:3], options.seed + at) for at, each in enumerate(kinds)]
    for case in cases:
        for finding in alarms(*case):
            if (key := (finding.op, finding.kind, case[1])) not in seen:
                seen.add(key)
                example = finding.example and f"got {finding.example.got}, true {finding.example.expected}"
                print(case, finding.op, finding.kind, example or finding.summary, flush=True)
    print(f"{len(cases):,} programs, {len(seen)} kinds of alarm")


if __name__ == "__main__":
    main()
