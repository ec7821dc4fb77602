"""What differs on a device, all of it simulated on gloo: futures that are done at once, streams and captures."""

import gc
import inspect
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from faulty_links import flip_a_bit, planted
from one_rank import check, outcome

from ulprit.frontends.torch.collectives import flights, follower, reading
from ulprit.frontends.torch.collectives.flight import Flight
from ulprit.frontends.torch.runtime import devices, draining
from ulprit.frontends.torch.watcher import frontend

pytestmark = pytest.mark.usefixtures("group")
NOT_AWAITED = "the program was not seen to wait for its result"


@pytest.fixture
def done_at_once(monkeypatch):
    """An all-reduce's future, as NCCL gives it."""
    monkeypatch.setattr(Flight, "is_on_the_host", False)

    def future(tensor):
        inspect.unwrap(dist.Work.wait)(work := dist.all_reduce(tensor, async_op=True))
        return work.get_future()

    return future


class Stream:
    def __init__(self):
        self.awaited, self.has_finished = [], True

    def record_event(self):
        return SimpleNamespace(query=lambda: self.has_finished, stream=self)

    def wait_event(self, event):
        self.awaited.append(event.stream)


@pytest.fixture
def streams(monkeypatch):
    """The last is the current one."""
    streams = [Stream()]
    monkeypatch.setattr(devices, "current_stream", lambda _: streams[-1])
    return streams


@pytest.mark.parametrize(
    "use",
    [
        lambda future, write: write(future.wait()),
        lambda future, write: future.then(write).wait(),
        lambda future, write: future.add_done_callback(write),
        lambda future, write: write(torch.futures.wait_all([future])),
        lambda future, write: write(torch.futures.collect_all([future]).wait()),
    ],
)
def test_an_extension_may_write_the_result_of_a_future(done_at_once, use):
    x = torch.randn(8)
    memory = x.numpy()
    with check() as report:
        use(done_at_once(x), lambda _: memory.fill(7))
        assert x.sum() == 56
    assert outcome(report) == (1, [])


def test_an_extension_may_write_a_result_after_a_barrier():
    x = torch.randn(8)
    memory = x.numpy()
    with check() as report:
        work = dist.all_reduce(x, async_op=True)
        dist.barrier()
        memory.fill(7)
        work.wait()
    assert outcome(report) == (1, [])


@pytest.mark.parametrize("has_a_future", [False, True])
def test_a_triton_kernel_may_write_a_result_whose_end_was_learnt_unseen(done_at_once, has_a_future):
    kernels = pytest.importorskip("triton_kernels")
    if not kernels.IS_INTERPRETED:
        pytest.skip("gloo's tensors are on the host here")
    x = torch.randn(8)
    with check(only="*c10d*") as report:
        handle = done_at_once(x) if has_a_future else dist.all_reduce(x, async_op=True)
        inspect.unwrap(type(handle).wait)(handle)
        kernels.added(x, x, x)
        handle.wait()
    passed, reasons = outcome(report)
    assert (passed, report.coverage.verdicts.get("bug")) == (has_a_future, None)
    assert ("a kernel took its memory before it was seen to end" in reasons) != has_a_future


def alive(call, times):
    storages = []
    for _ in range(times):
        storages.append(weakref.ref((x := torch.ones(1000)).untyped_storage()))
        call(x)
    del x
    gc.collect()
    return sum(each() is not None for each in storages)


def test_futures_do_not_keep_their_tensors(done_at_once):
    with check(only="*c10d*") as report:
        assert alive(lambda x: done_at_once(x).wait(), 20) <= 1  # gloo's worker may still have the last
        assert alive(done_at_once, 20) <= 2
    passed, reasons = outcome(report)
    assert passed == 20 and NOT_AWAITED in reasons


def test_native_callers_get_some_calls_to_take_their_results(group):
    def unseen(x):
        inspect.unwrap(dist.Work.wait)(group.allreduce([x]))

    with check(only="*c10d*") as report:
        unseen(x := torch.ones(2))
        unseen(torch.ones(2))
        x.view(-1)
        assert alive(unseen, 30) <= flights.GRACE + 2
    assert outcome(report)[0] == 1


def test_the_bytes_of_results_that_may_still_be_wanted_are_limited(done_at_once, monkeypatch):
    """Each has a view, which native code might hold."""
    monkeypatch.setattr(flights, "MOST_HELD", 10_000)

    def with_a_view(x):
        x.tail = x.detach()[1:]
        done_at_once(x)

    with check(only="*c10d*"):
        assert 3 <= alive(with_a_view, 20) <= 4


def test_ddp_has_all_its_buckets_judged_whatever_their_size(monkeypatch):
    monkeypatch.setattr(flights, "MOST_HELD", 0)
    monkeypatch.setattr(flights, "GRACE", 0)
    monkeypatch.setattr(follower, "LOOK_SECONDS", 0.0)
    monkeypatch.setattr(follower, "BUSIEST", float("inf"))
    layers = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(12)))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1e-6)
    for _ in range(2):
        model(torch.ones(4)).sum().backward()
    with check(only="*c10d*") as report:
        model(torch.ones(4)).sum().backward()
    passed, reasons = outcome(report)
    assert passed > 10 and NOT_AWAITED not in reasons


def test_no_wait_is_added_to_a_capture(done_at_once, monkeypatch):
    waits = []
    monkeypatch.setattr(flights, "_wait_for", waits.append)
    with check() as report:
        future = done_at_once(x := torch.ones(2))
        with monkeypatch.context() as capture:
            capture.setattr(devices, "is_capturing", lambda _: True)
            x.view(-1)
        future.wait()
    assert not waits
    assert "it was waited for while a device graph was captured" in outcome(report)[1]


def test_a_queued_copy_keeps_its_memory_from_other_streams(streams, monkeypatch):
    recorded = []
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda x, stream: recorded.append((x.data_ptr(), stream)))
    with check() as report:
        dist.all_reduce(x := torch.randn(8))
    assert (recorded, outcome(report)) == ([(x.data_ptr(), streams[0])], (1, []))


@pytest.mark.parametrize("goes_on", [lambda future, x: future.wait(), lambda future, x: x.zero_()])
def test_another_stream_follows_a_copy_that_a_callback_has_queued(streams, done_at_once, goes_on):
    with check() as report:
        future = done_at_once(x := torch.randn(8))
        streams.append(side := Stream())
        side.has_finished = False
        future.then(lambda _: streams.pop())
        goes_on(future, x)
        side.has_finished = True
    assert (set(streams[0].awaited), outcome(report)) == ({side}, (1, []))


def test_copies_come_in_chunks_of_one_size(streams, monkeypatch):
    monkeypatch.setattr(reading, "CHUNK_BYTES", 64)
    sizes, read = [], reading.read
    monkeypatch.setattr(reading, "read", lambda x, keep: sizes.append(x.nbytes) or read(x, keep))
    with check() as report:
        dist.all_reduce(torch.randn(3, 2, 5, 5).to(memory_format=torch.channels_last)[1:])
        assert sizes == [400, *[64] * 6, 16]
        dist.all_reduce(torch.empty(0))
        with planted("allreduce_", 0, after=flip_a_bit):
            dist.all_reduce(torch.ones(100))
    assert outcome(report) == (2, ["rank 0 got a wrong sum"])


@pytest.mark.parametrize(("depth", "passed"), [("auto", 2), ("full", 3)])
def test_pinned_memory_is_limited_at_the_default_depth(streams, monkeypatch, depth, passed):
    monkeypatch.setattr(flights, "MOST_PINNED", 80)
    monkeypatch.setattr(follower.Share, "takes", lambda *_: True)
    streams[0].has_finished = False
    with check(depth=depth) as report:
        for _ in range(3):
            dist.all_reduce(torch.ones(10))
        streams[0].has_finished = True
    assert outcome(report)[0] == passed
    assert [each.kind for each in report.findings] == ["too-large"] * (3 - passed)


def locks_are_free():
    """As another thread finds them."""
    free = []

    def look():
        for lock in (frontend().pipeline.lock, frontend().collectives._lock):
            if lock.acquire(blocking=False):
                lock.release()
                free.append(lock)

    (thread := threading.Thread(target=look)).start()
    thread.join()
    return len(free) == 2


def test_a_collective_waits_for_its_device_under_no_lock(monkeypatch):
    """The device has no streams, so reading its result waits too."""
    free, read = [], reading.read
    monkeypatch.setattr(reading.Download, "blocks", True)
    monkeypatch.setattr(devices, "wait_for", lambda _: free.append(locks_are_free()))
    monkeypatch.setattr(reading, "read", lambda x, keep: free.append(locks_are_free()) or read(x, keep))
    x = torch.randn(8)
    with check() as report:
        dist.all_reduce(x)
    assert (free, outcome(report)) == ([True] * 3, (1, []))


def test_a_result_is_unchecked_if_another_thread_goes_on_while_it_is_read(monkeypatch):
    def overtaken(download):
        (thread := threading.Thread(target=lambda: (work.wait(), memory.fill(7)))).start()
        thread.join()
        fetch(download)

    fetch, x = reading.Download.fetch, torch.randn(8)
    memory = x.numpy()
    monkeypatch.setattr(reading.Download, "blocks", True)
    monkeypatch.setattr(reading.Download, "fetch", overtaken)
    with check() as report:
        (work := dist.all_reduce(x, async_op=True)).wait()
    assert outcome(report) == (0, ["another thread went on with its result while that was read"])


@pytest.mark.parametrize("options", [{}, {"depth": "auto"}, {"budget": 1000}])
@pytest.mark.parametrize("op", [torch.exp, torch.nonzero])
def test_after_a_collective_an_op_first_waits_under_no_lock(monkeypatch, options, op):
    x, free = torch.randn(8), []
    with check(**options):
        dist.all_reduce(x)
        monkeypatch.setattr(devices, "wait_on", lambda _: free.append(locks_are_free()))
        op(x)
    assert free[0]


def test_only_ops_that_make_the_host_wait_are_drained_for():
    aten, x, other = torch.ops.aten, torch.ones(2), torch.ones(2, device="meta")
    calls = [
        (aten._local_scalar_dense.default, [x], {}, True),
        (aten.index.Tensor, [x, [x > 0]], {}, True),
        (aten.index.Tensor, [x, [x.long()]], {}, False),
        (aten.index_put_.default, [x, [x > 0], x], {}, True),
        (aten._to_copy.default, [other], {"device": devices.HOST}, True),
        (aten._to_copy.default, [other], {"dtype": torch.half}, False),
        (aten.copy_.default, [x, other], {}, True),
        (aten.copy_.default, [x, other, True], {}, False),
        (aten.exp.default, [x], {}, False),
    ]
    assert [bool(draining.awaited_by(*each[:3])) for each in calls] == [each[3] for each in calls]
