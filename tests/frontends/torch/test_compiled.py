"""The real faults of torch.compile are in the scoreboard's cases. Here a backend is made faulty on purpose."""

import gc
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from checking import accusations, checked
from torch.utils.checkpoint import checkpoint

import ulprit
from ulprit.frontends.torch.compiled import graph
from ulprit.frontends.torch.screening import planner
from ulprit.session import cadence


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


def compiled_calls(report):
    return sum(row["calls"] for row in report.to_json()["ops"] if row["op"] == "torch.compile" and row["method"])


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "dtype"), [("inductor", torch.bfloat16), ("aot_eager", torch.float32)])
def test_training_with_dropout_is_judged_and_keeps_its_bits(backend, dtype):
    def train():
        torch.manual_seed(0)
        layers = torch.nn.Linear(16, 32), torch.nn.BatchNorm1d(32), torch.nn.GELU(), torch.nn.Dropout()
        model = torch.nn.Sequential(*layers).to(dtype)
        fast = torch.compile(model, backend=backend)
        for _ in range(2):
            fast(torch.randn(8, 16, dtype=dtype)).square().sum().backward()
        return [*model.buffers(), *(each.grad for each in model.parameters()), torch.get_rng_state()]

    with ulprit.check(quiet=True) as report:
        results = train()
    assert not report.findings and compiled_calls(report) == 4, str(report)
    assert all(map(torch.equal, results, train()))


def test_a_kept_loss_keeps_nothing_of_its_check():
    function, weight = torch.compile(lambda x: x.tanh().sum(), backend="aot_eager"), torch.ones(8, requires_grad=True)
    with ulprit.check(quiet=True) as report:
        losses = [function(weight) for _ in range(3)]
        for loss in losses:
            loss.backward()
        gc.collect()
        assert not any(type(each) is graph._Call and each.eager.args[0].shape == (8,) for each in gc.get_objects())
    assert not report.findings and compiled_calls(report) == 6


def test_graph_breaks_dynamic_shapes_and_mutated_inputs():
    @torch.compile(backend="aot_eager", dynamic=True)
    def function(x, total):
        total += x.sum(0)
        torch._dynamo.graph_break()
        return x.softmax(-1) * x.shape[0]

    function(torch.randn(3, 5), torch.zeros(5))
    report = checked(lambda: [function(torch.randn(rows, 5), torch.zeros(5)) for rows in (3, 4, 9)])
    assert not report.findings and compiled_calls(report) == 6, str(report)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1), (torch.float64, 1e-50)])
def test_a_late_fault_in_a_large_graph_is_screened_out(monkeypatch, dtype, size):
    monkeypatch.setattr(graph, "FIRST_ELEMENTS", 0)
    monkeypatch.setattr(planner, "WARM_UP_ELEMENTS", 0)
    factors = iter([1, 1, 1, 1.001])
    function = torch.compile(torch.tanh, backend=lambda own, _: lambda x: [own(x)[0] * next(factors)])
    x = torch.randn(100, dtype=dtype) * size
    report = checked(lambda: [function(x) for _ in range(4)])
    assert [(each.op, each.count, each.calls) for each in accusations(report)] == [("torch.compile", 1, 4)]


@pytest.mark.parametrize("sizes", [(0.5, 0.5, 1e6, 0.5, 0.5), (1e6, 0.5, 0.5, 0.5, 0.5)])
def test_one_call_that_cancels_does_not_loosen_a_graphs_screen(monkeypatch, sizes):
    """The backend regroups a sum, which is lawful. In one call that changes the result by a hundredth."""
    monkeypatch.setattr(planner, "WARM_UP_ELEMENTS", 0)
    factors, x = iter([1, 1, 1, 1, 1.001]), torch.randn(100)
    regrouped = lambda x, y: [(x + (y - y * 1.0)) * next(factors)]  # noqa: E731
    function = torch.compile(lambda x, y: x + y - y * 1.0, backend=lambda *_: regrouped)
    report = checked(lambda: [function(x, torch.full((100,), size)) for size in sizes])
    assert [(each.op, each.count) for each in accusations(report)] == [("torch.compile", 1)]


def test_no_call_of_an_inconclusive_graph_counts_as_checked(monkeypatch):
    monkeypatch.setattr(planner, "WARM_UP_ELEMENTS", 0)
    monkeypatch.setattr(cadence, "FREE", 0)

    @torch.compile(backend="aot_eager")
    def chaos(x):
        for _ in range(40):
            x = 4 * x * (1 - x)
        return x

    x = torch.rand(100)
    report = checked(lambda: [chaos(x) for _ in range(30)])
    assert {each.method for each in report.screens if each.op == "torch.compile"} <= {"skipped"}
    assert report.coverage.unchecked == 30 and "torch.compile" not in report.missable


def test_a_backward_pass_does_not_bring_back_the_earlier_flushing():
    function, x = torch.compile(torch.sin, backend="aot_eager"), torch.randn(10, requires_grad=True)
    with ulprit.check(quiet=True):
        torch.set_flush_denormal(True)
        result = function(x)
        torch.set_flush_denormal(False)
        result.sum().backward()
    is_kept = torch.tensor(1e-40).mul(2).item() > 0
    torch.set_flush_denormal(False)
    assert is_kept


def test_a_graphs_check_leaves_another_threads_draws_alone():
    function, x = torch.compile(torch.tanh, backend="aot_eager"), torch.randn(100, requires_grad=True)
    drawn = []
    with ulprit.check(quiet=True):
        function(x).sum().backward()
        thread = threading.Thread(target=lambda: drawn.extend(torch.rand(4).tolist() for _ in range(300)))
        torch.manual_seed(0)
        thread.start()
        while thread.is_alive():
            function(x).sum().backward()
    torch.manual_seed(0)
    assert drawn == [torch.rand(4).tolist() for _ in range(300)]


def test_a_reference_inside_a_graph_may_wait_for_threads():
    def pooled(x: torch.Tensor) -> torch.Tensor:
        (thread := threading.Thread(target=x.sin, daemon=True)).start()
        thread.join(20)
        finished.append(not thread.is_alive())
        return x.sin()

    finished, op = [], torch.library.custom_op("compiled_test::pooled", pooled, mutates_args=())
    op.register_fake(torch.empty_like)
    ulprit.register_reference(op, pooled)
    checked(torch.compile(lambda x: op(x) + 1, backend="aot_eager"), torch.ones(3))
    assert len(finished) >= 2 and all(finished)


def test_a_checkpoint_with_dropout_is_no_bug_and_keeps_its_stream():
    function = torch.compile(
        lambda x: checkpoint(lambda own: F.dropout(own.sin()) * own, x, use_reentrant=False), backend="aot_eager"
    )

    def train():
        torch.manual_seed(0)
        function(x := torch.randn(64, requires_grad=True)).sum().backward()
        return x.grad, torch.get_rng_state()

    with ulprit.check(quiet=True, diagnose=0) as report:
        results = train()
    assert not accusations(report) and all(map(torch.equal, results, train()))


def test_a_mask_that_is_drawn_anew_is_not_taken_for_another_blocks_equal_one():
    def block(x):
        return x + x.tanh() * x.new_empty(2, 1).bernoulli_(0.5)

    def blocks(x):
        return checkpoint(block, checkpoint(block, x, use_reentrant=False), use_reentrant=False)

    function = torch.compile(blocks, backend="aot_eager")
    torch.manual_seed(0)
    with ulprit.check(quiet=True, diagnose=0) as report:
        for _ in range(40):
            function(torch.randn(2, 8, requires_grad=True)).sum().backward()
    assert [(each.verdict, each.count) for each in report.findings if each.op == graph.OP] == [("unchecked", 40)]


def test_what_a_budget_leaves_out_is_not_blamed_on_a_selection():
    function, x = torch.compile(torch.tanh, backend="aot_eager"), torch.randn(100)
    with ulprit.check(budget=0.001, quiet=True) as report:
        for _ in range(20):
            function(x)
    assert report.coverage.skipped >= 19 and not report.findings


def test_a_custom_op_without_a_reference_runs_once_and_leaves_the_graph_unchecked():
    calls = []

    @torch.library.custom_op("compiled_test::noted", mutates_args=())
    def noted(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x.clone()

    noted.register_fake(torch.empty_like)
    report = checked(torch.compile(lambda x: noted(x) + 1, backend="aot_eager"), torch.ones(3))
    assert len(calls) == 1 and any(
        each.op == "torch.compile" and each.kind == "no-reference" for each in report.findings
    )


@pytest.mark.slow
def test_a_planted_fault_gets_its_stage_its_op_and_a_repro(tmp_path):
    def function(x):
        hidden = F.relu(x.sin() * 2)
        return hidden.cos()

    planted = torch._inductor.config.patch({"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"})
    with planted, ulprit.check(quiet=True, out=tmp_path, diagnose=600) as report:
        torch.compile(function)(torch.randn(50))
    [finding] = report.findings
    assert (finding.stage, [each.op for each in finding.graph]) == ("code generation", ["relu"])
    assert finding.graph[0].where.code.startswith("hidden = F.relu") and "hidden" not in finding.script.script
    assert subprocess.run([sys.executable, tmp_path / finding.repro], capture_output=True).returncode == 1
    assert finding.script.reproduces and finding.script.values is None


@pytest.mark.parametrize("fault", ["inf", "nan"])
def test_a_repro_of_what_is_not_finite_lets_other_roundings_pass(fault):
    @torch._dynamo.register_backend(name=f"makes_{fault}")
    def backend(graph, _):
        return lambda x: [graph(x)[0].index_fill(0, torch.tensor(3), float(fault))]

    with ulprit.check(quiet=True, diagnose=5) as report:
        torch.compile(lambda x: x.tanh() * 2, backend=f"makes_{fault}")(torch.randn(8))
    assert "atol=1e+38" in report.findings[0].script.script


@pytest.mark.parametrize("stable", [True, False])
def test_only_a_stable_sort_has_to_keep_the_order_of_ties(stable):
    def backwards(x):
        return [39 - x.flip(0).sort(stable=True).indices]

    def order(x):
        return x.sort(stable=stable).indices

    keys = torch.randint(4, (40,), generator=torch.Generator().manual_seed(0)).float()
    assert not checked(torch.compile(order, backend="aot_eager"), keys).findings
    assert (checked(torch.compile(order, backend=lambda *_: backwards), keys).verdict == "bug") == stable
