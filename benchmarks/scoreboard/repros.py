"""Whether `ulprit run` gives a repro that fails in a fresh process, and that passes once a planted fault is gone."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from scoreboard import reported
from scoreboard.simulated import FAULTS

BENCHMARKS = Path(__file__).parents[1]


@dataclass
class Result:
    case: str
    works: bool = False
    lines: int = 0
    seconds: float = 0.0
    is_synthetic: bool = False
    is_public: bool = False


def measure(case, command, planted):
    search_path = os.pathsep.join([str(BENCHMARKS), *filter(None, [os.environ.get("PYTHONPATH")])])
    sound = {**os.environ, "PYTHONPATH": search_path}
    faulty = {**sound, "PLANTED": str(case)} if planted else sound
    with tempfile.TemporaryDirectory() as out:
        subprocess.run([sys.executable, "-m", "ulprit", "run", "--out", out, *command], env=faulty, capture_output=True)
        findings = json.loads(Path(out, "report.json").read_text())["findings"]
        finding = next((each for each in findings if each["repro"] and case.is_culprit(each["op"])), None)
        if finding is None:
            return Result(str(case))
        repro, script = finding["diagnosis"]["repro"], Path(out, finding["repro"])
        # `reproduces` is the outcome of ulprit's own run of the script in a fresh process.
        passes = not planted or subprocess.run([sys.executable, script], env=sound, capture_output=True).returncode == 0
        text, seconds = script.read_text(), finding["diagnosis"]["seconds"]
    works = bool(repro["reproduces"]) and passes
    return Result(str(case), works, len(text.splitlines()), seconds, not repro["values"], "torch.ops." not in text)


def planted_cases():
    """Each fault once, taking the dtypes in turn."""
    by_name = {}
    for case in FAULTS:
        by_name.setdefault((case.family, case.name), []).append(case)
    return [cases[number % len(cases)] for number, cases in enumerate(by_name.values())]


def rows():
    """The table's rows, the cases that got no working repro, and those whose repro needs the program's values."""
    simulated = ["--import", "scoreboard.planted", "-m", "scoreboard.planted"]
    bugs = [case for case in reported.CASES if not case.is_harmless]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        groups = {
            "Real bugs": list(pool.map(lambda case: measure(case, [reported.FOLDER / case.file], False), bugs)),
            "Simulated faults": list(pool.map(lambda case: measure(case, simulated, True), planted_cases())),
        }
    every = [result for results in groups.values() for result in results]
    missed = [result.case for result in every if not result.works]
    with_values = [result.case for result in every if result.works and not result.is_synthetic]
    return [_row(title, results) for title, results in groups.items()], missed, with_values


def _row(title, results):
    working = [result for result in results if result.works]
    lines, seconds = [result.lines for result in working], [result.seconds for result in working]
    return [
        title,
        len(results),
        f"{len(working)} ({len(working) / len(results):.0%})",
        f"{statistics.median(lines):g} / {max(lines)}",
        f"{statistics.median(seconds):.1f} / {max(seconds):.1f}",
        sum(result.is_synthetic for result in working),
        sum(result.is_public for result in working),
    ]
