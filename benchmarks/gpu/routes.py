"""Where a composite function picks another op on a GPU than on the CPU, make it do so for fake CPU tensors.

A build for the CPU has no device guard for CUDA, so fake CUDA tensors can be neither indexed nor differentiated in it.
These choices are modelled on ATen's sources. They are made where autograd would take the function apart, so after
autocast.
"""

from contextlib import contextmanager

import torch
from torch._subclasses.fake_tensor import FakeTensor

aten = torch.ops.aten
LSTM = 2  # cuDNN's number for it
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def _dropout(x, p, train):
    return aten.native_dropout(x, p, train)[0] if train and 0 < p < 1 else x


def _rms_norm(x, shape, weight=None, eps=None):
    if weight is not None and weight.dtype != x.dtype:
        return aten.rms_norm.default._op_dk(_COMPOSITE, x, shape, weight, eps)
    return aten._fused_rms_norm(x, shape, weight, eps)[0]


def _batch_norm(x, weight, bias, mean, variance, training, momentum, eps, cudnn_enabled):
    op = aten.native_batch_norm if x.dtype is torch.bfloat16 else aten.cudnn_batch_norm
    return op(x, weight, bias, mean, variance, training, momentum, eps)[0]


def _attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    if attn_mask is None and q.dtype.itemsize == 2:
        return aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal, scale=scale)[0]
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) if enable_gqa else each for each in (k, v))
    bias = attn_mask
    if bias is not None:
        bias = torch.where(bias, 0.0, -torch.inf).to(q.dtype) if bias.dtype is torch.bool else bias
        bias = bias.expand(*q.shape[:-1], k.shape[-2])
    return aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, dropout_p, is_causal, scale=scale)[0]


def _cudnn_lstm(x, states, weights, has_biases, layers, dropout, train, bidirectional, batch_first):
    buffer, size = x.new_empty(sum(each.numel() for each in weights)), states[0].shape[-1]
    options = LSTM, size, 0, layers, batch_first, dropout, train, bidirectional, [], None
    return aten._cudnn_rnn(x, weights, 4 if has_biases else 2, buffer, *states, *options)[:3]


def _fused_cell(x, states, input_weight, hidden_weight, input_bias=None, hidden_bias=None):
    gates = x @ input_weight.T, states[0] @ hidden_weight.T
    return aten._thnn_fused_lstm_cell(*gates, states[1], input_bias, hidden_bias)[:2]


class _WholeLinear(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, bias):
        context.save_for_backward(x, weight)
        with torch._C._AutoDispatchBelowAutograd():
            return aten.linear(x, weight, bias)

    @staticmethod
    def backward(context, g):
        x, weight = context.saved_tensors
        wanted = list(context.needs_input_grad)
        results = aten.linear_backward(x, g, weight, wanted)
        return tuple(each if asked else None for each, asked in zip(results, wanted, strict=True))


def _mps_linear(x, weight, bias=None):
    if not isinstance(x, FakeTensor):
        return aten.linear.default._op_dk(_COMPOSITE, x, weight, bias)
    return _WholeLinear.apply(x, weight, bias)


def _mps_lstm(x, states, weights, *options):
    return aten._lstm_mps(x, states, weights, *options)[:3]


def _unfused_attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    options = {"scale": scale, "enable_gqa": enable_gqa}
    return aten._scaled_dot_product_attention_math(q, k, v, attn_mask, dropout_p, is_causal, **options)[0]


ROUTES = {
    "CUDA": {
        "dropout": _dropout,
        "rms_norm": _rms_norm,
        "batch_norm": _batch_norm,
        "scaled_dot_product_attention": _attention,
        "lstm.input": _cudnn_lstm,
        "lstm_cell": _fused_cell,
    },
    "MPS": {"linear": _mps_linear, "lstm.input": _mps_lstm, "scaled_dot_product_attention": _unfused_attention},
}


@contextmanager
def routed_as_on(device):
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in ROUTES[device].items():
            library.impl(name, kernel, "AutogradCPU")
        yield
