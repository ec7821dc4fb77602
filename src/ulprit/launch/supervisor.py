"""Runs the program as a child process, and turns its journals into the report however it ends."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from ulprit.api import require_a_framework
from ulprit.errors import UsageError
from ulprit.launch.inside import Instructions
from ulprit.launch.progress import Progress
from ulprit.launch.ranks import Ranks
from ulprit.launch.signals import Relay
from ulprit.orphans import end_with_parent
from ulprit.report.conclusion import conclude
from ulprit.report.environment import rank
from ulprit.report.fresh_run import try_repros
from ulprit.report.gate import ExitCode, Gate
from ulprit.report.ignore import KnownFindings
from ulprit.report.journal import JournalReader
from ulprit.report.live import Announcer
from ulprit.report.model import Ending, Report
from ulprit.report.storage import CALLS_FILE, TRACE_FILES, prepare_folder, save
from ulprit.settings import Effort, Response, Selection

POLL_SECONDS = 0.5
BUSIEST = 0.05  # the share of a core that keeping the report current may take


@dataclass(frozen=True)
class Job:
    program: list[str]  # a script or a module, then its arguments
    is_module: bool
    selection: Selection
    effort: Effort
    response: Response
    is_traced: bool = False

    def validate(self) -> None:
        target = self.program[0]
        if self.is_traced and self.effort.budget is not None:
            raise UsageError("--trace has to read every call, so it cannot keep to a --budget.")
        if self.is_module:
            _require_module(target)
        elif target != "-" and not Path(target).exists():
            hint = " Leave out the interpreter: ulprit run SCRIPT." if target in ("python", "python3") else ""
            raise UsageError(f"cannot run {target}: no such file.{hint}")
        for plugin in self.response.plugins:
            _require_module(plugin, beside=None if self.is_module else Path(target).parent)
        require_a_framework()

    def start(self, journals: Path, folder: Path) -> subprocess.Popen[bytes]:
        for name in (*TRACE_FILES, CALLS_FILE):  # an earlier run's must not pass for this one's
            (folder / name).unlink(missing_ok=True)
        settings, own = (self.selection, self.effort, self.response), (str(folder), os.getpid(), rank())
        instructions = Instructions(str(journals), str(Path.cwd()), *settings, *own, self.is_traced)
        search_path = [str(Path(__file__).parent / "startup"), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = {**os.environ, **instructions.as_variable(), "PYTHONPATH": os.pathsep.join(search_path)}
        command = [sys.executable, *(["-m"] if self.is_module else []), *self.program]
        return subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=end_with_parent)


def _require_module(name: str, beside: Path | None = None) -> None:
    """Looks for the module without importing any package, since that would run the user's code here."""
    first, *rest = name.split(".")
    spec = (
        (PathFinder.find_spec(first, [str(Path.cwd()), str(Path.cwd() / (beside or ""))]) or find_spec(first))
        if first
        else None
    )
    for part in rest:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or []))
    if spec is None:
        raise UsageError(f"there is no module named {name}.")


class Journals:
    """The journals of all of the program's processes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._readers: dict[Path, JournalReader] = {}

    def read(self, main_pid: int) -> list[JournalReader]:
        for path in self._folder.glob("*.entries"):
            self._readers.setdefault(path, JournalReader(path)).catch_up()
        return sorted(self._readers.values(), key=lambda reader: (reader.pid != main_pid, reader.pid))


def supervise(job: Job, out: Path, known: KnownFindings, gate: Gate, speaker: str | None = None) -> ExitCode:
    job.validate()
    ranks = Ranks.current()
    own_out = out if ranks is None else ranks.folder(out, ranks.own)
    folder = prepare_folder(own_out)
    with tempfile.TemporaryDirectory(prefix="ulprit-", ignore_cleanup_errors=True) as scratch:
        journals, progress = Journals(Path(scratch)), Progress()
        announcer = Announcer(at_once=job.effort.budget is not None)
        child = job.start(Path(scratch), folder)
        relay = Relay(child)
        while child.returncode is None:
            started = time.process_time()
            report = Report(journals.read(child.pid), known, Ending())
            with suppress(OSError):  # said once, at the end
                save(report, folder)
            announcer.update(report.findings)
            progress.update(report)
            with suppress(subprocess.TimeoutExpired):
                child.wait(max(POLL_SECONDS, (time.process_time() - started) / BUSIEST))
        ledgers = journals.read(child.pid)
        report = Report(ledgers, known, _ending(child, ledgers))

        def keep_going() -> bool:
            with suppress(OSError):  # the other ranks wait for as long as this one seems to run
                save(report if ranks is None else Report(ledgers, known, Ending()), folder)
            return not relay.asked_to_stop

        try_repros(report, Path.cwd(), keep_going)
        code = conclude(report, folder, own_out, gate, speaker if ranks is None else f"rank {ranks.own}")
    if ranks is None:
        return code
    reports = ranks.gather(folder.parent, in_a_hurry=lambda: relay.asked_to_stop or child.returncode != 0)
    if ranks.own != 0:
        return code
    merged = Report.merge(list(reports.values()), known)
    return conclude(merged, folder.parent, out, gate, remark=f"Merged: {len(reports)} of {ranks.size} ranks.")


def _ending(child: subprocess.Popen[bytes], ledgers: list[JournalReader]) -> Ending:
    if child.returncode >= 0:
        return Ending(exit_code=child.returncode)
    names = {int(each): each.name for each in signal.Signals}
    during = next((ledger.running for ledger in ledgers if ledger.pid == child.pid), None)
    return Ending(signal=names.get(-child.returncode, f"signal {-child.returncode}"), during=during or None)
