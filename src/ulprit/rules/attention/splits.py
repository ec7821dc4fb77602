"""Where attention can be cut into independent parts."""

from __future__ import annotations

import numpy as np

from ulprit.rules.call import Call, is_array
from ulprit.rules.parts import Split
from ulprit.rules.splits import splits


@splits(
    "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward "
    "_scaled_dot_product_flash_attention.default _scaled_dot_product_flash_attention_backward "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention "
    "_scaled_dot_product_efficient_attention_backward _scaled_dot_product_cudnn_attention_backward"
)
def _attention(call: Call) -> list[Split]:
    """Arrays of four axes, and log-sum-exps of three, start with batch and head. Grouped heads stay together."""
    first, second, third = (each.shape for each in call.args[:3])
    if len(first) != 4 or (len(call.outputs) > 3 and "backward" in call.op and call.outputs[3].value is not None):
        return []  # the gradient of a bias is a sum over the parts
    heads = "h" if first[1] == second[1] == third[1] else "."

    def labels(value: object) -> str:
        return f"b{heads}" + "." * (np.ndim(value) - 2) if is_array(value) and np.ndim(value) > 2 else ""

    outputs = [labels(each.value) for each in call.outputs]
    args, terms = [labels(each) for each in call.args], max(4 * third[2], 2) * 8
    return [Split(args, outputs, f"b{heads}..", grain=2**15, terms=terms)]
