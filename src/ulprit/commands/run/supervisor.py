"""Runs the program as a child process, and turns its journals into the report however it ends."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from ulprit.commands.run.inside import Instructions
from ulprit.commands.run.progress import Progress
from ulprit.containment import clock
from ulprit.diagnosis.fresh_run import try_repros
from ulprit.errors import UsageError
from ulprit.frontends.installed import require_a_framework
from ulprit.processes.children import end_with_parent, signal_name, start_python
from ulprit.processes.ranks import SILENCE_SECONDS, Ranks
from ulprit.processes.signals import Relay
from ulprit.report.conclusion import conclude
from ulprit.report.environment import rank
from ulprit.report.folder import Folder
from ulprit.report.gate import ExitCode, Gate
from ulprit.report.ignore import KnownFindings
from ulprit.report.journal import JournalReader
from ulprit.report.journals import Journals
from ulprit.report.ledger import Ledger
from ulprit.report.live import Announcer
from ulprit.report.model import Ending, Report
from ulprit.report.storage import CALLS_FILE, SHADOW_FILES, TRACE_FILES
from ulprit.settings import Effort, Response, Selection

POLL_SECONDS = 0.5  # chosen: how soon a finding is announced
BUSIEST = 0.05  # chosen: the share of a core that keeping the report current may take


@dataclass(frozen=True)
class Job:
    program: list[str]  # a script or a module, then its arguments
    is_module: bool
    selection: Selection
    effort: Effort
    response: Response
    is_traced: bool = False
    has_a_shadow: bool = False

    def validate(self) -> None:
        target = self.program[0]
        if self.is_traced and self.effort.budget is not None:
            raise UsageError("--trace has to read every call, so it cannot keep to a --budget.")
        if self.has_a_shadow and not self.is_traced:
            raise UsageError("--shadow is stored beside a trace, for ulprit diff. Add --trace.")
        if self.is_module:
            _require_module(target)
        elif target != "-" and not Path(target).exists():
            hint = " Leave out the interpreter: ulprit run SCRIPT." if target in ("python", "python3") else ""
            raise UsageError(f"cannot run {target}: no such file.{hint}")
        for plugin in self.response.plugins:
            _require_module(plugin, beside=None if self.is_module else Path(target).parent)
        require_a_framework()

    def claim(self, out: Path) -> Folder:
        writes = [CALLS_FILE, *TRACE_FILES * self.is_traced, *SHADOW_FILES * self.has_a_shadow]
        return Folder(out, writes, map(Path, filter(os.path.exists, self.program)))

    def start(self, journals: Path, folder: Folder) -> subprocess.Popen[bytes]:
        folder.remove([*TRACE_FILES, *SHADOW_FILES, CALLS_FILE])
        settings, own = (self.selection, self.effort, self.response), (str(folder.path), os.getpid(), rank())
        instructions = Instructions(str(journals), str(Path.cwd()), *settings, *own, self.is_traced, self.has_a_shadow)
        arguments, path = ["-m"] * self.is_module + self.program, [str(Path(__file__).parent / "startup")]
        return start_python(
            arguments, path, instructions.as_variable(), stdin=None, close_fds=False, preexec_fn=end_with_parent
        )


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


def supervise(job: Job, out: Path, known: KnownFindings, gate: Gate, speaker: str | None = None) -> ExitCode:
    job.validate()
    ranks = Ranks.meeting_in(out)
    with ExitStack() as stack:
        if ranks is not None and ranks.own == 0:
            Folder(out).close()  # any rank may be the one that merges, so it cannot be held until then
        folder = stack.enter_context(job.claim(out if ranks is None else ranks.folder))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ulprit-", ignore_cleanup_errors=True)))
        journals = Journals(scratch)
        child = job.start(scratch, folder)
        relay = stack.enter_context(closing(Relay(child)))
        _follow(child, lambda: Report([*journals.read(child.pid), *journals.losses()], known, Ending()), folder, job)
        readers = journals.read(child.pid)
        report = Report([*readers, *journals.losses()], known, _ending(child, readers))

        def keep_going() -> bool:
            with suppress(OSError):  # the other ranks wait for as long as this one seems to run
                folder.save(report if ranks is None else Report(report.ledgers, known, Ending()))
            return not relay.asked_to_stop

        try_repros(report, Path.cwd(), keep_going)
        code = conclude(report, folder, gate, speaker if ranks is None else f"rank {ranks.own}")
        if ranks is None or not ranks.wait(lambda: relay.asked_to_stop or child.returncode != 0, others_end_too=False):
            return code
        stack.callback(ranks.release)
        reports, merged = ranks.reports()[0], stack.enter_context(Folder(out))
        return conclude(
            Report.merge(reports, known), merged, gate, remark=f"Merged: {len(reports)} of {ranks.size} ranks."
        )


def _follow(child: subprocess.Popen[bytes], so_far: Callable[[], Report], folder: Folder, job: Job) -> None:
    announcer, progress = Announcer(at_once=job.effort.budget is not None), Progress()
    while child.returncode is None:
        started = clock.process_time()
        with suppress(Exception):  # it would end the program too. What lasts is said once, at the end
            report = so_far()
            announcer.update(report.findings)
            progress.update(report, _running(child, report.ledgers))
            folder.save(report)
        pause = max(POLL_SECONDS, (clock.process_time() - started) / BUSIEST)
        with suppress(subprocess.TimeoutExpired):
            child.wait(pause if rank() is None else min(pause, SILENCE_SECONDS / 2))


def _ending(child: subprocess.Popen[bytes], ledgers: list[JournalReader]) -> Ending:
    if child.returncode >= 0:
        return Ending(exit_code=child.returncode)
    return Ending(signal=signal_name(child.returncode), during=_running(child, ledgers) or None)


def _running(child: subprocess.Popen[bytes], ledgers: Sequence[Ledger]) -> str:
    return next((each.running for each in ledgers if isinstance(each, JournalReader) and each.pid == child.pid), "")
