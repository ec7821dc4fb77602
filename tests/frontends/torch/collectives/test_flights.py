"""When a result is read, in a group of one rank. The streams are simulated."""

import inspect
import weakref
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from faulty_links import flip_a_bit, planted
from one_rank import check, outcome

import ulprit
from ulprit.frontends.torch.collectives import follower
from ulprit.frontends.torch.runtime import devices
from ulprit.frontends.torch.runtime.transparency import c10d
from ulprit.frontends.torch.screening import planner

pytestmark = pytest.mark.usefixtures("group")


def poll(work):
    while not work.is_completed():
        pass


@pytest.mark.parametrize(
    "wait",
    [
        lambda work: work.wait(),
        poll,
        lambda work: work.get_future().wait(),
        lambda work: work.get_future().then(lambda done: done.value()[0].numpy().fill(7)).wait(),
    ],
)
def test_a_result_is_read_before_the_program_can_overwrite_it_unseen(wait):
    x = torch.randn(5000)
    memory = x.numpy()
    with check() as report:
        wait(dist.all_reduce(x, async_op=True))
        memory.fill(7)
    assert outcome(report) == (1, [])


@pytest.mark.parametrize("is_written_unseen", [False, True])
def test_a_caller_that_waits_in_native_code(group, is_written_unseen):
    """Like DDP's reducer. The next op on the result shows the end, unless compiled code has written it first."""
    x = torch.randn(8)
    with check() as report:
        work = group.allgather([[x]], [torch.randn(8)])
        inspect.unwrap(dist.Work.wait)(work)
        if is_written_unseen:
            torch.autograd.graph.increment_version(x)
        x.view(2, 4)
    assert outcome(report)[0] == (not is_written_unseen)


def test_a_result_is_read_where_it_was_written():
    x = torch.randn(8)
    with check() as report:
        work = dist.all_reduce(x, async_op=True)
        x.data = torch.zeros(8)
        work.wait()
    assert outcome(report) == (1, [])


def test_a_write_before_the_wait_leaves_it_unchecked_but_not_one_beside_it():
    x = torch.randn(2, 8)
    with check() as report:
        works = [dist.all_reduce(row, async_op=True) for row in x]
        x[0].zero_()
        for work in works:
            work.wait()
    assert outcome(report) == (1, ["its tensors were written again before it was seen to end"])


def test_a_call_on_the_unfinished_result_of_one_that_was_left_out():
    x = torch.randn(8)
    with check(skip="allreduce_") as report:
        work = dist.all_reduce(x, async_op=True)
        dist.all_gather([torch.empty(8)], x)
        work.wait()
    assert outcome(report) == (
        0,
        ["left out by --only or --skip", "an earlier collective may still be writing its tensors"],
    )


def test_work_that_is_dropped_does_not_keep_its_tensor():
    with check() as report:
        x = torch.randn(8)
        storage = weakref.ref(x.untyped_storage())
        dist.all_reduce(x, async_op=True)
        del x
        for _ in range(3):
            dist.barrier()
            dist.all_reduce(torch.ones(1))
        assert storage() is None
    assert outcome(report) == (3, ["the program was not seen to wait for its result"])


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_functional_results_may_be_waited_for_in_any_order(group):
    with check() as report:
        results = [functional.all_gather_into_tensor_coalesced([torch.randn(8)], group)[0] for _ in range(4)]
        for each in reversed(results):
            each.add_(1)
    assert outcome(report) == (4, [])


def test_calls_in_a_coalescing_block_are_not_read(monkeypatch):
    """Gloo has no such blocks, so the backend's part is simulated."""
    block = type("Block", (), {"start": lambda self: None, "end": lambda self: None})
    monkeypatch.setattr(dist, "Block", block, raising=False)
    monkeypatch.setattr(c10d, "_DEFERRING", [("Block", "start", "end")])
    c10d.watch_deferrals()
    with check() as report:
        block().start()
        dist.all_reduce(torch.ones(2))
        block().end()
        dist.all_reduce(torch.ones(2))
    assert outcome(report) == (1, ["it only runs at the end of a coalescing block, which is not seen"])


@pytest.mark.parametrize("finishes", [True, False])
def test_on_a_simulated_stream_the_host_does_not_wait(monkeypatch, finishes):
    """As under NCCL, the call returns no work, and a copy of its result arrives later."""
    event, original = SimpleNamespace(query=lambda: False), torch.library.get_kernel("c10d::allreduce_", "CPU")

    def without_work(keys, *args):
        tensors, work = original.call_boxed(keys, *args)
        dist.Work.unbox(work).wait()
        return tensors, dist.Work.boxed(None)

    monkeypatch.setattr(devices, "current_stream", lambda _: SimpleNamespace(record_event=lambda: event))
    monkeypatch.setattr(follower, "LAST_SECONDS", 0.0)
    x = torch.randn(8)
    with torch.library._scoped_library("c10d", "IMPL") as library, check() as report:
        library.impl("allreduce_", without_work, "CPU", with_keyset=True)
        dist.all_reduce(x)
        x.zero_()
        assert outcome(report) == (0, [])
        event.query = lambda: finishes
    assert outcome(report) == ((1, []) if finishes else (0, ["its device had not finished it when the check ended"]))


def test_in_older_releases_the_caller_tells_the_reduction(group, monkeypatch):
    monkeypatch.setattr(c10d, "_tells_its_kind", lambda _: False)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    with check() as report:
        model(torch.ones(2)).sum().backward()
        dist.all_reduce(torch.ones(2), dist.ReduceOp.MAX)
        group.allreduce([torch.ones(2)]).wait()
    assert outcome(report) == (2, ["this release of PyTorch does not tell which reduction it is"])
    assert [each["verdict"] for each in report.to_json()["ops"] if each["reference"] == "ranks"] == [
        "exact",
        "rounding",
    ]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_what_cannot_be_judged_says_why():
    with check() as report:
        dist.all_reduce(torch.eye(2).to_sparse())
        with pytest.raises(RuntimeError, match="PREMUL_SUM"):
            dist.all_reduce(torch.ones(2), dist._make_nccl_premul_sum(0.5))
        dist.all_reduce_coalesced([torch.ones(2)] * 2)
    passed, reasons = outcome(report)
    assert passed == 0
    assert set(reasons) >= {
        "sparse_coo tensors are not supported",
        "PyTorch does not show the factor of PREMUL_SUM to a check",
        "its tensors overlap, which leaves its result undefined",
    }
    assert not report.own_failures


def test_a_folder_that_cannot_be_written_does_not_end_the_program(tmp_path):
    (tmp_path / "notes").touch()
    with check() as report:
        dist.all_reduce(x := torch.ones(2))
    assert x.tolist() == [1, 1]
    assert (outcome(report)[0], report.verdict) == (0, "unchecked")


def test_a_simulated_fault_under_a_budget_and_in_nested_checks():
    with planted("allreduce_", 0, after=flip_a_bit), check(budget=1000) as outer:
        with check(budget=1000) as inner:
            dist.all_reduce(torch.ones(8))
        dist.all_reduce(torch.ones(8))
    assert [each.coverage.verdicts["bug"] for each in (inner, outer)] == [1, 2]


def test_a_destroyed_group_leaves_no_file_open_and_no_folder(tmp_path):
    with check() as report:
        for _ in range(5):
            dist.all_reduce(torch.ones(2), group=(group := dist.new_group([0])))
            dist.destroy_process_group(group)
        assert not list((tmp_path / "notes").iterdir())
        assert not [each for each in psutil.Process().open_files() if each.path.startswith(str(tmp_path / "notes"))]
    assert outcome(report) == (5, [])


def test_the_summary_promises_no_more_of_a_large_reduction_at_full_depth(monkeypatch):
    monkeypatch.setattr(follower.Share, "takes", lambda *_: True)
    monkeypatch.setattr(planner, "WARM_UP_ELEMENTS", 0)
    x, y = torch.randn(5000), torch.randn(200, 200)
    with check() as alone:
        dist.all_reduce(x)
    with check(depth="auto") as mixed:
        dist.all_reduce(x)
        for _ in range(10):
            y @ y
    assert "1 only screened" in str(alone) and "--depth full" not in str(alone)
    assert "judges those too, except in large reductions" in str(mixed)
    assert "judges every element, except in large reductions" in str(mixed)


def test_a_collective_that_raises_says_so():
    with check() as report, pytest.raises(RuntimeError, match="BXOR"):
        dist.all_reduce(torch.ones(3), dist.ReduceOp.BXOR)
    assert outcome(report) == (0, ["the collective, or the wait for it, raised an error"])


@pytest.mark.parametrize("rest", ["unwritten", "written", "written unseen", "left out"])
def test_a_reduction_of_unwritten_memory_is_listed(rest):
    with ulprit.check(quiet=True, diagnose=0) as report:
        x = torch.empty(8)
        x[:4] = 1
        if rest == "written":
            x[4:] = 0
        if rest == "written unseen":
            x.numpy()[4:] = 0
        dist.all_reduce(x[:4] if rest == "left out" else x)
    assert [each.op for each in report.findings] == ["the input of c10d.allreduce_.default"] * (rest == "unwritten")


def test_a_collective_leaves_the_rest_of_its_buffer_known_as_unwritten():
    with ulprit.check(quiet=True, diagnose=0) as report:
        first, second, third = torch.empty(12).chunk(3)
        for bucket in first.fill_(1), second:
            dist.all_reduce(bucket)
        results = second + 1, third * 2 + 1
    found = [(each.op, each.verdict) for each in report.findings]
    assert found == [("aten.mul.Tensor", "bug"), ("the input of c10d.allreduce_.default", "unchecked")], results


def reduced_without_its_padding():
    padded = torch.empty(12)
    valid = padded[:8].fill_(1)
    padded.div_(2)
    dist.all_reduce(valid)
    return padded, valid


def test_padding_that_a_collective_leaves_out_is_no_bug():
    with ulprit.check(quiet=True, diagnose=0) as report:
        _, valid = reduced_without_its_padding()
    assert report.verdict != "bug" and valid.tolist() == [0.5] * 8


def test_padding_that_is_used_after_a_collective_is_a_bug():
    with ulprit.check(quiet=True, diagnose=0) as report:
        padded, _ = reduced_without_its_padding()
        padded[9].item()
    assert [each.op for each in report.findings if each.verdict == "bug"] == ["aten.div_.Tensor"]
