import math

import pytest
import torch
from checking import accusations, checked, checked_with
from hypothesis import given, settings
from hypothesis import strategies as st
from scoreboard.simulated.recurrent import DTYPES
from torch import nn
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
NOTHING = torch.empty(0)


def assert_lstm_passes(network, x):
    def program():
        y, (h, c) = network(x.requires_grad_())
        torch.autograd.backward([y, h, c], [y.detach().cos(), h.detach(), c.detach()])

    report = checked(program)
    assert "aten.mkldnn_rnn_layer_backward.default" in {each["op"] for each in report.to_json()["ops"]}
    assert not [finding for finding in report.findings if "rnn" in finding.op], str(report)
    assert not accusations(report), str(report)


@settings(max_examples=10)
@given(
    st.sampled_from(DTYPES),
    st.tuples(st.integers(1, 12), st.integers(1, 4), st.integers(1, 20), st.integers(1, 20)),
    st.fixed_dictionaries(dict.fromkeys(["bias", "batch_first", "bidirectional"], st.booleans())),
    st.sampled_from([0, 1e-3, 1, 30]),
)
def test_onednn_passes(dtype, sizes, options, spread):
    torch.manual_seed(0)
    assert_lstm_passes(nn.LSTM(*sizes[2:], dtype=dtype, **options), (torch.randn(sizes[:3]) * spread).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_long_memory_on_constant_data(dtype):
    network = nn.LSTM(4, 8, dtype=dtype)
    network.bias_ih_l0.data[8:16] = 5
    assert_lstm_passes(network, torch.full((150, 2, 4), 0.1, dtype=dtype))


def test_a_vanishing_gradient_is_still_checked():
    network, x = nn.LSTM(4, 8), torch.randn(300, 1, 4)
    report = checked(lambda: network(x)[0][-1].sum().backward())
    assert not [finding for finding in report.findings if "rnn" in finding.op], str(report)


def test_nan_stays_in_its_own_sequence():
    x = torch.randn(6, 3, 4)
    x[2, 1, 0] = math.nan
    assert_lstm_passes(nn.LSTM(4, 8), x)


def verdict_on(op, results, *args):
    """For an op without a CPU kernel, when the simulated device gives these results."""
    results = tree_map_only(torch.Tensor, torch.Tensor.detach, results)
    args = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to("sim"), args)
    return checked_with({op: lambda *_: results}, getattr(aten, op), *args).verdict


def nudged(tensor, factor):
    result = tensor.detach().clone()
    result.view(-1)[result.abs().argmax()] *= factor
    return result


BOTH_WAYS = pytest.mark.parametrize(("factor", "verdict"), [(1, "rounding"), (1.1, "bug")])


NETWORKS = [
    lambda **options: nn.RNN(4, 6, nonlinearity="relu", **options),
    lambda **options: nn.RNN(4, 6, 2, bias=False, **options),
    lambda **options: nn.LSTM(4, 6, 2, proj_size=3, **options),
    lambda **options: nn.GRU(4, 6, 2, **options),
]


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    ("cell", "factor", "verdict"), [*((cell, 1, "rounding") for cell in range(4)), (0, 1.1, "bug")]
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_cudnn(cell, is_packed, factor, verdict):
    network = NETWORKS[cell](bidirectional=True, batch_first=True)
    weights, count = list(network.parameters()), 2 * network.num_layers
    states = [torch.randn(count, 3, size, requires_grad=True) for size in ((3, 6) if cell == 2 else (6,))]
    x = sequence = torch.randn(3, 5, 4, requires_grad=True)
    if is_packed:
        sequence = nn.utils.rnn.pack_padded_sequence(x, [5, 3, 1], batch_first=True)
        x = sequence.data
    y, last = network(sequence, states if cell == 2 else states[0])
    results = [y.data if is_packed else y, *(last if cell == 2 else [last])]
    gradients, missing = [torch.randn_like(each) for each in results], [None] * (cell != 2)
    dx, *others = torch.autograd.grad(results, [x, *states, *weights], gradients)
    d_states, d_weights = others[: len(states)], others[len(states) :]

    inputs = x, weights, len(weights) // count, NOTHING, *states, *missing
    sizes = sequence.batch_sizes.tolist() if is_packed else []
    options = cell, 6, network.proj_size, network.num_layers, True, 0.0, True, True, sizes, None
    given = results[0], nudged(results[1], factor), *results[2:], *missing, NOTHING, NOTHING
    assert verdict_on("_cudnn_rnn", given, *inputs, *options) == verdict
    if cell != 2:
        assert verdict_on("miopen_rnn", given, *inputs[:3], *inputs[4:], *options[:2], *options[3:]) == verdict
    given = dx, *d_states, *missing, [*d_weights[:-1], nudged(d_weights[-1], factor)]
    args = *inputs, results[0], *gradients, *missing, *options, NOTHING, [True] * 4
    assert verdict_on("_cudnn_rnn_backward", given, *args) == verdict


@BOTH_WAYS
def test_mps(factor, verdict):
    network = nn.LSTM(4, 6, 2)
    weights, options = list(network.parameters()), (True, 2, 0.0, True, False, False)
    x, h, c = (torch.randn(shape, requires_grad=True) for shape in ((5, 3, 4), (2, 3, 6), (2, 3, 6)))
    y, last = network(x, (h, c))
    g = torch.randn_like(y)
    dx, dh, dc, *d_weights = torch.autograd.grad(y, [x, h, c, *weights], g)
    given = nudged(y, factor), *last, NOTHING, NOTHING, NOTHING
    assert verdict_on("_lstm_mps", given, x, [h, c], weights, *options) == verdict
    args = g, None, None, NOTHING, NOTHING, x, NOTHING, [h, c], weights, *options
    assert verdict_on("lstm_mps_backward", (dx, [dh, nudged(dc, factor)], d_weights), *args) == verdict


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


@BOTH_WAYS
def test_fused_lstm_cell(factor, verdict):
    inputs = from_input, from_hidden, c, input_bias, hidden_bias = leaves((3, 20), (3, 20), (3, 5), 20, 20)
    i, f, g, o = (from_input + input_bias + hidden_bias + from_hidden).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    new_c, workspace = f * c + i * g, torch.cat([i, f, g, o], 1)
    h, gradients = o * new_c.tanh(), torch.randn(2, 3, 5).unbind()
    assert verdict_on("_thnn_fused_lstm_cell", (nudged(h, factor), new_c, workspace), *inputs) == verdict
    first, *others = torch.autograd.grad([h, new_c], [from_input, c, input_bias], gradients)
    args = *gradients, c, new_c, workspace, True
    assert verdict_on("_thnn_fused_lstm_cell_backward_impl", (nudged(first, factor), *others), *args) == verdict


@BOTH_WAYS
def test_fused_gru_cell(factor, verdict):
    inputs = from_input, from_hidden, h, input_bias, hidden_bias = leaves((3, 15), (3, 15), (3, 5), 15, 15)
    left, right = (from_input + input_bias).chunk(3, 1), (from_hidden + hidden_bias).chunk(3, 1)
    r, z = (left[0] + right[0]).sigmoid(), (left[1] + right[1]).sigmoid()
    n, g = (left[2] + r * right[2]).tanh(), torch.randn(3, 5)
    new_h, workspace = (1 - z) * n + z * h, torch.cat([r, z, n, h, right[2]], 1)
    assert verdict_on("_thnn_fused_gru_cell", (nudged(new_h, factor), workspace), *inputs) == verdict
    first, *others = torch.autograd.grad(new_h, inputs, g)
    assert verdict_on("_thnn_fused_gru_cell_backward", (nudged(first, factor), *others), g, workspace, True) == verdict


def test_chaos_in_a_hidden_layer_is_unchecked():
    network, x, h = nn.RNN(8, 32, 2, bias=False), torch.randn(300, 2, 8) / 100, torch.zeros(2, 2, 32)
    network.weight_hh_l0.data *= 8
    args = x, list(network.parameters()), 2, NOTHING, h, None, 1, 32, 0, 2, False, 0.0, False, False, [], None
    assert verdict_on("_cudnn_rnn", (*network(x, h), None, NOTHING, NOTHING), *args) == "unchecked"
