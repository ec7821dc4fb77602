"""Each mistake gets one message that names its cause, and exit code 2."""

import subprocess
import sys

import pytest
from running import report_in, run, write


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "cannot run absent.py: no such file"),
        (["python", "program.py"], "Leave out the interpreter"),
        (["-m", "absent"], "no module named absent"),
        (["-m", "json.absent"], "no module named json.absent"),
        (["--import", "absent", "program.py"], "no module named absent"),
        (["--out", "program.py", "program.py"], "cannot write the report into program.py: it is a file"),
        (["--out", "program.py/below", "program.py"], "cannot write the report into program.py/below"),
        (["--ignore", "absent.txt", "program.py"], "cannot read the ignore file absent.txt"),
        (["--min-coverage", "nan", "program.py"], "from 0 to 100"),
        (["\x1b[2Jabsent.py"], "cannot run \\x1b[2Jabsent.py"),
    ],
)
def test_mistake_is_named_before_the_program_starts(tmp_path, arguments, message):
    write(tmp_path, "print('started')")
    result = run(tmp_path, *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1


def test_missing_pytorch(tmp_path):
    write(tmp_path, "import torch")
    without_torch = "import sys; sys.modules.update(torch=None, jax=None); from ulprit.cli import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", without_torch, "run", "program.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 2
    assert result.stderr.startswith("ulprit: PyTorch is not installed")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["print('hello')", "import torch"])
def test_program_that_runs_no_op(tmp_path, source):
    result = run(tmp_path, write(tmp_path, source))
    assert result.returncode == 2
    assert result.stderr == "ulprit: nothing was checked: no PyTorch or JAX op that computes anything ran.\n"
    assert report_in(tmp_path)["verdict"] == "unchecked"
