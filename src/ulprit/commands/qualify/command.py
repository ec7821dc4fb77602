"""From the command line of `ulprit qualify` to its report."""

from __future__ import annotations

import os
import signal
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ulprit.commands.qualify import baseline, results
from ulprit.commands.qualify.cases import Orders, SeededCase, Task, read_calls
from ulprit.commands.qualify.junit import junit
from ulprit.commands.qualify.units import Search, Status, search_of
from ulprit.commands.qualify.workers import Worker
from ulprit.containment import clock
from ulprit.diagnosis.fresh_run import try_repros
from ulprit.errors import UsageError
from ulprit.frontends.installed import require_pytorch
from ulprit.processes.ranks import Ranks
from ulprit.report.conclusion import conclude
from ulprit.report.folder import Folder
from ulprit.report.gate import ExitCode, Gate
from ulprit.report.ignore import KnownFindings
from ulprit.report.model import Ending, Report
from ulprit.report.publish import publish_into
from ulprit.report.storage import CALLS_FILE, JUNIT_FILE, load, report_file
from ulprit.report.text import plural, printable, say
from ulprit.verdicts import Verdict

MOST_MINUTES = 10_080  # chosen: a week
POLL_SECONDS, SAVE_SECONDS = 0.2, 2.0  # chosen: both far below the silence after which a rank counts as lost
LATE_START = 60.0  # chosen: seconds that a rank may take to give its first sign of life
SEARCHING = 0.94  # chosen: of the time. The rest is for trying repros in a fresh process.
LEAST_PATIENCE, MOST_PATIENCE = 10.0, 60.0  # chosen: seconds, for a case that takes milliseconds


@dataclass(frozen=True)
class Request:
    devices: list[str]
    minutes: float
    seed: int | None
    plugins: list[str]
    only: list[str]
    cases: list[str]
    calls_from: Path | None
    earlier: Path | None

    def __post_init__(self) -> None:
        if not 0 < self.minutes <= MOST_MINUTES:
            raise UsageError(f"--minutes takes a number above 0 and up to {MOST_MINUTES:,}, not {self.minutes:g}.")
        if (self.seed or 0) < 0:
            raise UsageError("--seed cannot be negative.")
        for case in self.cases:
            SeededCase.parse(case)
        require_pytorch()


class _Signals:
    def __init__(self) -> None:
        self.received: str | None = None
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda number, frame: setattr(self, "received", signal.Signals(number).name))


def _earlier(request: Request) -> Search | None:
    if request.earlier is None:
        return None
    if (search := search_of(load(report_file(request.earlier)))) is None:
        raise UsageError(f"{request.earlier} is not a report of ulprit qualify.")
    if request.seed not in (None, search.seed):
        raise UsageError(f"the earlier search has the seed {search.seed}, and only equal cases can be compared.")
    return search


def _orders(request: Request, earlier: Search | None, is_a_rank: bool) -> list[Orders]:
    given = request.calls_from
    calls = given and (given / CALLS_FILE if given.is_dir() or not given.exists() else given.with_name(CALLS_FILE))
    if calls is not None:
        read_calls(calls)
    names: list[str | None] = list(dict.fromkeys(request.devices)) or [None]
    orders = Orders(
        Task.DEVICE,
        names,
        earlier.seed if earlier else request.seed or 0,
        time.time() + 60 * request.minutes * SEARCHING,
        request.plugins,
        request.only,
        None if calls is None else str(calls.resolve()),
        request.cases or (baseline.cases_to_retry(earlier) if earlier else []),
        bool(request.cases),
        len(names) * int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        least_seconds=30 * request.minutes,
    )
    found, shared = [replace(orders, devices=[name]) for name in names], replace(orders, calls=None, first=[])
    if len(names) > 1 and not request.cases:
        found.append(replace(shared, task=Task.BETWEEN, deadline=0, least_seconds=10 * request.minutes))
    return found + [replace(shared, task=Task.COLLECTIVES, devices=names[:1])] * (is_a_rank and not request.cases)


def _watch(workers: list[Worker], search: Search, folder: Folder, signals: _Signals, known: KnownFindings) -> None:
    started, saved, shown, speaks = clock.monotonic(), 0.0, 0.0, not search.units[0].rank
    pause = min(max(10.0, 6 * search.minutes), 600.0)
    while not signals.received and any(each.status is Status.RUNNING for each in search.units):
        for worker in workers:
            worker.poll()
        if (now := clock.monotonic() - started) >= saved:
            report = results.so_far(search, [each for worker in workers for each in worker.ledgers], known, Ending())
            with suppress(OSError):  # said once, at the end
                folder.save(report)
            saved = now + SAVE_SECONDS
            if speaks and now >= shown + pause:
                bugs, shown = {each.op for each in report.findings if each.verdict is Verdict.BUG}, now
                cases = plural(sum(each.cases for each in search.units), "case")
                state = f"bugs in {plural(len(bugs), 'op')}" if bugs else "no bug"
                say(printable(f"{now:.0f} of {60 * search.minutes:.0f} s: {cases}, {state}"))
        time.sleep(POLL_SECONDS)


def publish_search(report: Report, folder: Folder, gate: Gate, remark: str | None = None) -> ExitCode:
    code = conclude(report, folder, gate, remark=remark)
    if (search := search_of(report)) is not None:
        with suppress(OSError):  # the report's failure has been told
            folder.write(JUNIT_FILE, junit(report, search, gate.strict))
    return code


def qualify(request: Request, out: Path, known: KnownFindings, gate: Gate) -> ExitCode:
    ranks, earlier, end = Ranks.meeting_in(out, LATE_START), _earlier(request), clock.monotonic() + 60 * request.minutes
    all_orders = _orders(request, earlier, ranks is not None)
    if ranks is not None and ranks.own == 0:
        Folder(out, [JUNIT_FILE]).close()  # any rank may be the one that merges, so it cannot be held until then
    folder, signals = Folder(out if ranks is None else ranks.folder, [JUNIT_FILE]), _Signals()
    patience = min(max(LEAST_PATIENCE, 15 * request.minutes), MOST_PATIENCE)
    with folder, tempfile.TemporaryDirectory(prefix="ulprit-", ignore_cleanup_errors=True) as scratch:
        with ExitStack() as stops:
            workers = []
            for number, orders in enumerate(all_orders):
                workers.append(Worker(orders, Path(scratch, str(number)), patience))
                stops.callback(workers[-1].stop)
            search = Search(all_orders[0].seed, request.minutes, [each.unit for each in workers])
            _watch(workers, search, folder, signals, known)
        for unit in (each for each in search.units if each.status is Status.RUNNING):
            unit.status = Status.INTERRUPTED
        search.changes = None if earlier is None or request.cases else baseline.changes(earlier, search.units)
        report = results.concluded(search, [e for worker in workers for e in worker.ledgers], known, signals.received)

        def keep_going() -> bool:
            if ranks is not None:
                ranks.show_life()
            return not signals.received and (clock.monotonic() < end or bool(request.cases))

        try_repros(report, Path.cwd(), keep_going)
        if ranks is None:
            return publish_search(report, folder, gate)
        publish_into(report, folder)
    if not ranks.wait(lambda: signals.received is not None, others_end_too=True):
        return ExitCode.CLEAN  # the rank that merges speaks for all
    reports, missing = ranks.reports()
    with Folder(out, [JUNIT_FILE]) as shared:
        code = publish_search(results.merged(reports, known, missing, earlier), shared, gate)
    ranks.release()
    return code
