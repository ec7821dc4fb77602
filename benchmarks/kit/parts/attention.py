"""Each back end of `scaled_dot_product_attention`, forward and backward, with and without dropout."""

from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from kit.checking import examined

CALLS = 2  # chosen: the host judges the first, and the device screens the other
# A back end, what its ops have in their names, and forms that it takes on a recent CUDA device.
BACK_ENDS = {
    "flash": ("FLASH_ATTENTION", "flash", ["bfloat16 causal", "float16 grouped"]),
    "efficient": ("EFFICIENT_ATTENTION", "efficient", ["float16 masked", "float32 causal"]),
    "cudnn": ("CUDNN_ATTENTION", "cudnn_attention", ["bfloat16 causal", "float16 masked"]),
    "math": ("MATH", None, ["float16 masked"]),
    "vendor's": ("OVERRIDEABLE", "overrideable", ["bfloat16 causal"]),
}


def _attention(bench, back_end, form, dropout):
    dtype, kind = form.split()
    batch, heads, length, size = bench.sized((2, 4, 272, 64), (2, 4, 16, 8))
    key_heads = heads // 4 if kind == "grouped" else heads

    def drawn(count):
        return torch.randn(batch, length, count, size).to(bench.device, getattr(torch, dtype)).transpose(1, 2)

    calls = [list(map(drawn, (heads, key_heads, key_heads, heads))) for _ in range(CALLS)]
    options = {"dropout_p": dropout, "is_causal": kind == "causal", "enable_gqa": kind == "grouped"}
    if kind == "masked":
        mask = torch.arange(length) < torch.randint(length // 2, length, (batch, 1, length, 1))
        options["attn_mask"] = mask.to(bench.device)

    def program():
        results = []
        for *inputs, gradient in calls:
            inputs = [each.detach().requires_grad_() for each in inputs]
            with sdpa_kernel(getattr(SDPBackend, back_end)):
                output = torch.nn.functional.scaled_dot_product_attention(*inputs, **options)
            results += [output, *torch.autograd.grad(output, inputs, gradient)]
        return results

    return program


def cases(bench):
    """Every back end comes once before any comes again."""
    found = [
        (at, dropout, f"{name}, {form}, dropout {dropout:g}", partial(_attention, bench, back_end, form, dropout), op)
        for name, (back_end, op, forms) in BACK_ENDS.items()
        for at, form in enumerate(forms)
        for dropout in (0.0, 0.1)
        if back_end != "OVERRIDEABLE" or (hasattr(SDPBackend, back_end) and bench.device.type not in ("cuda", "cpu"))
    ]
    return {name: partial(examined, prepare, op) for *_, name, prepare, op in sorted(found, key=lambda each: each[:2])}
