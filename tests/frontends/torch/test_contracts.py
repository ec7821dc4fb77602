"""Memory, types and asynchronous work."""

import ctypes
import platform
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from checking import accusations, assert_caught, assert_sound, checked, checked_with

from ulprit.errors import NoJudgement
from ulprit.frontends.torch.calls.observation import Observation
from ulprit.frontends.torch.runtime import hooks
from ulprit.frontends.torch.runtime.host_state import STANDARD
from ulprit.simulator import faults, variations


def on_device(*shape, dtype=torch.float32):
    return torch.randn(*shape).to(dtype).to("sim")


def test_overwritten_input_with_a_right_result():
    def reusing(op, x):
        result = op(x)
        x[2] = 0
        return result

    finding = assert_caught({"sin": reusing}, torch.sin, on_device(5))
    assert (finding.kind, finding.example.index, finding.example.got) == ("mutated-input", [2], "0")


@pytest.mark.parametrize(("view", "offset"), [(lambda x: x[2:6], 6), (lambda x: x[2:6], 1), (lambda x: x[::2], 3)])
def test_write_after_before_or_between_the_elements_of_a_view(view, offset):
    def straying(op, x, value):
        x.as_strided((1,), (1,), offset).zero_()
        return op(x, value)

    finding = assert_caught({"mul_": straying}, view(on_device(8)).mul_, 2)
    assert finding.kind == "stray-write"


def test_neighbouring_views_written_by_one_op_are_no_stray_writes():
    assert_sound(torch._foreach_mul_, list(torch.randn(12).split(4)), 2)


def test_strided_output_that_is_never_written():
    out = on_device(4, 4).T
    finding = assert_caught({"exp": lambda op, x, out: out}, torch.exp, on_device(4, 4), out=out)
    assert finding.kind == "unwritten-output"


@pytest.mark.parametrize(
    "spoil", [lambda y: y.nan_to_num_(), lambda y: y[0].fill_(torch.inf)], ids=["lost", "invented"]
)
def test_non_finite_values_out_of_place(spoil):
    x = torch.tensor([1.0, torch.nan, 2.0]).to("sim")
    assert assert_caught({"tanh": faults.spoiled(spoil)}, torch.tanh, x).kind == "non-finite"


@pytest.mark.parametrize("change", [torch.Tensor.double, torch.flatten], ids=["dtype", "shape"])
def test_wrong_metadata(change):
    assert assert_caught({"cos": lambda op, x: change(op(x))}, torch.cos, on_device(2, 3)).kind == "wrong-metadata"


def test_undeclared_write_of_running_statistics_is_lawful():
    assert_sound(torch.nn.BatchNorm1d(3), torch.randn(8, 3))


def test_asynchronous_copy_is_awaited(monkeypatch):
    pending = []

    def late_copy(op, target, source, non_blocking=False):
        pending.append(lambda: op(target, source))
        return target

    monkeypatch.setattr(torch.sim, "synchronize", lambda device: pending.pop()(), raising=False)
    report = checked_with({"copy_": late_copy}, torch.zeros(4).copy_, on_device(4), non_blocking=True)
    assert report.verdict == "exact"


def test_nothing_is_read_during_graph_capture(monkeypatch):
    x, reads = on_device(4), []
    monkeypatch.setattr(torch.sim, "is_current_stream_capturing", lambda: True, raising=False)
    report = checked_with({"_to_copy": lambda op, *args, **kwargs: reads.append(op)}, x.sin)
    assert not reads
    assert (report.verdict, report.findings[0].kind) == ("unchecked", "not-observable")


def test_change_of_shared_memory_counts_only_if_it_recurs_on_private_copies():
    shared = torch.randn(4).share_memory_()

    def another_process_writes(op, target, source, non_blocking=False):
        result = op(target, source)
        shared.add_(1)
        return result

    report = checked_with({"copy_": another_process_writes}, on_device(4).copy_, shared)
    assert [(each.verdict, each.kind) for each in report.findings] == [("unchecked", "inconclusive")]
    assert_caught({"copy_": faults.scaled(2)}, on_device(4).copy_, shared)


def test_faulty_copy_from_the_device_is_not_blamed_on_other_ops():
    def losing_the_tail(op, x, **options):
        result = op(x, **options)
        if options["device"].type == "cpu" and x.numel() > 50:
            result[-1] = 0
        return result

    x = on_device(100)
    report = checked_with({"_to_copy": losing_the_tail}, x.exp)
    assert [(each.verdict, each.op) for each in report.findings] == [
        ("bug", "aten._to_copy.default"),
        ("unchecked", "aten.exp.default"),
    ]


def test_call_too_large_for_the_host_is_unchecked(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=2**28))
    [finding] = checked(torch.ones(1).expand(2**27).sum).findings
    assert (finding.verdict, "memory" in finding.summary) == ("unchecked", True)


def test_tf32_switch_is_named_and_a_change_of_it_is_noticed():
    cut = variations.cut_operands()

    def following_the_switch(op, a, b):
        return cut(op, a, b) if torch.get_float32_matmul_precision() == "high" else op(a, b)

    def program(a, b):
        a @ b
        torch.set_float32_matmul_precision("high")
        a @ b

    try:
        finding = assert_caught(
            {"mm": following_the_switch}, program, on_device(8, 64), on_device(64, 8), verdict="imprecise"
        )
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (finding.count, finding.bits_lost) == (1, 13)
    assert "TF32" in finding.summary
    assert finding.switches[0].startswith("torch.backends.cuda.matmul.")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="uses x86's constant for rounding upward")
def test_rounding_mode_left_changed_is_named_and_kept():
    libm, x = ctypes.CDLL(None), torch.randn(100)
    libm.fesetround(0x800)
    try:
        report = checked(torch.mul, x, x)
        assert libm.fegetround() == 0x800
    finally:
        libm.fesetround(0)
    assert (report.verdict, report.findings[0].cause) == ("imprecise", "rounding-mode")


def test_flushing_is_imprecise_only_where_it_matters():
    tiny, mixed = torch.full((8,), 1e-30), torch.tensor([1e-30, 1.0])
    torch.set_flush_denormal(True)
    try:
        all_lost, negligible = checked(torch.mul, tiny, 1e-10), checked(torch.mul, mixed, 1e-10)
    finally:
        torch.set_flush_denormal(False)
    assert "set_flush_denormal" in all_lost.findings[0].switches[0]
    assert not accusations(negligible)


def test_a_library_function_may_flush_its_own_steps():
    torch.set_flush_denormal(True)
    try:
        report = checked(torch.log1p, torch.tensor([1.5e-38, 1.0] * 32))
    finally:
        torch.set_flush_denormal(False)
    assert report.verdict == "rounding"


def test_kernel_is_not_given_a_workspace_made_for_another_dtype():
    """oneDNN's float32 LSTM writes over the end of a bfloat16 workspace, which corrupts the program's heap."""
    op, calls = torch.ops.aten.mkldnn_rnn_layer_backward.default, []

    def record(called, types, args, kwargs):
        if called is op:
            calls.append(Observation(op, args, kwargs, STANDARD))
        return called(*args, **kwargs)

    with hooks.Mode(record).pushed():
        torch.nn.LSTM(4, 8)(torch.randn(5, 2, 4))[0].sum().backward()
    (observation,) = calls
    x = observation.before["input"].values
    with hooks.unobserved():
        assert observation.repeated({"input": x}).calls()[0].outputs[0].value.shape == x.shape
        with pytest.raises(NoJudgement, match="workspace"):
            observation.repeated({"input": x.astype("float64")})


def test_containers_memory_limit_counts_too(monkeypatch, tmp_path):
    for name, text in {"memory.max": 2**30, "memory.current": 2**30, "memory.stat": f"inactive_file {2**28}"}.items():
        (tmp_path / name).write_text(f"{text}\n")
    files = [(tmp_path, "memory.max", "memory.current", "inactive_file")]
    monkeypatch.setattr("ulprit.session.memory.CGROUPS", files)
    [finding] = checked(torch.ones(1).expand(2**27).sum).findings
    assert finding.kind == "check-failed" and "memory" in finding.summary


def test_result_in_an_earlier_results_memory_is_a_bug():
    buffer, x = torch.zeros(4), torch.rand(4).to("sim")
    kernels = {"sin": lambda op, given: buffer.copy_(op(given)).view(4)}
    assert assert_caught(kernels, lambda: x.sin() - (x + 1).sin()).kind == "aliased-output"


def test_memory_that_was_given_back_may_be_used_again():
    def program():
        kept = []
        for _ in range(50):
            kept.append(torch.ones(100).sin())
            kept[-1].untyped_storage().resize_(0)

    assert not checked(program).findings


def writing_next_door(buffer, is_neighbour, meanwhile=int):
    """A kernel for the first row. The second is written meanwhile: by a neighbour, or by the kernel itself."""

    def kernel(x):
        x.copy_(x.abs())
        meanwhile()
        (buffer if is_neighbour else x.as_strided((2, 8), (8, 1)))[1].add_(1)
        return x

    library = torch.library.Library("aten", "IMPL")
    library.impl("sign_", kernel, "CPU")
    try:
        return checked(buffer[0].sign_)
    finally:
        library._destroy()


@pytest.fixture
def only_own_threads(monkeypatch):
    """The test runner's threads may wake at any time."""
    every, earlier = threading.enumerate, set(threading.enumerate()) - {threading.current_thread()}
    monkeypatch.setattr(threading, "enumerate", lambda: [each for each in every() if each not in earlier])


@pytest.mark.filterwarnings("ignore")
def test_a_write_next_door_needs_proof_where_others_can_write(tmp_path, only_own_threads):
    mapped = torch.from_numpy(np.memmap(tmp_path / "shared", np.float32, "w+", shape=(2, 8))).fill_(1)
    assert writing_next_door(mapped, is_neighbour=True).verdict == "unchecked"
    assert writing_next_door(mapped, is_neighbour=False).findings[0].kind == "stray-write"
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        lent = torch.from_numpy(np.ones((2, 8), np.float32))
        assert not accusations(writing_next_door(lent, True, meanwhile=lambda: pool.submit(int).result()))
        time.sleep(0.2)  # a pool that sleeps throughout excuses nothing
        assert writing_next_door(lent, is_neighbour=True).verdict == "bug"
    assert writing_next_door(torch.ones(2, 8), is_neighbour=True).findings[0].kind == "stray-write"


def test_an_idle_daemon_thread_excuses_nothing(only_own_threads):
    x, done = torch.from_numpy(np.ones(3, np.float32)), threading.Event()
    threading.Thread(target=done.wait, daemon=True).start()
    try:
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("uniform_", lambda x, *args, **kwargs: x.fill_(7), "CPU")
            assert checked(x.uniform_).verdict == "bug"
    finally:
        done.set()


def test_a_custom_op_may_not_overwrite_an_input_that_it_returns():
    with torch.library._scoped_library("contracts", "DEF") as library:
        library.define("scale(Tensor x) -> Tensor")
        library.impl("scale", lambda x: x.mul_(2), "CPU")
        assert checked(torch.ops.contracts.scale, torch.ones(2)).findings[0].kind == "mutated-input"


def test_an_index_of_another_type_on_the_cpu():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("argmax", lambda x, *args: x.max(0).indices.int(), "CPU")
        assert checked(torch.arange(3.0).argmax).findings[0].kind == "wrong-metadata"
