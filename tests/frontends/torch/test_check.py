"""ulprit.check, ulprit.register_reference and what a finding tells."""

import json
import signal
from dataclasses import replace

import pytest
import torch
from checking import accusations, assert_caught, checked, checked_with
from torch import nn

import ulprit
from ulprit import simulator
from ulprit.frontends.torch.calls import observation
from ulprit.frontends.torch.runtime.schema import describe_op
from ulprit.judging.judge import Judge
from ulprit.simulator import faults


def test_report_is_current_inside_the_block_and_complete_after_an_exception(tmp_path, capsys):
    with pytest.raises(KeyError), ulprit.check(out=tmp_path) as report:
        assert report.verdict == "unchecked"
        (torch.ones(4) + 1).view(2, 2)
        assert report.verdict == "exact"
        raise KeyError
    torch.ones(4)
    assert (report.coverage.calls, report.coverage.checked, report.coverage.unchecked) == (3, 2, 0)
    assert json.loads((tmp_path / "report.json").read_text())["verdict"] == "exact"
    assert capsys.readouterr().err.startswith("ulprit: no bug. 2 calls checked, all exact.")


def test_nested_checks_each_see_their_own_span_and_selection():
    with ulprit.check(quiet=True) as outer:
        x = torch.ones(2)
        with ulprit.check(quiet=True, only="aten.add") as inner:
            x * 2 + 1
    assert (outer.coverage.checked, inner.coverage.checked, inner.coverage.unchecked) == (3, 1, 1)


def test_unknown_depth():
    with pytest.raises(ValueError, match="'auto', 'full' or 'steps'"), ulprit.check(depth="deep"):
        pass


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(4, 4), nn.Tanh()])

    def forward(self, x):
        x = self.blocks[0](x)
        return self.blocks[1](x)


@pytest.mark.parametrize(("op", "backward_of"), [("tanh", None), ("tanh_backward", "TanhBackward0")])
def test_finding_names_the_forward_line_and_module(op, backward_of):
    model = Model().to("sim")
    finding = assert_caught(
        {op: faults.scaled(1.1)}, lambda: [model(torch.randn(3, 4).to("sim")).sum().backward() for _ in range(2)]
    )
    assert (finding.where.code, finding.module) == ("return self.blocks[1](x)", "Model.blocks.1 (Tanh)")
    assert (finding.backward_of, finding.device, finding.count, finding.calls) == (backward_of, "sim:0", 2, 2)
    assert finding.inputs[0].endswith(("float32[3, 4]", "strides (0, 0)"))
    assert finding.example.error_over_allowance > 1000


def test_one_bad_op_does_not_taint_the_next():
    x = torch.randn(8).to("sim")
    assert [each.op for each in accusations(checked_with({"exp": faults.scaled(2)}, lambda: x.exp().log().sum()))] == [
        "aten.exp.default"
    ]


@pytest.mark.parametrize("error", [ZeroDivisionError("inside"), MemoryError()])
def test_failure_inside_the_checker_leaves_the_call_unchecked(monkeypatch, error):
    def failing(*args):
        raise error

    monkeypatch.setattr(Judge, "of_call", failing)
    with ulprit.check(quiet=True) as report:
        result = torch.ones(2)
    assert result.tolist() == [1, 1]
    assert (report.verdict, report.findings[0].kind) == ("unchecked", "check-failed")


def test_exception_from_the_programs_signal_handler_gets_through(monkeypatch):
    def time_is_up(number, frame):
        raise TimeoutError

    monkeypatch.setattr(Judge, "of_call", lambda *args: signal.raise_signal(signal.SIGUSR1))
    earlier = signal.signal(signal.SIGUSR1, time_is_up)
    try:
        with pytest.raises(TimeoutError):
            checked(torch.ones, 2)
    finally:
        signal.signal(signal.SIGUSR1, earlier)


def test_error_of_the_op_itself_is_the_programs():
    with pytest.raises(RuntimeError, match="must match the size"):
        checked(torch.add, torch.ones(2), torch.ones(3))


@torch.library.custom_op("checking::rms_norm", mutates_args=())
def rms_norm(x: torch.Tensor, eps: float, lose_eps: bool = False) -> torch.Tensor:
    wide = x.float()
    return (wide / (wide.square().mean(-1, keepdim=True) + (0 if lose_eps else eps)).sqrt()).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_custom_op_against_its_registered_reference(dtype):
    ulprit.register_reference(
        rms_norm, lambda x, eps, lose_eps=False: x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    )
    x = torch.randn(64, 256).to(dtype)
    sound = checked(rms_norm, x, 0.5)
    assert (sound.findings, sound.coverage.references) == ([], {"registered": 1})
    assert checked(rms_norm, x, 0.5, True).verdict == "bug"
    assert checked(rms_norm, x, 1e-4, True).verdict == ("bug" if dtype == torch.float32 else "rounding")


def test_custom_op_without_a_reference_is_unchecked_but_keeps_its_contract():
    @torch.library.custom_op("checking::unknown", mutates_args=())
    def unknown(x: torch.Tensor, spoil: bool) -> torch.Tensor:
        return (x.mul_(2) if spoil else x).clone()

    assert "register_reference" in checked(unknown, torch.ones(2), False).findings[0].summary
    assert checked(unknown, torch.ones(2), True).findings[0].kind == "mutated-input"


@pytest.mark.parametrize(("op", "reference"), [("no_namespace", abs), (abs, abs), ("aten::add", abs), ("my::op", 3)])
def test_reference_that_cannot_be_registered(op, reference):
    with pytest.raises(ValueError, match=r"custom op|must be a function"):
        ulprit.register_reference(op, reference)


@pytest.mark.parametrize(
    ("op", "function", "reference"),
    [("silu", nn.functional.silu, "decomposition"), ("mm", lambda x: x @ x, "replay")],
)
def test_op_without_a_rule(monkeypatch, op, function, reference):
    def without_rule(overload):
        schema = describe_op(overload)
        return replace(schema, rule=None) if schema.base == op else schema

    monkeypatch.setattr(observation, "describe_op", without_rule)
    if reference == "replay":
        monkeypatch.setattr("ulprit.frontends.torch.runtime.hooks.decomposition_of", lambda op: None)
    x = torch.randn(16, 16).to(simulator.NAME)
    sound = checked(function, x)
    assert (sound.findings, sound.coverage.references) == ([], {reference: 1})
    assert checked_with({op: faults.scaled(1.01)}, function, x).verdict == "bug"
    assert checked_with({op: faults.scaled(1.0001)}, function, x).verdict == "unchecked"


def test_clean_run_says_how_close_each_op_and_module_came(tmp_path):
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU()), torch.randn(8, 64)
    with ulprit.check(quiet=True, out=tmp_path) as report:
        model(x)
    ops, modules = report.closeness["ops"], report.closeness["modules"]
    assert 0 < ops["aten.addmm.default"] == modules["Sequential.0 (Linear)"] < 1
    assert ops["aten.relu.default"] == modules["Sequential.1 (ReLU)"] == 0
    assert "Sequential.0 (Linear)" in (tmp_path / "report.html").read_text().replace("<wbr>", "")
