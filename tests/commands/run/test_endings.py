"""Findings survive however the program ends."""

import os
import signal
import subprocess

import pytest
from running import ULPRIT, headline, report_in, run, write


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "said"),
    [
        ("raise ValueError('own trouble')", "failed with exit code 1"),
        ("import os; os._exit(7)", "failed with exit code 7"),
        ("import os; os.kill(os.getpid(), 9)", "ended by SIGKILL"),
    ],
)
def test_bug_outlives_the_program(tmp_path, ending, said):
    result = run(tmp_path, write(tmp_path, f"for _ in range(3): -torch.ones(3)\n{ending}", faulty=True))
    assert result.returncode == 1
    assert said in headline(result)
    assert report_in(tmp_path)["findings"][0]["count"] == 3


@pytest.mark.slow
def test_crash_in_a_kernel_names_the_op(tmp_path):
    source = """
        import ctypes, torch
        library = torch.library.Library("aten", "IMPL")
        library.impl("neg", lambda x: ctypes.string_at(0), "CPU")
        -torch.ones(3)
    """
    result = run(tmp_path, write(tmp_path, source))
    assert result.returncode == 3
    assert "ended by SIGSEGV during aten.neg.default" in headline(result)
    assert report_in(tmp_path)["coverage"]["checked"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
def test_signal_reaches_the_program_and_the_report_is_written(tmp_path, number):
    source = """
        import signal, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        -torch.ones(3)
        print("ready", flush=True)
        time.sleep(300)
    """
    command = [*ULPRIT, "run", write(tmp_path, source, faulty=True)]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, start_new_session=True) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(number)
    assert process.returncode == 1
    report = report_in(tmp_path)
    assert (report["verdict"], report["program"]["signal"]) == ("bug", number.name)


def test_failure_before_any_op_is_the_programs_own(tmp_path):
    result = run(tmp_path, write(tmp_path, "def broken(:"))
    assert result.returncode == 3
    assert "SyntaxError" in result.stderr
    assert "ulprit/" not in result.stderr


@pytest.mark.slow
def test_a_long_check_is_named_on_a_terminal_and_after_a_signal(tmp_path):
    pytest.importorskip("jax")
    source = """
        import time, jax, numpy as np
        from ulprit.judging.judge import Judge
        Judge.of_graph = lambda *_: time.sleep(300)
        jax.lax.tanh(np.float32(1))
    """
    reader, terminal = os.openpty()
    with subprocess.Popen([*ULPRIT, "run", write(tmp_path, source)], cwd=tmp_path, stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        while b"waiting for the check of jax.tanh" not in shown:
            shown += os.read(reader, 1000)
        process.terminate()
    os.close(reader)
    assert process.returncode == 3
    assert report_in(tmp_path)["program"]["during"] == "the check of jax.tanh"
