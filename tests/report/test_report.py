import json
from dataclasses import replace
from pathlib import Path

import pytest

from ulprit.errors import UsageError
from ulprit.report.bug_report import bug_report
from ulprit.report.diagnosis import Diagnosis, Repro
from ulprit.report.findings import Finding, GraphOp, Where
from ulprit.report.gate import Gate
from ulprit.report.ignore import KnownFindings
from ulprit.report.journal import Journal, JournalReader
from ulprit.report.ledger import Ledger, Method, Tally
from ulprit.report.model import FORMAT, Ending, Report
from ulprit.report.storage import load
from ulprit.report.summary import grouped
from ulprit.verdicts import Cause, Kind, Verdict

SAMPLES = Path(__file__).parents[1] / "samples"


def fill(ledger, *calls):
    for verdict, op, file, line in calls:
        tally = Tally(op, "cpu", file, line, Verdict(verdict), "rule")
        ledger.count(tally, lambda tally=tally: tally)
        if verdict in ("bug", "imprecise", "unchecked"):
            finding = Finding(Verdict(verdict), Kind.WRONG_RESULT, op, "cpu", Where(file, line), "it is wrong")
            ledger.count(("finding", tally), lambda finding=finding: finding)
    return ledger


def report_of(*calls, known=None, program=None):
    return Report([fill(Ledger(), *calls)], known or KnownFindings(), program)


BUG, IMPRECISE = ("bug", "aten.mm.default", "model/net.py", 7), ("imprecise", "aten.sum.default", "a.py", 1)
FINE, UNCHECKED = ("rounding", "aten.mm.default", "model/net.py", 7), ("unchecked", "my.op.default", "a.py", 2)


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_stored_report_opens_whole(version):
    path = SAMPLES / f"report-format-{version}.json"
    assert json.loads(json.dumps(load(path).to_json())) == json.loads(path.read_text())


def test_the_list_of_what_was_not_checked_adds_up():
    ledger, skipped = fill(Ledger(), UNCHECKED), Tally("f", "cpu", "", 0, Verdict.UNCHECKED, None, Method.SKIPPED)
    ledger.count(skipped, lambda: skipped, 620)
    assert "it is wrong\n   and 620 calls skipped" in str(Report([ledger], KnownFindings(), None))


def test_the_first_line_says_how_few_calls_were_screened_themselves():
    ledger = Ledger()
    for method, times in (Method.REPEAT, 10), (Method.BETWEEN, 230):
        tally = Tally("f", "cpu", "", 0, Verdict.ROUNDING, "rule", method)
        ledger.count(tally, lambda tally=tally: tally, times)
    text = str(Report([ledger], KnownFindings(), None))
    assert " 10 only screened, with no suspicion, and 230 not looked at" in text
    assert text.count(" 10 screened, 230 between screens") == 2


def test_the_first_line_does_not_call_an_op_unchecked_if_only_some_of_its_calls_are():
    text = str(report_of(FINE, ("unchecked", *FINE[1:]), UNCHECKED))
    assert text.splitlines()[0].endswith(" Not checked: aten.mm.default (some calls), my.op.default.")


def test_ops_of_which_every_call_was_skipped_are_named():
    ledger = fill(Ledger(), FINE)
    for op, times in ("rare", 1), (FINE[1], 9), ("frequent", 5):
        tally = Tally(op, "cpu", "", 0, Verdict.UNCHECKED, None, Method.SKIPPED)
        ledger.count(tally, lambda tally=tally: tally, times)
    assert "Every call of frequent, rare was skipped." in str(Report([ledger], KnownFindings(), None))


@pytest.mark.parametrize(("call", "stays"), [(BUG, False), (FINE, True)])
def test_only_a_bug_of_the_same_process_settles_the_doubt_of_a_replay(call, stays):
    ledger = fill(Ledger(), call)
    doubt = Finding(Verdict.UNCHECKED, Kind.INCONCLUSIVE, call[1], "cpu", Where("a.py", 1), "it has changed")
    ledger.count("doubt", lambda: replace(doubt, cause=Cause.REPLAY))
    report = Report([ledger, fill(Ledger(), BUG)], KnownFindings(), None)
    assert ("it has changed" in str(report)) == ("it has changed" in json.dumps(report.to_json())) == stays


def test_repeats_are_folded_and_the_worst_comes_first():
    report = report_of(UNCHECKED, IMPRECISE, BUG, FINE, BUG, ("bug", "aten.mm.default", "b.py", 3))
    assert [(each.verdict, each.count, each.calls) for each in report.findings] == [
        ("bug", 2, 3),
        ("bug", 1, 1),
        ("imprecise", 1, 1),
        ("unchecked", 1, 1),
    ]
    text = str(report)
    assert (
        text.splitlines()[0] == "ulprit: BUG in aten.mm.default on cpu at model/net.py:7."
        " Low coverage: only 83.3% of the computing calls could be checked."
    )
    assert "calls      2 of 3 from this line" in text and "also at    b.py:3 (1 of 1)" in text


@pytest.mark.parametrize(
    ("calls", "gate", "exit_code", "expected"),
    [
        ([FINE, UNCHECKED], Gate(), 0, 0),
        ([IMPRECISE], Gate(), 0, 0),
        ([IMPRECISE], Gate(strict=True), 0, 1),
        ([BUG, UNCHECKED], Gate(min_coverage=100), 9, 1),
        ([UNCHECKED], Gate(), 0, 2),
        ([FINE, UNCHECKED], Gate(min_coverage=51), 0, 2),
        ([FINE], Gate(), 9, 3),
    ],
)
def test_exit_code(calls, gate, exit_code, expected):
    assert gate.exit_code(report_of(*calls, program=Ending(exit_code))) == expected


def test_control_characters_in_a_file_name_stay_text():
    text = str(report_of(("bug", "aten.mm.default", "\x1b[31m[b]é\n.py", 1)))
    assert "\\x1b[31m[b]é\\n.py:1" in text and "\x1b" not in text


def test_journal_cut_off_in_a_line_still_opens(tmp_path):
    fill(Journal(tmp_path), BUG, BUG, FINE)
    [entries] = tmp_path.glob("*.entries")
    entries.write_bytes(entries.read_bytes() + b'{"slot": 3, "tal')
    reader = JournalReader(entries)
    reader.catch_up()
    assert Report([reader], KnownFindings()).to_json() == report_of(BUG, BUG, FINE).to_json()


@pytest.mark.parametrize(
    ("text", "ignored"),
    [
        ("mm", True),
        ("\ufeff# known\r\n\r\n  aten::mm\twrong-result net.py:7  # reported\r\n", True),
        ("aten.m* * 'model/*.py'", True),
        ("", False),
        ("bmm", False),
        ("mm non-finite", False),
        ("mm * net.py:70", False),
    ],
)
def test_ignore_list(tmp_path, text, ignored):
    (tmp_path / "known.txt").write_bytes(text.encode())
    assert report_of(BUG, known=KnownFindings.read(tmp_path / "known.txt")).findings[0].ignored == ignored


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"mm\nmm wrong", "known:2: 'wrong' is no kind"),
        (b"mm,wrong-result", "with spaces between"),
        (b"mm * 'open", "No closing quotation"),
        ("mm".encode("utf-16"), "not UTF-8"),
        (b'{"findings": [{"op"', "not a report.json"),
        (b"[" * 100_000, "not a report.json"),
    ],
    ids=range(6),
)
def test_unreadable_ignore_file(tmp_path, content, message):
    (tmp_path / "known").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        KnownFindings.read(tmp_path / "known")


def test_functions_of_one_name_are_told_apart_by_their_ops():
    def finding(op, line):
        where = Where("a.py", line)
        return Finding(
            Verdict.BUG, Kind.WRONG_RESULT, "jax.<lambda>", "cpu:0", where, "wrong", graph=[GraphOp(op, None)]
        )

    findings = [finding("gather", 1), finding("tanh", 2), finding("gather", 3)]
    assert [[each.where.line for each in group] for group in grouped(findings)] == [[1, 3], [2]]
    assert bug_report(findings[:1], {}).startswith("# `jax.<lambda>`")
    narrowed = replace(findings[0], diagnosis=Diagnosis(repro=Repro("pass", [])))
    assert bug_report([narrowed], {}).startswith("# `gather` in `jax.<lambda>` on cpu:0")
