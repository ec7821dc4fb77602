"""The faults that the sweep has found in PyTorch's own CPU kernels, and their page."""

import importlib
import inspect
import textwrap
from functools import cache
from pathlib import Path

import torch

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


def page():
    lines = [
        "# Faults in PyTorch's CPU kernels",
        "",
        f"What ulprit finds in PyTorch {torch.__version__}, each confirmed against the op's definition or mpmath",
        "(model-labelled). `python benchmarks/score.py faults` runs the repros and writes this page. Each repro",
        "returns what PyTorch gives and what is right.",
    ]
    for verdict, title in (("bug", "Bugs"), ("imprecise", "Lost precision")):
        lines += ["", f"## {title}"]
        for fault in (each for each in REAL_FAULTS if each.verdict == verdict):
            torch.manual_seed(0)
            got, expected = fault.repro()
            body = textwrap.dedent(inspect.getsource(fault.repro).split('"""')[2].strip("\n"))
            lines += ["", f"### {fault.repro.__name__.replace('_', ' ')}", "", inspect.getdoc(fault.repro)]
            lines += [f"Ops: {', '.join(f'`{op}`' for op in fault.ops)}.", ""]
            lines += [
                "```python",
                "def repro():",
                textwrap.indent(body, "    "),
                "",
                f"# got {got}, right is {expected}",
                "```",
            ]
    return "\n".join(lines) + "\n"
