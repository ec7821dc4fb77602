"""A device's backward pass has a thread of its own, whose autograd nodes have the numbers of the program's."""

import pytest
from running import report_in, run, write

PROGRAM = """
import sys, torch
from torch.utils.checkpoint import checkpoint
from ulprit import simulator
from ulprit.simulator import faults
simulator.plant({"tanh_backward": faults.scaled(1.5), "sigmoid_backward": faults.scaled(1.5)})
class Block(torch.nn.Module):
    def forward(self, x):
        return x.sin().cos().exp().sigmoid()
x = torch.randn(4, 8).to("sim").requires_grad_()
y = (x * 2).tanh()
if sys.argv[1] == "penalty":
    torch.autograd.grad(Block()(y).sum(), x, create_graph=True)[0].square().sum().backward()
else:
    checkpoint(Block(), y, use_reentrant=sys.argv[1] == "reentrant").sum().backward()
"""


@pytest.mark.parametrize("way", ["reentrant", "other", "penalty"])
def test_a_backward_op_gets_the_line_of_its_own_forward_op(tmp_path, way):
    done = run(tmp_path, write(tmp_path, PROGRAM), way)
    lines = {(each["op"].split(".")[1], each["where"]["code"]) for each in report_in(tmp_path)["findings"]}
    assert lines == {
        ("tanh_backward", "y = (x * 2).tanh()"),
        ("sigmoid_backward", "return x.sin().cos().exp().sigmoid()"),
    }, done.stderr


PRODUCTS = """
import torch
from ulprit import simulator
simulator.plant({"mm": lambda op, a, b: op(a, b) * (1.5 if any(bool((each == 0.25).all()) for each in (a, b)) else 1)})
x, w = (torch.randn(8, 8).to("sim").requires_grad_() for _ in "xw")
odd = torch.full((8, 8), 0.25).to("sim").requires_grad_()
y = ((x @ w).tanh() @ w).tanh()
y = (y @ odd).tanh()
y = y @ w
y = (y @ w).sum()
torch.autograd.grad(y, x, create_graph=True)[0].square().sum().backward()
"""


def test_even_among_calls_of_one_op(tmp_path):
    done = run(tmp_path, write(tmp_path, PRODUCTS))
    assert {each["where"]["code"] for each in report_in(tmp_path)["findings"]} == {"y = (y @ odd).tanh()"}, done.stderr
