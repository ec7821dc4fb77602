"""The smallest planted fault that is caught, by family and dtype, on the simulated device."""

import torch
from torch.nn import functional

import ulprit
from scoreboard import yardsticks
from scoreboard.catalogue import normal
from ulprit import simulator
from ulprit.simulator import faults

DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)

# family: (op to spoil, program that takes a function which makes a normal tensor)
PROGRAMS = {
    "movement: gather": ("gather", lambda x: x(64, 256).gather(1, torch.randint(256, (64, 256)).to("sim"))),
    "elementwise: mul": ("mul", lambda x: x(64, 256) * x(64, 256)),
    "elementwise: exp": ("exp", lambda x: x(64, 256).exp()),
    "elementwise: gelu": ("gelu", lambda x: functional.gelu(x(64, 256))),
    "sum of 4096": ("sum", lambda x: x(64, 4096).sum(1)),
    "scan of 1024": ("cumsum", lambda x: x(16, 1024).cumsum(1)),
    "matmul, K = 1024": ("mm", lambda x: x(64, 1024) @ x(1024, 64)),
    "convolution, K = 288": ("convolution", lambda x: functional.conv2d(x(2, 32, 16, 16), x(16, 32, 3, 3))),
    "pooling, 3 x 3": ("avg_pool2d", lambda x: functional.avg_pool2d(x(2, 8, 32, 32), 3)),
    "softmax of 1024": ("_softmax", lambda x: x(16, 1024).softmax(1)),
    "layer norm of 768": ("native_layer_norm", lambda x: functional.layer_norm(x(16, 768), (768,))),
    "attention, 256 keys": (
        "_scaled_dot_product_flash_attention_for_cpu",
        lambda x: torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*(x(1, 2, 256, 64) for _ in "qkv")),
    ),
    "loss: BCE with logits": (
        "binary_cross_entropy_with_logits",
        lambda x: functional.binary_cross_entropy_with_logits(x(64, 64), x(64, 64).sigmoid(), reduction="none"),
    ),
    "solve, n = 64": (
        "_linalg_solve_ex",
        lambda x: torch.linalg.solve(x(64, 64) + 30 * torch.eye(64).to(x(1)), x(64, 8)),
    ),
    "FFT of 1024": ("_fft_r2c", lambda x: torch.fft.rfft(x(8, 1024))),
}
WIDE_ONLY = ("solve", "FFT")  # the CPU has no 16-bit kernels for these


def one_element_scaled(factor):
    """The element of median size, so that the figure is neither the easiest nor the hardest."""

    def spoil(result):
        position = result.abs().flatten().argsort()[result.numel() // 2]
        result[torch.unravel_index(position, result.shape)] *= factor

    return faults.spoiled(spoil)


def is_reported(program):
    with ulprit.check(quiet=True, diagnose=0) as report:
        program()
    return report.verdict in ("bug", "imprecise")


def smallest_caught(family, dtype, spoiled_by, caught=is_reported):
    """The largest k for which a relative error of 2^-k is caught, by bisection. None if not even 100% is."""
    op, program = PROGRAMS[family]

    def run(exponent):
        torch.manual_seed(0)
        with simulator.replaced({op: spoiled_by(1 + 2.0**-exponent)}):
            program(lambda *shape: normal(*shape, dtype=dtype))

    low, high = -1, {torch.float64: 53, torch.float32: 24}.get(dtype, 11)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if caught(lambda middle=middle: run(middle)) else (low, middle)
    return low if low >= 0 else None


def rows():
    def cell(exponent):
        return "missed" if exponent is None else f"{2.0**-exponent:.0e}".replace("e-0", "e-").replace("e+00", "")

    for family in PROGRAMS:
        cells = [
            "-"
            if family.startswith(WIDE_ONLY) and dtype.itemsize == 2
            else " / ".join(cell(smallest_caught(family, dtype, how)) for how in (one_element_scaled, faults.scaled))
            for dtype in DTYPES
        ]
        for name in yardsticks.TOLERANCES:
            caught = lambda program, name=name: bool(yardsticks.alarms(program)[name])  # noqa: E731
            alarms_anyway = smallest_caught(family, torch.float32, lambda _: faults.scaled(1), caught) is not None
            cells.append(
                "false alarm"
                if alarms_anyway
                else cell(smallest_caught(family, torch.float32, one_element_scaled, caught))
            )
        yield [family, *cells]
