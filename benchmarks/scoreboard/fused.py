"""`verify` and `assert_correct` on the hand-written kernels, and the band's false alarms on random sound functions."""

import random
import sys
import warnings

import torch
import torch.nn.functional as F

import ulprit
from scoreboard.kernels import KERNELS
from scoreboard.yardsticks import TOLERANCES


def _objects(assertion, *args, **options):
    try:
        assertion(*args, **options)
    except AssertionError:
        return True
    return False


def objections(kernel):
    """By verify, by assert_correct, and by each tolerance. A finding of imprecision counts."""
    args = kernel.inputs()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        got, expected = kernel.run(*args), kernel.reference(*(each.double() for each in args)).to(kernel.dtype)
        return [
            ulprit.verify(kernel.run, kernel.reference, args, quiet=True).verdict not in ("exact", "rounding"),
            _objects(ulprit.assert_correct, got, kernel.reference, args, strict=True),
            *(_objects(torch.testing.assert_close, got, expected, **each) for each in TOLERANCES.values()),
        ]


def kernel_rows():
    found = [(kernel, objections(kernel)) for kernel in KERNELS]
    missed = [str(kernel) for kernel, said in found if said[0] != bool(kernel.mistake)]
    rows = []
    for title, has_mistake in (("Mistakes caught", True), ("Sound kernels accused", False)):
        for dtype in dict.fromkeys(kernel.dtype for kernel in KERNELS):
            own = [said for kernel, said in found if (kernel.dtype, bool(kernel.mistake)) == (dtype, has_mistake)]
            rows.append([f"{title}, {str(dtype).removeprefix('torch.')}", len(own), *map(sum, zip(*own, strict=True))])
    return rows, missed


def _sequential_product(x, w):
    wide = torch.promote_types(x.dtype, torch.float32)
    return sum(x[:, at : at + 8].to(wide) @ w[at : at + 8].to(wide) for at in range(0, len(w), 8)).to(x.dtype)


def _softmax_in_steps(x):
    weights = (x - x.amax(-1, keepdim=True)).exp()
    return weights * weights.sum(-1, keepdim=True).reciprocal()


# Each step as a reference states it, and as a sound kernel may compute it instead.
STEPS = [
    (lambda x, w: x @ w, _sequential_product),
    (lambda x, w: x.softmax(-1), lambda x, w: _softmax_in_steps(x)),
    (lambda x, w: F.layer_norm(x, x.shape[-1:]), None),
    (lambda x, w: F.gelu(x), None),
    (lambda x, w: F.silu(x), lambda x, w: x / (1 + (-x).exp())),
    (lambda x, w: x.tanh() * w[0] + w[-1], lambda x, w: torch.addcmul(w[-1], x.tanh(), w[0])),
    (lambda x, w: x - x.mean(-1, keepdim=True), lambda x, w: x - x.flip(-1).sum(-1, keepdim=True) / x.shape[-1]),
    (lambda x, w: x.cumsum(-1) / 3, lambda x, w: x.cumsum(-1) * (1 / 3)),
    (lambda x, w: x * (x.square().mean(-1, keepdim=True) + 1e-3).rsqrt(), None),
    (lambda x, w: x.log_softmax(-1), lambda x, w: x - x.logsumexp(-1, keepdim=True)),
    (lambda x, w: torch.where(x > 0.3, x, w[0]), None),
    (lambda x, w: (x * 2.5).floor() / 4, None),
    (lambda x, w: x.relu() - x.roll(1, -1), None),
]


def sound_case(seed):
    """One to four steps, run eagerly in the dtype or fused in float32. Returns the arguments of assert_correct."""
    draws, values = random.Random(seed), torch.Generator().manual_seed(seed)
    dtype = draws.choice([torch.float64, torch.float32, torch.float32, torch.float16, torch.bfloat16])
    rows, width, steps = (
        draws.choice([1, 3, 16]),
        draws.choice([2, 9, 32, 100]),
        draws.choices(STEPS, k=draws.randint(1, 4)),
    )
    x = torch.randn(rows, width, generator=values) * draws.choice([0, 0.01, 1, 1, 5]) + draws.choice([0, 0, 0.7])
    args = x.to(dtype), (torch.randn(width, width, generator=values) / width**0.5).to(dtype)

    def reference(x, w):
        for step, _ in steps:
            x = step(x, w)
        return x

    got, w = args[0].to(torch.promote_types(dtype, draws.choice([dtype, torch.float32]))), args[1]
    for step, other in steps:
        got = draws.choice([step, other or step])(got, w.to(got.dtype))
    return got.to(dtype), reference, args


def false_alarms(seeds, case=sound_case):
    """The seeds that are accused, and how many cases got no judgement."""
    accused, unchecked = [], 0
    for seed in seeds:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                ulprit.assert_correct(*case(seed), strict=True)
        except AssertionError as error:
            unchecked += str(error).startswith("unchecked")
            accused += [seed] * (not str(error).startswith("unchecked"))
            print(seed, error, file=sys.stderr)
    return accused, unchecked
