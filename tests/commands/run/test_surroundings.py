"""Programs that do unusual things to their process, and processes in unusual surroundings."""

import os
import signal
import subprocess

import pytest
from running import ULPRIT, headline, report_in, run, write


@pytest.mark.slow
def test_closed_descriptors_are_not_written_to_and_nothing_is_lost(tmp_path):
    source = """
        import os
        torch.ones(2) + 1
        os.closerange(3, 1024)
        files = [open(f"own{at}.txt", "w") for at in range(250)]
        -torch.ones(2)
    """
    result = run(tmp_path, "--trace", write(tmp_path, source + "\n        os._exit(0)", faulty=True))
    assert result.returncode == 1 and report_in(tmp_path)["coverage"]["checked"] == 4
    assert not any(each.read_bytes() for each in tmp_path.glob("own*.txt"))


@pytest.mark.slow
def test_without_a_standard_error_the_programs_output_stays_its_own(tmp_path):
    source = "import os, ulprit\nwith ulprit.check(diagnose=0): print(-torch.ones(1))\nos.system('echo x >&2')"
    command = [*ULPRIT, "run", "--diagnose=0", write(tmp_path, source, faulty=True)]
    result = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, preexec_fn=lambda: os.close(2))
    assert (result.returncode, result.stdout) == (1, "tensor([-1.5000])\n")


FULL_DISK = """
    import resource, signal
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    torch.ones(2) + 1
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, resource.RLIM_INFINITY))  # writes fail as on a full disk
    for at in range(60):
        exec(compile("torch.ones(2) + 1", f"file{at}.py", "exec"))
    -torch.ones(2)
"""
FREED = "resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2); torch.ones(3)"
CLEARED = "import glob, os, shutil; torch.ones(2); shutil.rmtree(*glob.glob(os.environ['TMPDIR'] + '/ulprit-????????'))"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "code", "said"),
    [
        (FULL_DISK, 2, "unable to keep records: bug in aten.neg.default"),
        (f"{FULL_DISK}    {FREED}", 1, "BUG in aten.neg.default"),
        (CLEARED, 2, "no verdict: ulprit itself failed at keeping records"),
    ],
    ids=["full", "freed", "cleared"],
)
def test_lost_records_are_no_all_clear(tmp_path, source, code, said):
    result = run(tmp_path, write(tmp_path, source, faulty=True), env={**os.environ, "TMPDIR": str(tmp_path)})
    assert (result.returncode, report_in(tmp_path)["program"]["exit_code"]) == (code, 0)
    assert said in result.stderr and "records were lost" in result.stderr


COUNTING = """
    import signal, sys
    seen = []
    signal.signal(signal.SIGINT, lambda *args: seen.append(1))
    print("ready", flush=True)
    while not seen:
        signal.pause()
    __import__("time").sleep(1)
    sys.exit(10 + len(seen))
"""


@pytest.mark.slow
@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to ulprit alone", "to the group"])
def test_the_program_gets_an_interrupt_once_on_a_terminal(tmp_path, send):
    ours, theirs = os.openpty()
    command = [*ULPRIT, "run", write(tmp_path, COUNTING)]

    def in_the_foreground():
        os.setsid()
        os.close(os.open(os.ttyname(theirs), os.O_RDWR))

    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, preexec_fn=in_the_foreground) as process:
        assert process.stdout.readline() == b"ready\n"
        while not (tmp_path / "ulprit-report/report.json").exists():
            pass
        send(process.pid, signal.SIGINT)
    os.close(ours), os.close(theirs)
    assert report_in(tmp_path)["program"]["exit_code"] == 11


@pytest.mark.slow
def test_work_in_another_runtime_is_told(tmp_path):
    write(tmp_path, "class InferenceSession:\n    def run(self, x): return x", "onnxruntime.py")
    write(tmp_path, "", "cupy.py")
    source = "import cupy, onnxruntime, torch\nprint(onnxruntime.InferenceSession().run(torch.ones(1)))"
    result = run(tmp_path, write(tmp_path, source))
    assert result.stdout == "tensor([1.])\n"
    assert "Not checked: cupy, onnxruntime.InferenceSession.run" in headline(result)
    assert [each["where"]["line"] for each in report_in(tmp_path)["findings"]] == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--trace",), ("--depth", "full")])
def test_tensors_are_freed_without_the_garbage_collector(tmp_path, options):
    source = """
        import gc, weakref, torch
        gc.disable()
        torch.ones(1).exp()  # PyTorch's imports keep the frames of the first call
        for step in [torch.exp, torch.Tensor.neg_, lambda x: x @ x.T, lambda x: x.softmax(0), torch.Tensor.normal_] * 3:
            alive = weakref.ref(x := torch.ones(8, 8))
            step(x), x.sum().item()
            del x
            assert alive() is None, step
    """
    result = run(tmp_path, *options, write(tmp_path, source))
    assert result.returncode == 0, result.stderr
