"""Where recurrent ops can be cut into independent parts: between the sequences of a batch.

The gradients of a whole network's weights depend on every sequence and step, so its backward op stays whole.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ulprit.rules.call import Call, arrays_in
from ulprit.rules.parts import Split
from ulprit.rules.splits import splits

PRODUCTS_OF_A_WEIGHT = 10  # chosen: a product and its squares, in each of a few jittered runs


@splits("_thnn_fused_lstm_cell _thnn_fused_gru_cell")
def _cell(call: Call) -> list[Split]:
    return [Split(["b."] * 3, ["b."] * len(call.outputs))]


@splits("_thnn_fused_lstm_cell_backward_impl _thnn_fused_gru_cell_backward")
def _cell_gradients(call: Call) -> list[Split]:
    last, biases = len(call.args) - 1, len(call.outputs) // 2
    by_row = Split(["b."] * last, [*["b."] * (biases + 1), *[None] * biases], fixed={last: False})
    return [by_row] + [Split((), [None] * (biases + 1), streams=True)] * call.args[last]


def _by_sequence(call: Call, weights: Sequence[object], states: Mapping[int, str], batch_first: bool) -> list[Split]:
    """The results after the output and the last states are scratch memory."""
    data, width = "b.." if batch_first else "b.", max(call.outputs[1].value.shape[-1], 1)  # type: ignore[union-attr]
    terms = PRODUCTS_OF_A_WEIGHT * sum(each.size for each in arrays_in(weights)) // width
    args = [data, *(states.get(at, "") for at in range(1, len(call.args)))]
    outputs = [data, "b.", "b.", *[None] * (len(call.outputs) - 3)]
    return [Split(args, outputs, grain=2**19, terms=max(terms, 2))]


@splits("_cudnn_rnn miopen_rnn")
def _vendor_network(call: Call) -> list[Split]:
    """Packed sequences stay whole. cuDNN's schema has a buffer of the weights before the states."""
    batch_first, *_, batch_sizes, _ = call.args[-6:]
    first = 4 if len(call.args) == 16 else 3
    return [] if batch_sizes else _by_sequence(call, call.args[1], {first: "b.", first + 1: "b."}, batch_first)


@splits("_lstm_mps")
def _mps_network(call: Call) -> list[Split]:
    return _by_sequence(call, call.args[2], {1: "b."}, call.args[-1])
