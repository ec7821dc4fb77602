"""Runs each part in a child with a deadline, and keeps the file of results current."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from kit import states
from kit.privacy import CLONE, scrubbed
from ulprit.processes.children import end_with_parent, signal_name, start_python
from ulprit.version import __version__

FORMAT = 1  # of the file
TICK = 0.05  # chosen: seconds between two looks at a child
GRACE = 1.0  # chosen: seconds for a child to print its stacks, and again to die. One that is stuck in a driver may not.
LEAST_SECONDS = 20.0  # chosen: for a turn, since loading PyTorch and a GPU's libraries may take half of that
FIRST_SHARE = 0.25  # chosen: of the time, for the part that finds the device: a start from a cold disk may be slow
MOST_TRIES = 2  # chosen: of a case or a start that met a deadline
OUTPUT_LINES = 80  # chosen: enough for the stacks of a few threads


@dataclass
class Settings:
    device: str | None
    plugins: list[str]
    small: bool
    seconds: float


@dataclass
class _News:
    """Of a running child."""

    case: dict | None = None  # that it is in
    has_ended: bool = False


def _settle(record, result):
    """What an earlier try that was stopped has left no longer applies."""
    for name in ("reason", "output"):
        record.pop(name, None)
    record.update(result)


def _commit():
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
        return subprocess.run(command, cwd=CLONE, capture_output=True, text=True, timeout=GRACE).stdout.strip()
    return ""


def _stop(child):
    """With all that it has started, like compilers and qualify's workers. SIGABRT makes it print its stacks."""
    descendants = []
    with suppress(psutil.Error):
        descendants = psutil.Process(child.pid).children(recursive=True) if child.poll() is None else []
    for number in (signal.SIGABRT, signal.SIGKILL):
        child.send_signal(number)
        with suppress(subprocess.TimeoutExpired):
            child.wait(GRACE)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    for each in descendants:
        with suppress(psutil.Error):
            each.kill()


def _tail(file):
    return [line[:400] for line in file.read_text(errors="replace").splitlines()[-OUTPUT_LINES:]]


class Supervisor:
    """Each part has a turn. The time that is then left goes to the cases that are still open, in the same order."""

    def __init__(self, parts, settings, out, clock=time.monotonic):
        self._parts, self._settings, self._out, self._clock = parts, settings, out, clock
        self._start, self._tries = clock(), Counter()
        self._end = self._start + settings.seconds
        self.results = {
            "format": FORMAT,
            "ulprit": __version__,
            "commit": _commit(),
            "settings": asdict(settings),
            "device": None,
            "seconds": 0.0,
            "ending": "running",
            "parts": {part.name: {"state": states.NOT_RUN, "seconds": 0.0, "cases": []} for part in parts},
        }

    def interrupt(self):
        self.results["ending"], self._end = "interrupted", self._clock()

    def save(self):
        self.results["seconds"] = round(self._clock() - self._start, 1)
        unfinished = self._out.with_name(f".{self._out.name}.part")
        unfinished.write_text(json.dumps(scrubbed(self.results), indent=1))
        unfinished.replace(self._out)

    def run(self):
        with tempfile.TemporaryDirectory(prefix="ulprit-kit-", ignore_cleanup_errors=True) as scratch:
            while self._left > 0 and (parts := list(filter(self._is_open, self._parts))):
                for at, part in enumerate(parts):
                    if self._left > 0:
                        self._turn(part, self._seconds_for(part, parts[at:]), Path(scratch))
                    if part.is_needed and self.results["device"] is None and self._left > 0:
                        self.results["ending"], self._end = "no device", self._clock()
        if self.results["ending"] == "running":
            self.results["ending"] = "deadline" if self._left <= 0 else "finished"
        self.save()
        return self.results

    @property
    def _left(self):
        return self._end - self._clock() - 2 * GRACE

    def _seconds_for(self, part, waiting):
        share = part.weight / sum(each.weight for each in waiting)
        return min(max(self._left * max(share, FIRST_SHARE * part.is_needed), LEAST_SECONDS), self._left)

    def _may_run(self, key, state):
        return state in (states.NOT_RUN, states.STOPPED) and self._tries[key] < MOST_TRIES

    def _open_cases(self, part):
        """Those that were stopped come last, so that a hang holds up no other."""
        cases = self.results["parts"][part.name]["cases"]
        cases = [each for each in cases if self._may_run((part.name, each["name"]), each["state"])]
        return [each["name"] for each in sorted(cases, key=lambda each: each["state"] == states.STOPPED)]

    def _is_open(self, part):
        record = self.results["parts"][part.name]
        may_start = record["state"] == states.DONE or self._may_run(part.name, record["state"])
        return may_start and bool(self._open_cases(part) if record["cases"] else record["state"] != states.DONE)

    def _turn(self, part, seconds, scratch):
        record, started = self.results["parts"][part.name], self._clock()
        print(f"{started - self._start:4.0f} s  {part.name}", file=sys.stderr, flush=True)
        folder = Path(tempfile.mkdtemp(dir=scratch))
        (folder / "events").touch()
        child, news = self._started(part, seconds, folder), _News()
        with (folder / "events").open("rb") as events:
            try:
                while child.poll() is None and self._clock() < started + seconds and self._left > 0:
                    self._read(events, record, news)
                    time.sleep(TICK)
            finally:
                code = child.poll()
                _stop(child)
            self._read(events, record, news)
        output = _tail(folder / "output")
        if not news.has_ended:
            self._tries[part.name if news.case is None else (part.name, news.case["name"])] += 1
            reason = "the kit was interrupted" if self.results["ending"] == "interrupted" else "its time was up"
            ending = {"state": states.STOPPED, "reason": reason}
            if code is not None:
                ending = {"state": states.CRASHED, "reason": signal_name(code) or f"exit code {code}"}
            (news.case or record).update(ending, output=output)
        elif output:
            record["output"] = output
        record["seconds"] = round(record["seconds"] + self._clock() - started, 1)
        self.save()

    def _started(self, part, seconds, folder):
        orders = {
            **asdict(self._settings),
            "device": self.results["device"] or self._settings.device,
            "seconds": seconds,
            "function": part.function,
            "cases": self._open_cases(part) or None,
        }
        (folder / "orders").write_text(json.dumps(orders))
        variables = {
            "TMPDIR": str(folder),  # a child that is killed cannot tidy up
            "TORCHINDUCTOR_CACHE_DIR": str(folder.parent / "inductor"),
            "TRITON_CACHE_DIR": str(folder.parent / "triton"),
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        with (folder / "output").open("wb") as output:
            options = {"stdout": output, "stderr": output, "start_new_session": True, "preexec_fn": end_with_parent}
            search_path = [str(CLONE / "src"), str(CLONE / "benchmarks")]
            return start_python(["-m", "kit.worker", str(folder)], search_path, variables, **options)

    def _read(self, events, record, news):
        """Takes in the child's whole lines."""
        while (line := events.readline()).endswith(b"\n"):
            match json.loads(line):
                case ["cases", names]:
                    cases = record["cases"] or [{"name": each, "state": states.NOT_RUN} for each in names]
                    _settle(record, {"state": states.DONE, "cases": cases})
                case ["begin", name]:
                    news.case = next(each for each in record["cases"] if each["name"] == name)
                case ["result", result]:
                    _settle(news.case or record, result)
                    news.case, self.results["device"] = None, self.results["device"] or result.get("device")
                    self.save()
                case ["end"]:
                    news.has_ended = True
        events.seek(-len(line), os.SEEK_CUR)
