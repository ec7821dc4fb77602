import math

import torch

from scoreboard.catalogue import Mechanism, fault, normal, variation
from ulprit.simulator import faults, variations

aten = torch.ops.aten
FORWARD = "_scaled_dot_product_flash_attention_for_cpu"
BACKWARD = f"{FORWARD}_backward"
ENCODER, MULTI_HEAD = "_transformer_encoder_layer_fwd", "_native_multi_head_attention"
FLOAT32, SHORT = (torch.float32,), (torch.bfloat16, torch.float16)


def attend(dtype, length=256, causal=True, heads=2, spread=1, backward=False, **options):
    q, k, v = (normal(1, count, length, 32, dtype=dtype) for count in (heads, 2, 2))
    q = (q.cpu() * spread).to(q.device)
    out, levels = getattr(aten, FORWARD)(q, k, v, 0.0, causal, **options)
    if backward:
        getattr(aten, BACKWARD)(normal(*out.shape, dtype=dtype), q, k, v, out, levels, 0.0, causal, **options)


def _losing_a_key(op, q, k, v, *args, **options):
    """Only the output suffers, so the float32 log-sum-exp does not give it away."""
    out, levels = op(q, k, v, *args, **options)
    out[:, :, -1:] = op(q[:, :, -1:], k[:, :, :-1], v[:, :, :-1], **options)[0]
    return out, levels


@fault(Mechanism.WRONG_TAIL, lambda: {FORWARD: _losing_a_key})
def last_row_loses_one_key_of_256(dtype):
    attend(dtype)


def _with_scale(factor):
    return lambda op, *args, scale=None: op(*args, scale=factor * (scale or args[1].shape[-1] ** -0.5))


@fault(Mechanism.WRONG_FORMULA, lambda: {FORWARD: _with_scale(1.01)})
def scale_off_by_one_percent(dtype):
    attend(dtype)


@fault(Mechanism.DROPPED_FLAG, lambda: {FORWARD: lambda op, *args, **options: op(*args)})
def custom_scale_ignored(dtype):
    attend(dtype, 48, scale=0.16)


def _seeing_one_key_ahead(op, q, k, v, *args, **options):
    return op(q, k, v, attn_mask=torch.full((q.shape[2], k.shape[2]), -math.inf, dtype=q.dtype).triu(2))


@fault(Mechanism.WRONG_TAIL, lambda: {FORWARD: _seeing_one_key_ahead})
def causal_mask_off_by_one(dtype):
    attend(dtype, 48)


def _interleaved(q, k, v, *rest):
    return q, *(each.repeat(1, q.shape[1] // each.shape[1], 1, 1) for each in (k, v)), *rest


@fault(Mechanism.WRAPPED_INDEX, lambda: {FORWARD: faults.with_arguments(_interleaved)})
def grouped_heads_paired_by_remainder(dtype):
    attend(dtype, 32, heads=4)


def _mask_read_as_contiguous(op, *args, attn_mask):
    return op(*args, attn_mask=attn_mask.as_strided(attn_mask.shape, (attn_mask.shape[1], 1)))


@fault(Mechanism.IGNORED_STRIDES, lambda: {FORWARD: _mask_read_as_contiguous})
def transposed_mask_read_as_contiguous(dtype):
    attend(dtype, 32, causal=False, attn_mask=normal(32, 32, dtype=dtype).T)


def _backward_losing_a_query(op, g, *args, **options):
    shortened = g.clone()
    shortened[:, :, -1] = 0
    return op(g, *args, **options)[0], *op(shortened, *args, **options)[1:]


@fault(Mechanism.WRONG_TAIL, lambda: {BACKWARD: _backward_losing_a_query})
def key_gradients_lose_one_query_of_256(dtype):
    attend(dtype, causal=False, backward=True)


@fault(Mechanism.WRONG_FORMULA, lambda: {BACKWARD: faults.with_arguments(lambda *a: (*a[:4], a[4] * 0, *a[5:]))})
def backward_forgets_the_row_mean(dtype):
    attend(dtype, 64, backward=True)


def tiled(tile=64, scale_first=False, normalise_first=False, accumulator=torch.float32, stable=True):
    """Online softmax in base 2, with the weights cast to the data's type, as FlashAttention does it."""

    def kernel(op, q, k, v, dropout=0.0, causal=False, scale=None):
        factor = (scale or q.shape[-1] ** -0.5) * math.log2(math.e)
        scores = (q * factor).float() @ k.float().mT if scale_first else q.float() @ k.float().mT * factor
        if causal:
            scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
        top = torch.full_like(scores[..., :1], -math.inf if stable else 0)
        divisor, out = torch.zeros_like(top), torch.zeros(q.shape, dtype=accumulator)
        for block, values in zip(scores.split(tile, -1), v.float().split(tile, -2), strict=True):
            new_top = torch.maximum(top, block.amax(-1, keepdim=True)) if stable else top
            weights, kept = (block - new_top).exp2(), (top - new_top).exp2()
            divisor, top = divisor * kept + weights.sum(-1, keepdim=True), new_top
            out = (out * kept + weights.to(q.dtype).float() @ values).to(accumulator)
        out = scores.mul(math.log(2)).softmax(-1).to(q.dtype) @ v if normalise_first else out / divisor
        return out.to(q.dtype), (top * math.log(2) + divisor.log()).squeeze(-1)

    return kernel


@fault(Mechanism.WRONG_FORMULA, lambda: {FORWARD: tiled(stable=False)})
def maximum_not_subtracted(dtype):
    attend(dtype, 64, spread=40)


@fault(Mechanism.NARROW_SUMS, lambda: {FORWARD: tiled(1, accumulator=torch.bfloat16)})
def output_accumulated_in_bfloat16(dtype):
    attend(dtype)


def several_inputs(dtype):
    attend(dtype)
    attend(dtype, 100, causal=False, spread=8)
    few_tokens = torch.randn(3, 1, 2, 2, 32).repeat_interleave(100, 3).to(dtype).to("sim")
    getattr(aten, FORWARD)(*few_tokens)


@variation(lambda: {FORWARD: tiled()})
def online_softmax_in_base_2(dtype):
    several_inputs(dtype)


@variation(lambda: {FORWARD: tiled(normalise_first=True)})
def weights_normalised_before_their_cast(dtype):
    several_inputs(dtype)


@variation(lambda: {FORWARD: tiled(scale_first=True)}, SHORT, ("rounding", "imprecise"))
def queries_scaled_in_16_bits(dtype):
    several_inputs(dtype)


@variation(lambda: {FORWARD: variations.cut_operands(11, positions=(0, 1, 2))}, FLOAT32, ("imprecise",))
def tf32_forward(dtype):
    attend(dtype, 100)


@variation(
    lambda: {BACKWARD: variations.cut_operands(11, truncate=True, positions=(0, 1, 2, 3))}, FLOAT32, ("imprecise",)
)
def tf32_backward(dtype):
    attend(dtype, 100, backward=True)


def _layer_weights(dtype, width=64):
    layer = torch.nn.TransformerEncoderLayer(width, 4, 2 * width)
    weights = [(each.detach() + 0.05 * torch.randn(each.shape)).to(dtype).to("sim") for each in layer.parameters()]
    return weights[:4], weights[4:8], weights[8:]


def encoder_layer(dtype, eps=1e-5, size=1):
    attention, feed_forward, norms = _layer_weights(dtype)
    x = (torch.randn(2, 24, 64) * size).to(dtype).to("sim")
    getattr(aten, ENCODER)(x, 64, 4, *attention, True, True, eps, *norms, *feed_forward)


@fault(Mechanism.DROPPED_FLAG, lambda: {ENCODER: faults.with_arguments(lambda *a: (*a[:9], 1e-5, *a[10:]))})
def encoder_ignores_epsilon(dtype):
    encoder_layer(dtype, eps=1e-2, size=0.1)


@fault(Mechanism.WRONG_TAIL, lambda: {ENCODER: faults.wrong_tail(8, 1.001)}, FLOAT32)
def encoder_tail_slightly_off(dtype):
    encoder_layer(dtype)


@fault(Mechanism.DROPPED_FLAG, lambda: {MULTI_HEAD: faults.with_arguments(lambda *args: args[:9])})
def padding_mask_ignored(dtype):
    x, padding = normal(2, 24, 64, dtype=dtype), torch.arange(24) >= torch.tensor([[24], [23]])
    getattr(aten, MULTI_HEAD)(x, x, x, 64, 4, *_layer_weights(dtype)[0], padding.to("sim"), True, True, 1)
