"""What cannot be lifted, wrong usage, faulty kernels, and what a call leaves behind."""

import copy
import random
import subprocess
import sys
from collections import UserDict
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ported import changed, compared, found, ids, model
from torch import nn

import ulprit
from ulprit import simulator
from ulprit.commands.equivalent import sides
from ulprit.errors import UsageError
from ulprit.report.storage import load


def custom_gelu(name):
    return torch.library.custom_op(
        f"ported::{name}", lambda x: F.gelu(x), mutates_args=(), schema="(Tensor x) -> Tensor"
    )


UNKNOWN = custom_gelu("unknown")


def through_numpy(x):
    return torch.from_numpy(F.gelu(x).detach().float().numpy().copy()).to(x.dtype)


def into_empty_memory(x):
    result = torch.empty(x.shape)
    result.numpy()[...] = F.gelu(x).detach().float().numpy()
    return result.to(x.dtype)


@pytest.mark.parametrize("kernel", [lambda x: UNKNOWN(x), through_numpy, into_empty_memory])
def test_matching_resumes_after_what_cannot_be_lifted(kernel):
    candidate = changed(model(), "layers.0.feed", activation=kernel)
    report = compared(candidate, model(), ids())
    assert report.verdict == "unchecked" and "layers.0.feed" in report.answer.headline, str(report)
    report = compared(changed(candidate, "layers.1.first", eps=1e-6), model(), ids())
    assert [each[1] for each in found(report) if each[0] == "bug"] == ["layers.1.first"]


def test_a_registered_reference_is_lifted_in_a_kernels_place():
    ulprit.register_reference(kernel := custom_gelu("known"), F.gelu)
    assert compared(changed(model(), activation=lambda x: kernel(x)), model(), ids()).verdict == "rounding"


def test_a_number_that_goes_through_python_is_not_called_another_constant():
    report = compared(lambda x: x / x.norm().item(), lambda x: x / x.norm(), torch.randn(64).bfloat16())
    assert report.verdict == "unchecked" and "outside the framework" in str(report)


def test_random_draws_count_only_if_they_differ():
    dropping, x = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5)), torch.randn(16, 8)
    assert compared(copy.deepcopy(dropping), dropping, x).verdict == "rounding"
    assert "eval()" in compared(copy.deepcopy(dropping).eval(), dropping, x).findings[0].summary


def test_results_of_zero_prove_nothing():
    assert compared(lambda x: x.relu(), lambda x: x.relu() * 2, -torch.rand(8)).verdict == "unchecked"


@pytest.mark.parametrize("large", [sides.LARGE, 0])
def test_a_faulty_kernel_is_blamed_as_such(monkeypatch, large):
    def wrong_in_one_element(op, x):
        result = op(x)
        result[2, 3] += 0.01
        return result

    monkeypatch.setattr(sides, "LARGE", large)
    reference = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 8))
    candidate, x = copy.deepcopy(reference).to("sim"), torch.randn(32, 16)
    sound = compared(candidate, reference, x)
    assert sound.verdict == "rounding" and ("not checked one by one" in str(sound)) == (not large)
    with simulator.replaced({"tanh": wrong_in_one_element}):
        [finding] = compared(candidate, reference, x).findings
    assert (finding.op, finding.kind, finding.run) == ("aten.tanh.default", "wrong-result", "candidate")


def test_nothing_is_changed():
    class Counting(nn.Sequential):
        calls = 0

        def forward(self, x, history):
            self.calls += 1
            history.append(x.mul_(2).sum())
            return super().forward(x) + torch.rand(1)

    reference = Counting(nn.Linear(4, 4), nn.BatchNorm1d(4))
    before, x, history = copy.deepcopy(reference.state_dict()), torch.ones(3, 4).cumsum(0), []
    stream = torch.get_rng_state()
    assert compared(copy.deepcopy(reference), reference, x, history).verdict == "rounding"
    assert all(map(torch.equal, before.values(), reference.state_dict().values())) and reference.calls == 0
    assert torch.equal(stream, torch.get_rng_state()) and x[0, 0] == 1 and history == []


def test_keyword_and_nested_inputs_and_results():
    def function(batch, *, scale):
        return {"sum": batch["a"][0] + batch["b"], "more": [batch["b"] * scale], "count": 3}

    batch = UserDict(a=[torch.randn(4)], b=np.ones(4, np.float32))
    report = ulprit.equivalent(function, function, (batch,), {"scale": 0.3}, quiet=True)
    assert report.verdict in ("exact", "rounding") and "result['count'], a int" in str(report)
    assert ulprit.equivalent(function, function, {"batch": batch, "scale": 2}, quiet=True).verdict != "unchecked"


@pytest.mark.parametrize(
    ("candidate", "words"),
    [
        (
            lambda x: x.exp()[:, 1:],
            r"differ in shape: the candidate returns result \[4, 7\], and the reference result \[4, 8\]",
        ),
        (lambda x: x.exp()[1:], "differ in shape"),
        (lambda x: (x.exp(), x), "differ in number"),
        (lambda x, y: x, r"the candidate does not take these inputs \(args\[0\] torch.float32\[4, 8\]\).*'y'"),
        (lambda x: None, "returns no tensor"),
        (torch.ones(3), "must be a function or a module"),
    ],
)
def test_a_mismatch_names_its_cause(candidate, words):
    with pytest.raises(UsageError, match=words):
        compared(candidate, torch.exp, torch.randn(4, 8))


def test_inside_a_check_and_under_inference_mode():
    with ulprit.check(quiet=True) as outer, torch.inference_mode():
        report = compared(changed(model(), "layers.0.first", eps=1e-6), model(), ids())
    assert report.verdict == "bug" and outer.verdict == "rounding"


def test_the_report_is_saved_with_its_picture_and_opens_again(tmp_path):
    report = compared(changed(model(), "layers.1.first", eps=1e-6), model(), ids(), out=tmp_path)
    again = load(tmp_path / "report.json")
    assert again.findings == report.findings and again.facts == report.facts
    real, lifted = ([y for _, y in each.points] for each in again.sections[0].plots[0].curves)
    assert max(lifted[:8]) < -14 < -8 < lifted[-1] < -4 < real[-1]
    assert (tmp_path / "report.html").read_text().count("<polyline") == 2


def test_the_example(tmp_path):
    example = Path(__file__).parents[3] / "examples" / "port.py"
    done = subprocess.run([sys.executable, example], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "1e-6 here, 1e-5 there" in done.stderr and "tanh GELU here" in done.stderr


def test_nor_are_containers_rebound_data_shapes_and_other_random_streams():
    class Changing(nn.Linear):
        def forward(self, x):
            self.seen.append(1)
            self.weight.data = self.weight.data / 2
            return super().forward(x.unsqueeze_(0)) * len(self.seen) * random.random()

    module, x, stream = Changing(4, 4), torch.randn(4), random.getstate()
    module.seen, weight = [], module.weight.clone()
    assert compared(module, module, x).verdict == "rounding"
    assert module.seen == [] and torch.equal(module.weight, weight) and x.shape == (4,) and random.getstate() == stream


def test_rows_have_to_come_in_order_and_are_named():
    layer, x = nn.Linear(8, 8), torch.randn(10, 8)
    assert "the candidate's result for row 8 of the reference's 0 to 9" in str(
        compared(lambda x: layer(x[8:9]), layer, x)
    )
    with pytest.raises(UsageError, match="rows in their order"):
        compared(lambda x: layer(x[[5, 5, 1]]), layer, x)


def test_limits_that_follow_the_dtype_stay_those_of_the_real_run():
    x, largest = torch.tensor([1.0, 0.0, -0.0]), torch.finfo().max
    assert compared(lambda x: (1 / x).nan_to_num(), lambda x: (1 / x).clamp(-largest, largest), x).verdict == "exact"
