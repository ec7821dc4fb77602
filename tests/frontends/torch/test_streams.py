"""Work that a simulated device has under way, outside of the calling thread's current stream."""

import threading
from types import SimpleNamespace

import pytest
import torch
from checking import checked_with

import ulprit
from ulprit import simulator
from ulprit.frontends.torch.runtime import captures
from ulprit.frontends.torch.screening import backlog, planner
from ulprit.frontends.torch.watcher import frontend


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_downloading", [True, False])
def test_a_download_that_lands_beside_an_output_is_no_stray_write(is_downloading):
    host, x = torch.zeros(2, 64), torch.randn(64).to("sim")
    landing = [host.untyped_storage()[:4]]

    def meanwhile(tensor):
        while landing:
            landing.pop().fill_(7)
        return torch.sigmoid(tensor, out=tensor)

    def program():
        host[0].copy_(x, non_blocking=is_downloading)
        host[1].sigmoid_()

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("sigmoid_", meanwhile, "CPU")
        [finding] = checked_with({}, program).findings
    assert finding.verdict == ("unchecked" if is_downloading else "bug")


def test_the_marker_has_landed_before_the_program_gets_its_memory(monkeypatch):
    queue = []

    def synchronize():
        while queue:
            torch.Tensor.fill_(*queue.pop())

    def queued(op, tensor, value):
        queue.append((tensor, value))
        return tensor

    stream, pending = SimpleNamespace(synchronize=synchronize), []
    monkeypatch.setattr(torch.sim, "current_stream", lambda _: stream, raising=False)
    checked_with({"fill_": queued}, lambda: pending.append((torch.empty(4, device="sim"), len(queue))))
    [(tensor, waiting)] = pending
    assert waiting == 0 and 0 < tensor.cpu().abs().max() < 1e-30


@pytest.fixture
def graph(monkeypatch):
    class Graph:
        def capture_begin(self):
            pass

        def capture_end(self):
            pass

    monkeypatch.setattr(planner, "WARM_UP_ELEMENTS", 0)
    monkeypatch.setattr(planner, "AUDIT_SHARE", 1e-9)
    captures.follow(Graph, lambda: frontend().pipeline.lock)
    yield (own := Graph())
    own.capture_end()


def test_every_kind_of_graph_is_followed():
    frontend()
    for each in torch.cuda.CUDAGraph, getattr(torch.accelerator, "Graph", torch.cuda.CUDAGraph):
        assert hasattr(each.capture_begin, "__wrapped__")


def test_a_capture_begins_only_between_two_checks(graph):
    with frontend().pipeline.lock:
        (beginning := threading.Thread(target=graph.capture_begin)).start()
        beginning.join(0.05)
        assert not captures.is_under_way()
    beginning.join()
    assert captures.is_under_way()


def test_screens_that_a_capture_keeps_unread_are_listed(graph):
    x = torch.randn(64, 64).to("sim")
    with ulprit.check(quiet=True, diagnose=0) as report:
        x.tanh(), x.tanh(), x.tanh()
        graph.capture_begin()
    assert (report.coverage.checked, report.coverage.unchecked) == (1, 2)


def test_a_call_that_was_kept_for_the_end_is_listed_and_not_read_during_a_capture(graph):
    x = torch.randn(64, 100).to("sim")
    with ulprit.check(quiet=True, diagnose=0) as report:
        for length in range(65, 92):
            x[:, :length].clone().tanh()
        frontend().settle()
        assert frontend().pipeline.screener.new_sizes
        graph.capture_begin()
    [finding] = (each for each in report.findings if each.op == "aten.tanh.default")
    assert (finding.kind, finding.device, report.coverage.unchecked) == ("not-observable", "sim:0", 0)


def test_no_thread_reads_the_device_during_a_capture(graph, monkeypatch):
    x = torch.randn(64, 64).to("sim")
    with ulprit.check(quiet=True, diagnose=0) as report:
        x.tanh(), x.tanh()
        assert frontend().pipeline.screener.backlog
        graph.capture_begin()
        monkeypatch.setattr(backlog, "LONGEST_SECONDS", 0)
        with simulator.device.counted() as traffic:
            loader = threading.Thread(target=lambda: (torch.ones(3).exp(), x.exp()))
            loader.start(), loader.join()
        graph.capture_end()
        x.sin()
    assert (traffic.reads, traffic.kernels) == (0, 1)
    assert [(each.op, each.kind) for each in report.findings] == [("aten.exp.default", "not-observable")]
    assert report.coverage.screened == 1 and "aten.sin.default" in report.checked_ops
