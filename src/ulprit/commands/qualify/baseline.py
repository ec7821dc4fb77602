"""A search beside an earlier one: what a new driver has fixed, and what it has broken."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ulprit.commands.qualify.cases import Task
from ulprit.commands.qualify.coverage import some
from ulprit.commands.qualify.units import Search, Unit
from ulprit.report.sections import Section

RETRIED = 3  # chosen: cases of each earlier fault
MEANINGS = {
    "broken": "Broken: right in the same case before, and wrong now",
    "fixed": "Fixed: the cases that failed pass now",
    "unchanged": "Still wrong",
    "new": "Wrong now, in cases that the earlier search did not reach",
    "untested": "Wrong before, and not tried again",
}


def _faults(units: Sequence[Unit]) -> dict[str, list[str]]:
    faults: dict[str, list[str]] = {}
    for unit in (each for each in units if each.task is Task.DEVICE):
        for op, cases in unit.faults.items():
            faults[op] = list(dict.fromkeys([*faults.get(op, []), *cases]))
    return faults


def cases_to_retry(earlier: Search) -> list[str]:
    return list(dict.fromkeys(case for cases in _faults(earlier.units).values() for case in cases[:RETRIED]))


def changes(earlier: Search, units: Sequence[Unit]) -> dict[str, list[str]]:
    before, now, found = _faults(earlier.units), _faults(units), {name: list[str]() for name in MEANINGS}
    for op in {**before, **now}:
        if op in before and op in now:
            found["unchanged"].append(op)
        elif op in now:
            found["broken" if any(e.has_run(case) for e in earlier.units for case in now[op]) else "new"].append(op)
        else:
            is_retried = all(any(each.has_run(case) for each in units) for case in before[op][:RETRIED])
            found["fixed" if is_retried else "untested"].append(op)
    return found


def since(found: dict[str, list[str]] | None) -> Iterator[Section]:
    if found is not None:
        lines = [f"{MEANINGS.get(name, name)}: {some(ops)}." for name, ops in found.items() if ops]
        lines += ["An intermittent fault can pass a retry by chance."] * bool(found.get("fixed"))
        yield Section("Since the earlier report", lines or ["Neither search found a fault."])
