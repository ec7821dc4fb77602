"""The repro script: inputs, a call and a check, which are tried here before they are offered."""

from __future__ import annotations

import io
import itertools
import math
import os
import re
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ulprit.containment import clock
from ulprit.diagnosis.experiments import CHEAP_ELEMENTS, MISSED, Misfit
from ulprit.diagnosis.investigation import Results
from ulprit.diagnosis.runner import Sandboxed
from ulprit.diagnosis.trial import HOST, Trial
from ulprit.diagnosis.values import own_contents
from ulprit.numerics.formats import Array
from ulprit.report.diagnosis import FAULT_MARK, Rate
from ulprit.report.environment import VARIABLES

LONGEST_LINE = 120  # chosen: characters
MOST_ATTEMPTS = 20_000  # chosen: so that a script for a rare fault still ends
UNSEEN_ATTEMPTS = 200  # chosen: for a fault that has not recurred
RANDOM_RUNS = 8  # chosen: a statistic has to show the fault on each of these draws
HOST_DRAWS = 50  # chosen: and none of these on the CPU
MOST_VALUE_BYTES = 2**28  # chosen: what can still be sent to a vendor
CLOSE = "~np.isclose(got, expected, rtol=0, atol={}, equal_nan=True)"
UNEQUAL = "got != expected"


@dataclass(frozen=True)
class Script:
    text: str
    values: bytes | None = None  # an .npz file, where the script needs the program's own values


@dataclass(frozen=True)
class Check:
    """`body` follows the operands in `run(device)`, with CALL for the op. With no `expected`, it returns that too."""

    body: tuple[str, ...]
    wrong: str
    expected: tuple[str, ...] = ()
    parameters: str = ""  # of `run`, after the device
    trusts_the_host: bool = False  # its kernel, on the same dtypes
    may_share_the_fault: bool = False  # as in `Baseline`

    @staticmethod
    def against_the_host(body: tuple[str, ...], wrong: str) -> Check:
        return Check(body, wrong, (f'expected = run("{HOST}")',), trusts_the_host=True)


@dataclass(frozen=True)
class Baseline:
    """Lines that set `expected` by running the same code in another way."""

    expected: tuple[str, ...]
    parameters: str = ""
    may_share_the_fault: bool = False  # it runs on the same backend, so it has to be seen to differ


def value_checks(got: str, trial: Trial, misfit: Misfit, baselines: Sequence[Baseline] = ()) -> Iterator[Check]:
    """The most convincing first. `got` is the code of the wrong array, and each baseline another way to get it."""
    whole = "result = CALL", f"return {got}"
    # Two kernels may each use the whole allowance.
    if trial.device != HOST and misfit.error > 4 * misfit.largest_allowance:
        yield Check.against_the_host(whole, _beyond(misfit, 2 * misfit.largest_allowance))
    for baseline in baselines if misfit.error > 2 * misfit.largest_allowance else ():
        check = Check(whole, _beyond(misfit, misfit.largest_allowance), baseline.expected, baseline.parameters)
        yield replace(check, may_share_the_fault=baseline.may_share_the_fault)
    element = f"[{', '.join(map(str, misfit.index))}]" * bool(misfit.index)
    expected = (f"expected = np.array({number(misfit.expected)})  # by the definition, in float64",)
    yield Check(("result = CALL", f"return {got}{element}"), _beyond(misfit, misfit.allowance), expected)


def number(value: complex) -> str:
    if isinstance(value, complex):
        return f"complex({number(value.real)}, {number(value.imag)})"
    return repr(value).replace("inf", "np.inf").replace("nan", "np.nan")


def _beyond(misfit: Misfit, allowance: float) -> str:
    """The limit lies midway, on a log scale, between what rounding explains and what the fault gives."""
    if isinstance(misfit.expected, int) and not allowance:
        return UNEQUAL
    limit = math.sqrt(allowance * min(misfit.error, 1e6 * allowance))
    rounded = next(text for digits in range(1, 18) if allowance <= float(text := f"{limit:.{digits}g}") <= 1.2 * limit)
    return f"{CLOSE.format(rounded)}  # {f'rounding explains {allowance:.1g}' if allowance else 'it has to be exact'}"


@dataclass
class ReproWriter(ABC):
    """Each frontend spells its own inputs and calls."""

    harness: Sandboxed
    op: str
    plugins: Sequence[str]
    deadline: float

    @abstractmethod
    def building(self, trial: Trial, check: Check) -> list[str]:
        """Statements that make the operands, from `device` and `data`."""

    @abstractmethod
    def calls(self, trial: Trial, may_try: bool) -> Iterator[str]: ...

    @abstractmethod
    def checks(self, trial: Trial, misfit: Misfit) -> Iterator[Check]: ...

    def definitions(self, trial: Trial) -> list[str]:
        """What comes before `run`."""
        return []

    def prelude(self, results: Results) -> list[str]:
        """What puts a fresh process into the program's state."""
        return []

    def write(self, results: Results) -> Script | None:
        """The first script that shows the fault here, and that passes on the CPU if the fault is a device's."""
        trial, rate, values = results.smallest, results.smallest_rate, self.harness.runner.subject.values
        own = (members[0] for members in trial.memories.values() if members[0].fill is None)
        if sum(each.end * values[each.name].itemsize for each in own) > MOST_VALUE_BYTES:
            return None
        candidates = list(self.checks(trial, results.misfit or Misfit.without_measure()))
        is_too_large = trial.elements > CHEAP_ELEMENTS and rate is None  # to be tried before the fresh process does
        if is_too_large or not results.has_recurred:
            candidates = [each for each in candidates if not each.may_share_the_fault]
        for call, check in itertools.product(list(self.calls(trial, not is_too_large)), candidates):
            if clock.monotonic() > self.deadline and not is_too_large:
                return None
            body = self.body(trial, check, call, _attempts(rate))
            if is_too_large or (
                self._works(trial, check, body, results.has_recurred) and self._passes_on_the_host(trial, check, call)
            ):
                return self.completed(trial, body, self.prelude(results))
        return None

    def _works(self, trial: Trial, check: Check, body: list[str], has_recurred: bool) -> bool:
        """If the fault will not recur, a script can only be seen to run."""
        if trial.device == HOST and check.trusts_the_host:
            return False  # it would compare the kernel with itself
        runs = (self.harness.evaluate(trial, "\n".join(body), self.deadline) for _ in range(RANDOM_RUNS))
        printed = itertools.islice(runs, None if self.harness.runner.subject.is_random else 1)
        return all(each is not None and (FAULT_MARK in each or not has_recurred) for each in printed)

    def _passes_on_the_host(self, trial: Trial, check: Check, call: str) -> bool:
        """Where the CPU is at fault too, or lacks the op, only a check that does not rely on it is any good."""
        if trial.device == HOST or not check.trusts_the_host:
            return True
        on_host, attempts = trial.on_host(), HOST_DRAWS if self.harness.runner.subject.is_random else 1
        printed = self.harness.evaluate(on_host, "\n".join(self.body(on_host, check, call, attempts)), self.deadline)
        return printed is not None and FAULT_MARK not in printed

    def body(self, trial: Trial, check: Check, call: str, attempts: int) -> list[str]:
        return [*self.definitions(trial), *testing(self.building(trial, check), check, call, trial.device, attempts)]

    def completed(self, trial: Trial, body: list[str], prelude: list[str]) -> Script:
        runner = self.harness.runner
        imports = [*runner.imports, *(f"import {name}  # a plug-in" for name in self.plugins)]
        title = f"{self.op} on {trial.device}: {runner.problem.kind}"
        return script(title, imports, prelude, body, own_contents(trial, runner.subject.values))


def testing(building: Sequence[str], check: Check, call: str, device: str, attempts: int = 1) -> list[str]:
    """The function `run`, and the test of what it returns."""
    inside = [*building, *(line.replace("CALL", call) for line in check.body)]
    when = " on attempt {attempt}" * (attempts > 1)
    test = [
        f'{"got" if check.expected else "got, expected"} = run("{device}")',
        f"wrong = {check.wrong}",
        "if wrong.any():",
        f'    print(f"{FAULT_MARK}{when}: {{wrong.sum()}} of {{wrong.size}} values")',
        '    print("got     ", got[wrong][:6].tolist())',
        '    print("expected", expected[wrong][:6].tolist())',
        "    raise SystemExit(1)",
    ]
    if attempts > 1:
        test = [f"for attempt in range(1, {attempts + 1}):  # in case it is not wrong every time", *indented(test)]
    return [f"def run(device{check.parameters}):", *indented(inside), "", *check.expected, *test, 'print("right")']


def script(
    title: str, imports: Sequence[str], prelude: Sequence[str], body: Sequence[str], contents: Mapping[str, Array]
) -> Script:
    """`contents` are the program's own values, where no others show the fault."""
    lines = [f'"""{title}. Exits with 1 on the fault, and with 0 without it."""', ""]
    # OpenBLAS is NumPy's library in most builds, and threads are a setting.
    names = (name for name in VARIABLES if not re.search("OPENBLAS|THREADS", name))
    if variables := {name: os.environ[name] for name in names if name in os.environ}:
        lines += ["import os", f"os.environ.update({variables!a})  # as in the program"]
    if contents:
        prelude = [*prelude, 'data = np.load(__file__[:-2] + "npz")  # REAL VALUES from the program']
    lines += [
        "import numpy as np",
        *imports,
        "",
        *prelude,
        *[""] * bool(prelude),
        *(part for line in body for part in _wrapped(line)),
    ]
    np.savez_compressed(file := io.BytesIO(), **contents)  # type: ignore[arg-type]
    return Script("\n".join(lines) + "\n", file.getvalue() if contents else None)


def _attempts(rate: Rate | None) -> int:
    if rate is None:
        return 1
    if not rate.failures:
        return UNSEEN_ATTEMPTS
    if rate.failures == rate.runs:
        return 1 if rate.low > 0.3 else 10
    needed = math.log(MISSED**2) / math.log1p(-rate.low)
    return min(MOST_ATTEMPTS, 10 * math.ceil(needed / 10))


def indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _wrapped(line: str) -> list[str]:
    """A long line is broken only after commas that are inside brackets."""
    if len(line) <= LONGEST_LINE or re.search("[\"'#]", line):
        return [line]
    depths = itertools.accumulate((each in "([") - (each in ")]") for each in line)
    triples = zip(line, f" {line}", depths, strict=False)
    glued = "".join("\0" if each == " " and not (before == "," and depth) else each for each, before, depth in triples)
    indent = " " * (len(line) - len(line.lstrip()) + 4)
    parts = textwrap.wrap(glued, LONGEST_LINE, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    return [part.replace("\0", " ") for part in parts]
