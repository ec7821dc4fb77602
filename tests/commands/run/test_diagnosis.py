"""From a program to what goes to the vendor, as a user gets it."""

import getpass
import os
import platform
import shutil
import subprocess
import sys

import pytest
from running import EXAMPLES, report_in, run, write

AMPLE = 600  # seconds, so that a slow machine gets the same answers


def python(folder, script):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])}
    return subprocess.run([sys.executable, script], cwd=folder, env=environment, capture_output=True, text=True)


@pytest.fixture
def examples(tmp_path):
    return shutil.copytree(EXAMPLES, tmp_path / "secret-project")


@pytest.mark.slow
def test_scatter_story(examples):
    result = run(examples, "top_p.py", diagnose=AMPLE, env={**os.environ, "HF_TOKEN": "hf_private"})
    finding = report_in(examples)["findings"][0]
    diagnosis, rate = finding["diagnosis"], finding["diagnosis"]["rate"]
    assert rate["low"] < 0.2 < rate["high"] < 0.5 and "intermittent: " in result.stderr
    assert finding["triggers"][0] == "self and src share memory"
    assert finding["triggers"][1].endswith("right up to 599, wrong from 600")
    assert diagnosis["workarounds"][0].startswith("cloning src avoids it")
    assert diagnosis["repro"]["reproduces"] is True

    script = examples / "ulprit-report" / finding["repro"]
    faulty = python(examples, script)
    assert faulty.returncode == 1 and "got " in faulty.stdout and "expected " in faulty.stdout
    write(examples, "from ulprit import simulator; simulator.install()", "faulty_device.py")
    assert python(examples, script).returncode == 0

    text = (examples / "ulprit-report" / finding["bug_report"]).read_text()
    assert script.read_text() in text and "wrong from 600" in text and "torch=" in text
    for private in ("secret-project", "top_p", "hf_private", f"/{getpass.getuser()}/", f" {platform.node()} "):
        assert private not in text


@pytest.mark.slow
def test_boundary_story(examples):
    result = run(examples, "boundary_product.py", "float32", "64", diagnose=AMPLE)
    [finding] = report_in(examples)["findings"]
    diagnosis = finding["diagnosis"]
    assert finding["triggers"] == ["the size of dim 1 of self = dim 0 of mat2: right up to 8191, wrong from 8192"]
    assert diagnosis["location"].startswith("row 32 of 64") and diagnosis["signature"].startswith("one term missing")
    assert [max(row) > "3" for row in diagnosis["picture"]["whole"]["cells"]] == [row == 32 for row in range(64)]
    assert "fails in a fresh process too" in result.stderr


@pytest.mark.slow
def test_untried_repro_does_not_rely_on_the_faulty_host_in_float64(tmp_path):
    plugin = 'L = torch.library.Library("aten", "IMPL")\nL.impl("tanh", lambda x: 2.02 * (2 * x).sigmoid() - 1, "CPU")'
    write(tmp_path, f"import torch\n{plugin}", "card.py")
    run(tmp_path, "--import", "card", write(tmp_path, "import torch; torch.randn(50, 50).tanh()"), diagnose=0.01)
    assert report_in(tmp_path)["findings"][0]["diagnosis"]["repro"]["reproduces"]


@pytest.mark.slow
def test_repro_that_does_not_fail_alone_says_so(tmp_path):
    result = run(tmp_path, write(tmp_path, "torch.ones(3).neg()", faulty=True), diagnose=AMPLE)
    [finding] = report_in(tmp_path)["findings"]
    assert "does NOT reproduce alone: its result was right" in result.stderr
    assert "did not reproduce the fault alone" in (tmp_path / "ulprit-report" / finding["bug_report"]).read_text()


WITH_A_DRIVER = """
import os, torch
from ulprit import simulator
from ulprit.simulator import faults

if os.path.exists("taken") and {is_exclusive}:
    raise RuntimeError("the card is in use")
open("taken", "w").close()
simulator.plant({{"atan": lambda op, x: op(x) * (1 + (len(x) > 20))}})
"""


@pytest.mark.slow
@pytest.mark.parametrize("is_exclusive", [False, True], ids=["in a fresh process", "after the program's end"])
def test_device_with_a_driver_gets_its_threshold_too(tmp_path, is_exclusive):
    write(tmp_path, WITH_A_DRIVER.format(is_exclusive=is_exclusive), "card.py")
    program = """
        import torch, card
        from ulprit.frontends.torch.experiments import case

        case.holds_a_driver = lambda: True
        torch.randn(50).to("sim").atan()
    """
    run(tmp_path, write(tmp_path, program), diagnose=AMPLE)
    [finding] = report_in(tmp_path)["findings"]
    assert finding["triggers"] == ["the size of dim 0 of self: right up to 20, wrong from 21"]
    assert not finding["diagnosis"]["notes"]


def test_healed_program_prints_the_right_result_and_still_fails_the_run(tmp_path):
    result = run(tmp_path, "--heal", write(tmp_path, "print(torch.ones(2).neg().tolist())", faulty=True))
    assert (result.stdout, result.returncode) == ("[-1.0, -1.0]\n", 1)
    assert report_in(tmp_path)["findings"][0]["healed"] == 1
