import json
import platform
import shutil

import pytest
import torch
from commands import EXAMPLES, write
from scoreboard.differences import DIFFERENCES, explained, traced, ulprit

IS_AVX512 = platform.machine() == "x86_64" and torch.backends.cpu.get_cpu_capability() == "AVX512"
pytestmark = pytest.mark.xdist_group("traced runs")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.mark.skipif(not (IS_AVX512 and shutil.which("cc")), reason="the answers are known for AVX-512, and need cc")
@pytest.mark.parametrize("difference", DIFFERENCES, ids=lambda each: each.name)
def test_the_first_op_and_its_cause_are_named_and_the_advice_works(runs, difference):
    found, left = explained(runs, difference, "small")
    assert difference.op in found["op"] and found["cause"] in difference.causes, found
    assert found["advice"] and found["measured"] and left is None


@pytest.mark.skipif(not IS_AVX512, reason="needs another instruction set to fall back on")
def test_seeded_random_numbers_depend_on_the_instruction_set(runs):
    ulprit("diff", traced(runs, "small", {}), traced(runs, "small", DIFFERENCES[0].variables), "--out", runs / "all")
    [draw] = [
        each for each in json.loads((runs / "all/report.json").read_text())["divergences"] if "rand" in each["op"]
    ]
    assert draw["cause"] == "random-numbers" and draw["variables"] == {"ATEN_CPU_CAPABILITY": "default"}


def test_a_seeded_program_repeats_in_under_a_kibibyte_a_call(tmp_path):
    done = ulprit("repeat", "--out", tmp_path, EXAMPLES / "sampling.py")
    report = json.loads((tmp_path / "report.json").read_text())
    assert done.returncode == 0 and "the program repeats" in done.stderr and report["first_divergence"] is None
    assert sum(each.stat().st_size for each in tmp_path.glob("run-A/trace.*")) < 512 * report["coverage"]["checked"]


def test_a_trace_outlives_a_crash_and_an_unseeded_draw_is_named(tmp_path):
    program = tmp_path / write(
        tmp_path, "import os, torch\ntorch.seed()\ntorch.ones(9).exp() + torch.rand(9)\nos.abort()"
    )
    assert [ulprit("run", "--trace", "--out", tmp_path / side, program).returncode for side in "AB"] == [3, 3]
    done = ulprit("diff", tmp_path / "A", tmp_path / "B", "--out", tmp_path / "diff")
    assert done.returncode == 0 and "cut short" in done.stderr
    assert "part at aten.rand.default" in done.stderr and "other random numbers" in done.stderr
