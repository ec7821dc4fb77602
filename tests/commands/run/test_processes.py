"""Workers and ranks are checked too."""

import os
import socket
import subprocess
import sys

import pytest
from running import report_in, run, write

WORKERS = """
    class Negated(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return -torch.full((3,), index + 1.0)

    if __name__ == "__main__":
        import sys
        loader = torch.utils.data.DataLoader(Negated(), 2, num_workers=1, multiprocessing_context=sys.argv[1])
        print(sum(batch.sum().item() for batch in loader))
"""

DISTRIBUTED = """
    import torch
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4), gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        model(torch.rand(2, 4)).sum().backward()
        optimizer.step()
    if torch.distributed.get_rank() == 1:
        # Planted only now, because some releases negate a tensor while they set DDP up.
        library = torch.library.Library("aten", "IMPL")
        library.impl("neg", lambda x: torch.mul(x, -1.5), "CPU")
        -torch.ones(3)
    torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_bug_in_a_data_loader_worker(tmp_path, start):
    result = run(tmp_path, write(tmp_path, WORKERS, faulty=True), start)
    assert (result.returncode, result.stdout) == (1, "-45.0\n")
    assert [(each["op"], each["count"]) for each in report_in(tmp_path)["findings"]] == [("aten.neg.default", 4)]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
@pytest.mark.parametrize("outermost", ["torchrun", "ulprit"])
def test_bug_on_one_rank_is_in_the_merged_report(tmp_path, outermost):
    with socket.create_server(("127.0.0.1", 0)) as free:
        loopback = f"--master-addr 127.0.0.1 --master-port {free.getsockname()[1]} --local-addr 127.0.0.1"
    launchers = [f"-m torch.distributed.run --nproc-per-node 2 {loopback}", "-m ulprit run"][
        :: 1 if outermost == "torchrun" else -1
    ]
    command = [sys.executable, *" ".join(launchers).split(), write(tmp_path, DISTRIBUTED)]
    result = subprocess.run(
        command,
        cwd=tmp_path,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    report = report_in(tmp_path)
    assert result.returncode == 1, result.stderr
    bug, *others = report["findings"]
    assert (bug["op"], bug["rank"], bug["host"]) == ("aten.neg.default", 1, socket.gethostname())
    assert not others
    assert sum(each["calls"] for each in report["ops"] if each["op"] == "c10d.allreduce_.default") == 6
    assert report["program"]["exit_code"] == 0
    if outermost == "torchrun":
        assert [report_in(tmp_path, f"ulprit-report/rank-{rank}")["verdict"] for rank in (0, 1)] == ["rounding", "bug"]
