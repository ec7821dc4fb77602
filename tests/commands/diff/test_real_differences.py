import json
import platform
import shutil

import pytest
import torch
from running import EXAMPLES, write
from scoreboard.differences import DIFFERENCES, divergences, followed, traced, ulprit

IS_AVX512 = platform.machine() == "x86_64" and torch.backends.cpu.get_cpu_capability() == "AVX512"
known_answers = pytest.mark.skipif(not (IS_AVX512 and shutil.which("cc")), reason="known for AVX-512, and needs cc")
ATEN, MKL, ONEDNN, THREADS, BATCH, ROUNDING, FAST_MATH = DIFFERENCES


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


def against_the_usual(runs, *differences):
    """Each op of the program has inputs of its own, so one run shows several differences."""
    variables = {name: value for each in differences for name, value in each.variables.items()}
    other = traced(runs, differences[0].name, "small", variables)
    return other, divergences(runs, traced(runs, "usual", "small", {}), other)


def assert_named(found, difference):
    first = next(each for each in found if difference.op in each["op"])
    assert first["cause"] in difference.causes and first["measured"] and first["advice"], first
    return first


@known_answers
@pytest.mark.xdist_group("traced runs")
def test_libraries_settings_are_named_and_following_the_advice_makes_the_runs_agree(runs):
    other, found = against_the_usual(runs, ATEN, MKL, ONEDNN, THREADS)
    for each in (ATEN, MKL, ONEDNN, THREADS):
        assert assert_named(found, each)["variables"].keys() & each.variables.keys()
    assert found[-1]["cause"] == "random-numbers" and found[-1]["variables"] == ATEN.variables
    advice = followed({name: value for each in found for name, value in each["variables"].items()})
    assert not divergences(runs, traced(runs, "advised", "small", advice), other)


@known_answers
@pytest.mark.xdist_group("traced runs")
def test_the_state_of_threads_and_the_batch_size_are_named_and_the_advice_works(runs):
    for differences in ([ROUNDING], [FAST_MATH, BATCH]):
        found = against_the_usual(runs, *differences)[1]
        first, *_ = (assert_named(found, each) for each in differences)
        assert first is found[0]
    mended = {**ROUNDING.variables, **FAST_MATH.variables, **ROUNDING.mended}
    assert not divergences(runs, traced(runs, "usual", "small", {}), traced(runs, "mended", "small", mended))


@pytest.mark.slow
def test_a_seeded_program_repeats_in_under_a_kibibyte_a_call(tmp_path):
    done = ulprit("repeat", "--out", tmp_path, EXAMPLES / "sampling.py")
    report = json.loads((tmp_path / "report.json").read_text())
    assert done.returncode == 0 and "the program repeats" in done.stderr and report["first_divergence"] is None
    assert sum(each.stat().st_size for each in tmp_path.glob("run-A/trace.*")) < 512 * report["coverage"]["checked"]


@pytest.mark.slow
def test_a_trace_outlives_a_crash_and_an_unseeded_draw_is_named(tmp_path):
    program = tmp_path / write(
        tmp_path, "import os, torch\ntorch.seed()\ntorch.ones(9).exp() + torch.rand(9)\nos.abort()"
    )
    assert [ulprit("run", "--trace", "--out", tmp_path / side, program).returncode for side in "AB"] == [3, 3]
    done = ulprit("diff", tmp_path / "A", tmp_path / "B", "--out", tmp_path / "diff")
    assert done.returncode == 0 and "cut short" in done.stderr
    assert "part at aten.rand.default" in done.stderr and "other random numbers" in done.stderr
