"""The faults that the sweep has found in PyTorch's own CPU kernels, and their page."""

import importlib
import inspect
import sys
from functools import cache
from pathlib import Path

import torch
from pages import table

import ulprit
from scoreboard.catalogue import REAL_FAULTS
from ulprit.settings import op_matches

for _file in sorted((Path(__file__).parent / "pytorch_faults").glob("*.py")):
    importlib.import_module(f"scoreboard.pytorch_faults.{_file.stem}")


def is_known(finding):
    """Whether a documented repro shows the same symptom on this op. One in 16 bits speaks only for 16 bits."""
    return any(
        _is_like(shown, finding) and _is_in_16_bits(shown) <= _is_in_16_bits(finding)
        for fault in REAL_FAULTS
        if op_matches(finding.op, fault.ops)
        for shown in findings_of(fault)
    )


@cache
def findings_of(fault):
    with torch.random.fork_rng(devices=[]), ulprit.check(quiet=True, diagnose=0) as report:
        torch.manual_seed(0)
        fault.repro()
    return [each for each in report.findings if op_matches(each.op, fault.ops) and each.verdict == fault.verdict]


def _is_like(shown, finding):
    # A narrow accumulator is a bug where it loses nearly all bits, and else imprecise.
    if _accumulates_narrowly(shown):
        return _accumulates_narrowly(finding)
    # Where every element happens to be equally wrong, a small bug cannot be told from a narrow format.
    if shown.kind == "wrong-result" and finding.cause == "narrow-intermediates":
        return True
    return (shown.verdict, shown.kind, shown.cause) == (finding.verdict, finding.kind, finding.cause)


def _accumulates_narrowly(finding):
    return finding.cause == "narrow-accumulator" or any("it accumulates in" in each for each in finding.evidence)


def _is_in_16_bits(finding):
    return any("float16" in each for each in finding.inputs)


def _row(fault):
    name, file = fault.repro.__name__, Path(inspect.getsourcefile(fault.repro))
    repro = f"[`{name}`](../{file.relative_to(Path(__file__).parents[2]).as_posix()})"
    issue = f"[{fault.reported}](https://github.com/pytorch/pytorch/issues/{fault.reported})" if fault.reported else ""
    summary = " ".join(inspect.getdoc(fault.repro).split()).replace("|", "\\|")
    return ", ".join(f"`{op}`" for op in fault.ops), summary, issue, repro


def tables():
    """By verdict, of the faults that still show."""
    shown = [each for each in REAL_FAULTS if findings_of(each)]
    header = "Ops", "Fault", "Reported", "Repro"
    return {
        verdict: table(header, [_row(each) for each in shown if each.verdict == verdict])
        for verdict in ("bug", "imprecise")
    }


if __name__ == "__main__":
    torch.manual_seed(0)
    [chosen] = (each for each in REAL_FAULTS if each.repro.__name__ == sys.argv[1])
    print("got {}, right is {}".format(*chosen.repro()))
