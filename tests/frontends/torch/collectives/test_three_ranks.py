"""Real process groups on gloo, sound and with simulated faults."""

import json
import os
import subprocess
import sys
from pathlib import Path

import faulty_links
import pytest
import torch
from running import report_in, run, write

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("three_ranks"),
    pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface"),
    pytest.mark.skipif(not hasattr(torch.library, "get_kernel"), reason="plants its faults in wrapped kernels"),
]

DYING = """
    import os, sys
    import torch, torch.distributed as dist
    from faulty_links import flip_a_bit, planted

    def main(rank):
        store = dist.FileStore("store", 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        dist.all_reduce(torch.ones(8))
        with planted("allreduce_", 1, after=flip_a_bit):
            dist.all_reduce(torch.ones(8))
        if rank == 1:
            store.get("has its sum")
            os._exit(0)
        store.set("has its sum", "yes")
        try:
            dist.all_reduce(torch.ones(8))
        except RuntimeError:
            print("went on")

    if __name__ == "__main__":
        torch.multiprocessing.spawn(main, nprocs=2)
"""


def environment(folder):
    path = os.pathsep.join([str(Path(faulty_links.__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    return {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": path, "ULPRIT_SHARED_FOLDER": str(folder)}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """By scenario, those of the ranks that were checked."""
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, Path(__file__).with_name("three_ranks.py"), folder]
    result = subprocess.run(command, env=environment(folder), capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]
    return {name: [each[name] for each in ranks if each[name]] for name in ranks[0]}


def findings(reports):
    """Only collectives are selected, and the other ops are listed as skipped."""
    return [each for report in reports for each in report["findings"] if "c10d" in each["op"]]


def checked(reports):
    return [each["coverage"]["checked"] for each in reports]


@pytest.mark.parametrize(
    "name",
    [
        "ddp",
        "ddp_in_16_bits",
        "ddp_with_a_callback",
        "fsdp2",
        "tensor_parallel",
        "reductions",
        "movements",
        "asynchronous",
    ],
)
def test_every_collective_of_a_sound_program_passes(reports, name):
    assert not findings(reports[name])
    assert min(checked(reports[name])) >= 5


def test_a_subgroup(reports):
    assert (findings(reports["subgroup"]), checked(reports["subgroup"])) == ([], [0, 2, 1])


@pytest.mark.parametrize(
    ("name", "rank", "words"),
    [
        ("ddp_result", 1, "rank 1 got a wrong sum"),
        ("ddp_lost", 2, "the contribution of rank 2 was lost"),
        ("fsdp2_gather", 2, "rank 2 got other data"),
        ("fsdp2_scatter", 0, "rank 0 got a wrong"),
        ("tensor_parallel_doubled", 1, "the contribution of rank 1 was counted twice"),
        ("broadcast", 0, "rank 0 got other data"),
        ("all_to_all", 1, "rank 1 got other data"),
        ("subgroup_broadcast", 1, "rank 1 got other data than rank 2 sent"),
        ("last_bit", 2, "rank 2 got other bits than ranks 0 and 1"),
    ],
)
def test_a_simulated_fault_names_its_rank(reports, name, rank, words):
    found = findings(reports[name])
    assert {(each["verdict"], each["rank"], words in each["summary"]) for each in found} == {("bug", rank, True)}


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("unchecked_rank", [0, 0]),
        ("late_start", [3, 3, 3]),
        ("left_out", [0, 0, 0]),
        ("after_a_seen_send", [4, 4, 4]),
        ("after_an_unseen_send", [0, 0, 0]),
    ],
)
def test_ranks_that_see_different_calls_accuse_nobody(reports, name, calls):
    assert {each["verdict"] for each in findings(reports[name])} == {"unchecked"}
    assert checked(reports[name]) == calls


def test_bits_that_arrive_as_another_dtype_do_not_pass(reports):
    [finding] = findings(reports["other_dtype"])
    assert finding["verdict"] == "unchecked"
    assert "rank 2 takes for float16 what rank 0 gave as bfloat16" in finding["summary"]


def test_a_spawned_rank_that_dies_leaves_its_finding_and_holds_nobody_up(tmp_path):
    result = run(tmp_path, write(tmp_path, DYING), env=environment(tmp_path))
    assert (result.returncode, result.stdout) == (1, "went on\n"), result.stderr
    found = [(each["verdict"], each["rank"], each["summary"]) for each in report_in(tmp_path)["findings"]]
    assert found == [
        ("bug", 1, "rank 1 got a wrong sum"),
        ("unchecked", None, "the collective, or the wait for it, raised an error"),
    ]
