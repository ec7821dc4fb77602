"""What experiments on a failing call have shown, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

FEWEST_FOR_ALWAYS = 5  # with fewer failures, a rate of one half is still plausible
FAULT_MARK = "WRONG"  # what a repro prints, since a crash exits with 1 too
# A map's cell is one character: its position in this list of upper limits on error over allowance.
MAP_LEVELS = (0.0, 0.01, 0.1, 1.0, 10.0, 1e3, 1e6, float("inf"))


@dataclass(frozen=True)
class Rate:
    """How many repeats failed, and the 95% Clopper-Pearson interval of the chance."""

    failures: int
    runs: int
    low: float
    high: float

    def __str__(self) -> str:
        count = f"{self.failures:,} of {self.runs:,} repeat{'s' * (self.runs != 1)}"
        if self.failures == self.runs < FEWEST_FOR_ALWAYS:
            return f"{count}, which is too few to tell whether it always fails"
        if self.failures == self.runs:
            return f"always: {count} (a rate of at least {100 * self.low:.2g}%, with 95% confidence)"
        if self.failures == 0:
            return f"it did not recur: {count} (a rate of at most {100 * self.high:.2g}%, with 95% confidence)"
        return f"intermittent: {count} (a rate of {100 * self.low:.2g}% to {100 * self.high:.3g}%, with 95% confidence)"


@dataclass(frozen=True)
class ErrorMap:
    """Part of an array seen as a matrix. Each cell covers a block, and has the level of its worst element."""

    top: int
    left: int
    rows: int
    columns: int
    block_rows: int
    block_columns: int
    cells: list[str]


@dataclass(frozen=True)
class Picture:
    """The errors of one array, whose last axis gives the columns and whose other axes give the rows."""

    shape: list[int]
    whole: ErrorMap
    zoom: ErrorMap | None
    # How many elements have an error over allowance of up to 2 to this power, and more than half of that.
    histogram: list[tuple[int, int]]
    without_error: int
    infinitely_wrong: int


@dataclass(frozen=True)
class SizePoint:
    size: int
    failures: int
    runs: int


@dataclass(frozen=True)
class SizeScan:
    """Failure against the size of one dimension. `first_wrong` is set where it is known to be a threshold."""

    dimension: str
    original: int
    points: list[SizePoint]
    first_wrong: int | None = None


@dataclass(frozen=True)
class Repro:
    """A script that shows the fault. `reproduces` is None until a fresh process has run it."""

    script: str
    inputs: list[str]
    values: str | None = None  # the attachment with the program's own values, if it needs them
    search_path: list[str] = field(default_factory=list)  # folders with plug-ins that it imports
    reproduces: bool | None = None
    output: str = ""


@dataclass(frozen=True)
class Diagnosis:
    rate: Rate | None = None
    irrelevant: list[str] = field(default_factory=list)  # what was varied without effect
    location: str | None = None
    signature: str | None = None
    workarounds: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what could not be found out, and why
    picture: Picture | None = None
    sizes: list[SizeScan] = field(default_factory=list)
    repro: Repro | None = None
    seconds: float = 0.0
    environment: dict[str, Any] = field(default_factory=dict)  # as it was when the call failed
