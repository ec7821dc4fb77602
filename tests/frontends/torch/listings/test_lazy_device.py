"""PyTorch's own lazy device, op by op and step by step."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import faulty_lazy
import pytest
import torch
from checking import accusations
from running import ULPRIT, report_in, run, write
from scoreboard import backend_program
from torch._lazy import mark_step

import ulprit
from ulprit.errors import UsageError
from ulprit.frontends.torch.listings import record, recorder
from ulprit.frontends.torch.watcher import frontend


def checked(depth, program):
    with ulprit.check(depth, quiet=True, diagnose=0) as report:
        return program(), report


def calls(report, op="lazy.step"):
    """On the lazy device. It runs its graphs by ops on the CPU, which are checked too."""
    return sum(each["calls"] for each in report.to_json()["ops"] if (each["op"], each["device"]) == (op, "lazy:0"))


def trained(name, count=2):
    torch.manual_seed(0)
    model, x = backend_program.MODELS[name]()
    return [each.cpu() for each in backend_program.trained(model.to("lazy"), x.to("lazy"), mark_step, count)]


def negated_tanh():
    y = (torch.linspace(-1, 1, 200).to("lazy") * 3).neg().tanh() + 1
    mark_step()
    return y


@pytest.mark.parametrize("name", ["perceptron", "convolutional"])
def test_steps_of_a_sound_model_pass_and_keep_their_bits(name):
    expected, (got, report) = trained(name), checked("steps", lambda: trained(name))
    assert not report.findings and calls(report) >= 2 and not calls(report, "aten.addmm.default"), str(report)
    assert all(map(torch.equal, got, expected))


def test_gradients_that_are_not_asked_for_are_not_read():
    _, report = checked("auto", lambda: trained("convolutional", 1))
    assert not report.findings, str(report)


def test_a_backward_op_has_its_forward_line():
    def program():
        y = torch.ones(3).to("lazy").requires_grad_().sigmoid()
        y.sum().backward()

    with ulprit.check(quiet=True, skip="sigmoid_backward") as report:
        program()
    assert [each.where.code.endswith("sigmoid()") for each in report.findings] == [True]


@pytest.mark.parametrize("depth", ["auto", "steps"])
def test_a_model_with_dropout_passes(depth):
    _, report = checked(depth, lambda: trained("with_dropout"))
    assert not report.findings and calls(report, "aten.native_dropout.default") == 2, str(report)


def test_views_writes_and_reads_within_a_step():
    def program():
        x, scale = torch.ones(3, 4, device="lazy"), torch.tensor(2.0)
        x[0] += torch.arange(4, device="lazy").float().exp()
        x[1, :2] = 3
        y = x * scale
        scale.add_(1)
        first, kept = y.sum().item(), y[y > 4]
        x.t().mul_(kept.mean())
        mark_step()
        return first, x.cpu().tolist()

    expected, (got, report) = program(), checked("steps", program)
    assert got == expected and not report.findings and calls(report), str(report)


@pytest.mark.parametrize(("depth", "op"), [("auto", "aten.tanh.default"), ("steps", "lazy.step")])
def test_a_wrong_op_is_found_either_way(depth, op):
    with faulty_lazy.planted(faulty_lazy.wrong_tanh):
        _, report = checked(depth, negated_tanh)
    assert report.verdict == "bug" and [each.op for each in accusations(report)] == [op], str(report)


@pytest.mark.parametrize(("depth", "verdict"), [("auto", "rounding"), ("steps", "bug")])
def test_only_a_whole_step_shows_a_fault_of_fusion(depth, verdict):
    with faulty_lazy.planted(faulty_lazy.wrongly_fused_tanh):
        _, report = checked(depth, negated_tanh)
    assert report.verdict == verdict and ("--depth steps" in str(report)) == (depth == "auto"), str(report)


def test_a_value_is_judged_when_it_is_read_and_one_that_is_dropped_never():
    x = torch.linspace(0, 1, 200).to("lazy")
    with faulty_lazy.planted(faulty_lazy.wrong_tanh):
        assert checked("steps", lambda: x.tanh().sum().item())[1].verdict == "bug"
        _, report = checked("steps", lambda: (x.tanh().shape, x.exp(), mark_step()))
    assert not report.findings and calls(report) == 1, str(report)


def test_running_statistics_that_each_read_updates_again():
    """A real fault."""

    def program():
        norm = torch.nn.BatchNorm1d(20).to("lazy")
        y = norm(torch.randn(8, 20).add(3).to("lazy"))
        y.sum().item()
        z = y * 2
        mark_step()
        return norm, z

    _, report = checked("steps", program)
    assert report.verdict == "bug" and "running_" in str(report), str(report)


def test_a_step_that_keeps_failing_is_judged_ever_less_often():
    with faulty_lazy.planted(faulty_lazy.wrong_tanh):
        _, report = checked("steps", lambda: [negated_tanh() for _ in range(10)])
    assert [each.count for each in accusations(report)] == [4] and report.coverage.skipped == 6, str(report)


def test_a_step_is_judged_whichever_thread_has_made_its_ops():
    def program():
        with ThreadPoolExecutor(1) as pool:
            y = pool.submit(lambda: torch.linspace(-1, 1, 200).to("lazy").neg().tanh() + 1).result()
        mark_step()
        return y

    with faulty_lazy.planted(faulty_lazy.wrong_tanh):
        _, report = checked("steps", program)
    assert [(each.op, each.verdict) for each in report.findings] == [("lazy.step", "bug")], str(report)


@pytest.mark.parametrize("read", [str, id])
def test_results_that_the_program_has_dropped_are_let_go(monkeypatch, read):
    monkeypatch.setattr(record, "MOST_UNSWEPT", 10**6 if read is str else 8)

    def program():
        x = torch.ones(4).to("lazy")
        for _ in range(12):
            read(x.sin().cos())
        return len(frontend()._steps._recorders[x.device]._record.tensors)

    assert checked("steps", program)[0] <= 5


def test_printing_what_only_wraps_a_lazy_tensor_does_no_harm():
    def program():
        return torch.func.grad(lambda x: (str(x * 2), x.sin().sum())[1])(torch.zeros(3).to("lazy")).tolist()

    gradient, report = checked("steps", program)
    assert gradient == [1, 1, 1] and not report.own_failures, str(report)


def test_printing_what_was_made_past_the_dispatcher_is_no_pass():
    _, report = checked("steps", lambda: str(torch.nn.Parameter(torch.ones(3).to("lazy").tanh())))
    assert [each.summary for each in report.findings] == [recorder.MADE_UNSEEN]


def test_a_step_ends_on_the_device_that_it_names():
    def program():
        y = torch.linspace(-1, 1, 200).to("lazy:1").neg().tanh() + 1
        mark_step("lazy:1")
        return y

    with faulty_lazy.planted(faulty_lazy.wrong_tanh):
        assert checked("steps", program)[1].verdict == "bug"


def test_a_step_without_an_end_is_cut(monkeypatch):
    monkeypatch.setattr(recorder, "MOST_LINES", 5)

    def program():
        x = torch.ones(3).to("lazy")
        for _ in range(20):
            x = x.sin()
        return x

    _, report = checked("steps", program)
    assert not report.findings and calls(report) == 4, str(report)


def test_steps_take_no_budget():
    with pytest.raises(UsageError, match="budget"), ulprit.check("steps", budget=5):
        pass


@pytest.mark.slow
@pytest.mark.parametrize(("depth", "fault"), [("auto", "wrong_tanh"), ("steps", "wrongly_fused_tanh")])
def test_a_fault_gets_its_ops_and_a_repro(tmp_path, depth, fault):
    source = "import torch\ny = (torch.randn(20, 10).to('lazy').sin() * 3).neg().tanh() + 1\ntorch._lazy.mark_step()"
    path = os.pathsep.join([str(Path(faulty_lazy.__file__).parent), os.environ.get("PYTHONPATH", "")])
    sound = {**os.environ, "PYTHONPATH": path}
    options = f"--depth={depth}", "--import=faulty_lazy", write(tmp_path, source)
    done = run(tmp_path, *options, diagnose=120, env=sound | {"FAULT": fault})
    [finding] = report_in(tmp_path)["findings"]
    if depth == "steps":
        assert [each["op"] for each in finding["graph"]] == ["aten.neg.default", "aten.tanh.default"], done.stderr
        assert "compiled together" in done.stderr
    script = [sys.executable, tmp_path / "ulprit-report" / finding["repro"]]
    assert [subprocess.run(script, env=each).returncode for each in (sound | {"FAULT": fault}, sound)] == [1, 0]


@pytest.mark.slow
def test_qualify_and_probe(tmp_path):
    cases = [f"--case={each}/float32/0" for each in ("ops/mm", "soak/mm", "ops/tanh", "ops/layer_norm")]
    for command in (["qualify", *cases], ["probe"]):
        done = subprocess.run([*ULPRIT, *command, "--device=lazy"], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0 and not report_in(tmp_path)["findings"], done.stderr
    assert report_in(tmp_path)["probe"]["matmul"]["float32"]["operand_bits"] == 24


def test_a_step_goes_on_through_the_view_in_a_batched_product():
    x, weight = torch.randn(2, 5, 8).to("lazy"), torch.randn(8, 8).to("lazy")
    with faulty_lazy.planted(faulty_lazy.wrong_tanh):
        assert checked("steps", lambda: (x.tanh() @ weight + 1).cpu())[1].verdict == "bug"


def test_a_bit_cast_is_judged_by_itself():
    _, report = checked("steps", lambda: ((torch.randn(20).to("lazy") * 3).view(torch.int32) & 255).cpu())
    assert not report.findings and calls(report, "aten.view_copy.dtype") == 1, str(report)


def test_a_lawful_freedom_of_one_op_is_no_fault_of_the_step():
    """A simulated device that saturates what is beyond an integer's range, which is not specified."""

    def saturating(x, **options):
        x = x.clamp(0, 255) if options.get("dtype") is torch.uint8 else x
        return plain.call_boxed(torch._C.DispatchKeySet(torch._C.DispatchKey.Lazy), x, **options)

    if not hasattr(torch.library, "get_kernel"):
        pytest.skip("this release cannot wrap a kernel")
    plain, x = torch.library.get_kernel("aten::_to_copy", "Lazy"), torch.linspace(-1, 2, 200).to("lazy")
    with faulty_lazy.planted(saturating, "_to_copy"):
        got, report = checked("steps", lambda: ((x * 255).to(torch.uint8) // 2).cpu())
    assert got[0] == 0 and not accusations(report), str(report)


def test_ops_before_a_tensor_that_is_made_past_the_dispatcher_are_no_pass():
    x = torch.linspace(0, 1, 200).to("lazy")
    with faulty_lazy.planted(faulty_lazy.wrong_tanh):
        _, report = checked("steps", lambda: (x.tanh().as_subclass(torch.Tensor) + 1).cpu())
    assert "made past the dispatcher" in str(report), str(report)


def test_a_program_that_never_ends_a_step_leaves_nothing_behind():
    def program():
        for _ in range(10):
            (torch.randn(4).to("lazy") * torch.tensor(2.0)).sum().item()
        return frontend()._steps._recorders[torch.device("lazy:0")]._record

    record, report = checked("steps", program)
    assert len(record.lines) <= 2 and len(record.given) <= 2 and calls(report) == 10


@pytest.mark.parametrize("depth", ["auto", "steps"])
def test_tensors_that_a_lazy_one_makes_elsewhere(depth):
    if not hasattr(torch.library, "get_kernel"):
        pytest.skip("this release cannot wrap a kernel")

    def program():
        y = torch.ones(4).to("lazy") * 3
        return y.to("meta").shape, ((y.new_ones(4, device="cpu") * 2).to("lazy") + y).cpu().tolist()

    got, report = checked(depth, program)
    assert got == program() and not report.findings, str(report)


def test_a_tensor_that_is_only_printed_is_judged():
    x = torch.linspace(0, 1, 200).to("lazy")
    with faulty_lazy.planted(faulty_lazy.wrong_tanh):
        text, report = checked("steps", lambda: repr(x.tanh()))
    assert report.verdict == "bug" and text.startswith("tensor("), str(report)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("depth", ["auto", "steps"])
def test_an_op_that_the_device_cannot_differentiate_is_listed(depth):
    x = torch.randn(3, 4).to("lazy").requires_grad_()
    _, report = checked(depth, lambda: (x.std(-1).sum().backward(), mark_step()))
    is_lost = x.grad is None  # as in PyTorch 2.11 and 2.13, and not in 2.9
    assert [each.op for each in report.findings] == ["the gradient of aten.std.dim"] * is_lost
    assert not checked(depth, lambda: (torch.no_grad()(x.std)(-1), x.var(-1), mark_step()))[1].findings


def test_a_wider_result_is_in_doubt_only_where_the_call_may_be_in_place():
    x = torch.randn(4).to("lazy", torch.bfloat16)
    with faulty_lazy.planted(lambda each: each.float().cpu().tanh().to("lazy")):
        [finding] = checked("auto", lambda: x.clone().tanh_())[1].findings
    assert finding.verdict == "unchecked" and "in place" in finding.summary
    with faulty_lazy.planted(lambda each: each.cpu().tanh().to("lazy", torch.bfloat16)):
        assert checked("auto", x.float().tanh)[1].verdict == "bug"
