"""`pytest benchmarks/xla_tests.py`, in the environment that backends.py describes."""

import os
import re

from backends import ON_THE_CPU

os.environ.update(ON_THE_CPU)

import pytest
import torch
import torch_xla
from running import run, write
from torch_xla.amp import syncfree
from torch_xla.experimental.scan import scan

import ulprit


def model():
    return torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.Tanh()).to("xla")


def ones(*shape):
    return torch.ones(shape).to("xla")


def own_optimizer():
    layers = model()
    optimizer = syncfree.AdamW(layers.parameters(), 1e-2)
    for _ in range(2):
        layers(ones(2, 8)).sum().backward()
        optimizer.step(found_inf=torch.tensor(0.0).to("xla"))
        y = layers(ones(2, 8))
        torch_xla.sync()
    return y


def own_optimizer_computed_at_once():
    layers = model()
    layers(ones(2, 8)).sum().backward()
    syncfree.SGD(layers.parameters(), 0.1).step(found_inf=torch.tensor(0.0).to("xla"))
    torch_xla.core.xla_model.unlazy(list(layers.parameters()))
    return layers(ones(2, 8))


def own_optimizer_in_eager_mode():
    with torch_xla.experimental.eager_mode_context(True):
        return own_optimizer_computed_at_once()


def unspecified_results():
    x = torch.randn(10, 20).to("xla")
    return (x.exp().topk(5, sorted=False)[0] * 2).sum() + ((x.sigmoid() * 1.2 - 0.1) * 255).to(torch.uint8).sum()


def made_on_the_host():
    y = ones(4).sin()
    copy = torch.zeros_like(y, device="cpu").copy_(y)
    z = copy.to("xla") + y
    torch_xla.sync()
    return z


def pooling_in_a_step_that_misfits():
    gradient, saturated = pooling(), (torch.randn(200).to("xla") * 300).to(torch.uint8)
    torch_xla.sync()
    return gradient + saturated.sum()


def update_through_data():
    layers = model()
    for _ in range(3):
        layers(ones(2, 8)).sum().backward()
        for each in layers.parameters():
            each.data.add_(each.grad, alpha=-0.1)
            each.grad.data.zero_()
        torch_xla.sync()
    return layers[0].bias


def running_statistics():
    norm = torch.nn.BatchNorm1d(4).to("xla")
    for _ in range(2):
        norm(ones(3, 4).requires_grad_()).sum().backward()
        torch_xla.sync()
    return norm.running_mean


def pooling():
    x = torch.randn(1, 2, 6, 6).to("xla").requires_grad_()
    torch.nn.functional.max_pool2d(x, 2).sum().backward()
    return x.grad


def compiled_by_dynamo():
    torch.compiler.reset()
    with torch.no_grad():
        return torch.compile(model(), backend="openxla")(ones(1, 8))


def scanned():
    last, each = scan(lambda carried, x: (carried * 0.5 + x, carried.sin()), ones(4), ones(3, 4))
    return each * 2 + last


def in_one_graph():
    layers = model()
    return torch_xla.compile(lambda x: torch.nn.functional.dropout(layers(x)).exp(), full_graph=True)(ones(3, 8))


def strides_on_a_slice():
    x = torch.arange(16.0).view(4, 4).to("xla")
    return x[1:].as_strided((2, 2), (4, 1), 5).view(4) + x.t().as_strided((4,), (1,), 0)


def attention_under_autocast():
    q = torch.randn(1, 2, 8, 8).to("xla").requires_grad_()
    with torch.autocast("xla", dtype=torch.bfloat16):
        y = torch.nn.functional.scaled_dot_product_attention(q, q, q)
    y.float().square().sum().backward()
    torch_xla.sync()
    return q.grad


@pytest.mark.parametrize("depth", ["auto", "steps"])
def test_an_op_that_autocast_widens_is_judged(depth):
    with ulprit.check(depth, quiet=True) as report:
        attention_under_autocast()
    assert report.verdict == "rounding" and not report.findings, str(report)


PROGRAMS = (
    strides_on_a_slice,
    own_optimizer,
    own_optimizer_computed_at_once,
    own_optimizer_in_eager_mode,
    unspecified_results,
    update_through_data,
    running_statistics,
    pooling,
    compiled_by_dynamo,
    scanned,
    in_one_graph,
    made_on_the_host,
    pooling_in_a_step_that_misfits,
)


def test_the_experiments_on_a_wrong_step_are_no_steps_of_the_program():
    with ulprit.check("steps", quiet=True, diagnose=0) as report:
        x = torch.linspace(-2, -1, 50).to("xla").requires_grad_()
        torch.nn.functional.elu(x * 2).sum().backward()
        torch_xla.sync()
    assert [each.verdict for each in report.findings] == ["bug"], str(report)


def test_a_tensor_that_is_only_saved_is_judged(tmp_path):
    with ulprit.check("steps", quiet=True) as report:
        torch_xla.core.xla_model.save(ones(3).sin(), tmp_path / "saved.pt")
    assert "xla.step" in {each["op"] for each in report.to_json()["ops"]} and not report.findings, str(report)


SHARDED = """
import numpy as np, torch, torch_xla, torch_xla.distributed.spmd as xs
torch_xla.runtime.use_spmd()
mesh, x = xs.Mesh(np.arange(2), (2,), ("d",)), torch.ones(4, 8).to("xla")
doubled = xs.mark_sharding(xs.mark_sharding(x, mesh, ("d", None)).global_tensor * 2, mesh, (None, "d")).global_tensor
part = xs.enable_manual_sharding(torch.ones(4, 8).to("xla"), ("d", None), mesh=mesh).global_tensor
whole = xs.disable_manual_sharding(part + 1, ("d", None), (4, 8), mesh=mesh).global_tensor
print((doubled + whole).sum().item(), (x + 3).sum().item())
"""
LOGGED_BY_A_THREAD = """
import time, torch, torch_xla, torch_xla.core.xla_model as xm
layers = torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(3)]).to("xla")
optimizer, x, seen = torch.optim.SGD(layers.parameters(), 0.1), torch.randn(4, 8).to("xla"), []
for _ in range(40):
    optimizer.zero_grad()
    (loss := layers(x).square().mean()).backward()
    optimizer.step()
    xm.add_step_closure(lambda own: seen.append((time.sleep(0.004), str(own), own.item())), (loss,), run_async=True)
    torch_xla.sync()
time.sleep(1)
print(len(seen))
"""
FREED_BY_A_THREAD = """
import queue, threading, torch, torch_xla
x, results = torch.ones(4).to("xla"), queue.Queue()
def drop():
    while results.get():
        pass
(logger := threading.Thread(target=drop)).start()
for _ in range(10):
    results.put([x * 2 for _ in range(300)])
    torch_xla.sync()
results.put(None)
logger.join()
print("done")
"""
REPLICAS_AS_THREADS = """
import torch, torch_xla
def train(_):
    w = torch.eye(8).to(torch_xla.device()).requires_grad_()
    for _ in range(6):
        (w @ w).tanh().sum().backward()
        torch_xla.sync()
    return str(w.grad.device)
if __name__ == "__main__":
    print(*sorted(torch_xla._internal.pjrt.run_multiprocess(train, 0).values()))
"""
NARROWED = "import torch, torch_xla\nprint(torch.full((9,), 1.001).to('xla').cpu()[0].item())"


@pytest.mark.parametrize("depth", ["auto", "steps"])
@pytest.mark.parametrize(
    ("source", "variables", "printed"),
    [
        (SHARDED, {"CPU_NUM_DEVICES": "2"}, "128.0 128.0"),
        (NARROWED, {"XLA_USE_BF16": "1"}, "1.0"),
        (LOGGED_BY_A_THREAD, {}, "40"),
        (FREED_BY_A_THREAD, {}, "done"),
        (REPLICAS_AS_THREADS, {"CPU_NUM_DEVICES": "2"}, "xla:0 xla:1"),
    ],
)
def test_a_mode_of_the_whole_process_or_a_second_thread_does_no_harm(tmp_path, source, variables, printed, depth):
    done = run(tmp_path, f"--depth={depth}", write(tmp_path, source), env=os.environ | variables)
    assert done.returncode == 0 and done.stdout.splitlines()[-1] == printed, done.stderr


def result_of(program):
    torch_xla.sync()
    torch.manual_seed(0)
    torch_xla.manual_seed(0)
    return program().detach().cpu()


@pytest.mark.parametrize("depth", ["auto", "steps"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_sound_program_keeps_its_result_and_is_not_accused(program, depth):
    expected = result_of(program)
    with ulprit.check(depth, quiet=True, diagnose=0) as report:
        got = result_of(program)
    torch.testing.assert_close(got, expected, **{"rtol": 0, "atol": 0} if depth == "steps" else {})
    assert report.verdict != "bug" and not report.own_failures and report.coverage.checked, str(report)


@pytest.mark.parametrize("seed", range(3))
def test_a_step_under_autocast_blames_its_narrow_sum_and_nothing_else(seed):
    torch.manual_seed(seed)
    layers = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 10)).to("xla")
    x, labels = torch.randn(8, 64, 16).to("xla"), torch.randint(10, (512,)).to("xla")
    torch_xla.sync()
    with ulprit.check("steps", quiet=True, diagnose=0) as report:
        with torch.autocast("xla", dtype=torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(layers(x).flatten(0, 1), labels)
        loss.backward()
        torch_xla.sync()
    assert report.findings and all("kept in its own dtype" in each.summary for each in report.findings), report


@pytest.mark.parametrize("depth", ["auto", "steps"])
def test_einsum_is_listed_by_name(depth):
    with ulprit.check(depth, quiet=True, diagnose=0) as report:
        torch.einsum("bid,bjd->bij", ones(2, 3, 4), ones(2, 5, 4)).cpu()
    assert "aten.einsum.default" in [each.op for each in report.findings if each.verdict == "unchecked"]


@pytest.mark.parametrize("pool", [torch.nn.MaxPool2d(2), torch.nn.MaxPool3d(2), torch.nn.GroupNorm(2, 4, affine=False)])
def test_the_other_ops_with_an_autograd_kernel_of_xlas_are_seen(pool):
    x = torch.randn(2, 4, 4, 4).to("xla").requires_grad_()
    with ulprit.check(quiet=True, diagnose=0) as forward:
        (y := pool(x)).cpu()
    above = torch.randn(y.shape).to("xla")
    with ulprit.check(quiet=True, diagnose=0) as backward:
        y.backward(above)
    assert all(re.search("pool|norm|mul", str(each.to_json()["ops"])) for each in (forward, backward))


def test_a_real_result_that_is_called_complex_stays_usable():
    x = torch.randn(512)
    with ulprit.check(quiet=True, diagnose=0) as report:
        size = (z := torch.fft.rfft(x.to("xla"))).abs()
        (size * size - torch.fft.rfft(x).abs().pow(2).to("xla")).cpu()
        (z / size * z).cpu()
        power = size.pow(2).cpu()
    assert [each.op for each in report.findings if each.verdict == "bug"] == ["aten.abs.default"]
    assert torch.allclose(power.real, torch.fft.rfft(x).abs().pow(2), rtol=1e-3, atol=1e-2) and not report.own_failures


def test_only_the_division_is_blamed_for_a_complex_result_that_is_called_real():
    z, w = (torch.randn(512, dtype=torch.complex64).to("xla") for _ in range(2))
    with ulprit.check(quiet=True, diagnose=0) as report:
        (z / w * w).cpu()
    assert {each.op for each in report.findings if each.verdict == "bug"} == {"aten.div.Tensor"}


def test_a_step_is_read_only_once_it_has_ended():
    for _ in range(20):
        with ulprit.check("steps", quiet=True, diagnose=0) as report:
            update_through_data().cpu()
        assert not report.own_failures


def test_ops_are_judged_again_after_a_complex_abs_is_cast():
    z = torch.randn(64, dtype=torch.complex64)
    with ulprit.check(quiet=True, diagnose=0) as report:
        result = z.to("xla").abs().float().sin().cpu()
    assert "aten.sin.default" in report.checked_ops and torch.allclose(result, z.abs().sin(), atol=1e-5)


@pytest.mark.parametrize(("dtype", "only"), [(torch.float32, "mm"), (torch.complex64, "mm"), (torch.complex64, None)])
def test_a_growing_graph_is_not_printed_for_each_op(dtype, only, monkeypatch):
    printed, text = [], torch_xla._XLAC._get_xla_tensors_text
    monkeypatch.setattr(torch_xla._XLAC, "_get_xla_tensors_text", lambda each: printed.append(1) or text(each))
    with ulprit.check(quiet=True, diagnose=0, **{"only": only} if only else {}):
        x = torch.ones(8, dtype=dtype).to("xla").abs()
        for _ in range(100):
            x = x * 0.5 + 1
        assert torch.allclose(x.cpu().real, torch.tensor(2.0)) and len(printed) < 20


@pytest.mark.parametrize("is_cast", [False, True])
def test_the_one_wanted_op_after_a_complex_abs_is_judged_or_has_its_reason(is_cast):
    with ulprit.check(quiet=True, diagnose=0, only="sin") as report:
        size = torch.randn(64, dtype=torch.complex64).to("xla").abs()
        (size.float() if is_cast else size).sin()
    assert ("aten.sin.default" in report.checked_ops) == is_cast
    assert any("complex" in each.summary for each in report.findings) != is_cast
