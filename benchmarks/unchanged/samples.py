"""PyTorch's OpInfo samples as programs of one op, under the modes that change how an op is dispatched."""

from contextlib import nullcontext
from functools import partial

import torch
from scoreboard import opinfo
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map_only

# What these return is unspecified.
LEFT_OUT = ("empty", "new_empty", "resize")


def _is_real(value):
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and value.is_floating_point()


def _call(entry, sample, change):
    first, args, kwargs = tree_map_only(torch.Tensor, change, (sample.input, sample.args, sample.kwargs))
    return entry(first, *args, **kwargs), tree_leaves((first, args, kwargs))


def _copy(tensor):
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def with_gradients(entry, sample, context=nullcontext):
    with context():
        result, inputs = _call(entry, sample, _copy)
    outputs, inputs = (
        [each for each in own if _is_real(each) and each.requires_grad] for own in (tree_leaves(result), inputs)
    )
    weights = [torch.randn_like(each) for each in outputs]
    return result, torch.autograd.grad(outputs, inputs, weights, allow_unused=True) if outputs and inputs else None


def without_gradients(entry, sample, context):
    with context():
        return _call(entry, sample, lambda each: each.detach().clone())[0]


def forward_mode(entry, sample):
    def dual(tensor):
        is_dual = _is_real(tensor) and tensor.requires_grad
        return forward_ad.make_dual(tensor.detach().clone(), torch.randn_like(tensor)) if is_dual else tensor.clone()

    with forward_ad.dual_level():
        return [
            tuple(forward_ad.unpack_dual(each)) for each in tree_leaves(_call(entry, sample, dual)[0]) if _is_real(each)
        ]


WAYS = {
    "backward": with_gradients,
    "autocast": partial(with_gradients, context=partial(torch.autocast, "cpu")),
    "no_grad": partial(without_gradients, context=torch.no_grad),
    "inference_mode": partial(without_gradients, context=torch.inference_mode),
    "forward_mode": forward_mode,
}


def programs(patterns=("*",), most=3):
    """Named, with samples from all over each entry's list."""
    for entry in opinfo.entries(patterns):
        samples = [] if entry.name.startswith(LEFT_OUT) else list(opinfo.samples(entry, torch.float32, 60))
        for at in sorted({len(samples) * (step + 1) // most - 1 for step in range(most)} - {-1}):
            for way, run in WAYS.items():
                yield f"{entry.full_name} {at} {way}", partial(run, entry, samples[at])
