"""How accelerators' libraries differ from the CPU's, with stand-ins on the simulated device."""

import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from checking import accusations, checked, checked_with

import ulprit
from ulprit import simulator
from ulprit.frontends.torch import pipeline
from ulprit.frontends.torch.runtime import devices, switches
from ulprit.frontends.torch.screening import planner, screen
from ulprit.frontends.torch.watcher import frontend
from ulprit.simulator import faults

SIM = torch.device("sim:0")


@pytest.fixture
def screened(monkeypatch):
    monkeypatch.setattr(planner, "WARM_UP_ELEMENTS", 0)
    monkeypatch.setattr(planner, "AUDIT_SHARE", 1e-9)


@pytest.fixture
def offer(monkeypatch):
    """Gives `torch.sim` functions that other plug-ins have."""
    return lambda **functions: [monkeypatch.setattr(torch.sim, *each, raising=False) for each in functions.items()]


def test_a_weight_whose_memory_is_freed_before_its_screen_is_read(screened, monkeypatch):
    """As under FSDP. Only the CPU's storages can be resized here, so its readings are made to wait."""
    begin = screen.Screen.__init__
    monkeypatch.setattr(screen.Screen, "__init__", lambda *args: begin(*args[:7], waits=True))
    weight = torch.nn.Parameter(torch.randn(512, 512).half() / 50)
    saved, size = weight.detach().clone(), weight.untyped_storage().nbytes()

    @torch.no_grad()
    def program():
        for step in range(4):
            x = torch.randn(32, 512).half()
            x[0, 0] = torch.inf if step == 3 else 1
            weight.untyped_storage().resize_(size)
            weight.copy_(saved)
            x @ weight
            weight.untyped_storage().resize_(0)

    report = checked(program)
    assert not accusations(report) and "its inputs were gone" in str(report), str(report)


def running_out(is_full):
    def kernel(op, *args, **kwargs):
        if is_full():
            raise torch.OutOfMemoryError("out of memory")
        return op(*args, **kwargs)

    return kernel


@pytest.mark.parametrize("name", ["empty", "cumsum"])
def test_what_is_kept_between_calls_makes_room_for_the_programs_allocation(screened, name):
    x, own = torch.randn(64, 64).to("sim"), frontend().pipeline

    def program():
        for _ in range(3):
            x.exp()
        assert own.screener.backlog
        with simulator.replaced({name: running_out(lambda: own.screener.backlog or own.planner._answers)}):
            assert (torch.empty(5, device="sim") if name == "empty" else x.cumsum(0)[0, :5]).shape == (5,)

    assert not accusations(checked(program))


def test_an_op_with_effects_is_not_tried_twice_and_a_real_lack_of_memory_is_the_programs(screened):
    x, tries = torch.randn(64, 64).to("sim"), []
    for name, call, count in (("add_", lambda: x.add_(1), 1), ("neg", x.neg, 2)):
        with ulprit.check(quiet=True, diagnose=0):
            x.exp(), x.exp(), tries.clear()
            with simulator.replaced({name: running_out(lambda: not tries.append(1))}), pytest.raises(RuntimeError):
                call()
        assert len(tries) == count


def test_attention_without_dropout_may_be_tried_again():
    schema = pipeline.describe_op(torch.ops.aten._scaled_dot_product_flash_attention.default)
    assert schema.has_no_effects({"dropout_p": 0.0}) and not schema.has_no_effects({"dropout_p": 0.1})


@pytest.mark.parametrize("room", [2**28, 2**33])
def test_nothing_waits_on_a_device_that_the_job_fills(screened, offer, room):
    offer(mem_get_info=lambda _: (room, 2**36), memory_reserved=lambda _: 2**35, max_memory_allocated=lambda _: 2**35)
    x = torch.randn(64, 64).to("sim")
    with ulprit.check(quiet=True, diagnose=0):
        x.exp(), x.exp()
        assert bool(frontend().pipeline.screener.backlog) == (room > 2**30)


@pytest.mark.parametrize("is_faulty", [False, True])
def test_asynchronous_copies_are_screened_once_they_have_arrived(screened, offer, is_faulty):
    pending, calls = [], []

    def later(op, x, **options):
        result = op(x, **options)
        if not options.get("non_blocking"):
            return result
        calls.append(None)
        if is_faulty and len(calls) == 6:
            result[7] = 0
        if options["device"].type == "cpu" and x.numel() == 300:
            pending.append((result, result.clone()))
            result.fill_(len(calls))
        return result

    def arrive(device=None):
        while pending:
            torch.Tensor.copy_(*pending.pop())

    offer(synchronize=arrive)
    on_device, on_host = torch.randn(300).to("sim"), torch.randn(200)

    def program():
        for _ in range(40):
            on_device.to("cpu", non_blocking=True), on_host.to("sim", non_blocking=True)

    report = checked_with({"_to_copy": later}, program)
    assert report.verdict == "bug" if is_faulty else not report.findings and report.coverage.screened > 70


def test_a_side_stream_is_known_without_a_default_stream(offer, monkeypatch):
    """XPU has none."""
    streams = ["first"]
    monkeypatch.setattr(devices, "_first_streams", {})
    offer(current_stream=lambda _: streams[-1])
    assert not devices.is_on_side_stream(SIM)
    streams.append("second")
    assert devices.is_on_side_stream(SIM)


def in_four_bytes(op, *args, **options):
    result = op(*args, **options)
    return result.float().double() if result.dtype == torch.float64 else result


SHORT_DOUBLES = dict.fromkeys(("_to_copy", "exp", "mm", "sum", "full", "index_select"), in_four_bytes)


def with_doubles():
    x = torch.randn(40, 40, dtype=torch.float64).to("sim")
    return (x @ x).exp().sum(0), x.index_select(0, torch.tensor([3, 1]).to("sim"))


def test_float64_that_is_kept_in_four_bytes_is_imprecise_and_hides_no_fault():
    report = checked_with(SHORT_DOUBLES, with_doubles)
    assert {(each.verdict, each.bits_lost) for each in report.findings} == {("imprecise", 29)}
    assert all("keeps float64 in 32 bits" in each.summary for each in report.findings)
    losing = faults.product_losing_a_term(40)
    faulty = {**SHORT_DOUBLES, "mm": lambda op, *args: in_four_bytes(partial(losing, op), *args)}
    report = checked_with(faulty, with_doubles)
    assert [each.op for each in report.findings if each.verdict == "bug"] == ["aten.mm.default"], str(report)


def test_inside_a_device_graphs_pool_nothing_is_checked_and_its_replay_is_not_listed():
    from torch._inductor.cudagraph_trees import CUDAGraphTreeManager

    def run(inputs, function):
        with pytest.raises((TypeError, AttributeError)):  # it is no real graph
            torch.cuda.CUDAGraph.replay(None)
        return inputs[0] @ inputs[0]

    class Manager(SimpleNamespace):
        def __getattr__(self, name):
            return {0: None}

    x = torch.randn(4, 4)
    report = checked(lambda: CUDAGraphTreeManager.run(Manager(_run=run, graph=True), [x], 0).exp())
    assert not report.findings and report.coverage.checked == 1


def python(code):
    done = subprocess.run([sys.executable, "-W", "ignore", "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_gaudi_counts_as_lazy_only_in_its_lazy_mode():
    code = """
import sys, types, torch, ulprit
from ulprit.frontends.torch.runtime.transparency.keys import LAZY_DEVICES
sys.modules["habana_frameworks.torch.utils.internal"] = types.SimpleNamespace(is_lazy=lambda: {})
with ulprit.check(quiet=True):
    print("hpu" in LAZY_DEVICES)
"""
    assert [python(code.format(each)) for each in (True, False)] == ["True\n", "False\n"]


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="it has only the older switches")
@pytest.mark.parametrize(
    "setting", ["", "torch.set_float32_matmul_precision('medium')", "torch.backends.fp32_precision = 'tf32'"]
)
def test_the_advice_on_tf32_works_and_leaves_the_older_getters_working(setting):
    code = f"""
import torch
from ulprit.frontends.torch.runtime.switches import remedy
{setting}
exec(remedy("cudnn.conv.fp32_precision")), exec(remedy("cuda.matmul.fp32_precision"))
with torch.backends.cudnn.flags(enabled=False):
    pass
print(torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32, torch.get_float32_matmul_precision())
print("tf32" in (torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision))
"""
    assert python(code) == "False False highest\nFalse\n"


def test_the_finding_on_tf32_gives_that_advice():
    [advice] = switches.behind(switches.Cause.OPERANDS, "aten.convolution.default", torch.device("cuda"), set(), None)
    assert "torch.backends.cudnn.allow_tf32 = False" in advice
