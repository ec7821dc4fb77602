import signal
import subprocess
import time
from xml.etree import ElementTree

import pytest
from running import ULPRIT, run, write

from ulprit.commands.qualify.cases import CaseOutcome
from ulprit.commands.qualify.coverage import covered
from ulprit.commands.qualify.units import Unit


def kinds(report):
    return {(each["op"].split(".")[1], each["kind"]) for each in report["findings"] if each["verdict"] == "bug"}


@pytest.mark.slow
def test_a_crash_and_a_hang_are_findings_and_the_search_goes_on(qualify):
    cases = " ".join(f"--case ops/{op}/float32/0" for op in ("sin", "cos", "erf", "tanh"))
    code, text, report = qualify(f"--device sim --minutes 0.1 {cases}", "crash,hang,lacking,scaled")
    assert code == 1 and kinds(report) == {("sin", "crash"), ("cos", "hang"), ("tanh", "wrong-result")}, text
    assert report["search"]["units"][0]["lacking"] == ["ops/erf/float32"]
    suite = ElementTree.parse(qualify.folder / "ulprit-report/junit.xml").getroot()
    assert {"aten.sin.default", "aten.tanh.default"} <= {
        each.get("name") for each in suite if each.find("failure") is not None
    }


@pytest.mark.slow
def test_a_crash_that_needs_the_check_is_not_blamed_on_the_device(qualify):
    code, text, report = qualify("--device sim --case ops/sin/float32/0", "checker's crash")
    assert code != 1 and not kinds(report) and "the fault may be ulprit's" in text, text


@pytest.mark.slow
def test_an_interrupted_search_keeps_what_it_found_and_a_later_one_says_what_changed(qualify):
    process = qualify.start("--device sim --only tanh --only sqrt --out earlier", "scaled")
    while not (report := qualify.report("earlier")) or len(report["search"]["units"][0]["rounds"]) < 6:
        assert process.poll() is None
        time.sleep(0.2)
    process.send_signal(signal.SIGINT)
    assert "was interrupted" in process.communicate()[1] and process.returncode == 1
    report = qualify("--device sim --minutes 0.3 --only tanh --only sqrt --baseline earlier", "other scaled")[2]
    changes = report["search"]["changes"]
    assert "aten.tanh.default" in changes["fixed"] and "aten.sqrt.default" in changes["broken"]


@pytest.mark.slow
def test_a_case_is_run_again_with_a_repro_on_each_device(qualify):
    code, text, report = qualify("--device sim --device cpu --case ops/tanh/float32/0", "scaled")
    [finding] = report["findings"]
    assert code == 1 and finding["device"] == "sim:0" and "fails in a fresh process too" in text
    assert "no other unit is of its kind" in finding["evidence"][-1]


@pytest.mark.slow
def test_a_programs_own_calls_are_replayed(qualify):
    program = "import torch\nx = torch.rand(3, 5, requires_grad=True)\nx.tanh()[torch.tensor([2, 0])].sum().backward()"
    program += "\nx[0] @ x[1]"  # dot has an argument that is named `tensor`
    assert run(qualify.folder, "--out=own", write(qualify.folder, program)).returncode == 0
    code, text, report = qualify("--device sim --minutes 0.2 --from own --only nothing", "scaled")
    assert code == 1 and {op for op, _ in kinds(report)} == {"tanh"} and "float32[3, 5]" in text
    assert not report["search"]["units"][0]["refused"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--minutes 0", "--minutes takes"),
        ("--case mm", "is no case"),
        ("--from nowhere", "ulprit run writes it"),
        ("--baseline nowhere", "cannot read nowhere"),
        ("--device abacus", "cannot use the device abacus"),
    ],
)
def test_wrong_usage_gets_its_cause(qualify, options, cause):
    code, text, _ = qualify(options)
    assert code == 2 and cause in text and "Traceback" not in text


@pytest.mark.slow
def test_a_search_that_checked_nothing_does_not_pass(tmp_path):
    source = (
        "import torch\nlibrary = torch.library.Library('aten', 'IMPL')\nlibrary.impl('neg', lambda x: 1 / 0, 'CPU')"
    )
    write(tmp_path, source, "plugin.py")
    command = [*ULPRIT, "qualify", "--device=cpu", "--case=ops/neg/float32/0", "--import=plugin"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2 and "nothing was checked" in result.stderr, result.stderr
    assert ElementTree.parse(tmp_path / "ulprit-report/junit.xml").getroot().get("errors") == "1"


def test_cases_that_raised_an_error_do_not_count_as_covered():
    unit = Unit("cpu", series=3)
    for number in range(5):
        unit.add(CaseOutcome(f"ops/neg/float32/{number}", refusal="an error"))
    unit.add(CaseOutcome("ops/neg/int8/0", refusal="an error", is_lacking=True))
    (nothing,) = covered([unit])
    assert not any(line.startswith(("Cases for each", "Sizes")) for line in nothing.lines)
    unit.add(CaseOutcome("ops/neg/float32/5", scenario=["sizes:small"]))
    (one,) = covered([unit])
    assert one.lines[1].startswith("Cases for each pair: at least 1.") and one.lines[2] == "Sizes: small 1."
