import subprocess
import sys

import pytest

SUITE = """
import pytest, torch
from ulprit import simulator
from ulprit.simulator import faults
simulator.plant({"exp": faults.wrong_tail()})

def test_sound(): torch.ones(9).to("sim").sin()
def test_faulty(): torch.ones(9).to("sim").exp()
@pytest.mark.ulprit(False)
def test_opted_out(): test_faulty()
@pytest.mark.ulprit
def test_opted_in(): test_faulty()
@pytest.fixture
def prepared(): test_faulty()
def test_with_a_fixture(prepared): pass
"""


def run(folder, source, *options):
    (folder / "test_suite.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-p", "no:hypothesispytest", *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "ending"),
    [((), "1 failed, 4 passed"), (("--ulprit", "-n", "2", "--ulprit-out", "found"), "2 failed, 2 passed, 1 error")],
)
def test_the_test_in_which_a_bug_occurs_fails(tmp_path, options, ending):
    output = run(tmp_path, SUITE, *options)
    assert ending in output and "BUG in aten.exp.default on sim:0" in output and "calls checked" in output, output
    assert len(list(tmp_path.glob("found/*/repro/*.py"))) == 3 * bool(options)


@pytest.mark.slow
def test_a_bug_in_a_test_that_is_skipped_or_expected_to_fail_is_told(tmp_path):
    source = (
        SUITE.partition("def test_sound")[0]
        + """
def faulty(): torch.ones(9).to("sim").exp()
def test_skipped(): faulty(), pytest.skip()
@pytest.mark.xfail
def test_fails(): faulty(), {}[0]
@pytest.mark.xfail
def test_passes(): faulty()
"""
    )
    output = run(tmp_path, source, "--ulprit")
    assert "1 skipped, 2 xfailed, 3 warnings" in output and "BUG in aten.exp.default" in output, output


def test_it_loads_nothing_when_off(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # other plug-ins may load NumPy
    monkeypatch.setenv("PYTEST_PLUGINS", "ulprit.pytest_plugin")
    source = "import sys\ndef test_light(): assert not {'numpy', 'torch'} & set(sys.modules)"
    assert "1 passed" in run(tmp_path, source)
