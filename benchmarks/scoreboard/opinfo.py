"""PyTorch's own OpInfo samples, forward and backward, on the CPU or with --device cuda.

To look at some entries: python benchmarks/scoreboard/opinfo.py 'nn.functional.conv*' addmm --dtypes float32 complex64
"""

import argparse
import itertools
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

import ulprit

DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def entries(patterns=("*",)):
    return [entry for entry in op_db if any(fnmatchcase(entry.full_name, pattern) for pattern in patterns)]


def samples(entry, dtype, most=None, hostile=False, device="cpu"):
    if dtype not in entry.supported_dtypes(device):
        return []
    differentiable = entry.supports_autograd and dtype in entry.supported_backward_dtypes(device)
    generate = entry.reference_inputs if hostile else entry.sample_inputs
    torch.manual_seed(0)
    return itertools.islice(generate(device, dtype, requires_grad=differentiable), most)


def forward_and_backward(entry, sample):
    result = entry(sample.input, *sample.args, **sample.kwargs)
    outputs = [each for each in tree_leaves(result) if _is_differentiable(each)]
    inputs = [each for each in tree_leaves([sample.input, sample.args, sample.kwargs]) if _is_differentiable(each)]
    if outputs and inputs:
        torch.autograd.grad(outputs, inputs, [torch.randn_like(each) for each in outputs], allow_unused=True)


def _attempt(entry, sample):
    try:
        return forward_and_backward(entry, sample)
    except Exception as error:
        return error


def _is_differentiable(value):
    return isinstance(value, torch.Tensor) and value.requires_grad and value.layout is torch.strided


@dataclass
class Sweep:
    samples: int = 0
    checked: int = 0
    unchecked: int = 0
    references: dict = field(default_factory=lambda: defaultdict(set))  # op -> kinds of reference
    findings: dict = field(default_factory=dict)  # (entry, op, verdict, kind, dtype, cause) -> first (finding, sample)
    counts: Counter = field(default_factory=Counter)
    yardsticks: dict = field(default_factory=lambda: defaultdict(set))  # tolerance -> entries that fail it

    def absorb(self, other):
        self.samples += other.samples
        self.checked += other.checked
        self.unchecked += other.unchecked
        self.findings.update(other.findings)
        self.counts.update(other.counts)
        for own, theirs in ((self.references, other.references), (self.yardsticks, other.yardsticks)):
            for key, values in theirs.items():
                own[key] |= values

    def add(self, entry, dtype, most=None, hostile=False, device="cpu"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for number, sample in enumerate(samples(entry, dtype, most, hostile, device)):
                with ulprit.check(quiet=True, diagnose=0) as report:
                    failure = _attempt(entry, sample)
                # PyTorch lacks or refuses some derivatives, but a sample must not fail because of the check.
                if failure and not _attempt(entry, sample):
                    raise failure
                self._count(report, entry, str(dtype).removeprefix("torch."), f"sample {number}")

    def _count(self, report, entry, dtype, sample):
        coverage = report.coverage
        self.samples += 1
        self.checked += coverage.checked
        self.unchecked += coverage.unchecked
        for row in report.to_json()["ops"]:
            self.references[row["op"]].update([row["reference"]] if row["verdict"] != "unchecked" else [])
        for finding in report.findings:
            key = entry.full_name, finding.op, str(finding.verdict), str(finding.kind), dtype, str(finding.cause or "")
            self.findings.setdefault(key, (finding, sample))
            self.counts[key] += finding.count


def sweep_entry(number):
    """One entry in every dtype, under ulprit and under the yardsticks. It runs in a pool of processes."""
    from scoreboard import yardsticks

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    entry, sweep = op_db[number], Sweep()
    for dtype in DTYPES:
        sweep.add(entry, dtype)
        for sample in samples(entry, dtype):
            for name, ops in yardsticks.alarms(partial(_attempt, entry, sample)).items():
                sweep.yardsticks[name].update([entry.full_name] if ops else [])
    return sweep


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="OpInfo names, with wildcards")
    parser.add_argument("--dtypes", nargs="+", type=lambda name: getattr(torch, name), default=DTYPES)
    parser.add_argument("--most", type=int, help="samples of each entry and dtype")
    parser.add_argument("--hostile", action="store_true", help="the larger set, with extreme values and odd layouts")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--blame", default="*", help="show only the ATen ops that match this pattern")
    options = parser.parse_args()
    sweep = Sweep()
    for entry, dtype in itertools.product(entries(options.patterns), options.dtypes):
        sweep.add(entry, dtype, options.most, options.hostile, options.device)
    for key, (finding, sample) in sweep.findings.items():
        if fnmatchcase(finding.op, options.blame):
            print(f"{' '.join(key)} x{sweep.counts[key]}, {sample}: {finding.summary}")
            if finding.example:
                example = finding.example
                print(
                    f"    {', '.join(finding.inputs)}\n    {example.array}{example.index}: got {example.got},", end=" "
                )
                print(f"expected {example.expected}, allowed {example.allowance}; {'; '.join(finding.evidence)}")
    print("Without a rule:", *sorted(op for op, kinds in sweep.references.items() if kinds != {"rule"}))
    print(f"{sweep.samples} samples, {sweep.checked} calls checked, {sweep.unchecked} unchecked")


if __name__ == "__main__":
    main()
