"""Normalisations, attention, pooling, resizing and recurrent layers."""

from __future__ import annotations

import math
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F

from ulprit.commands.qualify.worker.draw import Draw, Values
from ulprit.commands.qualify.worker.recipes.recipe import Recipe, Repeats

aten = torch.ops.aten


def _image(d: Draw, axes: int = 2, channels: int = 4) -> torch.Tensor:
    """Its plane has about as many pixels as a row of the scenario has elements."""
    side = math.ceil((d.length() * (1 if d.is_huge else 4)) ** (1 / axes))
    return d.tensor(*((1, 2) if d.is_huge else (2, channels)), *[side] * axes)


def _layer_norm(d: Draw) -> Any:
    x = d.tensor(*d.rows())
    return F.layer_norm(x, x.shape[1:], d.weight(x.shape[1]), d.weight(x.shape[1]), d.in_turn(1e-2, 1e-5))


def _batch_norm(d: Draw) -> Any:
    x = d.tensor(8, 6) if d.round % 4 == 1 else _image(d)
    running = d.constant(x.shape[1]), d.constant(x.shape[1], values=Values.POSITIVE)
    return F.batch_norm(x, *running, d.weight(x.shape[1]), d.weight(x.shape[1]), d.in_turn(True, True, False), 0.5)


def _attention_inputs(d: Draw, is_causal: bool) -> list[torch.Tensor]:
    """Some heads share their keys, and decoding has few of them."""
    keys = d.length(128) if is_causal or d.round % 2 == 0 else d.few()
    queries, heads = keys if is_causal else d.length(64), d.in_turn(2, 4, 2)
    return [d.tensor(1, count, length, 32) for count, length in ((heads, queries), (2, keys), (2, keys))]


def _attention(d: Draw, is_causal: bool) -> Any:
    """PyTorch picks the CPU's fused kernels only for the CPU. A device that has them is asked for them by name."""
    q, k, v = _attention_inputs(d, is_causal)
    mask = None if is_causal or d.round % 4 != 1 else d.tensor(q.shape[2], k.shape[2]).detach()
    scale = d.in_turn(None, None, 0.16)
    if d.device.type != "cpu":
        with suppress(NotImplementedError):
            rows = (each if each.stride(-1) == 1 else each.contiguous() for each in (q, k, v))
            return aten._scaled_dot_product_flash_attention_for_cpu(*rows, 0, is_causal, attn_mask=mask, scale=scale)[0]
    return F.scaled_dot_product_attention(q, k, v, mask, 0, is_causal, scale=scale, enable_gqa=q.shape[1] > 2)


def _projections(d: Draw, *sizes: tuple[int, int]) -> list[torch.Tensor]:
    return [each for size in sizes for each in (d.weight(*size), d.constant(size[0], values=Values.SMALL))]


def _encoder(d: Draw) -> Any:
    x, eps = d.constant(2, d.length(24), 32, values=d.in_turn(Values.SMALL, Values.NORMAL)), d.in_turn(1e-2, 1e-5)
    norms = [d.constant(32) for _ in range(4)]
    attention, feed_forward = _projections(d, (96, 32), (32, 32)), _projections(d, (64, 32), (32, 64))
    return aten._transformer_encoder_layer_fwd(x, 32, 2, *attention, d.flag(), True, eps, *norms, *feed_forward)


def _multi_head(d: Draw) -> Any:
    x = d.constant(2, d.length(24), 32)
    padding = d.mask(*x.shape[:2]).index_fill(1, d.indices(1, 1), False)
    return aten._native_multi_head_attention(
        x, x, x, 32, 2, *_projections(d, (96, 32), (32, 32)), padding, True, True, 1
    )


def _recurrent(d: Draw, gates: int) -> Any:
    """Both directions. The CPU's fused layer is asked for by name, as for attention."""
    x, size = d.tensor(d.one_of(3, 4, 5), 3, 17, values=Values.NORMAL).contiguous(), 17
    weights = [d.weight(gates * size, *shape) for _ in range(2) for shape in ((size,), (size,), (), ())]
    state = [d.weight(2, 3, size) for _ in range(2)]
    if gates == 4 and d.device.type != "cpu":
        options = d.in_turn(True, False), list[int](), 2, size, 1, True, False, False, True
        with suppress(NotImplementedError):
            return aten.mkldnn_rnn_layer(x, *weights[:4], state[0][0], state[1][0], *options)[:3]
    op = aten.lstm if gates == 4 else aten.gru
    return op(x, state if gates == 4 else state[0], weights, True, 1, 0.0, True, True, False)


def _resize(d: Draw, axes: int, mode: str) -> Any:
    corners = None if "nearest" in mode else d.in_turn(False, False, True)
    return F.interpolate(
        _image(d, axes, 2), scale_factor=d.in_turn(1.7, 0.6, 2, 1.1, 1), mode=mode, align_corners=corners
    )


def _sample(d: Draw) -> Any:
    x, options = _image(d), (d.in_turn("bilinear", "bilinear", "bicubic"), d.in_turn("border", "zeros", "reflection"))
    return F.grid_sample(x, d.constant(len(x), 6, 6, 2), *options, align_corners=d.flag())


RECIPES = [
    Recipe("softmax", lambda d: d.tensor(*d.rows()).softmax(1), gradients=True, repeats=Repeats.ALWAYS, is_common=True),
    Recipe("layer_norm", _layer_norm, gradients=True, repeats=Repeats.ALWAYS, is_common=True),
    Recipe("causal_attention", partial(_attention, is_causal=True), gradients=True),
    Recipe("attention", partial(_attention, is_causal=False), gradients=True),
    Recipe("softmax_by_columns", lambda d: d.tensor(*d.rows()[::-1]).softmax(0), gradients=True),
    Recipe("log_softmax", lambda d: d.tensor(*d.rows()).log_softmax(1), gradients=True),
    Recipe("batch_norm", _batch_norm, gradients=True),
    Recipe("group_norm", lambda d: F.group_norm(_image(d, channels=8), 2), gradients=True),
    Recipe("encoder_layer", _encoder),
    Recipe("multi_head_attention", _multi_head),
    Recipe("lstm", partial(_recurrent, gates=4), ("float32", "bfloat16"), gradients=True),
    Recipe("gru", partial(_recurrent, gates=3), ("float32",)),
    Recipe("max_pool2d", lambda d: F.max_pool2d(_image(d), 3, 2, 1, ceil_mode=d.flag()), gradients=True),
    Recipe(
        "avg_pool2d", lambda d: F.avg_pool2d(_image(d), 5, d.in_turn(2, 3), d.in_turn(0, 0, 2), True), gradients=True
    ),
    Recipe("adaptive_avg_pool2d", lambda d: F.adaptive_avg_pool2d(_image(d), d.in_turn(2, 3)), gradients=True),
    Recipe("adaptive_avg_pool3d", lambda d: F.adaptive_avg_pool3d(_image(d, 3), d.in_turn(2, 3)), gradients=True),
    Recipe("adaptive_max_pool2d", lambda d: F.adaptive_max_pool2d(_image(d), 3), gradients=True),
    Recipe("pad", lambda d: F.pad(_image(d), (1, 1, 2, 2), d.in_turn("replicate", "reflect")), gradients=True),
    Recipe("unfold", lambda d: F.unfold(_image(d, channels=2), 2, stride=2)),
    Recipe("bilinear", partial(_resize, axes=2, mode="bilinear"), gradients=True),
    Recipe("bicubic", partial(_resize, axes=2, mode="bicubic"), ("float32",)),
    Recipe("nearest", partial(_resize, axes=2, mode="nearest"), gradients=True),
    Recipe("nearest_exact", partial(_resize, axes=1, mode="nearest-exact")),
    Recipe("grid_sample", _sample, gradients=True),
]
