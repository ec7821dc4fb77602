"""The repro script: a trial, a way of calling the op and a check, tried here before they are offered."""

from __future__ import annotations

import io
import itertools
import math
import os
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ulprit.containment import clock
from ulprit.diagnosis.experiments import CHEAP_ELEMENTS, MISSED, Misfit
from ulprit.diagnosis.investigation import Results
from ulprit.diagnosis.trial import HOST, Trial
from ulprit.diagnosis.values import own_contents
from ulprit.frontends.torch.experiments import settings, source
from ulprit.frontends.torch.experiments.bench import TorchBench
from ulprit.frontends.torch.experiments.checkpointing import under_checkpointing
from ulprit.frontends.torch.experiments.checks import Check, checks
from ulprit.frontends.torch.experiments.public_api import public_spellings
from ulprit.frontends.torch.experiments.runner import Runner
from ulprit.frontends.torch.runtime.schema import describe_op
from ulprit.report.diagnosis import FAULT_MARK, Rate
from ulprit.report.environment import VARIABLES

LONGEST_LINE = 120
MOST_ATTEMPTS = 20_000
UNSEEN_ATTEMPTS = 200  # for a fault that has not recurred
RANDOM_RUNS = 8  # a statistic has to show the fault on each of these draws
MOST_VALUE_BYTES = 2**28


@dataclass(frozen=True)
class Script:
    text: str
    values: bytes | None = None  # an .npz file, where the script needs the program's own values


@dataclass
class Author:
    bench: TorchBench
    imports: Sequence[str]
    deadline: float

    @property
    def _runner(self) -> Runner:
        return self.bench.runner

    def write(self, results: Results) -> Script | None:
        """The first script that shows the fault here, and that passes on the CPU if the fault is a device's."""
        trial, rate, schema = results.smallest, results.smallest_rate, describe_op(self._runner.op)
        if not self._values_fit(trial):
            return None
        misfit = results.misfit or Misfit.without_measure()
        candidates = list(checks(schema, self._runner.subject, self._runner.problem, trial, misfit))
        is_too_large = trial.elements > CHEAP_ELEMENTS and rate is None  # to be tried before the fresh process does
        calls = list(self._calls(trial, public=not is_too_large))
        for call, check in itertools.product(calls, candidates):
            if clock.monotonic() > self.deadline and not is_too_large:
                return None
            body = _body(trial, check, call, _attempts(rate))
            if is_too_large or (
                self._works(trial, check, body, results.has_recurred) and self._passes_on_the_host(trial, check, call)
            ):
                needed = [each for each in self._runner.subject.settings if each.name in results.needed_settings]
                return self._completed(trial, body, [settings.as_code(each.name, each.value) for each in needed])
        return None

    def _works(self, trial: Trial, check: Check, body: list[str], has_recurred: bool) -> bool:
        """If the fault will not recur, a script can only be seen to run."""
        if trial.device == HOST and 'run("cpu")' in "".join(check.expected):
            return False  # it would compare the kernel with itself
        runs = (self.bench.evaluate(trial, "\n".join(body), self.deadline) for _ in range(RANDOM_RUNS))
        printed = itertools.islice(runs, None if self._runner.subject.is_random else 1)
        return all(each is not None and (FAULT_MARK in each or not has_recurred) for each in printed)

    def _values_fit(self, trial: Trial) -> bool:
        own = (members[0] for members in trial.memories.values() if members[0].fill is None)
        return sum(each.end * self._runner.subject.values[each.name].itemsize for each in own) <= MOST_VALUE_BYTES

    def _calls(self, trial: Trial, public: bool) -> Iterator[str]:
        schema, (args, keywords) = describe_op(self._runner.op), source.arguments(trial)
        spellings = public_spellings(schema, args, keywords) if public else ()
        is_the_op = (call for call in spellings if self.bench.dispatches(trial, call, self.deadline))
        yield from filter(None, [next(is_the_op, None)])
        yield source.call(f"torch.ops.{schema.name.removesuffix('.default')}", args, keywords)

    def _passes_on_the_host(self, trial: Trial, check: Check, call: str) -> bool:
        """Where the CPU is at fault too, or lacks the op, only a check that does not rely on it is any good."""
        if trial.device == HOST:
            return True
        attempts = 50 if self._runner.subject.is_random else 1
        on_host = trial.on_host()
        printed = self.bench.evaluate(on_host, "\n".join(_body(on_host, check, call, attempts)), self.deadline)
        return (printed is not None and FAULT_MARK not in printed) or 'run("cpu")' not in "".join(check.expected)

    def _completed(self, trial: Trial, body: list[str], prelude: list[str]) -> Script:
        contents = own_contents(trial, self._runner.subject.values)
        title = f"{describe_op(self._runner.op).name} on {trial.device}: {self._runner.problem.kind}"
        lines = [f'"""{title}. Exits with 1 on the fault, and with 0 without it."""', ""]
        # OpenBLAS is NumPy's library in most builds, and threads are a setting.
        names = (name for name in VARIABLES if not re.search("OPENBLAS|THREADS", name))
        variables = {name: os.environ[name] for name in names if name in os.environ}
        if variables:
            lines += ["import os", f"os.environ.update({variables!a})  # as in the program"]
        lines += ["import numpy as np", "import torch", *(f"import {name}  # a plug-in" for name in self.imports)]
        if torch.get_default_dtype() is not torch.float32:
            prelude = [*prelude, f"torch.set_default_dtype({torch.get_default_dtype()})"]
        if contents:
            prelude = [*prelude, 'data = np.load(__file__[:-2] + "npz")  # REAL VALUES from the program']
        lines += ["", *prelude, *[""] * bool(prelude), *body]
        file = io.BytesIO()
        np.savez_compressed(file, **contents)  # type: ignore[arg-type]
        return Script("\n".join(lines) + "\n", file.getvalue() if contents else None)

    def write_for_checkpointing(self) -> Script | None:
        found = under_checkpointing(describe_op(self._runner.op), self._runner.subject.trial)
        if found is None:
            return None
        trial, check, call = found
        return self._completed(trial, _body(trial, check, call, 1), ["from torch.utils.checkpoint import checkpoint"])


def _attempts(rate: Rate | None) -> int:
    if rate is None:
        return 1
    if not rate.failures:
        return UNSEEN_ATTEMPTS
    if rate.failures == rate.runs:
        return 1 if rate.low > 0.3 else 10
    needed = math.log(MISSED**2) / math.log1p(-rate.low)
    return min(MOST_ATTEMPTS, 10 * math.ceil(needed / 10))


def _body(trial: Trial, check: Check, call: str, attempts: int) -> list[str]:
    inside = [*source.building(trial, check.with_precision), *(line.replace("CALL", call) for line in check.body)]
    if trial.elements > CHEAP_ELEMENTS and check.expected and "complex" not in str(trial.dtype):
        # A list of millions of elements is slow.
        inside[-1] = re.sub(r"np\.array\((\S+)\.tolist\(\)\)", r"\1.cpu().double().numpy()", inside[-1])
    when = " on attempt {attempt}" * (attempts > 1)
    test = [
        f'{"got" if check.expected else "got, expected"} = run("{trial.device}")',
        f"wrong = {check.wrong}",
        "if wrong.any():",
        f'    print(f"{FAULT_MARK}{when}: {{wrong.sum()}} of {{wrong.size}} values")',
        '    print("got     ", got[wrong][:6].tolist())',
        '    print("expected", expected[wrong][:6].tolist())',
        "    raise SystemExit(1)",
    ]
    if attempts > 1:
        test = [f"for attempt in range(1, {attempts + 1}):  # it is not wrong every time", *_indented(test)]
    head = f"def run(device{', precision=None' * check.with_precision}):"
    lines = [head, *_indented(inside), "", *check.expected, *test, 'print("right")']
    return [part for line in lines for part in _wrapped(line)]


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _wrapped(line: str) -> list[str]:
    """Only a call with many arguments is broken, and only after commas, which are all inside its brackets."""
    if len(line) <= LONGEST_LINE or "torch.ops." not in line or re.search("[\"'#]", line):
        return [line]
    indent = " " * (len(line) - len(line.lstrip()) + 4)
    glued = re.sub(r"(?<!,) ", "\0", line)
    parts = textwrap.wrap(glued, LONGEST_LINE, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    return [part.replace("\0", " ") for part in parts]
