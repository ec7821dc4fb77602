"""The program runs as under plain Python, and the result reaches the user."""

import os
import subprocess
import sys

import pytest
from running import EXAMPLES, ULPRIT, headline, report_in, run, write

INTROSPECTION = """
    import os, sys
    print(__name__, __file__, __package__, sys.argv, sys.path[0], sys.stdin.read())
    print("torch" in sys.modules, "numpy" in sys.modules)
    os.environ["OMP_NUM_THREADS"] = "1"
    import torch
    torch.manual_seed(1)
    print(torch.get_num_threads(), (torch.rand(3) * 0.3).tolist(), sys.modules["__main__"].__dict__ is globals())
"""


@pytest.mark.slow
@pytest.mark.parametrize("target", [["tool/main.py"], ["-m", "tool.main"]], ids=["script", "module"])
def test_program_sees_what_it_sees_under_plain_python(tmp_path, target):
    write(tmp_path, INTROSPECTION, "tool/main.py")
    arguments = [*target, "--out", "two words", "--help", "-m", "--"]
    plain = subprocess.run([sys.executable, *arguments], cwd=tmp_path, input="typed", capture_output=True, text=True)
    checked = run(tmp_path, *arguments, input="typed")
    assert checked.stdout == plain.stdout != ""
    assert checked.returncode == 0
    assert headline(checked).startswith("ulprit: no bug. 2 calls checked, all exact")


@pytest.mark.slow
def test_scatter_story_is_told_at_the_users_line(tmp_path):
    result = run(EXAMPLES, "--out", tmp_path / "out", "top_p.py")
    assert result.returncode == 1
    assert headline(result) == "ulprit: BUG in aten.scatter.src on sim:0 at top_p.py:10."
    assert "self and src share memory" in result.stderr
    report = report_in(tmp_path, "out")
    assert [each["kind"] for each in report["findings"]] == ["mutated-input", "wrong-result"]
    for finding in report["findings"]:
        assert finding["where"] == {"file": "top_p.py", "line": 10, "code": "return mask.scatter(1, order, mask)"}
        assert 0 < finding["count"] < finding["calls"] == 30
    environment = report["environment"]
    assert environment["devices"]["sim:0"] == {"name": "simulated accelerator"}
    assert environment["libraries"]["torch"] and environment["blas"] and environment["threads"] >= 1
    assert "torch.backends.cudnn.benchmark" in environment["switches"]


@pytest.mark.slow
def test_known_findings_pass_and_new_ones_fail(tmp_path):
    write(tmp_path, "-torch.ones(3)\n", faulty=True)
    assert run(tmp_path, "--out", "known", "program.py").returncode == 1
    write(tmp_path, "\n\n-torch.ones(3)\n", faulty=True)
    again = run(tmp_path, "--ignore", "known/report.json", "program.py")
    assert (again.returncode, headline(again)) == (0, "ulprit: no new finding.")
    write(tmp_path, "-torch.ones(3)\ntorch.ones(4).neg()\n", faulty=True)
    assert run(tmp_path, "--ignore", "known", "program.py").returncode == 1
    assert [each["ignored"] for each in report_in(tmp_path)["findings"]] == [False, True]


@pytest.mark.slow
def test_skipped_ops_lower_the_coverage(tmp_path):
    result = run(tmp_path, "--skip", "neg", "--min-coverage", "60", write(tmp_path, "-torch.ones(3)", faulty=True))
    assert result.returncode == 2
    assert "Low coverage: only 50%" in headline(result)
    assert "below --min-coverage 60" in result.stderr


@pytest.mark.slow
def test_plugin_and_the_sites_own_customisation_are_loaded(tmp_path):
    write(tmp_path, "print('customised')", "site/sitecustomize.py")
    write(tmp_path, "", "site/vendor.py", faulty=True)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *sys.path])}
    result = run(tmp_path, "--import", "vendor", write(tmp_path, "import torch; -torch.ones(3)"), env=environment)
    assert result.returncode == 1
    assert result.stdout.split() == ["customised"] * 2  # in ulprit's own process, and in the program's


@pytest.mark.slow
def test_report_lands_where_asked_when_the_program_changes_directory(tmp_path):
    result = run(tmp_path, write(tmp_path, "import os, torch; os.chdir('/'); torch.ones(2) + 1"))
    assert result.returncode == 0
    assert report_in(tmp_path)["coverage"]["checked"] == 2


@pytest.mark.slow
def test_terminal_shows_progress(tmp_path):
    """The program goes on until the progress line has appeared, so nothing here is timed."""
    write(tmp_path, "import os, torch\nwhile not os.path.exists('seen'): torch.ones(2)")
    reader, terminal = os.openpty()
    process = subprocess.Popen([*ULPRIT, "run", "program.py"], cwd=tmp_path, stderr=terminal)
    os.close(terminal)
    shown = os.read(reader, 1000)
    (tmp_path / "seen").touch()
    assert process.wait() == 0
    os.close(reader)
    assert b"checked, no bug so far" in shown


@pytest.mark.slow
def test_a_long_run_lets_calls_pass_between_screens(tmp_path):
    source = "import torch\nx = torch.randn(64)\nfor _ in range(10_000): x.relu()"
    assert run(tmp_path, write(tmp_path, source)).returncode == 0
    assert sum(each["calls"] for each in report_in(tmp_path)["ops"] if each["method"] == "between") > 2000


@pytest.mark.slow
def test_a_devices_backward_thread_has_no_python_frame_below_the_check(tmp_path):
    source = """
        import torch
        from ulprit import simulator
        simulator.install()
        x = torch.randn(8).to("sim").requires_grad_()
        x.tanh().sum().backward()
        print("done")
    """
    assert run(tmp_path, "--budget=0.001", write(tmp_path, source)).stdout == "done\n"
