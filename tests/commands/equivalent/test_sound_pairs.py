import copy
from functools import partial

import numpy as np
import pytest
import torch
from ported import changed, compared, found, ids, model
from torch import nn

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def passes(report):
    assert report.verdict in ("exact", "rounding") and not report.findings, str(report)
    return report


@DTYPES
def test_fused_against_spelled_out_attention(dtype):
    facts = passes(compared(changed(reference := model(dtype)), reference, ids())).facts["equivalence"]
    assert all(0 < facts[side]["error"] < 16 * torch.finfo(dtype).eps for side in ("candidate", "reference"))


@pytest.mark.parametrize(
    ("own", "other"), [(torch.bfloat16, torch.float32), (torch.float32, torch.float16), (torch.float16, torch.bfloat16)]
)
def test_weights_may_differ_by_a_cast(own, other):
    passes(compared(changed(model(own)), model(other), ids()))


def test_joined_weights_are_matched_across_dtypes_so_a_small_mistake_behind_them_shows():
    joined = nn.Linear(16, 48)
    parts = [
        (w.T.contiguous().bfloat16(), b.bfloat16())
        for w, b in zip(joined.weight.detach().chunk(3), joined.bias.detach().chunk(3), strict=True)
    ]
    x = torch.randn(8, 16).bfloat16()

    def split(x, factor=1.0):
        return torch.cat([torch.addmm(b, x, w, alpha=factor) for w, b in parts], 1)

    passes(compared(split, joined, x))
    assert compared(lambda x: split(x, 1.0001), joined, x).verdict == "bug"


@DTYPES
def test_a_merged_adapter_and_a_mistake_after_it(dtype):
    a, b = (0.2 * torch.randn(shape).to(dtype) for shape in ((32, 2), (2, 64)))
    unmerged, merged = model(dtype), model(dtype)
    for own, other in zip(unmerged.layers, merged.layers, strict=True):
        own.feed.up.register_forward_hook(lambda _, args, y: y + args[0] @ a @ b)
        other.feed.up.weight.data += (a @ b).T
    assert "ready-made" in str(passes(compared(merged, unmerged, ids())))
    report = compared(changed(merged, "layers.2.first", eps=1e-6), unmerged, ids())
    assert [each[1] for each in found(report)] == ["layers.2.first"], str(report)


@DTYPES
def test_a_folded_batch_norm_in_another_layout(dtype):
    reference = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 1))
    reference(torch.randn(4, 3, 10, 10) + 1)
    reference = reference.eval().to(dtype)
    folded = nn.Sequential(nn.utils.fuse_conv_bn_eval(*reference[:2]), *copy.deepcopy(reference[2:]))
    folded.to(memory_format=torch.channels_last)
    report = passes(compared(lambda x: folded(x).permute(0, 2, 3, 1), reference, torch.randn(2, 3, 12, 10).to(dtype)))
    assert "in another layout" in str(report)


def test_experts_that_rounding_picks_differently_hide_no_mistake():
    reference, tokens = model(torch.float32, experts=8), ids(4, 24)
    report = passes(compared(model(experts=8), reference, tokens))
    assert report.facts["equivalence"]["first_flip"]["is_a_near_tie"]
    report = compared(changed(model(experts=8), "layers.2.second", eps=1e-6), reference, tokens)
    assert [each[1] for each in found(report)] == ["layers.2.second"], str(report)


def test_an_ill_conditioned_problem_has_a_higher_floor():
    matrix = torch.from_numpy(1 / (np.arange(9.0)[:, None] + np.arange(9) + 1))
    passes(compared(lambda a: torch.linalg.inv(a) @ a[0].cos(), lambda a: torch.linalg.solve(a, a[0].cos()), matrix))


def test_constants_may_be_typed_in_or_follow_the_dtype():
    def typed(x):
        return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))

    def normed(x):
        return x / (x.abs().amax() + torch.finfo(x.dtype).eps)

    x = torch.randn(64).bfloat16().float()
    passes(compared(typed, nn.GELU("tanh"), x))
    passes(compared(lambda x: normed(x.bfloat16()), normed, x))


def test_a_table_that_is_made_beforehand():
    def rotated(x):
        return x * (torch.arange(256.0)[:, None] * 0.5 ** (torch.arange(8) / 3)).cos()

    table = rotated(1)
    passes(compared(lambda x: (x * table).sum(1), lambda x: rotated(x).sum(1), torch.randn(256, 8)))


def test_a_loop_that_writes_into_its_result_against_a_fused_recurrence():
    gru = nn.GRU(8, 8)

    def by_steps(x):
        result, state = torch.empty(40, 2, 8), torch.zeros(2, 8)
        for at, each in enumerate(x):
            result[at] = state = torch.gru_cell(each, state, *gru.all_weights[0])
        return result

    passes(compared(by_steps, lambda x: gru(x)[0], torch.randn(40, 2, 8)))


def test_complex_rotations_against_real_ones():
    def real(x, angles):
        a, b = x.unbind(-1)
        return torch.stack([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)

    def in_the_plane(x, angles):
        return torch.view_as_real(torch.view_as_complex(x) * torch.polar(torch.ones(()), angles))

    passes(compared(in_the_plane, real, x := torch.randn(5, 8, 2), angles := torch.randn(8)))
    assert (
        compared(lambda x, angles: in_the_plane(x, -angles).tanh(), lambda *own: real(*own).tanh(), x, angles).verdict
        == "bug"
    )


def test_compiled_code_is_compared_as_written_and_run_as_compiled():
    ran = []

    def backend(graph, inputs):
        return lambda *args: ran.append(1) or graph(*args)

    reference = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
    passes(compared(torch.compile(reference, backend=backend), reference, torch.randn(4, 8)))
    other = copy.deepcopy(reference)
    other[1].eps = 1e-6
    assert (
        ran
        and "1e-6 here" in found(compared(torch.compile(other, backend=backend), reference, torch.randn(4, 8)))[0][2]
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "wrap", [torch.jit.script, torch.vmap, partial(torch.compile, backend="eager", fullgraph=True)]
)
def test_wrapped_modules(wrap):
    reference = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
    passes(compared(wrap(reference), reference, torch.randn(4, 8)))


def test_a_deep_copy_within_the_call():
    def copying(x):
        first, layer = copy.deepcopy((x.exp().T, linear))
        first[0] = 0
        return layer(first.T)

    linear, x = nn.Linear(8, 8).requires_grad_(False), torch.randn(4, 8)
    passes(compared(copying, lambda x: linear(x.exp() * (torch.arange(8) > 0)), x))


@DTYPES
def test_a_scale_that_is_moved_into_the_next_layer(dtype):
    reference = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16), nn.LayerNorm(16)).to(dtype)
    candidate, scales, x = copy.deepcopy(reference), torch.rand(32) + 0.5, torch.randn(16, 16).to(dtype)
    candidate[0].weight.data.mul_(scales[:, None])
    candidate[0].bias.data.mul_(scales)
    candidate[2].weight.data.div_(scales)
    passes(compared(candidate, reference, x))
    candidate[3].eps = 1e-6
    assert [each[2] for each in found(compared(candidate, reference, x))] == [
        "in native_layer_norm, eps is 1e-6 here, 1e-5 there"
    ]


def test_a_recurrence_with_its_two_biases_merged():
    rnn = nn.RNN(8, 8)
    bias = (rnn.bias_ih_l0 + rnn.bias_hh_l0).detach()

    def merged(x):
        states = [torch.zeros(2, 8)]
        for each in x @ rnn.weight_ih_l0.T + bias:
            states.append(torch.tanh(each + states[-1] @ rnn.weight_hh_l0.T))
        return torch.stack(states[1:])

    passes(compared(merged, lambda x: rnn(x)[0], torch.randn(30, 2, 8)))


@pytest.mark.parametrize(
    ("own", "other"),
    [
        (lambda: torch.arange(16) / 15, lambda: torch.linspace(0, 1, 16)),
        (lambda: 1e4 ** (-torch.arange(16) / 15), lambda: torch.logspace(0, -4, 16)),
        (lambda: (torch.arange(16) * torch.pi / 16).sin() ** 2, lambda: torch.hann_window(16)),
    ],
)
def test_tables_in_the_default_dtype_are_lifted_too(own, other):
    passes(compared(lambda x: x * own(), lambda x: x * other(), torch.randn(4, 16)))


def test_six_typed_digits_and_weights_that_came_by_way_of_float16():
    layer, x = nn.Linear(64, 64), torch.randn(8, 64)
    passes(compared(lambda x: x * (1 + torch.erf(x / 1.41421)) / 2, nn.GELU(), x))
    passes(compared(copy.deepcopy(layer).half().bfloat16(), layer, x.bfloat16().float()))


def test_a_scalar_that_is_a_cast_of_the_other_sides():
    scale = torch.tensor(48**0.5)
    narrow = scale.bfloat16()
    passes(compared(lambda x: x.bfloat16() * narrow, lambda x: x * scale, torch.randn(64).bfloat16().float()))
