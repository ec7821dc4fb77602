import math
from itertools import pairwise

import pytest
import torch
from checking import accusations, checked
from hypothesis import given, settings
from hypothesis import strategies as st
from releases import CPU_ATTENTION_GROUPS_HEADS
from torch import nn

aten = torch.ops.aten
FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
forward = aten._scaled_dot_product_flash_attention_for_cpu
backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
NOTHING = torch.empty(0)


def both_passes(q, k, v, g, causal=False, **options):
    backward(g, q, k, v, *forward(q, k, v, 0.0, causal, **options), 0.0, causal, **options)


def assert_passes(program, *args, **options):
    report = checked(program, *args, **options)
    assert not report.findings, str(report)


@pytest.mark.slow
@settings(max_examples=25)
@given(
    st.sampled_from(FLOATS),
    st.tuples(st.integers(1, 70), st.integers(1, 70), st.sampled_from([1, 3, 16, 40])),
    st.sampled_from([0, 0.01, 1, 30]),
    st.sampled_from([None, "causal", "holes", "lowest", "bias"]),
    st.sampled_from([None, 0.3]),
    st.integers(1, 2 if CPU_ATTENTION_GROUPS_HEADS else 1),
)
def test_cpu_kernels_pass(dtype, sizes, spread, masking, scale, group):
    torch.manual_seed(0)
    queries, keys, size = sizes
    q, g = torch.randn(2, 2, queries, 2 * group, size).transpose(2, 3)
    k, v = torch.randn(2, 2, 2, keys, size).to(dtype)
    holes, zeros = torch.rand(queries, keys) < 0.7, torch.zeros(queries, keys, dtype=dtype)
    masks = {
        "holes": zeros.masked_fill(holes, -math.inf),
        "lowest": zeros.masked_fill(holes & (torch.arange(keys) > 0), torch.finfo(dtype).min),
        "bias": torch.randn(2, 1, queries, keys).to(dtype),
    }
    options = {"attn_mask": masks.get(masking), "scale": scale}
    assert_passes(both_passes, (q * spread).to(dtype), k, v + 3, g.to(dtype), masking == "causal", **options)


@pytest.mark.parametrize("dtype", FLOATS)
def test_one_tensor_as_every_argument_and_constant_data(dtype):
    for x in (torch.randn(1, 2, 130, 2).to(dtype), torch.full((1, 1, 300, 8), 0.1, dtype=dtype)):
        assert_passes(both_passes, x, x, x, x)


@pytest.mark.parametrize("position", range(4))
@pytest.mark.parametrize("special", [math.nan, math.inf])
def test_a_non_finite_input_may_spread(position, special):
    inputs = torch.randn(4, 1, 2, 64, 16)
    inputs[position, 0, 0, 40, 3] = special
    assert_passes(both_passes, *inputs, causal=True)


def test_overflow_before_the_division_is_imprecise():
    q, k = torch.zeros(2, 1, 1, 20, 8)
    assert checked(forward, q, k, torch.full_like(k, 1e38)).verdict == "imprecise"


def test_a_causal_mask_over_several_blocks():
    assert_passes(both_passes, *torch.randn(4, 1, 1, 400, 8), causal=True)


def verdict_on(op, kernel, *args, **options):
    """The verdict on an op that has no CPU kernel, when `kernel` stands in for one."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(op, kernel, "CPU")
        verdict = checked(getattr(aten, op), *args, **options).verdict
    return "rounding" if verdict == "exact" else verdict


def band(q, k, offset, window=None):
    seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(offset)
    seen = seen if window is None else seen.triu(offset - window)
    return torch.zeros(seen.shape, dtype=q.dtype).masked_fill(~seen, -math.inf)


def inputs(dtype=torch.bfloat16, queries=9, keys=20):
    return [torch.randn(2, 2, length, 8).to(dtype) for length in (queries, keys, keys)]


@pytest.mark.parametrize(("from_the_end", "verdict"), [(True, "rounding"), (False, "bug")])
def test_flash_aligns_its_causal_mask_with_the_last_key(from_the_end, verdict):
    def kernel(q, k, v, *_):
        results = forward(q, k, v, attn_mask=band(q, k, (k.shape[2] - q.shape[2]) * from_the_end))
        return *results, None, None, 0, 0, NOTHING, NOTHING, NOTHING

    assert verdict_on("_scaled_dot_product_flash_attention", kernel, *inputs(), 0.0, True) == verdict


@pytest.mark.parametrize(
    ("stored", "verdict"),
    [
        (lambda levels: nn.functional.pad(levels, (0, 23), value=math.nan), "rounding"),
        (lambda levels: levels[..., None], "rounding"),
        (lambda levels: levels / math.log(2), "rounding"),
        (lambda levels: levels + 0.05, "bug"),
    ],
)
def test_forms_of_the_log_sum_exp(stored, verdict):
    def kernel(q, k, v, bias, *_):
        out, levels = forward(q, k, v, 0.0, True, attn_mask=bias)
        return out, stored(levels), NOTHING, NOTHING

    bias = torch.randn(2, 2, 9, 20).bfloat16()
    assert verdict_on("_scaled_dot_product_efficient_attention", kernel, *inputs(), bias, True, 0.0, True) == verdict


def textbook_gradients(g, q, k, v, bias, out, levels):
    g, q, k, v, out = (each.float() for each in (g, q, k, v, out))
    scores = q @ k.mT / math.sqrt(8) + bias
    p = scores.softmax(-1) if levels is None else (scores - levels.reshape(2, 2, -1, 1)[:, :, :9]).exp()
    ds = p * (g @ v.mT - (g * out).sum(-1, keepdim=True))
    return [each.to(bias.dtype) for each in (ds @ k / math.sqrt(8), ds.mT @ q / math.sqrt(8), p.mT @ g, ds)]


@pytest.mark.parametrize(("factor", "verdict"), [(1, "rounding"), (1.2, "bug")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_accelerator_backward_ops(dtype, factor, verdict):
    (q, k, v), bias, g = inputs(dtype), torch.randn(2, 2, 9, 20).to(dtype), torch.randn(2, 2, 9, 8).to(dtype)
    out, levels = forward(q, k, v, attn_mask=bias)
    ragged, seeds, wanted = (NOTHING, NOTHING, 9, 20), (NOTHING, NOTHING), [True] * 4

    def efficient(*args):
        *others, d_bias = textbook_gradients(*args[:7])
        return *others, d_bias * factor

    padded = nn.functional.pad(levels, (0, 23), value=math.inf)
    args = g, q, k, v, bias, out, padded, *seeds, 0.0, wanted
    assert verdict_on("_scaled_dot_product_efficient_attention_backward", efficient, *args) == verdict

    def cudnn(*args):
        dq, dk, dv, _ = textbook_gradients(*args[:4], args[8], *args[4:6])
        return dq, dk * factor, dv

    args = g, q, k, v, out, levels[..., None], *seeds, bias, *ragged, 0.0, False
    assert verdict_on("_scaled_dot_product_cudnn_attention_backward", cudnn, *args) == verdict

    def overrideable(*args):
        dq, *others = textbook_gradients(*args[:5], args[6], None)
        return dq * factor, *others

    args = g, q, k, v, bias, wanted, out, NOTHING, *ragged, 0.0, False, *seeds
    assert verdict_on("_scaled_dot_product_fused_attention_overrideable_backward", overrideable, *args) == verdict


def sequences(x, offsets):
    return [x[None, start:end].transpose(1, 2) for start, end in pairwise(offsets.tolist())]


def packed(parts):
    return torch.cat([part[0].transpose(0, 1) for part in parts])


@pytest.mark.parametrize(("window", "verdict"), [(3, "rounding"), (4, "bug")])
def test_packed_sequences_with_a_window(window, verdict):
    offsets = torch.tensor([0, 5, 12], dtype=torch.int32), torch.tensor([0, 9, 16], dtype=torch.int32)
    q, k, v, g = (torch.randn(length, 2, 8).half() for length in (12, 16, 16, 12))

    def masked(q, k, window):
        return {"attn_mask": band(q, k, k.shape[2] - q.shape[2], window)}

    def kernel(q, k, v, *_, window=window, **__):
        parts = zip(sequences(q, offsets[0]), sequences(k, offsets[1]), sequences(v, offsets[1]), strict=True)
        outs, levels = zip(*(forward(q, k, v, **masked(q, k, window)) for q, k, v in parts), strict=True)
        return packed(outs), packed(levels).T.contiguous(), NOTHING, NOTHING, NOTHING

    args = q, k, v, *offsets, 7, 9, 0.0, True, False
    assert verdict_on("_flash_attention_forward", kernel, *args, window_size_left=3) == verdict

    def backward_kernel(g, q, k, v, out, levels, *_, **__):
        split = map(sequences, (g, q, k, v, out, levels.T), (offsets[at] for at in (0, 0, 1, 1, 0, 0)))
        results = [backward(*each, 0.0, False, **masked(*each[1:3], window)) for each in zip(*split, strict=True)]
        return tuple(map(packed, zip(*results, strict=True)))

    args = g, q, k, v, *kernel(q, k, v, window=3)[:2], *offsets, 7, 9, 0.0, True, NOTHING, NOTHING
    assert verdict_on("_flash_attention_backward", backward_kernel, *args, window_size_left=3) == verdict


@pytest.mark.parametrize(("used", "verdict"), [([6, 7], "rounding"), ([7, 7], "bug")])
def test_packed_sequences_that_use_only_some_keys_and_write_in_place(used, verdict):
    offsets = torch.tensor([0, 5, 12], dtype=torch.int32), torch.tensor([0, 9, 16], dtype=torch.int32)
    q, k, v = (torch.randn(length, 2, 8).half() for length in (12, 16, 16))

    def kernel(out, q, k, v, *_, **__):
        parts = zip(sequences(q, offsets[0]), sequences(k, offsets[1]), sequences(v, offsets[1]), used, strict=True)
        outs, levels = zip(*(forward(q, k[:, :, :count], v[:, :, :count]) for q, k, v, count in parts), strict=True)
        out.copy_(packed(outs))
        return packed(levels).T.contiguous()

    if not hasattr(aten, op := "_flash_attention_forward_no_dropout_inplace"):
        pytest.skip("this release lacks the op")
    args, counts = (torch.zeros_like(q), q, k, v, *offsets, 7, 9, 0.0, False, False), torch.tensor([6, 7]).int()
    assert verdict_on(op, kernel, *args, seqused_k=counts) == verdict


@pytest.mark.parametrize(("mask_type", "verdict"), [(2, "rounding"), (1, "bug")])
def test_efficient_kernel_with_length_before_heads(mask_type, verdict):
    def kernel(*args, **_):
        q, k, v = (each.transpose(1, 2) for each in args[:3])
        out, levels = forward(q, k, v, attn_mask=band(q, k, 11, window=4))
        return out.transpose(1, 2), nn.functional.pad(levels, (0, 23)), NOTHING, NOTHING, 9, 20

    args = *(each.transpose(1, 2) for each in inputs()), None, None, None, None, None, 0.0, mask_type, True
    assert verdict_on("_efficient_attention_forward", kernel, *args, window_size=5) == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "rounding"), (1.0001, "bug")])
def test_mps_takes_three_axes_and_boolean_masks(factor, verdict):
    def kernel(q, k, v, mask):
        return (q @ k.mT / math.sqrt(8)).masked_fill(~mask, -math.inf).softmax(-1) @ v * factor, NOTHING

    args = (
        *(each[0] for each in inputs(torch.float32, keys=32)),
        (torch.rand(9, 32) < 0.5).index_fill(0, torch.tensor(0), True),
    )
    assert verdict_on("_scaled_dot_product_attention_math_for_mps", kernel, *args) == verdict


@pytest.mark.parametrize(
    ("dtype", "options"), list(zip(FLOATS, [{}, {"norm_first": True}, {"activation": "gelu"}, {}], strict=True))
)
@torch.no_grad()
def test_fast_paths_pass(dtype, options):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, dtype=dtype, **options).eval()
    padding = torch.arange(12) >= torch.tensor([[12], [5], [0]])
    causal = nn.Transformer.generate_square_subsequent_mask(12, dtype=dtype)

    def program(x):
        layer(x, src_key_padding_mask=padding)
        layer(x, causal)
        layer.self_attn(x, x, x)
        layer.self_attn(x, x, x, padding, average_attn_weights=False)
        aten._transform_bias_rescale_qkv(x.repeat(1, 1, 3), x[0, 0].repeat(3), 4)

    for x in (torch.randn(3, 12, 32), torch.randn(3, 12, 32) * 0.1 + 5, torch.full((3, 12, 32), 0.1)):
        report = checked(program, x.to(dtype))
        assert not accusations(report), str(report)
        assert "aten._transformer_encoder_layer_fwd.default" in {each["op"] for each in report.to_json()["ops"]}


@pytest.mark.parametrize("has_a_gradient", [False, True])
def test_a_row_that_a_finite_mask_hides_does_not_pass_with_a_gradient(has_a_gradient):
    torch.manual_seed(0)
    (q, k, v, g), mask = torch.randn(4, 1, 2, 32, 16), torch.zeros(32, 32)
    mask[0] = -1e9
    g[:, :, 0] *= has_a_gradient
    assert ("cannot hold the weights' sum" in str(checked(both_passes, q, k, v, g, attn_mask=mask))) == has_a_gradient
