"""However a kernel is launched, it is seen, and the program gets what it gets without the check."""

import ctypes
import gc
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
import triton_kernels as kernels
from checking import accusations, checked
from triton_kernels import DEVICE, IS_INTERPRETED, randn, with_slack

import ulprit
from ulprit.frontends.torch.launches import checker, look, turns
from ulprit.frontends.torch.launches.launch import Launch
from ulprit.frontends.torch.runtime import devices

pytestmark = [] if IS_INTERPRETED else [pytest.mark.gpu]
IS_OLD = triton.__version__.startswith("3.2.")


def add_reference(x, y, out):
    out.copy_(x + y)


@pytest.fixture
def rehearsed(monkeypatch):
    seen, rehearsal = [], look.Rehearsal
    monkeypatch.setattr(look, "Rehearsal", lambda launch, *args: seen.append(launch.name) or rehearsal(launch, *args))
    return seen


def test_results_gradients_and_random_streams_are_unchanged():
    def program():
        torch.manual_seed(1)
        x, weight = randn(1, 40).requires_grad_(), randn(40).requires_grad_()
        kernels.Norm.apply(x, weight).backward(randn(1, 40))
        logits = randn(6, 50)
        results.append([x.grad, weight.grad, kernels.entropy_of(logits), logits, kernels.dropped(randn(9)), randn(3)])

    results = []
    program()
    ulprit.register_reference(kernels.norm, kernels.norm_reference)
    ulprit.register_reference(kernels.dropout, lambda x, out: out.copy_(torch.dropout(x, 0.3, True)))
    checked(program)
    assert all(map(torch.equal, *results))


def test_the_interpreters_own_copies_are_not_counted():
    x, y, out = randn(300), randn(300), randn(300)
    assert checked(kernels.added, x, y, out).coverage.calls == 1


def test_keywords_run_and_a_callable_grid(rehearsed):
    x, y, out, asked = randn(300), randn(300), randn(300), []
    ulprit.register_reference(kernels.add, add_reference)

    def grid(meta):
        asked.append(meta["BLOCK"])
        return (triton.cdiv(300, meta["BLOCK"]),)

    def program():
        kernels.add[grid](x, out=out, y=y, n=300, BLOCK=64, num_warps=2)
        kernels.add.run(x, y, out, 300, grid=(3,), warmup=False)
        kernels.add.run(x, y, x, 300, grid=(3,), warmup=True)

    report = checked(program)
    assert asked == [64] and torch.equal(out, x + y) and len(rehearsed) == 2
    assert report.coverage.references == {"registered": 2} and report.coverage.calls == 2


def timed_once(launch, quantiles):
    launch()
    return [1.0, 1.0, 1.0]


@pytest.mark.skipif(IS_INTERPRETED and IS_OLD, reason="its autotuner needs a device")
def test_only_the_launch_after_autotuning_is_checked(rehearsed):
    configs = [triton.Config({"BLOCK": each}) for each in (64, 128)]
    sized = triton.heuristics({"n": lambda args: len(args["x"])})(kernels.total)
    tuned = triton.autotune(configs, [], reset_to_zero=["out"], do_bench=timed_once)(sized)
    ulprit.register_reference(tuned, lambda x, out: out.add_(x.sum()))
    x, out = torch.ones(300, device=DEVICE), torch.zeros(1, device=DEVICE)
    report = checked(tuned[lambda meta: (triton.cdiv(300, meta["BLOCK"]),)], x, out)
    assert out.item() == 300 and report.coverage.references["registered"] == 1 and not report.findings
    assert len(rehearsed) == 1


@torch.library.custom_op("launches::add", mutates_args=())
def custom_add(x: torch.Tensor, y: torch.Tensor, fault: str) -> torch.Tensor:
    return kernels.added(x, y, with_slack(x), FAULT=fault).clone()


custom_add.register_fake(lambda x, y, fault: torch.empty_like(x))


def test_a_launch_inside_a_custom_op_is_checked_and_not_counted_twice():
    x, y = randn(100), randn(100)
    assert checked(custom_add, x, y, "").coverage.calls == 1
    assert [(each.op, each.kind) for each in accusations(checked(custom_add, x, y, "no mask"))] == [
        ("triton.add", "stray-write")
    ]


@pytest.mark.skipif(IS_INTERPRETED and IS_OLD, reason="its interpreted kernels cannot be wrapped")
def test_a_triton_op():
    @torch.library.triton_op("launches::traceable_add", mutates_args=())
    def traceable_add(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        torch.library.wrap_triton(kernels.add)[(3,)](x, y, out, 300)
        return out

    ulprit.register_reference(kernels.add, add_reference)
    x, y, results = randn(300), randn(300), []
    report = checked(lambda: results.append(traceable_add(x, y)))
    assert torch.equal(results[0], x + y) and report.coverage.references == {"registered": 1}


def test_under_torch_compile():
    x, y, results = randn(100), randn(100), []
    compiled = torch.compile(lambda x, y: custom_add(x * 2, y, "") * 2, backend="aot_eager", fullgraph=True)
    report = checked(lambda: results.append(compiled(x, y)))
    assert torch.equal(results[0], (x * 2 + y) * 2) and not accusations(report) and not report.own_failures


LATE_IMPORTS = """
import torch, ulprit
with ulprit.check(quiet=True) as report:
    import torch._dynamo
    from triton_kernels import added, randn
    x, out = randn(100), randn(100)
    torch.compile(lambda: added(x * 2, x, out) * 2, backend="eager")()
print(report.own_failures, torch.equal(out, x * 2 + x), [each.op for each in report.findings])
"""


@pytest.mark.skipif(not IS_INTERPRETED, reason="Dynamo takes a compiled kernel into its graph")
def test_after_a_graph_break_where_dynamo_has_imported_triton():
    command, folder = [sys.executable, "-c", LATE_IMPORTS], Path(kernels.__file__).parent
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.stdout == "[] True ['triton.add']\n", done.stderr


def test_nothing_is_read_during_a_simulated_capture(monkeypatch, rehearsed):
    x, out = randn(300), randn(300)
    with monkeypatch.context() as patch:
        patch.setattr(devices, "is_capturing", lambda device: True)
        patch.setattr(look, "regions_of", None)
        report = checked(kernels.added, x, x, out)
    assert "device graph" in report.findings[0].summary and not rehearsed and torch.equal(out, x + x)


@pytest.mark.parametrize("selection", [{"skip": "triton.add"}, {"only": "mm"}])
def test_a_launch_that_is_not_selected_is_only_counted(selection, rehearsed):
    x = randn(300)
    with ulprit.check(quiet=True, **selection) as report:
        kernels.added(x, x, x)
    assert report.coverage.skipped == 1 and not rehearsed


@pytest.mark.parametrize(("options", "looks"), [({}, 2), ({"depth": "full"}, 5), ({"budget": 1e-6}, 2)])
def test_repeated_launches_are_looked_at_as_depth_and_budget_allow(options, looks, monkeypatch, rehearsed):
    monkeypatch.setattr(turns, "PERCENT", 0.0)
    ulprit.register_reference(kernels.add, add_reference)
    x, out = randn(100), randn(100)
    with ulprit.check(quiet=True, **options) as report:
        for _ in range(5):
            kernels.added(x, x, out)
    coverage = report.coverage
    assert len(rehearsed) == coverage.full == looks
    assert (coverage.skipped if "budget" in options else coverage.screened) == 5 - looks


def test_another_length_over_the_same_buffers_is_looked_at(monkeypatch):
    monkeypatch.setattr(turns, "PERCENT", 0.0)
    ulprit.register_reference(kernels.add, lambda x, y, out, n: out[:n].copy_(x[:n] + y[:n]))
    x, out = randn(300), randn(300)
    report = checked(lambda: [kernels.add[(n // 128,)](x, x, out, n) for n in (256, 256, 256, 300)])
    assert [(each.kind, each.count) for each in accusations(report)] == [("unwritten-output", 1)]


def test_a_stray_write_is_recorded_before_the_programs_own_launch(monkeypatch):
    known = []
    with ulprit.check(quiet=True) as report:
        monkeypatch.setattr(Launch, "run", lambda launch: known.extend(each.kind for each in report.findings))
        kernels.added(randn(100), randn(100), FAULT="no mask")
    assert known == ["stray-write"]


def test_storages_that_are_too_large_wait_for_the_full_depth(monkeypatch, rehearsed):
    monkeypatch.setattr(checker, "MOST_BYTES", 1000)
    x = randn(1000)[:10]
    assert checked(kernels.added, x, x, x).findings[0].kind == "too-large" and not rehearsed
    with ulprit.check("full", quiet=True):
        kernels.added(x, x, x)
    assert rehearsed == ["triton.add"]


@triton.jit
def broken(x):
    tl.store(x + tl.arange(0, 3), 1.0)


def test_the_programs_own_error_reaches_it():
    with pytest.raises(Exception, match="power of 2") as plain:
        broken[(1,)](randn(4))
    with pytest.raises(plain.type, match="power of 2"):
        checked(broken[(1,)], randn(4))


@pytest.mark.parametrize("part", ["regions_of", "Rehearsal", "Comparison"])
def test_a_failure_of_the_check_leaves_the_program_alone(part, monkeypatch):
    monkeypatch.setattr(look, part, None)
    ulprit.register_reference(kernels.increment, lambda x: x.add_(1))
    x = torch.zeros(100, device=DEVICE)
    report = checked(kernels.increment[(1,)], x, 100)
    assert x.eq(1).all() and report.verdict == "unchecked" and report.own_failures


@pytest.fixture
def compiled_add(monkeypatch):
    """Triton's own `JITFunction.run` over a simulated driver, whose binary does the kernel's work in NumPy."""
    if not IS_INTERPRETED or not hasattr(triton.JITFunction, "_do_compile"):
        pytest.skip("a real device runs that path, and older releases are built otherwise")

    def run(blocks, _y, _z, *rest):
        x, y, out, n, block, fault = rest[-6:]
        count = blocks * block if fault else n
        values = [(ctypes.c_float * count).from_address(each.data_ptr()) for each in (x, y, out)]
        values[2][:] = [a + b if at < n else 1 for at, (a, b) in enumerate(zip(*values[:2], strict=True))]

    target = triton.backends.compiler.GPUTarget("cuda", 80, 32)
    active = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    monkeypatch.setattr(sys.modules["triton.runtime.jit"], "driver", SimpleNamespace(active=active))
    kernel = triton.JITFunction(kernels.add.fn)
    binary = SimpleNamespace(run=run, function=None, packed_metadata=None, launch_metadata=lambda *args: None)
    kernel._do_compile = lambda *args: binary
    return kernel, binary


def test_the_compiled_path(compiled_add):
    (kernel, binary), x, y, out = compiled_add, with_slack(randn(100)), with_slack(randn(100)), with_slack(randn(100))
    ulprit.register_reference(kernel, add_reference)
    with ulprit.check(quiet=True) as report:
        assert kernel.warmup(x, y, out, 100, grid=(1,)) is binary
        assert kernel[lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),)](x, y, out, n=100, num_warps=2) is binary
    assert report.coverage.references == {"registered": 1} and not report.findings and torch.equal(out, x + y)
    assert checked(kernel[(1,)], x, y, out, 100, FAULT="no mask").findings[0].kind == "stray-write"


def test_no_tensor_is_kept_after_its_launch(compiled_add):
    kernel, x = compiled_add[0], randn(100)
    ulprit.register_reference(kernel, add_reference)
    storage = weakref.ref(x.untyped_storage())
    gc.disable()
    try:
        with ulprit.check(quiet=True) as report:
            kernel[(1,)](x, x, torch.empty(100), 100)
            del x
            assert storage() is None and report.coverage.references["registered"] == 1
    finally:
        gc.enable()


def test_a_launch_inside_pytorchs_higher_order_operator(compiled_add):
    x, out = with_slack(randn(100)), with_slack(randn(100))
    report = checked(torch.library.wrap_triton(compiled_add[0])[(1,)], x, x, out, 100, 128, "no mask")
    assert [(each.op, each.kind) for each in accusations(report)] == [("triton.add", "stray-write")]


def test_a_pre_run_hook_is_called_once(compiled_add):
    x, calls = randn(100), []
    compiled_add[0].add_pre_run_hook(lambda *args, **kwargs: calls.append(args[0]))
    report = checked(compiled_add[0][(1,)], x, x, x, 100)
    assert len(calls) == 1 and calls[0] is x and "pre-run hook" in report.findings[0].summary


def test_the_launch_of_a_binary_is_listed():
    binary = SimpleNamespace(name="add", _init_handles=lambda: None)
    [finding] = checked(lambda: triton.compiler.CompiledKernel.__getitem__(binary, (1, 1, 1))).findings
    assert (finding.op, finding.kind) == ("triton.add", "not-observable")


def _any_number(*pointers):
    pass


def _by_address(x, out: tl.pointer_type(tl.float32)):
    pass


def _by_address_in_words(x, out: "*fp32"):  # noqa: F722
    pass


@pytest.mark.parametrize("function", [_any_number, _by_address, _by_address_in_words])
def test_an_extra_launch_reaches_none_of_the_programs_tensors(compiled_add, function):
    """The interpreter takes none of these, so the simulated driver adds one wherever it is given an address."""
    if function is _any_number and IS_OLD:
        pytest.skip("this release takes no *args")

    def run(*given):
        for each in given[9] if function is _any_number else given[9:]:
            ctypes.c_float.from_address(each if isinstance(each, int) else each.data_ptr()).value += 1

    kernel, x, y = triton.JITFunction(function), torch.zeros(16), torch.zeros(16)
    kernel._do_compile = lambda *args: SimpleNamespace(**vars(compiled_add[1]) | {"run": run})
    report = checked(kernel[(1,)], x, y if function is _any_number else y.data_ptr())
    assert (x[0], y[0]) == (1, 1) and not accusations(report) and not report.own_failures, str(report)


def test_nor_does_it_through_a_descriptor_of_a_reinterpreted_tensor():
    descriptors = pytest.importorskip("triton.tools.tensor_descriptor")

    @triton.jit
    def increment(descriptor):
        descriptor.store([0, 0], descriptor.load([0, 0]) + 1)

    x = torch.zeros(16, 16, dtype=torch.int32, device=DEVICE)
    descriptor = descriptors.TensorDescriptor(triton.reinterpret(x, tl.float32), [16, 16], [16, 1], [16, 16])
    report = checked(increment[(1,)], descriptor)
    assert x.view(torch.float32).eq(1).all() and "wrote only its tensors" in str(report), str(report)
