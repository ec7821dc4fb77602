import torch

from scoreboard.catalogue import Mechanism, fault, normal, variation
from ulprit.simulator import faults, variations

aten = torch.ops.aten
LAYER, BACKWARD = "mkldnn_rnn_layer", "mkldnn_rnn_layer_backward"
FLOAT32 = (torch.float32,)
# oneDNN's 16-bit LSTM needs instructions that not every processor has.
DTYPES = (torch.float32, torch.bfloat16) if torch.ops.mkldnn._is_mkldnn_bf16_supported() else FLOAT32
LSTM, SIZE = 2, 24


def lstm(dtype, steps=20, reverse=False, gain=1, backward=False):
    weights = [(each.detach() * gain).to(dtype).to("sim") for each in torch.nn.LSTM(SIZE, SIZE).parameters()]
    inputs = normal(steps, 3, SIZE, dtype=dtype), *weights, normal(3, SIZE, dtype=dtype), normal(3, SIZE, dtype=dtype)
    *results, workspace = getattr(aten, LAYER)(*inputs, reverse, [], LSTM, SIZE, 1, True, False, False, True)
    if backward:
        gradients = [normal(*each.shape, dtype=dtype) for each in results]
        options = reverse, LSTM, SIZE, 1, True, True, False, [], False
        getattr(aten, BACKWARD)(*inputs, *results, *gradients, *options, workspace)


def replacing(position, change):
    return faults.with_arguments(lambda *args: (*args[:position], change(args[position]), *args[position + 1 :]))


@fault(Mechanism.DROPPED_FLAG, lambda: {LAYER: replacing(4, torch.zeros_like)}, DTYPES)
def second_bias_dropped(dtype):
    lstm(dtype)


@fault(Mechanism.DROPPED_FLAG, lambda: {LAYER: replacing(7, lambda reverse: False)}, DTYPES)
def direction_ignored(dtype):
    lstm(dtype, reverse=True)


@fault(Mechanism.STALE_DATA, lambda: {LAYER: replacing(6, torch.zeros_like)}, DTYPES)
def first_cell_state_never_loaded(dtype):
    lstm(dtype)


def _without_last_column(weight):
    return torch.cat([weight[:, :-1], torch.zeros_like(weight[:, -1:])], 1)


@fault(Mechanism.WRONG_TAIL, lambda: {LAYER: replacing(2, _without_last_column)}, DTYPES)
def recurrent_product_loses_a_term(dtype):
    lstm(dtype)


@fault(Mechanism.WRONG_TAIL, lambda: {LAYER: faults.wrong_tail(8, 1.001)}, FLOAT32)
def slightly_off_after_300_chaotic_steps(dtype):
    lstm(dtype, steps=300, gain=12)


@fault(Mechanism.FLIPPED_BIT, lambda: {LAYER: faults.flipped_bit(0, 700)}, FLOAT32)
def flipped_bit_in_one_step(dtype):
    lstm(dtype)


@fault(Mechanism.DROPPED_FLAG, lambda: {BACKWARD: replacing(12, torch.zeros_like)}, DTYPES)
def gradient_of_the_last_cell_state_ignored(dtype):
    lstm(dtype, backward=True)


def _without_last_step(gradient):
    return torch.cat([gradient[:-1], torch.zeros_like(gradient[-1:])])


@fault(Mechanism.WRONG_TAIL, lambda: {BACKWARD: replacing(10, _without_last_step)}, DTYPES)
def backward_skips_the_last_output(dtype):
    lstm(dtype, steps=100, backward=True)


def stepwise(work=torch.float32, sigmoid=torch.sigmoid, tanh=torch.tanh):
    """An LSTM whose states and intermediate results all have the type `work`."""

    def kernel(op, *args):
        x, input_weight, hidden_weight, input_bias, hidden_bias, h, c = (each.to(work) for each in args[:7])
        outputs = []
        for step in x:
            i, f, g, o = (step @ input_weight.T + input_bias + h @ hidden_weight.T + hidden_bias).chunk(4, 1)
            c = sigmoid(f) * c + sigmoid(i) * tanh(g)
            h = sigmoid(o) * tanh(c)
            outputs.append(h)
        workspace = op(*args)[3] if args[0].dtype in DTYPES else torch.empty(0, dtype=torch.uint8)  # for its backward
        return *(each.to(args[0].dtype) for each in (torch.stack(outputs), h, c)), workspace

    return kernel


@variation(lambda: {LAYER: stepwise()}, applies=lambda *args: not args[7])
def states_kept_in_float32(dtype):
    lstm(dtype, steps=100, gain=8)


@variation(lambda: {LAYER: stepwise(torch.bfloat16)}, (torch.bfloat16,), applies=lambda *args: not args[7])
def every_step_rounded(dtype):
    lstm(dtype, steps=100, gain=8)


@variation(
    lambda: {LAYER: stepwise(sigmoid=lambda x: (1 + torch.tanh(x / 2)) / 2)}, FLOAT32, applies=lambda *args: not args[7]
)
def sigmoid_from_tanh(dtype):
    lstm(dtype, gain=8)


@variation(lambda: {LAYER: variations.cut_operands(11, truncate=True, positions=(0, 1, 2))}, FLOAT32, ("imprecise",))
def tf32_as_in_cudnn(dtype):
    lstm(dtype)
