"""A large call is judged in parts. The verdict and the place of a fault must be those of the whole."""

import pytest
import torch
import torch.nn.functional as F
from checking import assert_caught, assert_sound

from ulprit.judging.bounds import blockwise
from ulprit.simulator import faults

PROGRAMS = {
    "mm": lambda x: x.view(600, -1) @ x.view(-1, 600),
    "tanh": torch.tanh,
    "_softmax": lambda x: x.softmax(1),
    "sum": lambda x: x.sum(1),
    "native_layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "convolution": lambda x: F.conv2d(x, x[:8, :, :3, :3].contiguous(), padding=1),
    "cumsum": lambda x: x.cumsum(2),
}


@pytest.mark.parametrize("op", PROGRAMS)
def test_parts_pass_a_sound_call_and_find_the_one_wrong_element(op, monkeypatch):
    monkeypatch.setattr(blockwise, "LARGEST_WHOLE", 2**10)
    x = torch.randn(12, 10, 60, 60).to("sim")
    assert_sound(PROGRAMS[op], x)
    example = assert_caught({op: faults.wrong_tail(1, 1.5)}, PROGRAMS[op], x).example
    assert (example.wrong, example.index) == (1, [size - 1 for size in PROGRAMS[op](x).shape])
