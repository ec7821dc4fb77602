"""What the default search finds of the simulated faults.

One real search of the sound simulated device gives the cases and their times. Each fault and variation then gets
those of them that call an op which it replaces.
"""

import json
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

from scoreboard.simulated import FAULTS, VARIATIONS
from ulprit import simulator
from ulprit.pytorch.qualifying.recipes import RECIPES
from ulprit.pytorch.qualifying.tester import CaseJournal, Tester
from ulprit.report.ledger import Tally
from ulprit.search.cases import Case, Orders, Task
from ulprit.search.command import SEARCHING

SLOWEST = 20  # seconds for one case; some simulated kernels are loops in Python


class TooSlow(BaseException):
    pass


def default_search():
    """Each case, with the second at which it ended."""
    with tempfile.TemporaryDirectory() as folder:
        started, events = time.time(), Path(folder, "events")
        settings = 0, started + 120 * SEARCHING, ["scoreboard.planted"], [], None, [], False, 1, folder, str(events)
        Path(folder, "orders").write_text(json.dumps(asdict(Orders(Task.DEVICE, [simulator.NAME], *settings))))
        command = [sys.executable, "-m", "ulprit.pytorch.qualifying.worker", Path(folder, "orders")]
        subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
        told = map(json.loads, events.read_text().splitlines())
        return [(each["outcome"]["case"], each["time"] - started) for each in told if "outcome" in each]


def replayed(cases):
    """For each case its ops, and its findings as op and verdict."""

    def too_slow(*_):
        raise TooSlow

    signal.signal(signal.SIGALRM, too_slow)
    with tempfile.TemporaryDirectory() as folder:
        journal = CaseJournal(Path(folder))
        tester = Tester(journal, torch.device(simulator.NAME, 0), RECIPES, 0, [])
        try:
            for case in cases:
                before = dict(journal.counts)
                signal.alarm(SLOWEST)
                try:
                    tester.run(Case.parse(case))
                except TooSlow:
                    print("too slow:", case, file=sys.stderr)
                    continue
                finally:
                    signal.alarm(0)
                called = [journal.entries[key] for key, count in journal.counts.items() if count != before.get(key)]
                ops = {each.op for each in called if isinstance(each, Tally) and each.op}
                yield case, ops, {(each.op, str(each.verdict)) for each in journal.accused.values()}
        finally:
            tester.close()


def sound(cases):
    simulator.install()
    return {case: (ops, found) for case, ops, found in replayed(cases)}


def first_accusation(survey, is_fault, position):
    """The case, if any. What the CPU's own kernels get wrong in it does not count."""
    planted = (FAULTS if is_fault else VARIATIONS)[position]
    verdicts = planted.verdicts if is_fault else ("bug",)
    with simulator.replaced(planted.kernels()):
        cases = replayed([case for case, (ops, _) in survey.items() if any(map(planted.is_culprit, ops))])
        for case, _, found in cases:
            own = found - survey[case][1]
            if any((planted.is_culprit(op) or not is_fault) and verdict in verdicts for op, verdict in own):
                cases.close()
                return case
    return None


def rows():
    times = dict(default_search())
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        halves = list(pool.map(sound, [list(times)[::2], list(times)[1::2]]))
        survey = {case: known[case] for known in [halves[0] | halves[1]] for case in times if case in known}
        found = []
        for is_fault, cases in ((True, FAULTS), (False, VARIATIONS)):
            positions = {f"{each.family}-{each.name}": at for at, each in enumerate(cases)}
            firsts = pool.map(partial(first_accusation, survey, is_fault), positions.values())
            found.append(dict(zip(positions, firsts, strict=True)))
    seconds = {name: times[case] for name, case in found[0].items() if case}
    accused = {name: case for name, case in found[1].items() if case}
    print("accused:", accused, file=sys.stderr)
    stories = {"scatter": "movement-top_p_mask_scattered_into_itself", "product": "products-term_lost_along_a_boundary"}
    return [
        ["Cases in two minutes", f"{len(times):,}"],
        ["Simulated faults found", f"{len(seconds)} of {len(found[0])} ({len(seconds) / len(found[0]):.0%})"],
        ["Median time to find one, from the command's start", f"{statistics.median(seconds.values()):.0f} s"],
        *(
            [f"The {name} fault", f"{seconds[own]:.0f} s" if own in seconds else "missed"]
            for name, own in stories.items()
        ),
        ["Simulated lawful variations and shortcuts called a bug", f"{len(accused)} of {len(found[1])}"],
    ], sorted(found[0].keys() - seconds.keys())
