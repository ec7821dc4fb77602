"""A device's backward pass has a thread of its own, whose autograd nodes have the numbers of the program's."""

import pytest
import torch
from checking import checked
from running import report_in, run, write
from torch.utils.checkpoint import checkpoint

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


def test_finding_lines_leaves_the_gradient_of_a_stale_view_alone():
    def block(x):
        pairs = torch.view_as_complex(y := x * 2)
        y.mul_(0.5)
        return (torch.ones_like(pairs) * pairs).abs()

    def program(gradients):
        checkpoint(block, x := torch.ones(4, 2, requires_grad=True), use_reentrant=True).sum().backward()
        gradients.append(x.grad)

    program(gradients := [])
    assert not checked(program, gradients).findings and torch.equal(*gradients)
