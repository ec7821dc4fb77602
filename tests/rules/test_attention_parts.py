"""Attention that is too large to be judged whole. The limits are lowered, so that small calls take those paths."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
from checking import accusations, checked, checked_with
from fused_attention import (
    CUDNN,
    EFFICIENT,
    FLASH,
    LENGTH_FIRST,
    MPS,
    PACKED,
    PLUG_IN,
    aligned_bias,
    attend,
    inputs,
    kernels,
)
from torch import nn

from ulprit.frontends.torch.checker import host_limits
from ulprit.frontends.torch.runtime.schema import describe_op
from ulprit.frontends.torch.runtime.tensors import map_tensors, numpy_dtype
from ulprit.frontends.torch.screening.host import FIRST_WORK
from ulprit.judging.bounds import blockwise
from ulprit.judging.judge import Judge
from ulprit.rules import RULES
from ulprit.rules.attention import definition, masks, sequences, splits
from ulprit.rules.call import Call, named_outputs

aten = torch.ops.aten


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(blockwise, "GRAIN", 0)
    monkeypatch.setattr(blockwise, "LARGEST_WHOLE", 0)
    monkeypatch.setattr(masks, "READ_AT_ONCE", 0)
    monkeypatch.setattr(definition, "MOST_KEYS", 48)
    for name, value in {"PART_SCORES": 3000, "MOST_KEYS": 48, "BLOCK_ELEMENTS": 1, "FEWEST_POSITIONS": 5}.items():
        monkeypatch.setattr(splits, name, value)


def arguments(op, rate=0.0):
    q, k, v, g = inputs(batch=1 if rate else 2)
    return op, q, k, v, g, rate, op != EFFICIENT, None if op in (FLASH, PACKED) else aligned_bias(q, k), True


@pytest.mark.parametrize(
    ("op", "rate"),
    [
        (FLASH, 0),
        (FLASH, 0.1),
        (EFFICIENT, 0.1),
        (CUDNN, 0),
        (PLUG_IN, 0.1),
        (MPS, 0),
        (LENGTH_FIRST, 0.1),
        (PACKED, 0.1),
    ],
)
def test_sound_kernels_pass_in_parts(small_parts, op, rate):
    report = checked_with(kernels(recomputes=op == PLUG_IN), attend, *arguments(op, rate))
    assert report.verdict == "rounding" and not report.findings, str(report)


@pytest.mark.parametrize(
    ("op", "kernel", "result"),
    [
        *((FLASH, f"{FLASH}.default", result) for result in (0, 1)),
        *((EFFICIENT, f"{EFFICIENT}_backward", result) for result in range(4)),
        (MPS, MPS, 0),
        (PLUG_IN, f"{PLUG_IN}_backward", 1),
        (PACKED, f"{PACKED}_forward.default", 1),
        (PACKED, f"{PACKED}_backward", 2),
    ],
)
def test_one_wrong_element_is_found_where_it_is(small_parts, op, kernel, result):
    sound, places = kernels(), []

    def faulty(*args, **options):
        results = sound[kernel](*args, **options)
        places.append([size * 2 // 3 for size in results[result].shape])
        results[result][tuple(places[0])] += 1
        return results

    [finding] = accusations(checked_with(sound | {kernel: faulty}, attend, *arguments(op)))
    assert (finding.verdict, finding.example.index, finding.example.wrong) == ("bug", places[0], 1)


@pytest.mark.parametrize("shape", [(70, 90), (2, 1, 1, 90), (1, 4, 70, 90)])
@pytest.mark.parametrize(("factor", "verdict"), [(1, "rounding"), (1.001, "bug")])
def test_the_gradient_of_a_shared_bias_is_summed_over_parts(small_parts, shape, factor, verdict):
    sound, name = kernels(), f"{PLUG_IN}_backward"

    def kernel(*args):
        *others, d_bias = sound[name](*args)
        return *others, d_bias * factor

    args = PLUG_IN, *inputs(torch.float32), 0.0, False, torch.randn(shape).to("sim"), True
    assert checked_with(sound | {name: kernel}, attend, *args).verdict == verdict


@pytest.mark.parametrize(
    ("factor", "most", "verdict"), [(1, 2**26, "rounding"), (1.1, 2**26, "bug"), (1, 1, "unchecked")]
)
def test_a_plug_in_that_saves_no_levels(small_parts, monkeypatch, factor, most, verdict):
    monkeypatch.setattr(sequences, "MOST_RECOMPUTED", most)
    sound = kernels(recomputes=True, backward={"scale_factor": factor})

    def forward(*args):
        out, levels, *others = sound[PLUG_IN](*args)
        return out, torch.full_like(levels, math.nan), *others

    report = checked_with(sound | {PLUG_IN: forward}, attend, PLUG_IN, *inputs(batch=1), 0.1)
    assert [each.verdict for each in report.findings] == [verdict] * (verdict != "rounding"), str(report)


def test_levels_in_base_2_are_recognised_by_every_part(small_parts):
    sound, forward, backward = kernels(), f"{FLASH}.default", f"{FLASH}_backward"

    def saving(*args):
        out, levels, *others = sound[forward](*args)
        return out, levels / math.log(2), *others

    def reading(*args):
        return sound[backward](*args[:6], args[6] * math.log(2), *args[7:])

    report = checked_with({forward: saving, backward: reading}, attend, FLASH, *inputs(torch.float32), 0.0, True)
    assert not report.findings, str(report)


@torch.no_grad()
def test_fast_paths_pass_in_parts(small_parts):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, norm_first=True).eval()
    x, padding = torch.randn(2, 12, 32), torch.arange(12) >= torch.tensor([[12], [5]])

    def program():
        layer(x, src_key_padding_mask=padding)
        layer(x, nn.Transformer.generate_square_subsequent_mask(12))
        layer.self_attn(x, x, x)
        layer.self_attn(x, x, x, padding, average_attn_weights=False)
        aten._transform_bias_rescale_qkv(x.repeat(1, 1, 3), x[0, 0].repeat(3), 4)

    assert not (report := checked(program)).findings, str(report)


def call_of(op, *args):
    """With arrays of the right shapes that take no memory."""
    schema = describe_op(op)
    arrays = map_tensors(
        lambda each: np.broadcast_to(np.zeros((), numpy_dtype(each.dtype)), each.shape), [args, op(*args)]
    )
    named = schema.bind(arrays[0], {})
    return Call(
        schema.name, tuple(named.pop(name) for name in schema.positional), tuple(named_outputs(arrays[1])), named
    )


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    ("batch", "heads", "shared", "length", "size"),
    [(4, 32, 8, 4096, 128), (8, 12, 12, 512, 64), (1, 1, 1, 2**17, 128), (1, 64, 1, 8192, 128), (4096, 8, 8, 49, 32)],
)
def test_ordinary_sizes_are_sampled_within_the_memory(batch, heads, shared, length, size):
    q, k, levels = meta(batch, heads, length, size), meta(batch, shared, length, size), meta(batch, heads, length)
    bias, seed, wanted = meta(batch, heads, length, length), meta(dtype=torch.int64), [True] * 4
    saved, (tq, tk) = (
        (q, levels, None, None, length, length, 0.1, True, seed, seed),
        (each.transpose(1, 2) for each in (q, k)),
    )
    calls = {
        f"{FLASH}.default": (q, k, k, 0.1, True),
        f"{FLASH}_backward": (q, q, k, k, *saved),
        EFFICIENT: (q, q, q, bias, True, 0.1),
        f"{EFFICIENT}_backward": (q, q, q, q, bias, q, levels, seed, seed, 0.1, wanted),
        CUDNN: (q, k, k, None, True),
        PLUG_IN: (q, k, k),
        f"{PLUG_IN}_backward": (q, q, k, k, None, wanted, *saved),
        MPS: (q, k, k),
        "_flash_attention_forward.default": (tq, tk, tk, None, None, length, length, 0.1, True, False),
        "_flash_attention_backward": (tq, tq, tk, tk, tq, *saved[1:]),
        "_efficient_attention_forward": (tq, tq, tq, bias, None, None, None, None, 0.1, 0, True),
    }
    for name, args in calls.items():
        call = call_of(getattr(aten, name.removesuffix(".default")).default, *args)
        blocks = blockwise.Blockwise(call, RULES[name], host_limits(FIRST_WORK, 0, is_frugal=True))
        assert blocks.is_sample and blocks.bytes <= blockwise.MEMORY, name


def test_an_ordinary_encoder_layer_is_sampled():
    with torch.device("meta"):
        weights = [each.detach() for each in nn.TransformerEncoderLayer(1024, 16, 4096).parameters()]
    x = np.broadcast_to(np.float32(0), (8, 2048, 1024))
    weights = [np.broadcast_to(np.float32(0), each.shape) for each in weights]
    args = x, 1024, 16, *weights[:4], True, False, 1e-5, *weights[8:], *weights[4:8], None, None
    call, rule = Call("layer", args, tuple(named_outputs([x]))), RULES["_transformer_encoder_layer_fwd"]
    assert blockwise.Blockwise(call, rule, host_limits(FIRST_WORK, 0, is_frugal=True)).is_sample


def test_attention_in_8_bits_is_refused_with_its_reason():
    q = np.broadcast_to(np.zeros((), ml_dtypes.float8_e4m3fn), (4, 32, 4096, 128))
    call = Call("flash", (q, q, q, None, None, None, 0.0, False, False), tuple(named_outputs([q])), {"scale": None})
    [problem] = Judge().of_call(call, RULES[f"{FLASH}.quantized"], host_limits(FIRST_WORK, 0, True)).problems
    assert problem.kind == "no-reference" and "8-bit" in problem.summary
