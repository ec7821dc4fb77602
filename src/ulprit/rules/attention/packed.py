"""The kernels underneath, on arrays of [batch, length, heads, size] or on sequences packed end to end."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from ulprit.errors import NoJudgement
from ulprit.numerics.ball import Ball, concatenate
from ulprit.numerics.formats import Array
from ulprit.rules.attention.definition import Attention, Band
from ulprit.rules.attention.fused import (
    FORWARD,
    as_saved,
    backward,
    backward_witness,
    flash_band,
    given,
    refuse_dropout,
)
from ulprit.rules.rule import Expected, Outputs, Witness, rule

NO_MASK, CAUSAL_FROM_THE_START, CAUSAL_FROM_THE_END = range(3)


@dataclass(frozen=True)
class _Sequences:
    """The inputs of one call. Without offsets the whole batch is one part; with them each sequence is."""

    whole: Attention
    query_offsets: Array | None
    key_offsets: Array | None

    def _split(self, array: Array, offsets: Array | None) -> list[Array]:
        heads_first = np.swapaxes(array if array.ndim == 4 else array[None], 1, 2)
        if offsets is None or not offsets.size:
            return [heads_first]
        if offsets[0] != 0:
            raise NoJudgement("packed sequences that do not begin at offset 0 are not supported")
        return [heads_first[:, :, start:end] for start, end in pairwise(offsets.tolist())]

    def by_query(self, array: Array) -> list[Array]:
        return self._split(array, self.query_offsets)

    @property
    def is_packed(self) -> bool:
        return given(self.query_offsets) is not None

    @property
    def parts(self) -> list[Attention]:
        whole = self.whole
        if self.is_packed and whole.bias is not None:
            raise NoJudgement("a bias on packed sequences is not supported")
        keys, values = (self._split(array, self.key_offsets) for array in (whole.k, whole.v))
        return [
            Attention(q, k, v, whole.bias, whole.band, whole.scale)
            for q, k, v in zip(self.by_query(whole.q), keys, values, strict=True)
        ]

    def forward(self) -> tuple[Ball, list[Ball]]:
        results = [part.forward() for part in self.parts]
        return _joined([each.output for each in results], self.whole.q), [each.log_sum_exp for each in results]

    def backward(self, g: Array, out: Array, saved: list[Array], bias_too: bool = False) -> list[Ball]:
        each = zip(self.parts, self.by_query(g), self.by_query(out), saved, strict=True)
        gradients = [backward(*arguments, bias_too) for arguments in each]
        inputs = self.whole.q, self.whole.k, self.whole.v
        return [_joined([part[at] for part in gradients], like) for at, like in enumerate(inputs)] + gradients[0][3:]

    def levels_of(self, saved: Array) -> list[Array]:
        """Packed log-sum-exps are [heads, all queries] in newer kernels, and [sequences, heads, longest] in others."""
        if not self.is_packed:
            return [saved]
        if saved.ndim == 2:
            return [part[..., 0] for part in self.by_query(saved.T[..., None])]
        return list(saved[:, None])

    def as_saved(self, levels: list[Ball], got: Array | None) -> Ball | None:
        if got is None or not got.size:
            return None
        if not self.is_packed or got.ndim == 2:
            return as_saved(concatenate(levels, -1), got)
        return concatenate([as_saved(*pair) for pair in zip(levels, self.levels_of(got), strict=True)])


def _joined(parts: list[Ball], like: Array) -> Ball:
    """Results in the inputs' layout. Places beyond the last sequence are never written."""
    joined, length = concatenate(parts, 2).swapaxes(1, 2), like.shape[-3]
    filled = joined.shape[1]
    padded = joined.moved(lambda array: np.pad(array, [(0, 0), (0, length - filled), (0, 0), (0, 0)]))
    return padded.unbounded(np.arange(length)[:, None, None] >= filled).reshape((*like.shape[:-1], joined.shape[-1]))


def _refuse_options(**options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise NoJudgement(f"its rule does not cover the option {name}")


def _efficient_band(mask_type: int, window: int | None) -> Band:
    if mask_type == NO_MASK:
        _refuse_options(window_size=window or None)
        return Band()
    return Band(window - 1 if window else None, 0, from_the_end=mask_type == CAUSAL_FROM_THE_END)


@rule("_flash_attention_forward.default", witness=FORWARD)
@rule("_flash_attention_forward_no_dropout_inplace", witness=Witness(factors=(2, 3), zeros=(1,), matrix_unit=True))
def flash(
    *args: Any,
    scale: float | None,
    window_size_left: int | None,
    window_size_right: int | None,
    seqused_k: Array | None,
    alibi_slopes: Array | None,
    block_table: Array | None = None,
    num_splits: int | None = None,
    got: Outputs,
) -> list[Expected]:
    *buffer, q, k, v, query_offsets, key_offsets, _, _, dropout, is_causal, _ = args
    refuse_dropout(dropout)
    _refuse_options(seqused_k=seqused_k, alibi_slopes=alibi_slopes, block_table=block_table)
    band = flash_band(is_causal, window_size_left, window_size_right)
    sequences = _Sequences(Attention(q, k, v, None, band, scale), query_offsets, key_offsets)
    output, levels = sequences.forward()
    return [sequences.as_saved(levels, got[0]), output] if buffer else [output, sequences.as_saved(levels, got[1])]


@rule("_flash_attention_backward", witness=backward_witness(4, 5))
def flash_backward(
    *args: Any, scale: float | None, window_size_left: int | None, window_size_right: int | None
) -> list[Ball]:
    g, q, k, v, out, saved, query_offsets, key_offsets, _, _, dropout, is_causal, *_ = args
    refuse_dropout(dropout)
    band = flash_band(is_causal, window_size_left, window_size_right)
    sequences = _Sequences(Attention(q, k, v, None, band, scale), query_offsets, key_offsets)
    return sequences.backward(g, out, sequences.levels_of(saved))


@rule("_efficient_attention_forward", witness=FORWARD)
def efficient(
    *args: Any, scale: float | None, seqlen_k: Array | None, window_size: int | None, got: Outputs
) -> list[Expected]:
    q, k, v, bias, query_offsets, key_offsets, _, _, dropout, mask_type, saves = args
    refuse_dropout(dropout)
    _refuse_options(seqlen_k=seqlen_k)
    attention = Attention(q, k, v, given(bias), _efficient_band(mask_type, window_size), scale)
    sequences = _Sequences(attention, query_offsets, key_offsets)
    output, levels = sequences.forward()
    return [output, sequences.as_saved(levels, got[1] if saves else None)]


@rule("_efficient_attention_backward", witness=backward_witness(5, 10))
def efficient_backward(
    *args: Any, scale: float | None, num_splits_key: int | None, window_size: int | None, shared_storage_dqdkdv: bool
) -> list[Ball]:
    g, q, k, v, bias, out, query_offsets, key_offsets, _, _, saved, dropout, _, _, mask_type, bias_too = args
    refuse_dropout(dropout)
    attention = Attention(q, k, v, given(bias), _efficient_band(mask_type, window_size), scale)
    sequences = _Sequences(attention, query_offsets, key_offsets)
    return sequences.backward(g, out, sequences.levels_of(saved), bias_too)
