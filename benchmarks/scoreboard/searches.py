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
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path

import torch

from scoreboard.simulated import FAULTS, VARIATIONS
from ulprit import simulator
from ulprit.commands.qualify.cases import CaseOutcome, Orders, SeededCase, Task
from ulprit.commands.qualify.command import SEARCHING
from ulprit.commands.qualify.worker.recipes import RECIPES
from ulprit.commands.qualify.worker.tester import CaseJournal, Tester
from ulprit.report.ledger import Tally

CRASH = "crash"
SLOWEST = 20  # seconds for one case; some simulated kernels are loops in Python


class TooSlow(BaseException):
    pass


def default_search():
    """Each case, with the second at which it ended."""
    with tempfile.TemporaryDirectory() as folder:
        started, events = time.time(), Path(folder, "events")
        settings = 0, started + 120 * SEARCHING, ["scoreboard.planted"], [], None, [], False, 1, folder, str(events)
        Path(folder, "orders").write_text(json.dumps(asdict(Orders(Task.DEVICE, [simulator.NAME], *settings))))
        command = [sys.executable, "-m", "ulprit.commands.qualify.worker.main", Path(folder, "orders")]
        subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
        told = map(json.loads, events.read_text().splitlines())
        return [(each["case"], each["time"] - started) for each in told if each["kind"] == CaseOutcome.__name__]


def replayed(cases):
    """For each case its ops, and its findings as op and verdict."""

    def too_slow(*_):
        raise TooSlow

    signal.signal(signal.SIGALRM, too_slow)
    with tempfile.TemporaryDirectory() as folder:
        journal = CaseJournal(Path(folder))
        tester = Tester(journal, torch.device(simulator.NAME, 0), RECIPES, 0, [])
        outgrown = set()
        try:
            for case in cases:
                series, before = case.rpartition("/")[0], dict(journal.counts)
                if series in outgrown:
                    continue
                signal.alarm(SLOWEST)
                try:
                    tester.run(SeededCase.parse(case))
                except TooSlow:
                    print("too slow:", case, file=sys.stderr)
                    if series.startswith("large/"):  # the next is larger, and the alarm waits for the op to end
                        outgrown.add(series)
                    continue
                finally:
                    signal.alarm(0)
                called = [journal.entries[key] for key, count in journal.counts.items() if count != before.get(key)]
                ops = {each.op for each in called if isinstance(each, Tally) and each.op}
                yield case, ops, {(each.op, str(each.verdict)) for each in journal.accused.values()}
        finally:
            tester.close()


def in_forks(function, items):
    """A process each, since a faulty kernel may corrupt its memory. One that has died gives CRASH."""
    context, results, running = multiprocessing.get_context("fork"), {}, {}
    waiting = list(enumerate(items))[::-1]
    while waiting or running:
        while waiting and len(running) < os.cpu_count():
            (position, item), (ours, theirs) = waiting.pop(), context.Pipe()
            process = context.Process(target=lambda to, own: to.send(function(own)), args=(theirs, item))
            with theirs:
                process.start()
            running[ours] = position, process
        for connection in wait(running):
            position, process = running.pop(connection)
            results[position] = CRASH
            with suppress(EOFError):
                results[position] = connection.recv()
            process.join()
    return [results[position] for position in sorted(results)]


def surveyed(times):
    torch.set_num_threads(1)
    simulator.install()
    list(replayed(["ops/addmm/float32/0"]))  # loads what each fork would. After a backward pass no fork could run one.
    halves = in_forks(lambda cases: list(replayed(cases)), [list(times)[::2], list(times)[1::2]])
    known = {case: (ops, found) for half in halves for case, ops, found in half}
    return {case: known[case] for case in times if case in known}


def where_it_applies(variation, kernel):
    """A variation is written for some dtypes and options. As in a real library, other calls get the usual kernel."""
    dtypes = {each.dtype for each in VARIATIONS if each.program is variation.program}

    def chosen(op, x, *args, **options):
        with suppress(Exception):
            if x.dtype.to_real() in dtypes and (variation.applies is None or variation.applies(x, *args, **options)):
                return kernel(op, x, *args, **options)
        return op(x, *args, **options)

    return chosen


def first_accusation(survey, planted):
    """The case, if any. What the CPU's own kernels get wrong in it does not count."""
    is_fault = planted.mechanism is not None
    verdicts = planted.verdicts if is_fault else ("bug",)
    kernels = {op: each if is_fault else where_it_applies(planted, each) for op, each in planted.kernels().items()}
    with simulator.replaced(kernels):
        for case, _, found in replayed(
            [case for case, (ops, _) in survey.items() if any(map(planted.is_culprit, ops))]
        ):
            own = found - survey[case][1]
            if any((planted.is_culprit(op) or not is_fault) and verdict in verdicts for op, verdict in own):
                return case
    return None


def accusations(survey, cases):
    distinct = {f"{each.family}-{each.name}": each for each in cases}
    return dict(zip(distinct, in_forks(partial(first_accusation, survey), distinct.values()), strict=True))


def rows():
    times = dict(default_search())
    survey = surveyed(times)
    found = [accusations(survey, cases) for cases in (FAULTS, VARIATIONS)]
    seconds = {name: times[case] for name, case in found[0].items() if case in times}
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
    ], [
        name + " (it crashed the benchmark's process)" * bool(case)
        for name, case in found[0].items()
        if name not in seconds
    ]
