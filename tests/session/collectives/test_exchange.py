"""Several ranks' exchanges in one process, stepped by hand."""

import math
import os
from pathlib import Path

import numpy as np
import pytest

from ulprit.judging.collectives.digests import Place, Reduction
from ulprit.processes import meeting
from ulprit.report.ignore import KnownFindings
from ulprit.report.journal import Journal, JournalReader
from ulprit.report.ledger import Ledger
from ulprit.report.model import Report
from ulprit.session import budget
from ulprit.session.collectives import exchange
from ulprit.session.collectives.exchange import MOST_WAITING, UNCOMPARED, Call, Exchange, RankEvent
from ulprit.session.collectives.numbering import Numbering
from ulprit.session.collectives.share import Share
from ulprit.session.event import Site
from ulprit.session.session import Session, Sessions
from ulprit.settings import Effort, Response, Selection

EVERYONE = Place(0, None, None)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(meeting.FOLDER_VARIABLE, str(tmp_path))
    return tmp_path


class Rank:
    def __init__(self, own, size=3, start=0, ledger=None):
        self.own, self.size, self.start, ledger = own, size, start, ledger or Ledger()
        self.sessions = Sessions([Session(ledger, Selection(), Effort(), Response(0), Path.cwd())])
        self.exchange, self.report = Exchange("token", range(size), own), Report([ledger], KnownFindings.read(None))

    def give(self, step, number=None, kind="all-reduce"):
        event, number = RankEvent("allreduce", "cpu", Site()), step if number is None else number
        self.step, self.call = step, Call(event, self.sessions, number, self.start, kind, Reduction.SUM)
        self.exchange.give(self.call, {EVERYONE: contribution(self.own, step)})

    def get(self, without=None, is_odd=False):
        total = sum(contribution(each, self.step) for each in range(self.size) if each != without)
        self.exchange.get(self.call, {EVERYONE: other_bits(total, self.size, self.step) if is_odd else total})

    def end(self):
        self.exchange.conclude(0.0)
        self.exchange.meeting.leave()
        return [(each.verdict, each.rank, each.summary) for each in self.report.findings]


def contribution(rank, step):
    return np.random.default_rng([rank, step]).standard_normal(8).astype(np.float32)


def other_bits(total, size, step):
    """The same sum in another order, so within its allowance."""
    other = sum(contribution(each, step) for each in reversed(range(size)))
    assert (other != total).any()
    return other


def all_reduce(ranks, step, shifts=(0, 0, 0), faulty=None):
    for rank in ranks:
        rank.give(step, step + shifts[rank.own])
    for rank in ranks:
        rank.get(without=0 if rank.own == faulty else None)


def test_sound_calls_are_counted_once_on_each_rank_and_leave_no_files(folder):
    ranks = [Rank(each) for each in range(3)]
    for step in range(5):
        all_reduce(ranks, step)
    assert [(rank.end(), rank.report.coverage.checked) for rank in ranks] == [([], 5)] * 3
    assert not list(folder.iterdir())


def test_a_wrong_result_is_recorded_at_once_and_told_better_later():
    ranks = [Rank(each) for each in range(3)]
    for rank in ranks:
        rank.give(0)
    ranks[0].get(without=2)
    assert [(each.rank, each.summary[:22]) for each in ranks[0].report.findings] == [(0, "rank 0 got a wrong sum")]
    for rank in ranks[1:]:
        rank.get(without=2)
    told = "all 3 ranks got the same wrong sum: it is as if the contribution of rank 2 was lost"
    assert [rank.end() for rank in ranks] == [[("bug", 2, told)]] * 3
    assert ranks[0].report.coverage.verdicts["bug"] == 1


def test_faults_of_different_ranks_on_one_line_are_told_apart(folder):
    """Rank 0 first records each as its own, in a journal that another process reads."""
    ranks = [Rank(0, ledger=Journal(folder)), Rank(1), Rank(2)]
    for step, lost in enumerate([0, 1, 2, 1]):
        for rank in ranks:
            rank.give(step)
        for rank in ranks:
            rank.get(without=lost)
    all_reduce(ranks, 4, faulty=1)
    ends = [rank.end() for rank in (ranks[1], ranks[0])]
    assert [sorted(each[1] for each in end) for end in ends] == [[0, 1, 1, 2], [0, 1, 2]]
    (reader := JournalReader(next(folder.glob("*.entries")))).catch_up()
    found = Report([reader], KnownFindings.read(None)).findings
    assert [(each.rank, each.count) for each in found] == [(0, 1), (1, 2), (2, 1)]
    assert "it is call 1 of" in found[0].evidence[-1]
    summary = str(ranks[1].report)
    assert "also at" not in summary and "Rank 1 got a wrong sum" in summary
    assert all(f"the contribution of rank {each} was lost" in summary for each in range(3))


def test_a_rank_that_dies_in_a_call_does_not_keep_the_others_from_a_finding():
    ranks = [Rank(each) for each in range(3)]
    for rank in ranks:
        rank.give(0)
    ranks[0].get()
    ranks[1].get(without=0)
    assert ranks[0].end() == [("unchecked", None, UNCOMPARED)]
    assert [each[:2] for each in ranks[1].end()] == [("bug", 1)]


def started(size=3):
    ranks = [Rank(each, size) for each in range(size)]
    for rank in ranks:
        rank.give(0)
    return ranks


ODD = ("bug", 0, "rank 0 got other bits than ranks 1 and 2, which agree")


def test_a_majority_that_agrees_passes_without_the_rest():
    ranks = started()
    for rank in ranks[:2]:
        rank.get()
    assert [(rank.end(), rank.report.coverage.checked) for rank in ranks[:2]] == [([], 1)] * 2


@pytest.mark.parametrize("has_died", [False, True])
def test_the_majority_reports_once_for_an_odd_rank_that_has_not_compared(has_died):
    ranks = started()
    ranks[0].get(is_odd=True)
    if not has_died:
        assert ranks[0].end() == [("unchecked", None, UNCOMPARED)]
    for rank in ranks[1:]:
        rank.get()
    assert [rank.end() for rank in ranks[1:]] == [[ODD], []]
    assert [rank.report.coverage.checked for rank in ranks[1:]] == [1, 1]
    assert "rank 1 found this in the notes" in ranks[1].report.findings[0].evidence[-1]


def test_ranks_that_report_an_odd_one_at_the_same_moment_do_so_once(monkeypatch, folder):
    monkeypatch.setattr(meeting.Meeting, "has_reported", lambda *_: False)
    ranks = started()
    ranks[0].get(is_odd=True)
    ranks[0].end()
    for rank in ranks[1:]:
        rank.get()
    assert ([rank.end() for rank in ranks[1:]], list(folder.iterdir())) == ([[ODD], []], [])


def test_an_odd_rank_that_reports_itself_is_not_reported_again():
    ranks = started()
    for rank in ranks:
        rank.get(is_odd=rank.own == 0)
    assert [rank.end() for rank in ranks] == [[ODD], [], []]


@pytest.mark.parametrize("start", [0, 5])
def test_at_its_end_the_majority_gives_an_odd_rank_time_to_report(monkeypatch, start):
    ranks, ends = [Rank(each, start=start) for each in range(3)], []
    for rank in ranks:
        rank.give(0, start)
    for rank in ranks:
        rank.get(is_odd=rank.own == 0)
    monkeypatch.setattr(exchange.time, "sleep", lambda _: ends.append(ranks[0].end()))
    ranks[1].exchange.conclude(math.inf)
    assert (ends, ranks[1].end()) == ([[ODD]], [])


def test_a_retired_exchange_is_over_only_when_its_calls_are_judged():
    ranks = started(2)
    ranks[0].exchange.retire()
    assert not ranks[0].exchange.is_over
    ranks[0].get()
    assert not ranks[0].exchange.is_over
    ranks[1].get()
    ranks[0].exchange.look()
    assert (ranks[0].exchange.is_over, ranks[0].report.coverage.checked) == (True, 1)


def test_the_index_forgets_old_calls_but_none_that_is_under_way(monkeypatch):
    monkeypatch.setattr(meeting, "FEWEST_INDEXED", 8)
    ranks = started(2)
    ranks[1].get()
    early = ranks[0].call
    for step in range(1, 50):
        all_reduce(ranks, step)
    ranks[0].step, ranks[0].call = 0, early
    ranks[0].get()
    all_reduce(ranks, 50)
    assert len(list(ranks[0].exchange.meeting.latest(1))) == 8
    assert (ranks[0].end(), ranks[0].report.coverage.checked) == ([], 51)


def test_the_index_is_limited_even_if_a_call_never_ends(monkeypatch):
    monkeypatch.setattr(meeting, "FEWEST_INDEXED", 8)
    monkeypatch.setattr(meeting, "MOST_INDEXED", 20)
    ranks = started(2)
    for step in range(1, 50):
        all_reduce(ranks, step)
    assert len(list(ranks[0].exchange.meeting.latest(1))) == 20


def test_calls_without_a_peers_notes_are_unchecked_and_few_are_kept():
    ranks = [Rank(0), Rank(2)]
    for step in range(MOST_WAITING + 3):
        all_reduce(ranks[:1], step)
    assert len(ranks[0].exchange.waiting) <= MOST_WAITING
    ((verdict, _, reason),) = ranks[0].end()
    assert (verdict, ranks[0].report.coverage.unchecked) == ("unchecked", MOST_WAITING + 3)
    assert "no notes from ranks 1 and 2" in reason


def test_a_rank_stops_noting_for_an_absent_one_until_that_comes():
    ranks = [Rank(each, 2) for each in range(2)]
    all_reduce(ranks[:1], 0)
    assert ranks[0].exchange.refusal() is None
    ranks[0].exchange.look(is_last=True)
    assert ranks[0].exchange.refusal().verdict == "unchecked"
    ranks[1].give(1)
    assert ranks[0].exchange.refusal() is None


def test_different_calls_under_one_number_are_not_compared():
    ranks = [Rank(each, 2) for each in range(2)]
    ranks[0].give(0)
    ranks[1].give(0, kind="another")
    ranks[0].get(without=1)
    assert [each[0] for each in ranks[0].end()] == ["unchecked"]


@pytest.mark.parametrize("late", [0, 1])
def test_numbers_that_an_unseen_send_has_shifted_accuse_nobody(late):
    """If the third rank also starts one call later, all three begin at the same number."""
    ranks = [Rank(0, start=6), Rank(1, start=6), Rank(2, start=5 + late)]
    for step in range(5, 40):
        all_reduce(ranks if step >= 5 + late else ranks[:2], step, shifts=(1, 1, 0))
    assert {each[0] for rank in ranks for each in rank.end()} == {"unchecked"}


def test_a_fault_is_found_among_ranks_that_began_at_different_calls():
    ranks = [Rank(each, start=5 + each) for each in range(3)]
    for step in range(5, 12):
        all_reduce([rank for rank in ranks if step >= rank.start], step, faulty=1 if step == 9 else None)
    ranks.insert(0, ranks.pop(1))  # these ranks give each other no time at their end
    assert [each[:2] for rank in ranks for each in rank.end() if each[0] == "bug"] == [("bug", 1)]


def test_the_disk_and_the_index_stay_bounded(folder, monkeypatch):
    monkeypatch.setattr(meeting, "FILE_BYTES", 2000)
    ranks = [Rank(each, 2) for each in range(2)]
    for step in range(100):
        all_reduce(ranks, step)
    assert len(list(folder.glob("*/*.notes"))) == 2 * meeting.FILES_KEPT
    assert len(list(ranks[0].exchange.meeting.latest(1))) < 50
    assert [(rank.end(), rank.report.coverage.checked) for rank in ranks] == [([], 100)] * 2


def test_only_old_folders_with_nothing_but_notes_are_cleared_away(folder):
    for name in ("old/0-1.notes", "foreign/thesis.txt", "recent/0-1.notes"):
        (path := folder / f"{meeting.PREFIX}{name}").parent.mkdir()
        path.touch()
        for each in (path, path.parent) if "recent" not in name else ():
            os.utime(each, (0, 0))
    Rank(0)
    assert {each.name.removeprefix(meeting.PREFIX) for each in folder.iterdir()} == {"foreign", "recent"}


def test_numbers_leave_out_sends_and_give_up_a_counter_that_stands_still():
    numbering = Numbering()
    numbering.before(0)
    numbering.after_other_work(1, is_between_pairs=True)
    assert (numbering.before(1), numbering.start, numbering.after_a_collective(2)) == (0, 0, True)
    assert (numbering.before(5), numbering.start, numbering.after_a_collective(5)) == (4, 4, False)
    assert (numbering.before(5), numbering.start, numbering.after_a_collective(5)) == (5, None, True)
    assert numbering.before(5) == 6


def test_a_rank_with_less_time_notes_some_of_the_same_calls(monkeypatch):
    monkeypatch.setattr(budget.clock, "monotonic", lambda: 0.0)
    taken = []
    for spent in (0.0, 3.5, 4.5, 9.0):
        (share := Share(None)).charge(spent)
        taken.append({number for number in range(500) if share.takes(number, 1000)})
    assert set(range(500)) == taken[0] > taken[1] > taken[2] > taken[3] == set()
