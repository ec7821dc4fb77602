"""What a search did and did not cover, in words."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ulprit.commands.qualify.attribution import named
from ulprit.commands.qualify.cases import SeededCase, Stream, Task
from ulprit.commands.qualify.units import Status, Unit
from ulprit.report.sections import Section
from ulprit.report.text import plural

MOST_ROWS, MOST_LISTED = 12, 8  # chosen: of a table and a list, to fit a screen
NEVER = "Never tried: ops outside its list, sparse and quantized tensors, compiled code, several streams at once."


def some(names: Iterable[str]) -> str:
    listed = list(dict.fromkeys(names))
    return ", ".join(listed[:MOST_LISTED]) + f" and {len(listed) - MOST_LISTED:,} more" * (len(listed) > MOST_LISTED)


def _lacking(unit: Unit) -> str:
    dtypes = defaultdict[str, dict[str, None]](dict)
    for _, recipe, dtype in (each.split("/") for each in unit.lacking):
        dtypes[recipe][dtype] = None
    return some(f"{recipe} ({', '.join(own)})" for recipe, own in dtypes.items())


def _of_one(unit: Unit) -> Iterator[str]:
    tried = [series for series in unit.rounds if series.startswith(f"{Stream.OPS}/")]
    refused = Counter(SeededCase.parse(each).series for each in unit.refused if each not in unit.retried)
    judged = [unit.rounds[series] - refused[series] for series in tried if series not in unit.lacking]
    yield f"{plural(unit.cases, 'case')}. {len(tried):,} of {unit.series:,} pairs of op and dtype were tried."
    if any(judged):
        yield f"Cases for each pair: at least {min(judged):,}. Nine for an op meet every layout and kind of value once."
        for aspect in ("sizes", "layouts", "values"):
            counts = (f"{name.partition(':')[2]} {n:,}" for name, n in unit.themes.items() if name.startswith(aspect))
            yield f"{aspect.capitalize()}: {', '.join(counts)}."
    if unit.own_calls:
        replayed = sum(series.startswith(f"{Stream.OWN}/") for series in unit.rounds)
        yield f"Of your program's {plural(unit.own_calls, 'different call')}, {replayed:,} were replayed."
    sizes = [f"{name} {count:,}" for name, count in unit.largest.items()]
    yield f"Most elements in one tensor: {', '.join(sizes) or 'no large call was made'}."
    if max(unit.largest.values(), default=0) <= 2**31:
        yield "No tensor passed 2^31 elements: that takes more --minutes, or more memory."
    yield from [f"The device lacks, which is no bug: {_lacking(unit)}."] * bool(unit.lacking)
    if unit.refused:
        example = f"{next(iter(unit.refused))}: {next(iter(unit.refused.values()))}".rstrip(".")
        yield f"{plural(len(unit.refused), 'case')} raised an error and went unjudged, like {example}."
    yield NEVER


def covered(units: Sequence[Unit]) -> Iterator[Section]:
    """Of several units of one kind, the one that did least speaks."""
    least: dict[str, Unit] = {}
    for unit in sorted((each for each in units if each.task is Task.DEVICE and each.rounds), key=lambda e: e.cases):
        least.setdefault(unit.kind, unit)
    for unit in list(least.values())[:MOST_ROWS]:
        is_one_of_many = sum(each.kind == unit.kind and each.task is Task.DEVICE for each in units) > 1
        yield Section(f"Covered on {unit}{', which did least of its kind' * is_one_of_many}", list(_of_one(unit)))


def soak(units: Sequence[Unit]) -> Iterator[Section]:
    runs = [sum(own[1] for own in each.soaked.values()) for each in units if each.soaked]
    lines = [
        f"{op} on {unit}: {failures:,} of {count:,} repeats differ, a rate of {failures / count:.2g}."
        for unit in units
        for op, (failures, count) in unit.soaked.items()
        if failures
    ]
    if lines:
        yield Section("Soak", first_lines(lines))
    elif fewest := min(runs, default=0):
        each = "each unit's " * (len(runs) > 1)
        bound = f"With 95% confidence, fewer than 1 in {max(1, fewest // 3):,} of {each}such calls go wrong."
        yield Section("Soak", [f"{sum(runs):,} repeats gave the same bits. {bound}"])


def first_lines(lines: list[str]) -> list[str]:
    return lines[:MOST_ROWS] + [f"and {len(lines) - MOST_ROWS:,} more"] * (len(lines) > MOST_ROWS)


def roll_call(units: Sequence[Unit]) -> Iterator[Section]:
    """Units that ended alike share a row."""
    groups, table = defaultdict(list), [["", "kind", "cases", ""]]
    for unit in units:
        task = {Task.DEVICE: unit.kind, Task.BETWEEN: "transfers and a split product"}.get(unit.task, str(unit.task))
        groups[task, unit.status, unit.reason].append(unit)
    ordered = sorted(groups.items(), key=lambda item: item[0][1] is Status.FINISHED)
    for (task, status, reason), own in ordered[:MOST_ROWS]:
        cases = sum(each.cases for each in own)
        table.append([named(own), task, f"{cases:,}" * bool(cases), ": ".join(filter(None, [status, reason]))])
    rest = Counter(status for (_, status, _), own in ordered[MOST_ROWS:] for _ in own)
    if len(units) > 1 or units[0].status is not Status.FINISHED:
        yield Section("Units", [f"and {count:,} more {status}" for status, count in rest.items()], table)
