"""Smaller copies of an attention mask that its kernel still accepts.

Fused attention refuses a bias whose rows are not aligned. So PyTorch passes a view with padded rows and expanded heads,
or the program's corner of a larger mask, and a plain clone of either would raise an error.
"""

from __future__ import annotations

import math

import torch

from ulprit.frontends.torch.runtime.tensors import Layout

ROW_ALIGNMENT = 16  # elements: a multiple of what any attention kernel asks of a bias's strides


def may_be_a_bias(layout: Layout) -> bool:
    return len(layout.shape) == 4 and layout.strides[-1] == 1


def compact(layout: Layout) -> Layout:
    """Without its wide gaps. Expanded axes stay so, and the others stay as aligned as they are."""
    strides, reach = list(layout.strides), 1
    for axis in sorted(range(len(strides)), key=lambda at: (strides[at], -at)):
        if strides[axis]:
            step = math.gcd(strides[axis], ROW_ALIGNMENT)
            strides[axis] = -(-reach // step) * step
            reach = strides[axis] * layout.shape[axis] if layout.shape[axis] > 1 else reach
    return Layout(layout.shape, tuple(strides), 0)


def is_a_view_of_a_mask(tensor: torch.Tensor) -> bool:
    """Whether a clone may lose its alignment."""
    return tensor.ndim == 4 and may_be_a_bias(layout := Layout.of(tensor)) and layout.length != tensor.numel()


def aligned_clone(tensor: torch.Tensor) -> torch.Tensor:
    layout = compact(Layout.of(tensor))
    copy = tensor.new_zeros(layout.length).as_strided(layout.shape, layout.strides)
    once = tuple(slice(None if stride else 1) for stride in layout.strides)
    copy[once].copy_(tensor[once])
    return copy
