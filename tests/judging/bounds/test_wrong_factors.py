"""A broad fault fits the bound of a narrow format, and passes its tests unless they look at the error's shape."""

import contextlib

import fused_attention
import pytest
import torch

import ulprit
from ulprit import simulator
from ulprit.simulator.gpus import Gpu

FLASH = f"{fused_attention.FLASH}.default"


def drawn(*shape):
    return torch.randn(shape).to("sim")


WORK = {
    "mm.default": lambda: drawn(24, 512) @ drawn(512, 24),
    "sum.dim_IntList": lambda: drawn(40, 512).sum(1),
    "convolution.default": lambda: torch.conv2d(drawn(2, 16, 8, 8), drawn(8, 16, 3, 3)),
    FLASH: lambda: torch.ops.aten._scaled_dot_product_flash_attention(*(drawn(1, 2, 72, 32) for _ in "qkv")),
}


def verdict_after(sound_calls, name, faulty, sound=None):
    with contextlib.ExitStack() as stack:
        stack.enter_context(simulator.replaced(sound or fused_attention.kernels()))
        with ulprit.check("full", quiet=True, diagnose=0) as report:
            for _ in range(sound_calls):
                WORK[name]()
            assert report.verdict != "bug"
            stack.enter_context(simulator.replaced({name: faulty}))
            WORK[name]()
    return report.verdict


@pytest.mark.parametrize("sound_calls", [0, 1])
@pytest.mark.parametrize("factor", [0.9, 0.999])
@pytest.mark.parametrize("name", WORK)
def test_a_wrong_factor_is_a_bug_whenever_it_begins(name, factor, sound_calls):
    sound = fused_attention.kernels().get(name, lambda op, *args: op(*args))

    def scaled(*args, **kwargs):
        result = sound(*args, **kwargs)
        (result[0] if isinstance(result, tuple) else result).mul_(factor)
        return result

    assert verdict_after(sound_calls, name, scaled) == "bug"


def test_so_is_a_term_that_gets_too_little_weight_after_the_witness_has_passed():
    assert verdict_after(1, "mm.default", lambda op, a, b: op(a, b) - 0.1 * op(a[:, -1:], b[-1:])) == "bug"


@pytest.mark.parametrize(("factor", "verdict"), [(1, "imprecise"), (0.999, "bug")])
def test_tf32_does_not_excuse_a_fault_that_begins_later(factor, verdict):
    unit = Gpu("A100", tf32=True).kernels()
    assert verdict_after(5, "mm.default", lambda *args: unit["mm.default"](*args) * factor, unit) == verdict
