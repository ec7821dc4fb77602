"""The process that searches one device. It tells its supervisor of each case before and after, through a file."""

from __future__ import annotations

import json
import os
import resource
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch

from ulprit.commands.qualify import cases
from ulprit.commands.qualify.cases import News, Orders, SeededCase, Stream, Task, read_calls
from ulprit.commands.qualify.worker.between import collectives, recipes_between
from ulprit.commands.qualify.worker.large import LADDERS
from ulprit.commands.qualify.worker.recipes import RECIPES
from ulprit.commands.qualify.worker.recipes.recipe import Recipe
from ulprit.commands.qualify.worker.replay import recipes_of
from ulprit.commands.qualify.worker.schedule import Schedule, rounds
from ulprit.commands.qualify.worker.tester import CaseJournal, Tester
from ulprit.containment import clock
from ulprit.containment.import_hook import import_plugins
from ulprit.errors import UsageError
from ulprit.frontends.torch.runtime import devices
from ulprit.frontends.torch.runtime.environment import describe_environment
from ulprit.report.environment import rank
from ulprit.report.records import from_json
from ulprit.settings import DIAGNOSIS_SECONDS
from ulprit.verdicts import Judgement, Kind

EXPERIMENTS_SHARE, EXPERIMENT_SECONDS = 0.12, 4.0  # chosen: of the search, and for one fault
DEVICE_LOST = 70  # chosen: an exit code


def _tell(orders: Orders, news: News) -> None:
    with Path(orders.events).open("a") as file:
        file.write(json.dumps({"kind": type(news).__name__, **asdict(news), "time": time.time()}) + "\n")


def _device(name: str | None) -> torch.device:
    """Under torchrun a device without a number is this rank's own."""
    device = devices.named(name)
    count = getattr(getattr(torch, device.type, None), "device_count", lambda: 1)()
    if rank() is not None and ":" not in (name or "") and device.type != "cpu" and count > 1:
        return devices.named(f"{device.type}:{int(os.environ.get('LOCAL_RANK', 0)) % count}")
    return device


def _works(device: torch.device) -> bool:
    """After some errors a device refuses everything until its process ends."""
    try:
        with devices.unobserved_on(device):
            torch.zeros(1, device="cpu").to(device).cpu()
    except Exception:
        return False
    return True


def _chosen(recipes: Mapping[str, Any], patterns: list[str]) -> dict[str, Any]:
    return {name: each for name, each in recipes.items() if any(fnmatchcase(name, e) for e in patterns or ["*"])}


def schedule_for(orders: Orders, recipes: dict[str, Recipe], own: dict[str, Recipe], device: torch.device) -> Schedule:
    def fits(case: SeededCase) -> bool:
        is_chosen = has_kernels and bool(_chosen({case.recipe: None}, orders.only))
        return is_chosen and LADDERS[case.recipe].fits(case.round, getattr(torch, case.dtype), device, orders.sharers)

    has_kernels = not devices.is_made_of_modes(device)  # to repeat, and to judge a sample of
    soaked = {name: each for name, each in recipes.items() if each.is_common and each.repeats and has_kernels}
    tables = {Stream.OWN: own, Stream.OPS: recipes, Stream.SOAK: soaked}
    streams = {stream: rounds(stream, table, orders.done) for stream, table in tables.items() if table}
    streams |= {Stream.LARGE: iter(())} if orders.task is Task.DEVICE else {}
    schedule = Schedule(streams, orders.deadline - time.time(), fits)
    streams |= {Stream.LARGE: schedule.climb(orders.done)} if orders.task is Task.DEVICE else {}
    return schedule


def _is_known(case: SeededCase, recipes: Mapping[str, Recipe]) -> bool:
    known = (LADDERS if case.stream is Stream.LARGE else recipes).get(case.recipe)
    has_the_round = known is None or case.stream is not Stream.LARGE or case.round < len(LADDERS[case.recipe].sizes)
    return known is not None and case.dtype in known.dtypes and has_the_round


def _cases(orders: Orders, first: list[SeededCase], schedule: Schedule) -> Iterator[SeededCase]:
    yield from (each for each in first if orders.stops_after_first or time.time() < orders.deadline)
    while not orders.stops_after_first and time.time() < orders.deadline and (case := schedule.next()) is not None:
        yield case


def _warm_up() -> None:
    """PyTorch loads seconds' worth of modules on first use, which must not count against a case."""
    torch.manual_seed(0)
    x = torch.ones(2, 2, device="meta", requires_grad=True)
    torch.addmm(x, x, x).sum().backward(torch.ones((), device="meta"))


def _starting(case: SeededCase) -> cases.Starting:
    return cases.Starting(str(case), is_large=case.stream in (Stream.LARGE, Stream.OWN))


def _confirm(orders: Orders, tester: Tester, case: SeededCase, device: torch.device) -> None:
    """If the device is at fault, this process ends as the one before it did."""
    _tell(orders, _starting(case))
    tester.run_unchecked(case)
    if not _works(device):
        os._exit(DEVICE_LOST)
    _tell(orders, cases.Survived())


def _search(orders: Orders, journal: CaseJournal, found: list[torch.device]) -> None:
    own = recipes_of(read_calls(Path(orders.calls))) if orders.calls else {}
    recipes = _chosen(RECIPES, orders.only) if orders.task is Task.DEVICE else recipes_between(found)
    known, first = {**RECIPES, **own, **recipes}, list(map(SeededCase.parse, orders.first))
    if not recipes and not own:
        raise UsageError(f"--only matches none of: {', '.join(RECIPES)}.")
    if orders.stops_after_first and (unknown := [each for each in first if not _is_known(each, known)]):
        raise UsageError(f"there is no case {unknown[0]}.")
    if not devices.is_made_of_modes(found[0]):  # those take meta tensors for their own
        _warm_up()
    orders = replace(orders, deadline=max(orders.deadline, time.time() + orders.least_seconds))
    tester = Tester(journal, found[0], known, orders.seed, orders.plugins)
    tester.avoided, schedule = set(orders.avoided), schedule_for(orders, recipes, own, found[0])
    series = sum(len(each.dtypes) for each in recipes.values())
    _tell(orders, cases.Ready(" and ".join(map(str, found)), series, len(own), orders.deadline))
    if orders.suspect is not None:
        _confirm(orders, tester, SeededCase.parse(orders.suspect), found[0])
    for_experiments = (orders.deadline - time.time()) * EXPERIMENTS_SHARE
    for case in _cases(orders, [each for each in first if _is_known(each, known)], schedule):
        _tell(orders, _starting(case))
        started = clock.monotonic()
        outcome = tester.run(case)
        if outcome.refusal and not _works(found[0]):
            _tell(orders, cases.DeviceLost(outcome.refusal))
            os._exit(DEVICE_LOST)
        schedule.charge(case, clock.monotonic() - started, outcome.refusal is None)
        _tell(orders, outcome)
        seconds = round(min(EXPERIMENT_SECONDS, for_experiments, orders.deadline - time.time()))
        if outcome.faults and (orders.stops_after_first or seconds > 1):
            started = clock.monotonic()
            tester.diagnose(case, DIAGNOSIS_SECONDS if orders.stops_after_first else seconds, orders.stops_after_first)
            for_experiments -= clock.monotonic() - started
    tester.close()


def _communicate(orders: Orders, journal: CaseJournal, device: torch.device) -> None:
    tester, journal.case = Tester(journal, device, {}, orders.seed, orders.plugins), "the collectives"
    tester.close()
    _tell(orders, cases.Ready(str(device), 0, 0, orders.deadline))
    try:
        for op, judged in collectives(device, orders.seed):
            tester.record(op, judged())
    except Exception as error:
        reason = f"the collectives did not finish: {str(error).partition(chr(10))[0]:.150}"
        tester.record("c10d", Judgement.unchecked(Kind.NOT_OBSERVABLE, reason))


def main(orders: Orders) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        import_plugins(orders.plugins)
        found, journal = list(map(_device, orders.devices)), CaseJournal(Path(orders.journals))
        environment = describe_environment(dict.fromkeys([devices.HOST, *found]))
        journal.note_environment(environment)
        _tell(orders, cases.Loaded(environment))
        _communicate(orders, journal, found[0]) if orders.task is Task.COLLECTIVES else _search(orders, journal, found)
    except UsageError as error:
        _tell(orders, cases.Unusable(str(error)))
    _tell(orders, cases.Finished())


if __name__ == "__main__":
    main(from_json(Orders, json.loads(Path(sys.argv[1]).read_text())))
