"""The GPU kit: what a crash or a hang costs, what its file holds, and a rehearsal on the simulated device."""

import getpass
import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from kit import checking, privacy, table
from kit.plan import Part
from kit.supervisor import Settings, Supervisor

from ulprit import simulator
from ulprit.simulator import faults

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "gpu_kit.py"
PARTS = """
import os, signal, subprocess, sys, time
from pathlib import Path
from kit.parts import marked_tests
from kit.states import Skip

HERE = Path(__file__).parent

def fine():
    return {"device": "mock"}

def hang():
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    (HERE / f"hanging-{helper.pid}").touch()
    time.sleep(600)

def inside_ulprit():
    from ulprit.session.guard import contained
    with contained():
        {}["the cause"]
    return {}

def sound(bench):
    return {"only": fine}

def hanging(bench):
    return {"before": fine, "hang": hang, "after": fine}

def crashing(bench):
    return {
        "before": fine,
        "crash": lambda: os.kill(os.getpid(), signal.SIGSEGV),
        "error": lambda: open(Path.home() / "no such file"),
        "internal": inside_ulprit,
        "seen": lambda: {"file": (HERE / "results.json").exists()},
    }

def crashing_at_once(bench):
    os._exit(7)

def lacking(bench):
    raise Skip("it lacks something")

def tests(bench):
    bench.device = type("Device", (), {"type": "cuda"})
    bench.is_usable = lambda: True
    return marked_tests.cases(bench, HERE / "tests")
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs parts of `PARTS`, on a clock that stands still but for `leap` seconds whenever a case has begun to hang."""
    (tmp_path / "mock_parts.py").write_text(PARTS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    def running(*names, leap=0, needs_the_first=False):
        parts = [Part(each, 1, f"mock_parts:{each}", needs_the_first and each == names[0]) for each in names]
        out = tmp_path / "results.json"
        Supervisor(parts, Settings(None, [], False, 1000), out, lambda: leap * len(hung(tmp_path))).run()
        return json.loads(out.read_text())

    return running


def hung(folder):
    return [int(each.name.partition("-")[2]) for each in folder.glob("hanging-*")]


def states(results, part):
    return {each["name"]: each["state"] for each in results["parts"][part]["cases"]}


def test_a_crash_costs_only_its_case(run):
    results = run("crashing", "crashing_at_once", "lacking", "sound")
    _, crash, error, internal, seen = results["parts"]["crashing"]["cases"]
    assert list(states(results, "crashing").values()) == ["done", "crashed", "failed", "done", "done"]
    assert crash["reason"] == "SIGSEGV" and any("mock_parts.py" in line for line in crash["output"])
    assert "'~/no such file'" in error["traceback"]
    assert 'in inside_ulprit\n    {}["the cause"]' in internal["internal_errors"][0]
    assert seen["file"], "the file is written before the end"
    others = [(part["state"], part.get("reason")) for part in results["parts"].values()][1:]
    assert others == [("crashed", "exit code 7"), ("skipped", "it lacks something"), ("done", None)]
    assert "! crashing (crash): crashed: SIGSEGV" in table.summary(results)
    assert (results["ending"], table.exit_code(results)) == ("finished", 1)


def test_a_hang_is_stopped_with_all_that_it_started_and_holds_up_nothing(run, tmp_path):
    results = run("hanging", "sound", leap=500)
    assert states(results, "hanging") == {"before": "done", "hang": "stopped", "after": "done"}
    assert states(results, "sound") == {"only": "done"}
    assert any("in hang" in line for line in results["parts"]["hanging"]["cases"][1]["output"])
    helpers = [psutil.Process(each) for each in hung(tmp_path) if psutil.pid_exists(each)]
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(helpers, 0.5)[1])
    assert table.exit_code(results) == 3


def test_nothing_starts_after_the_deadline(run):
    results = run("hanging", "sound", leap=1000)
    assert states(results, "hanging") == {"before": "done", "hang": "stopped", "after": "not run"}
    assert (results["parts"]["sound"]["state"], results["ending"]) == ("not run", "deadline")
    assert "sound" in table.summary(results)


def test_nothing_runs_without_a_device(run):
    results = run("lacking", "sound", needs_the_first=True)
    assert (results["parts"]["sound"]["state"], table.exit_code(results)) == ("not run", 2)
    assert "it lacks something" in table.summary(results)


def test_marked_tests_become_cases(run, tmp_path):
    (folder := tmp_path / "tests").mkdir()
    marked = "import pytest\n{}\npytestmark = pytest.mark.gpu\n"
    bodies = {"passes": "assert 1", "fails": "assert 1 == 2", "skips": "pytest.skip('no such unit')"}
    (folder / "test_a.py").write_text(marked.format("".join(f"def test_{a}(): {b}\n" for a, b in bodies.items())))
    (folder / "test_b.py").write_text(marked.format("pytest.importorskip('no_such_package')"))
    (folder / "test_c.py").write_text("import no_such_package")
    (folder / "test_d.py").write_text("def test_unmarked(): assert not 'pytest.mark.gpu'")
    cases = run("tests")["parts"]["tests"]["cases"]
    assert [(each["name"], each["state"], each.get("problems")) for each in cases] == [
        ("test_a.py::test_passes", "done", []),
        ("test_a.py::test_fails", "done", ["the test failed"]),
        ("test_a.py::test_skips", "skipped", None),
        ("test_b.py", "skipped", None),
    ]
    assert "assert 1 == 2" in cases[1]["failures"][0] and cases[2]["reason"] == "no such unit"


def test_a_machine_that_is_named_after_its_gpu_keeps_that(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "nvidia")
    monkeypatch.setattr(platform, "node", lambda: "h100")
    assert privacy.scrubbed("NVIDIA H100 80GB HBM3") == "NVIDIA H100 80GB HBM3"


def test_names_and_folders_are_taken_out(monkeypatch):
    monkeypatch.setenv("HOME", "/data/people/ann")
    monkeypatch.setattr(getpass, "getuser", lambda: "ann")
    monkeypatch.setattr(platform, "node", lambda: "box7.lab.example")
    text = "/data/people/ann/a.py /x/torchinductor_ann/b BOX7 box7.lab.example /home/an cannot channels"
    expected = "~/a.py /x/torchinductor_<user>/b <host> <host> ~ cannot channels"
    assert privacy.scrubbed({"a": [text, 1, None]}) == {"a": [expected, 1, None]}


def test_a_finding_has_what_a_maintainer_needs():
    def prepare():
        x = torch.randn(8, 6).to("sim")
        return lambda: [x.exp()]

    with simulator.replaced({"exp": faults.wrong_tail()}):
        result = checking.examined(prepare)
    [finding] = result["report"]["findings"]
    assert result["problems"] == ["bug in aten.exp.default"]
    assert (finding["inputs"], finding["example"]["index"]) == (["self: float32[8, 6]"], [7, 5])


def test_changed_bits_count_only_where_unchecked_runs_repeat():
    draws = iter(range(100))

    def program():
        is_checked = torch._C._len_torch_dispatch_stack() > 0
        varies_seldom = next(draws) in (2, 5)  # in the checked run, and in a later one
        return [torch.ones(2) + each for each in (0, is_checked, varies_seldom)]

    result = checking.examined(lambda: program)
    assert (result["bits"]["repeating"], result["bits"]["changed"]) == (2, [1])
    assert result["problems"] == ["the check changed some results' bits"]


@pytest.mark.slow
def test_rehearsal_on_a_simulated_gpu(tmp_path):
    options = ["--device", "sim", "--import", "kit.rehearsal", "--small", "--only", "planted", "tf32"]
    finished = subprocess.run([sys.executable, SCRIPT, *options], cwd=tmp_path, capture_output=True, text=True)
    text = (tmp_path / "ulprit-gpu-kit.json").read_text()
    parts = json.loads(text)["parts"]
    assert finished.returncode == 3, finished.stdout  # the simulated device has no LSTM
    assert [each["name"] for each in parts["tf32"]["cases"] if each["state"] != "done"] == ["lstm"]
    assert all("was caught" in each["notes"][0] for each in parts["planted"]["cases"])
    decoder = next(each for each in parts["tf32"]["cases"] if each["name"] == "decoder")
    assert {each["cause"] for each in decoder["report"]["findings"]} == {"narrow-operands"}
    assert decoder["bits"]["repeating"] == decoder["bits"]["results"] > 0
    assert parts["device"]["cases"][1]["probe"]["rounding_mode"] == "nearest"
    assert str(SCRIPT.parent) not in text and str(tmp_path) not in text
