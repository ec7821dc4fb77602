"""What a supervisor and its workers tell each other."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, get_args

from ulprit.errors import UsageError
from ulprit.report.records import from_json
from ulprit.verdicts import Word

PLACE = "qualify"  # where a generated call is said to be
LARGEST_CALL_LIST = 2**26  # chosen: bytes, far above what a run writes


class Stream(Word):
    OWN = "own"  # the calls of the user's program
    OPS = "ops"
    SOAK = "soak"
    LARGE = "large"


class Task(Word):
    DEVICE = "device"
    BETWEEN = "between"
    COLLECTIVES = "collectives"


class SeededCase(NamedTuple):
    """With the seed, its name decides all of a case."""

    stream: Stream
    recipe: str
    dtype: str
    round: int

    @property
    def series(self) -> str:
        return f"{self.stream}/{self.recipe}/{self.dtype}"

    def __str__(self) -> str:
        return f"{self.series}/{self.round}"

    @staticmethod
    def parse(text: str) -> SeededCase:
        if (found := re.fullmatch(rf"({'|'.join(Stream)})/(\w+)/(\w+)/(\d{{1,9}})", text, re.ASCII)) is None:
            raise UsageError(f"{text} is no case. One looks like ops/mm/float32/4.")
        return SeededCase(Stream(found[1]), found[2], found[3], int(found[4]))


@dataclass(frozen=True)
class Orders:
    task: Task
    devices: list[str | None]
    seed: int
    deadline: float
    plugins: list[str]
    only: list[str]
    calls: str | None  # the file of the user's own
    first: list[str]  # cases
    stops_after_first: bool
    sharers: int  # of this host's memory
    journals: str = ""
    events: str = ""
    least_seconds: float = 0.0  # of searching, however long the start takes
    done: dict[str, int] = field(default_factory=dict)  # rounds, by series
    avoided: list[str] = field(default_factory=list)
    suspect: str | None = None  # a case during which the worker before this one has ended


@dataclass
class CaseOutcome:
    case: str
    scenario: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # ops
    refusal: str | None = None  # "memory", or the error's words
    is_lacking: bool = False  # the refusal says that the device has no such op
    digest: str | None = None  # where like devices have to agree in every bit
    soaked: tuple[str, int, int] | None = None  # the op, its failures and its runs
    elements: int = 0  # of a large case


@dataclass(frozen=True)
class Loaded:
    environment: dict[str, Any]


@dataclass(frozen=True)
class Ready:
    device: str
    series: int
    own_calls: int
    deadline: float


@dataclass(frozen=True)
class Starting:
    case: str
    is_large: bool


@dataclass(frozen=True)
class Survived:
    """The suspect has run without the check."""


@dataclass(frozen=True)
class DeviceLost:
    reason: str


@dataclass(frozen=True)
class Unusable:
    reason: str  # what is wrong with the orders


@dataclass(frozen=True)
class Finished:
    pass


News: TypeAlias = Loaded | Ready | Starting | Survived | CaseOutcome | DeviceLost | Unusable | Finished
NEWS: dict[str, type[News]] = {each.__name__: each for each in get_args(News)}


@dataclass(frozen=True)
class _Tensor:
    tensor: int
    is_on_host: bool
    dtype: str
    shape: list[int]
    strides: list[int]
    low: float
    high: float
    ascends: bool
    has_gradient: bool


def read_calls(file: Path) -> list[dict[str, Any]]:
    """A last line that a crash has cut is passed over."""

    def checked(entry: dict[str, Any]) -> dict[str, Any]:
        if "tensor" in entry and not isinstance(entry["tensor"], dict):  # dot has an argument of that name
            from_json(_Tensor, entry)
        return entry

    try:
        if file.stat().st_size > LARGEST_CALL_LIST:
            raise UsageError(f"{file} is larger than the limit of {LARGEST_CALL_LIST // 2**20} MiB.")
        calls = [json.loads(line, object_hook=checked) for line in file.read_bytes().split(b"\n")[:-1]]
        for call in calls:
            from_json(tuple[str, dict[str, Any]], [call["op"], call["arguments"]])
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}. ulprit run writes it for a PyTorch program.") from None
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UsageError(f"{file} is damaged: {error!s:.100}.") from None
    return calls
