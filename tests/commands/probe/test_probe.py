import ctypes
import json
import platform
from pathlib import Path

import numpy as np
import pytest
import torch
from scoreboard.differences import ulprit

from ulprit import simulator
from ulprit.commands.probe import functions, rounding, sums
from ulprit.commands.probe.invariance import invariance
from ulprit.frontends.torch.probed import Probed
from ulprit.simulator import variations

SAMPLE = Path(__file__).parents[2] / "samples/probe-format-1"
SINGLE = np.dtype(np.float32)


def measured(kernels, measurement, *args):
    with simulator.replaced(kernels):
        return measurement(Probed("sim"), *args, SINGLE)


def pairwise(x):
    return x[..., 0] if x.shape[-1] == 1 else pairwise(x[..., ::2] + x[..., 1::2])


def sequential(x):
    return torch.from_numpy(np.add.accumulate(x.numpy(), -1)[..., -1].copy())


ORDERS = {
    "sequential": sequential,
    "pairwise": pairwise,
    "8 lanes, each sequential": lambda x: sequential(sequential(x.unflatten(-1, (-1, 8)).mT)),
    "in blocks of 32": lambda x: sequential(sequential(x.unflatten(-1, (-1, 32)))),
    "split in 4 parts": lambda x: sequential(sequential(x.unflatten(-1, (4, -1)))),
}


@pytest.mark.parametrize("order", ORDERS)
def test_the_order_of_a_sum(order):
    def kernel(op, x, *args):
        return ORDERS[order](torch.nn.functional.pad(x, (0, -x.shape[-1] % 1024)))

    assert measured({"sum": kernel}, sums.total).order == order


@pytest.mark.parametrize(
    ("kernel", "facts"),
    [
        (variations.cut_operands(11), {"operand_bits": 11}),
        (variations.cut_operands(8, truncate=True), {"operand_bits": 8}),
        (variations.truncating_product(), {"accumulator_bits": 24, "accumulator_rounding": "toward-zero"}),
        (variations.blocked_product(16, torch.float16), {"accumulator_bits": 11}),
        (variations.blocked_product(1), {"operand_bits": 24, "fma": False, "order": "sequential"}),
    ],
)
def test_the_inside_of_a_product(kernel, facts):
    assert facts.items() <= vars(measured({"mm": kernel}, sums.product, "matmul")).items()


def test_rounding_flushing_and_fma():
    plain = measured({"addcmul": lambda op, c, a, b: a * b + c}, rounding.elementwise)
    assert (plain.rounding_mode, plain.share_flushed) == ("nearest", 0) and "multiply_add" not in plain.fma
    kernels = {"mul": variations.flushing_subnormals}
    kernels["add"] = lambda op, *args, **options: (
        op(*args, **options) if options else variations.rounding_toward_zero(op, *args)
    )
    other = measured(kernels, rounding.elementwise)
    assert (other.rounding_mode, other.share_flushed) == ("toward-zero", 1)


@pytest.mark.skipif(
    platform.machine() != "x86_64" or torch.get_num_threads() < 2, reason="needs x86's modes and workers"
)
def test_a_mode_in_one_thread_is_mixed():
    torch.ones(2**20).neg()
    ctypes.CDLL(None).fesetround(0x800)
    try:
        device = Probed("cpu")
        with device.own_arithmetic():
            found = rounding.elementwise(device, SINGLE)
    finally:
        ctypes.CDLL(None).fesetround(0)
    assert found.rounding_mode == "mixed" and 0 < found.share_not_to_nearest <= 0.5


def test_a_functions_error():
    assert 2 < measured({"exp": variations.off_by_ulps(2)}, functions.errors, "exp")[0].ulp <= 2.51 * 2


def test_what_changes_a_result():
    def by_shape(op, x, *args):
        return op(x.flip(-1) if len(x) == 1 else x.contiguous(), *args)

    found = measured({"mm": variations.blocked_product(64, shuffle=True), "sum": by_shape}, invariance)
    assert found["matmul"].changes_with == ["run"] and "batch_size" in found["sum"].changes_with


@pytest.mark.slow
def test_jax_is_probed_and_compared_with_pytorch(tmp_path):
    pytest.importorskip("jax")
    assert ulprit("probe", "--device", "jax:cpu", "--out", tmp_path / "jax").returncode == 0
    probe = json.loads((tmp_path / "jax/report.json").read_text())["probe"]
    assert (probe["rounding_mode"], probe["flushes_subnormals"]) == ("nearest", True)
    assert probe["matmul"]["float32"]["operand_bits"] == 24 and "<svg" in (tmp_path / "jax/report.html").read_text()
    assert "flushed subnormals" in ulprit("diff", SAMPLE, tmp_path / "jax", "--out", tmp_path).stderr


@pytest.mark.slow
def test_a_probe_of_format_1_agrees_with_itself(tmp_path):
    assert "the probes agree" in ulprit("diff", SAMPLE, SAMPLE, "--out", tmp_path).stderr


def test_a_damaged_probe_is_named(tmp_path):
    report = json.loads((SAMPLE / "report.json").read_text())
    report["probe"]["sum"]["float32"]["accumulator_bits"] = "many"
    (tmp_path / "report.json").write_text(json.dumps(report))
    done = ulprit("diff", SAMPLE, tmp_path, "--out", tmp_path / "out")
    assert done.returncode == 2 and "damaged: probe.sum.float32.accumulator_bits cannot be" in done.stderr


@pytest.mark.slow
def test_an_unknown_device_is_named(tmp_path):
    done = ulprit("probe", "--device", "abacus", "--out", tmp_path)
    assert done.returncode == 2 and "cannot use the device abacus" in done.stderr
