"""What the machine is, and ulprit's own commands on it."""

import json
import os
import subprocess
import sys
from functools import partial

from kit import problems
from kit.checking import essentials
from ulprit.commands.probe.command import probe
from ulprit.frontends.torch.runtime import devices
from ulprit.frontends.torch.runtime.environment import describe_environment
from ulprit.report.ignore import KnownFindings
from ulprit.report.model import Report

SHORTEST, LONGEST = 15.0, 60.0  # chosen: seconds of a search, which otherwise takes what the part has
WINDING_UP = 5.0  # chosen: seconds for a search to end by itself, and again to write its report if it is interrupted


def _described(bench):
    environment = describe_environment([devices.HOST, bench.device])
    name = environment["devices"][str(bench.device)].get("name", "unnamed")
    notes = [f"{name}, PyTorch {environment['libraries']['torch']}, Python {environment['python']}"]
    return {"device": str(bench.device), "notes": notes, "cores": os.cpu_count(), "environment": environment}


def probed(name, plugins):
    report = Report([probe(name, plugins)], KnownFindings()).to_json()
    return {"notes": [report["answer"]], "probe": report["probe"], "environment": report["environment"]}


def device(bench):
    return {"versions": partial(_described, bench), "probe": lambda: probed(str(bench.device), bench.plugins)}


def _searched(bench):
    minutes = min(max(bench.seconds_left - 2 * WINDING_UP, SHORTEST), bench.sized(LONGEST, SHORTEST)) / 60
    out = bench.folder / "out"
    plugins = [f"--import={each}" for each in (*bench.plugins, "kit.tracebacks")]
    options = [f"--device={bench.device_name}", f"--minutes={minutes:.2f}", f"--out={out}", *plugins]
    with subprocess.Popen([sys.executable, "-m", "ulprit", "qualify", *options]) as search:
        try:
            search.wait(max(bench.seconds_left - WINDING_UP, 0))
        except subprocess.TimeoutExpired:
            search.terminate()
    report = json.loads((out / "report.json").read_text())
    found = essentials(report)
    details = {"search": report["search"], "exit_code": search.returncode, "report": found}
    return {"problems": problems.of_a_report(found), "notes": [report["answer"]], **details}


def qualify(bench):
    return {"search": partial(_searched, bench)}
