import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from ulprit.commands.qualify import results
from ulprit.commands.qualify.units import Search, Status, Unit, search_of
from ulprit.report.findings import Finding, Where
from ulprit.report.ignore import KnownFindings
from ulprit.report.ledger import Ledger, Tally
from ulprit.report.model import Ending
from ulprit.report.publish import publish
from ulprit.report.storage import load
from ulprit.verdicts import Kind, Verdict

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
CASE = "ops/mm/float32/0"


@pytest.mark.slow
@on_linux
def test_the_rank_that_flips_a_bit_is_named_alone(qualify):
    _, text, report = qualify("--device sim --minutes 0.4 --only exp", "low bit", ranks=4, FAULTY_RANK="2")
    assert {each["rank"] for each in report["search"]["units"] if each["faults"]} == {2}, text
    # On a busy machine rank 2 may get ahead, and what it finds there alone is tied to no unit.
    assert {each["rank"] for each in report["findings"] if each["verdict"] == "bug"} - {None} == {2}, text
    assert report["answer"].startswith("BUG on rank 2 on ") and "Suspect the hardware" in report["answer"]
    assert {each["verdict"] for each in report["ops"] if each["op"].startswith("c10d.")} == {"exact"}


@pytest.mark.slow
@on_linux
def test_a_killed_rank_does_not_lose_the_others(qualify):
    process = qualify.start("--minutes 2 --only exp", ranks=4)
    while not all((qualify.report(f"ulprit-report/rank-{rank}") or {}).get("ops") for rank in range(4)):
        assert process.poll() is None
        time.sleep(0.5)
    next(each for each in psutil.Process(process.pid).children() if each.environ()["RANK"] == "0").kill()
    text = process.communicate(timeout=120)[1]
    units = [each for each in qualify.report()["search"]["units"] if each["task"] == "device"]
    assert [each["status"] for each in units] == ["lost", "interrupted", "interrupted", "interrupted"]
    assert "Dead or hung: rank 0" in text and qualify.report()["coverage"]["checked"]


def generated(rank, ops=(), digest="same", rounds=1):
    unit = Unit(f"cuda:{rank % 8}", rank, f"node{rank // 8}", kind="simulated", status=Status.FINISHED, cases=1)
    unit = replace(unit, rounds={"ops/mm/float32": rounds}, faults={op: [CASE] for op in ops}, digests={CASE: digest})
    ledger, where = Ledger(), Where("qualify", 0, f"case {CASE}")
    ledger.count("calls", lambda: Tally("aten.mm.default", unit.device, "qualify", 0, Verdict.EXACT))
    for op in ops:
        found = Finding(Verdict.BUG, Kind.WRONG_RESULT, op, unit.device, where, "wrong", rank=rank, host=unit.host)
        ledger.count(op, lambda found=found: found)
    return results.so_far(Search(0, 2, [unit]), [ledger], KnownFindings(), Ending(0))


@pytest.mark.slow
def test_a_thousand_ranks_stay_readable(tmp_path):
    reports = [
        generated(rank, ["aten.sinh.default", *["aten.mm.default"] * (rank == 417)], "other" if rank == 9 else "same")
        for rank in range(999)
    ]
    merged = results.merged(reports, KnownFindings(), missing=[999])
    assert {(each.op, each.rank) for each in merged.findings} == {
        ("aten.sinh.default", None),
        ("aten.mm.default", 417),
        ("qualify.mm", 9),
    }
    text = str(merged)
    assert len(text.splitlines()) < 60 and max(map(len, text.splitlines())) < 240
    assert "rank 417 on node52" in text.splitlines()[0] and "suspect the software" in text and "rank 999" in text
    publish(merged, tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 30_000 and str(load(tmp_path / "report.json")) == text


def test_a_unit_is_not_suspected_for_a_case_that_no_other_reached():
    merged = results.merged([generated(0, ["aten.mm.default"]), generated(1, rounds=0)], KnownFindings())
    assert "cannot be told apart" in str(merged) and "Suspect the hardware" not in str(merged)


def test_two_units_that_disagree_are_not_accused():
    merged = results.merged([generated(0), generated(1, digest="other")], KnownFindings())
    assert not merged.findings and "no majority" in str(merged)


def test_a_search_of_format_1_opens():
    assert search_of(load(Path(__file__).parents[2] / "samples/search-format-1.json")).units[0].rounds
