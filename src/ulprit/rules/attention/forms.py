"""Where each fused attention op keeps its arguments and results. Its rule, its splits and its probes all read that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulprit.numerics.formats import Array
from ulprit.rules.call import is_array


@dataclass(frozen=True)
class Form:
    """The role of each positional argument and of each output, or "_" for none.

    Besides the names in `definition.py` there are: `rate` of dropout, whether it
    `saves` its levels, where packed sequences begin (`q_starts`, `k_starts`), and which gradients are `wanted`.
    """

    arguments: str
    results: str
    is_length_first: bool = False  # [batch, length, heads, size], or without the batch where sequences are packed
    is_flash: bool = False  # which aligns its masks with the last key
    forward: str | None = None  # of a backward op
    draws: bool = True  # or else the kernel raises an error for any dropout

    @property
    def is_backward(self) -> bool:
        return self.forward is not None

    def position(self, role: str) -> int:
        return self.arguments.split().index(role)

    def has(self, role: str) -> bool:
        return role in self.arguments.split()

    def inputs(self, args: Sequence[Any]) -> dict[str, Any]:
        """By role. Older releases lack the last arguments."""
        named = dict(zip(self.arguments.split(), args, strict=False))
        fewest = {"bias": 1, "q_starts": 2, "k_starts": 2}  # elements of one that is no placeholder
        for role, size in fewest.items():
            named[role] = each if is_array(each := named.get(role)) and each.size >= size else None
        return named

    def outputs(self, results: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.results.split(), results, strict=False))

    def of_its_draws(self, seed_size: int) -> tuple[str, ...]:
        """The results that say what was drawn. A seed of two numbers holds the offset, whose own stays unwritten."""
        return ("seed",) if self.is_flash and seed_size > 1 else ("seed", "offset")

    def heads_first(self, array: Array) -> Array:
        """As [batch, heads, length, size]."""
        array = array.reshape((1,) * (4 - array.ndim) + array.shape)
        return np.swapaxes(array, 1, 2) if self.is_length_first else array


_SDPA = "_scaled_dot_product_"
CPU, MPS = f"{_SDPA}flash_attention_for_cpu", f"{_SDPA}attention_math_for_mps"
_FLASH, _EFFICIENT, _CUDNN = f"{_SDPA}flash_attention", f"{_SDPA}efficient_attention", f"{_SDPA}cudnn_attention"
_PLUG_IN = f"{_SDPA}fused_attention_overrideable"
_SAVED = "out levels _ _ _ _ seed offset"
_FLASH_BACKWARD = "g q k v out levels q_starts k_starts _ _ rate causal seed offset"
_CUDNN_BACKWARD = "g q k v out levels seed offset bias q_starts k_starts _ _ rate causal"
_FLASH_FORWARD = "q k v q_starts k_starts _ _ rate causal"

FORMS = {
    CPU: Form("q k v rate causal", "out levels", draws=False),
    f"{CPU}_backward": Form("g q k v out levels rate causal", "dq dk dv", forward=CPU, draws=False),
    # Only some of its paths fill the second result, the weights.
    MPS: Form("q k v bias rate causal dropout_mask", "out", draws=False),
    f"{_FLASH}.default": Form("q k v rate causal", _SAVED, is_flash=True),
    f"{_FLASH}_backward": Form(_FLASH_BACKWARD, "dq dk dv", is_flash=True, forward=f"{_FLASH}.default"),
    _EFFICIENT: Form("q k v bias saves rate causal", "out levels seed offset"),
    f"{_EFFICIENT}_backward": Form(
        "g q k v bias out levels seed offset rate wanted causal", "dq dk dv dbias", forward=_EFFICIENT
    ),
    _CUDNN: Form("q k v bias saves rate causal", _SAVED),
    f"{_CUDNN}_backward": Form(_CUDNN_BACKWARD, "dq dk dv", forward=_CUDNN),
    "_cudnn_attention_forward": Form("q k v bias q_starts k_starts _ _ saves rate causal", _SAVED),
    "_cudnn_attention_backward": Form(_CUDNN_BACKWARD, "dq dk dv", forward="_cudnn_attention_forward"),
    # What a plug-in, or the XPU, saves for its backward pass is its own affair.
    _PLUG_IN: Form("q k v bias rate causal", "out own_levels _ _ _ _ seed offset"),
    f"{_PLUG_IN}_backward": Form(
        "g q k v bias wanted out own_levels _ _ _ _ rate causal seed offset", "dq dk dv dbias", forward=_PLUG_IN
    ),
    "_flash_attention_forward.default": Form(_FLASH_FORWARD, "out levels seed offset", True, is_flash=True),
    "_flash_attention_forward_no_dropout_inplace": Form(
        f"_ {_FLASH_FORWARD}", "levels out", True, is_flash=True, draws=False
    ),
    "_flash_attention_backward": Form(
        _FLASH_BACKWARD, "dq dk dv", True, is_flash=True, forward="_flash_attention_forward.default"
    ),
    "_efficient_attention_forward": Form(
        "q k v bias q_starts k_starts _ _ rate mask_type saves", "out levels seed offset", True
    ),
    "_efficient_attention_backward": Form(
        "g q k v bias out q_starts k_starts _ _ levels rate seed offset mask_type wants_dbias",
        "dq dk dv dbias",
        True,
        forward="_efficient_attention_forward",
    ),
}
