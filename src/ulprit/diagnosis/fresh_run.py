"""Runs each repro alone, in a new process. The program has ended by then, so an exclusive device is free."""

from __future__ import annotations

import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ulprit.containment import clock
from ulprit.processes.children import start_python
from ulprit.report.diagnosis import FAULT_MARK, Repro
from ulprit.report.findings import Finding
from ulprit.report.model import Report

LONGEST_RUN = 60.0  # chosen: seconds; some plug-ins take half of that to start
TICK = 0.2  # chosen: seconds between two looks at the child
LONGEST_OUTPUT = 2000  # chosen: characters that a report keeps


def try_repros(report: Report, root: Path, keep_going: Callable[[], bool] = lambda: True) -> None:
    """`keep_going` is asked several times a second. Repros that it cuts short stay untried."""
    tried: dict[tuple[str, str | None], Repro] = {}

    def with_result(finding: Finding) -> Finding:
        diagnosis = finding.diagnosis
        if diagnosis is None or diagnosis.repro is None or diagnosis.repro.reproduces is not None:
            return finding
        repro = diagnosis.repro
        if (repro.script, repro.values) not in tried:
            tried[repro.script, repro.values] = repro
            with suppress(OSError), tempfile.TemporaryDirectory(prefix="ulprit-") as scratch:
                script = Path(scratch, "repro.py")
                script.write_text(repro.script, encoding="utf-8")
                if repro.values is not None:
                    script.with_suffix(".npz").write_bytes(report.attachment(repro.values) or b"")
                tried[repro.script, repro.values] = _tried(repro, script, root, keep_going)
        return replace(finding, diagnosis=replace(diagnosis, repro=tried[repro.script, repro.values]))

    report.amend(with_result)


def _tried(repro: Repro, script: Path, root: Path, keep_going: Callable[[], bool]) -> Repro:
    if not keep_going():
        return repro
    folders, deadline = [str(root / folder) for folder in repro.search_path], clock.monotonic() + LONGEST_RUN
    with start_python([str(script)], folders, cwd=root, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            while keep_going() and clock.monotonic() < deadline:
                with suppress(subprocess.TimeoutExpired):
                    printed, errors = (each.decode(errors="replace") for each in process.communicate(timeout=TICK))
                    return _with_ending(repro, process.returncode, printed, errors) if keep_going() else repro
        finally:
            process.kill()
    return (
        replace(repro, reproduces=False, output=f"it did not end within {LONGEST_RUN:g} s") if keep_going() else repro
    )


def _with_ending(repro: Repro, code: int, printed: str, errors: str) -> Repro:
    if code == 1 and FAULT_MARK in printed:
        return replace(repro, reproduces=True, output=printed[printed.index(FAULT_MARK) :].strip()[:LONGEST_OUTPUT])
    last_words = errors.strip().rpartition("\n")[2][:200] or f"exit code {code}"
    return replace(repro, reproduces=False, output="its result was right" if code == 0 else f"it failed: {last_words}")
