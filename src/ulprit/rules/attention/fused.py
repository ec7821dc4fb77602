"""The kernels behind `scaled_dot_product_attention`, and those underneath them. `forms.py` lists their arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.ball import Ball
from ulprit.numerics.comparison import measure
from ulprit.numerics.formats import Array
from ulprit.rules.attention.definition import Band
from ulprit.rules.attention.forms import CPU, FORMS, MPS, Form
from ulprit.rules.attention.masks import Mask
from ulprit.rules.attention.sequences import FusedCall
from ulprit.rules.parts import EVERYWHERE, Region
from ulprit.rules.rule import Expected, Outputs, Witness, rule

NO_MASK, CAUSAL_FROM_THE_START, CAUSAL_FROM_THE_END = range(3)
QUANTIZED = "_scaled_dot_product_flash_attention.quantized", "_flash_attention_forward.quantized"


def _witness(form: Form) -> Witness | None:
    """With zero queries every key that is seen has the same weight, so none can go missing unnoticed.

    With zero log-sum-exps too every weight is one, and the gradients are sums of integers.
    """
    q, k, v = map(form.position, "qkv")
    if not form.is_backward:
        return Witness(factors=(k, v), zeros=(q,), matrix_unit=True)
    if not form.has("levels"):
        return None
    zeros = q, form.position("out"), form.position("levels")
    return Witness(factors=(v, form.position("g")), addends=(k,), zeros=zeros, matrix_unit=True)


def _band(form: Form, inputs: dict[str, Any], left: int | None, right: int | None, window: int | None) -> Band:
    """FlashAttention takes a negative window as none."""
    if form.is_flash:
        left, right = (None if limit is None or limit < 0 else limit for limit in (left, right))
        return Band(left, 0 if inputs["causal"] else right, from_the_end=True)
    mask_type = inputs["mask_type"] if form.has("mask_type") else CAUSAL_FROM_THE_START * inputs["causal"]
    if mask_type == NO_MASK:
        _refuse_options(window_size=window or None)
        return Band()
    return Band(window - 1 if window else None, 0, from_the_end=mask_type == CAUSAL_FROM_THE_END)


def _refuse_options(**options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise NoJudgement(f"its rule does not cover the option {name}")


def _expected(call: FusedCall, saved: Array | None) -> list[Expected]:
    """`saved` is the forward op's result with its levels, or any array of that shape."""
    roles = call.form.results.split()
    if call.form.is_backward:
        gradients, tests = call.backward()
        return [*gradients[: len(roles)], *tests]
    is_saved = saved is not None and saved.size and call.inputs.get("saves", True)
    output, levels, tests = call.forward(saved if is_saved else None)
    return [*({"out": output, "levels": levels}.get(role) for role in roles), *tests]


def _fits(got: Outputs, expected: Sequence[Expected]) -> bool:
    pairs = (
        (own, each) for own, each in zip(got, expected, strict=False) if own is not None and isinstance(each, Ball)
    )
    return all(own.shape == each.shape and not measure("", own, each).wrong.any() for own, each in pairs)


def _on_an_accelerator(form: Form) -> Callable[..., list[Expected]]:
    def define(
        *args: Any,
        scale: float | None,
        window_size_left: int | None = None,
        window_size_right: int | None = None,
        window_size: int | None = None,
        seqused_k: Array | None = None,
        seqlen_k: Array | None = None,
        alibi_slopes: Array | None = None,
        block_table: Array | None = None,
        num_splits: int | None = None,
        num_splits_key: int | None = None,
        shared_storage_dqdkdv: bool = False,
        dropout_draws: Mask | None = None,
        region: Region = EVERYWHERE,
        got: Outputs,
    ) -> list[Expected]:
        _refuse_options(alibi_slopes=alibi_slopes, block_table=block_table)
        inputs, key_counts = form.inputs(args), seqlen_k if seqused_k is None else seqused_k
        band = _band(form, inputs, window_size_left, window_size_right, window_size)
        call = FusedCall(form, inputs, band, scale, region, dropout_draws, key_counts)
        # It may take its levels and means anew, but allowing for that takes all keys in every part.
        if (
            form.has("own_levels")
            and (usual := call.with_its_own_levels())
            and _fits(got, own := _expected(usual, None))
        ):
            return own
        return _expected(call, form.outputs(got).get("levels"))

    return define


def _on_the_cpu(form: Form) -> Callable[..., list[Expected]]:
    """These also stand in graphs, where a rule gets no results to look at."""

    def define(*args: Any, attn_mask: Array | None, scale: float | None, region: Region = EVERYWHERE) -> list[Expected]:
        inputs = form.inputs(args)
        inputs["bias"] = attn_mask if attn_mask is not None and attn_mask.size else None
        call = FusedCall(form, inputs, _band(form, inputs, None, None, None), scale, region)
        return _expected(call, np.broadcast_to(0.0, inputs["q"].shape[:3]))

    return define


def _on_mps(form: Form) -> Callable[..., list[Expected]]:
    """It takes any number of batch axes. Older kernels give NaN for a query that sees no key."""

    def define(
        *args: Any, scale: float | None, enable_gqa: bool = False, region: Region = EVERYWHERE
    ) -> list[Expected]:
        inputs = form.inputs(args)
        _refuse_options(dropout_mask=inputs["dropout_mask"])
        batch = np.broadcast_shapes(*(inputs[role].shape[:-3] for role in "qkv"))
        arrays = {role: _as_4d(inputs[role], batch) for role in ("q", "k", "v", "bias") if inputs[role] is not None}
        call = FusedCall(form, inputs, _band(form, inputs, None, None, None), scale, region)
        output, _, _ = replace(call, inputs=inputs | arrays).forward(None, may_be_nan=True)
        return [output.reshape((*batch, *output.shape[4 - min(inputs["q"].ndim, 3) :]))]

    return define


def _as_4d(array: Array, batch: Sequence[int]) -> Array:
    last = (1, 1, *array.shape)[-3:]
    return np.broadcast_to(array, (*batch, *last)).reshape(math.prod(batch), *last)


for _op, _form in FORMS.items():
    _definition = _on_the_cpu if _op.startswith(CPU) else _on_mps if _op == MPS else _on_an_accelerator
    rule(_op, witness=_witness(_form))(_definition(_form))


@rule(*QUANTIZED)
def quantized(
    *args: Any,
    scale: object,
    window_size_left: object = None,
    window_size_right: object = None,
    seqused_k: object = None,
    alibi_slopes: object = None,
) -> list[Expected]:
    raise NoJudgement("attention in 8-bit floats has no error model yet: its kernels cast the weights to 8 bits too")
