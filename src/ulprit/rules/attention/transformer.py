"""The fast paths of MultiheadAttention and TransformerEncoderLayer. `recurrent.jitter` gives the allowance."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import special

from ulprit.errors import NoJudgement
from ulprit.numerics.ball import Ball, concatenate
from ulprit.numerics.formats import Array, widen
from ulprit.numerics.functions import rsqrt
from ulprit.rules.attention.weights import EXP_ULPS
from ulprit.rules.call import distinct, map_arrays
from ulprit.rules.parts import EVERYWHERE, Region
from ulprit.rules.products.activated import may_approximate_gelu
from ulprit.rules.recurrent.steps import JitteredRun, estimate
from ulprit.rules.rule import rule

PADDING_MASK = 1  # the mask type whose rows belong to the sequences of the batch
BLOCK_ELEMENTS = 2**20  # chosen: scores or hidden values at a time; trades memory against Python's overhead


@rule("_transform_bias_rescale_qkv")
def split_heads(qkv: Ball, bias: Ball, heads: int) -> list[Ball]:
    batch, length, width = qkv.shape
    size = width // 3 // heads
    q, k, v = ((qkv + bias).reshape((batch, length, 3, heads, size))[:, :, at].swapaxes(1, 2) for at in range(3))
    return [q * rsqrt(size), k, v]


def _linear(run: JitteredRun, x: Array, weight: Array, bias: Array) -> Array:
    product = run.product(x.reshape(-1, x.shape[-1]), weight.T).reshape(*x.shape[:-1], len(weight))
    return run.stored(run.stored(product) + bias)


def _attend(
    run: JitteredRun, inputs: Sequence[Array], heads: int, weights: Sequence[Array], bias: Array
) -> list[Array]:
    """The projected output, and each head's weights."""
    in_weight, in_bias, out_weight, out_bias = weights
    q, k, v = (
        _linear(run, x, weight, shift).reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)
        for x, weight, shift in zip(inputs, np.split(in_weight, 3), np.split(in_bias, 3), strict=True)
    )
    scores = run.stored(run.product(run.stored(q / math.sqrt(q.shape[-1])), k.swapaxes(-1, -2))) + bias
    p = np.exp(scores - scores.max(-1, keepdims=True))
    # chosen: half of the bound, as the size of a usual error.
    p = run.disturbed(p, lambda: run.wide.ulps(EXP_ULPS) / 2 * p)
    p = run.stored(p / run.total(p))
    mixed = run.stored(run.product(p, v)).swapaxes(1, 2).reshape(inputs[0].shape)
    return [_linear(run, mixed, out_weight, out_bias), p]


def _normalised(run: JitteredRun, x: Array, weight: Array, bias: Array, eps: float) -> Array:
    mean = run.rounded(run.total(x) / x.shape[-1])
    centred = x - mean
    scale = run.rounded((run.total(np.square(centred)) / x.shape[-1] + eps) ** -0.5)
    # Kernels may scale x and the mean separately, and subtract afterwards.
    scaled = run.disturbed(centred * scale, lambda: run.wide.step * np.abs(mean * scale))
    return run.stored(run.rounded(scaled * weight) + bias)


def _gelu(run: JitteredRun, x: Array, is_approximate: bool) -> Array:
    gate = special.ndtr(x)
    # The tanh form in PyTorch's documentation of GELU.
    approximate = (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2 if is_approximate else gate
    return run.stored(x * run.activated(run.disturbed(gate, lambda: np.abs(approximate - gate))))


def _in_blocks(
    define: Callable[[JitteredRun, slice, Array], list[Array]],
    x: Array,
    heads: int,
    mask: Array | None,
    mask_type: int | None,
    rows: slice,
) -> list[Ball]:
    """Those rows of a few sequences at a time.

    A boolean mask hides keys where it is True, and any other is added to the scores. NaN
    under a mask is unspecified: it comes from a query that sees no key, or from a hidden value.
    """
    if x.ndim != 3 or not x.size:
        raise NoJudgement("only non-empty batches of equally long sequences are supported")
    masks = np.zeros(()) if mask is None else mask
    if masks.ndim == 2 and mask_type == PADDING_MASK:
        masks = masks[:, None, None]
    batch, length, width = x.shape
    masks = np.broadcast_to(masks, (batch, heads, length, length))[:, :, rows]
    together = max(BLOCK_ELEMENTS // (masks.shape[2] * max(heads * length, 4 * width)), 1)

    def block(part: slice) -> list[Ball]:
        own = distinct(masks[part])
        bias = np.where(own, -np.inf, 0.0) if own.dtype == bool else widen(own)
        return estimate(lambda run: define(run, part, bias))

    blocks = [block(slice(start, start + together)) for start in range(0, batch, together)]
    results = [concatenate(parts) for parts in zip(*blocks, strict=True)]
    return [result.unbounded(np.isnan(result.value) & (mask is not None)) for result in results]


@rule("_native_multi_head_attention")
def multi_head_attention(*args: Any, region: Region = EVERYWHERE) -> list[Ball]:
    q, k, v, _, heads, *weights = map_arrays(widen, args[:9])
    mask, gives_weights, averages, mask_type = args[9:]
    rows = region.cuts.get("i", slice(None))

    def define(run: JitteredRun, part: slice, bias: Array) -> list[Array]:
        output, p = _attend(run, [q[part, rows], k[part], v[part]], heads, weights, bias)
        return [output, run.stored(run.stored(p.sum(1)) / heads) if averages else p] if gives_weights else [output]

    return _in_blocks(define, q, heads, mask, mask_type, rows)


@rule("_transformer_encoder_layer_fwd")
def encoder_layer(*args: Any, region: Region = EVERYWHERE) -> list[Ball]:
    source, _, heads, *weights, uses_gelu, norm_first, eps = map_arrays(widen, args[:10])
    first_norm, second_norm, expansion, contraction = (map_arrays(widen, args[at : at + 2]) for at in range(10, 18, 2))
    is_approximate = uses_gelu and may_approximate_gelu()
    rows = region.cuts.get("i", slice(None))

    def define(run: JitteredRun, part: slice, bias: Array) -> list[Array]:
        def attended(x: Array) -> Array:
            return _attend(run, [x[:, rows], x, x], heads, weights, bias)[0]

        def fed_forward(x: Array) -> Array:
            hidden = _linear(run, x, *expansion)
            return _linear(
                run, _gelu(run, hidden, is_approximate) if uses_gelu else np.maximum(hidden, 0), *contraction
            )

        x = source[part]
        for branch, kept, (weight, shift) in ((attended, rows, first_norm), (fed_forward, slice(None), second_norm)):
            if norm_first:
                x = run.stored(x[:, kept] + branch(_normalised(run, x, weight, shift, eps)))
            else:
                x = _normalised(run, run.stored(x[:, kept] + branch(x)), weight, shift, eps)
        return [x]

    return _in_blocks(define, source, heads, args[18], args[19], rows)
