"""Every op that only a GPU has is judged in parts, or docs/gpu-ops.md says why not."""

import pytest
import torch
from gpu import inventory, planning
from torch._subclasses.fake_tensor import FakeTensorMode

aten = torch.ops.aten


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="other releases have other ops")
def test_each_op_is_judged_in_parts_or_has_a_reason():
    entries = inventory.entries()
    assert {"cudnn_convolution", "_scaled_dot_product_flash_attention", "_lstm_mps"} <= {each.name for each in entries}
    assert not [each.name for each in entries if each.state != inventory.IN_PARTS and each.reason is None]
    assert not [each.name for each in entries if each.state == inventory.IN_PARTS and each.reason is not None]


def plans(program):
    with FakeTensorMode():
        weight = torch.empty(128256, 4096, dtype=torch.bfloat16)
        with planning.Planned() as mode:
            program(weight)
    return {op: plan for (op, _), plan in mode.calls.items()}


def test_copied_views_of_a_large_weight_can_be_judged():
    def program(x):
        aten.t_copy(x), aten.transpose_copy(x, 0, 1), aten.permute_copy(x, [1, 0]), aten.view_copy(x, [-1])
        aten.detach_copy(x), aten.alias_copy(x), aten.slice_copy(x, 0, 1), aten.unsqueeze_copy(x, 0)
        aten.expand_copy(x, [2, -1, -1]), aten.select_copy(x, 1, 7), aten.split_copy(x, 2048, 1)

    found = plans(program)
    assert len(found) == 11 and set(found.values()) == {planning.JUDGED}, found


def test_an_op_that_stays_whole_is_refused_at_that_size():
    assert plans(lambda x: aten.roll(x, [1])) == {"roll": "too-large"}
