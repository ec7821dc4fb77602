"""The kernels behind `scaled_dot_product_attention`, on arrays of [batch, heads, length, size]."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.ball import Ball, distance
from ulprit.numerics.formats import Array, widen
from ulprit.numerics.sums import total
from ulprit.rules.attention.definition import Attention, Band, causal_band
from ulprit.rules.rule import Expected, Outputs, Witness, rule

# With zero queries every key that is seen has the same weight, so none can go missing unnoticed.
FORWARD = Witness(factors=(1, 2), zeros=(0,), matrix_unit=True)


def backward_witness(out: int, levels: int) -> Witness:
    """With zero queries and log-sum-exps every weight is one, and the gradients are sums of integers."""
    return Witness(factors=(3, 0), addends=(2,), zeros=(1, out, levels), matrix_unit=True)


def refuse_dropout(rate: float) -> None:
    if rate:
        raise NoJudgement("it draws its dropout mask inside the kernel; with a rate of 0 it can be checked")


def refuse_ragged(offsets: Array | None) -> None:
    if offsets is not None and offsets.size > 1:
        raise NoJudgement("ragged batches are not supported for this kernel")


def given(bias: Array | None) -> Array | None:
    return bias if bias is not None and bias.size else None


def flash_band(is_causal: bool, before: int | None = None, after: int | None = None) -> Band:
    """FlashAttention aligns its masks with the last key, and takes a negative window as none."""
    before, after = (None if limit is None or limit < 0 else limit for limit in (before, after))
    return Band(before, 0 if is_causal else after, from_the_end=True)


def saved_levels(saved: Array, q: Array) -> Array:
    """Log-sum-exps as [batch, heads, length], without padding or a last axis of one."""
    return saved.reshape(*q.shape[:2], math.prod(saved.shape[2:]))[..., : q.shape[2]]


def as_saved(levels: Ball, got: Array) -> Ball:
    """Log-sum-exps in the kernel's own shape, and in base 2 if it keeps them so, as some ROCm kernels do."""
    queries = levels.shape[-1]
    length = got.size // max(math.prod(levels.shape[:-1]), 1)
    if length > queries:
        padded = levels.moved(lambda array: np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, length - queries)]))
        levels = padded.unbounded(np.arange(length) >= queries)
    if levels.size != got.size:
        return levels
    levels = levels.reshape(got.shape)
    binary = Ball(levels.value / math.log(2), levels.radius / math.log(2))
    return binary if np.all(distance(widen(got), binary.value) <= binary.radius) and got.any() else levels


def _forward(attention: Attention, dropout: float, saved: Array | None) -> list[Expected]:
    refuse_dropout(dropout)
    result = attention.forward()
    return [result.output, None if saved is None or not saved.size else as_saved(result.log_sum_exp, saved)]


def backward(attention: Attention, g: Array, out: Array, saved: Array | None, bias_too: bool = False) -> list[Any]:
    bias = attention.bias if bias_too else None
    levels = None if saved is None else saved_levels(saved, attention.q)
    gradients = attention.backward(g, out, levels, bias is not None)
    if bias is not None:
        shape = (1,) * (4 - bias.ndim) + bias.shape
        shared = [axis for axis in range(4) if shape[axis] != gradients[3].shape[axis]]
        gradients[3] = (total(gradients[3], shared) if shared else gradients[3]).reshape(bias.shape)
    return gradients


@rule("_scaled_dot_product_flash_attention_for_cpu", witness=FORWARD)
def cpu(
    q: Array, k: Array, v: Array, dropout: float, is_causal: bool, *, attn_mask: Array | None, scale: float | None
) -> list[Expected]:
    refuse_dropout(dropout)
    result = Attention(q, k, v, given(attn_mask), causal_band(is_causal), scale).forward()
    return [result.output, result.log_sum_exp]


@rule("_scaled_dot_product_flash_attention_for_cpu_backward", witness=backward_witness(4, 5))
def cpu_backward(*args: Any, attn_mask: Array | None, scale: float | None) -> list[Any]:
    g, q, k, v, out, saved, dropout, is_causal = args
    refuse_dropout(dropout)
    return backward(Attention(q, k, v, given(attn_mask), causal_band(is_causal), scale), g, out, saved)


@rule("_scaled_dot_product_flash_attention.default", witness=FORWARD)
def flash(*args: Any, scale: float | None, got: Outputs) -> list[Expected]:
    q, k, v, dropout, is_causal, _ = args
    return _forward(Attention(q, k, v, None, flash_band(is_causal), scale), dropout, got[1])


@rule("_scaled_dot_product_flash_attention_backward", witness=backward_witness(4, 5))
def flash_backward(*args: Any, scale: float | None) -> list[Any]:
    g, q, k, v, out, saved, offsets, _, _, _, dropout, is_causal, *_ = args
    refuse_dropout(dropout)
    refuse_ragged(offsets)
    return backward(Attention(q, k, v, None, flash_band(is_causal), scale), g, out, saved)


@rule("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention", witness=FORWARD)
def efficient_or_cudnn(*args: Any, scale: float | None, got: Outputs) -> list[Expected]:
    q, k, v, bias, saves, dropout, is_causal, *_ = args
    return _forward(Attention(q, k, v, given(bias), causal_band(is_causal), scale), dropout, got[1] if saves else None)


@rule("_cudnn_attention_forward", witness=FORWARD)
def cudnn_with_offsets(*args: Any, scale: float | None, got: Outputs) -> list[Expected]:
    refuse_ragged(args[4])
    return efficient_or_cudnn(*args[:4], *args[8:], scale=scale, got=got)


@rule("_scaled_dot_product_efficient_attention_backward", witness=backward_witness(5, 6))
def efficient_backward(*args: Any, scale: float | None) -> list[Any]:
    g, q, k, v, bias, out, saved, _, _, dropout, wanted, is_causal = args
    refuse_dropout(dropout)
    gradients = backward(Attention(q, k, v, given(bias), causal_band(is_causal), scale), g, out, saved, wanted[3])
    return [gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted, strict=False)]


@rule("_scaled_dot_product_cudnn_attention_backward", "_cudnn_attention_backward", witness=backward_witness(4, 5))
def cudnn_backward(*args: Any, scale: float | None) -> list[Any]:
    g, q, k, v, out, saved, _, _, bias, offsets, _, _, _, dropout, is_causal = args
    refuse_dropout(dropout)
    refuse_ragged(offsets)
    return backward(Attention(q, k, v, given(bias), causal_band(is_causal), scale), g, out, saved)


@rule("_scaled_dot_product_fused_attention_overrideable", witness=FORWARD)
def overrideable(*args: Any, scale: float | None) -> list[Expected]:
    """What a plug-in saves for its backward pass is its own affair."""
    q, k, v, bias, dropout, is_causal, _ = args
    return _forward(Attention(q, k, v, given(bias), causal_band(is_causal), scale), dropout, None)


@rule("_scaled_dot_product_fused_attention_overrideable_backward")
def overrideable_backward(*args: Any, scale: float | None) -> list[Any]:
    g, q, k, v, bias, wanted, out, _, _, _, _, _, dropout, is_causal, *_ = args
    refuse_dropout(dropout)
    gradients = backward(Attention(q, k, v, given(bias), causal_band(is_causal), scale), g, out, None, wanted[3])
    return [gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted, strict=False)]


@rule("_scaled_dot_product_attention_math_for_mps", witness=FORWARD)
def mps(*args: Any, scale: float | None, enable_gqa: bool = False) -> list[Expected]:
    """Only some of its paths fill the second result, the weights. Older ones give NaN for a query that sees no key."""
    q, k, v, mask, dropout, is_causal, _ = args
    refuse_dropout(dropout)
    batch = np.broadcast_shapes(*(array.shape[:-3] for array in (q, k, v)))

    def as_4d(array: Array) -> Array:
        last = (1, 1, *array.shape)[-3:]
        return np.broadcast_to(array, batch + last).reshape(math.prod(batch), *last)

    mask = None if given(mask) is None else as_4d(mask)
    result = Attention(as_4d(q), as_4d(k), as_4d(v), mask, causal_band(is_causal), scale).forward()
    return [result.output.unbounded(result.sees_nothing).reshape((*batch, *q.shape[-3:-1], v.shape[-1]))]
