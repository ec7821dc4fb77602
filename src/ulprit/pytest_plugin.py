"""`pytest --ulprit` checks every op of every test, and fails the test in which a bug occurs."""

from __future__ import annotations

import re
import warnings
import zlib
from collections import Counter
from collections.abc import Generator
from typing import Any

import pytest

import ulprit

COUNTS = "ulprit"  # a user property, which xdist's workers pass on
_COUNTS = pytest.StashKey[list[int]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ulprit")
    group.addoption("--ulprit", action="store_true", help="check every op, and fail the tests in which a bug occurs")
    group.addoption("--ulprit-strict", action="store_true", help="like --ulprit, and fail on imprecise results too")
    group.addoption("--ulprit-out", metavar="DIR", help="diagnose faults, and write each one's report and repro here")


def pytest_configure(config: pytest.Config) -> None:
    usage = "ulprit(on=True, strict=False, **options): check this test, or not. The options are those of ulprit.check."
    config.addinivalue_line("markers", usage)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, Any, Any]:
    __tracebackhide__ = True
    return (yield from _checked(item, "setup"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    __tracebackhide__ = True
    return (yield from _checked(item, "call"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, Any, Any]:
    __tracebackhide__ = True
    return (yield from _checked(item, "teardown"))


def _checked(item: pytest.Item, phase: str) -> Generator[None, Any, Any]:
    """Fixtures do a test's work too."""
    __tracebackhide__ = True
    marker, option = item.get_closest_marker("ulprit"), item.config.getoption
    options = dict(marker.kwargs) if marker else {}
    strict = options.pop("strict", option("ulprit_strict"))
    is_on = options.pop("on", all(marker.args)) if marker else option("ulprit") or strict
    if not is_on:
        return (yield)
    folder = option("ulprit_out")
    options.update({} if phase == "call" else {"out": None, "quiet": True})  # those speak of the test itself
    try:
        with ulprit.check(**{"quiet": True, **({} if folder else {"diagnose": 0}), **options}) as report:
            result = yield
    except (Exception, pytest.skip.Exception, pytest.fail.Exception):
        if "report" in locals():  # the test's own outcome stands, and may be explained by a finding
            item.add_report_section(phase, "ulprit", _concluded(item, phase, report, folder) or str(report))
            _warn_of_a_finding(item, report)  # a skip or an expected failure shows no section
        raise
    text = _concluded(item, phase, report, folder)
    verdicts = {each.verdict for each in report.findings if not each.ignored}
    fails = "bug" in verdicts or (strict and "imprecise" in verdicts)
    if not fails or item.get_closest_marker("xfail"):
        _warn_of_a_finding(item, report)
    if fails:
        pytest.fail(text, pytrace=False)
    return result


def _warn_of_a_finding(item: pytest.Item, report: ulprit.Report) -> None:
    told = [*report.doubts, *(each for each in report.findings if each.verdict != "unchecked")]
    if report.own_failures or any(not each.ignored for each in told):
        _warn(item, str(report).partition("\n")[0])


def _warn(item: pytest.Item, text: str) -> None:
    """Past the suite's filters, which may turn every warning into a failure."""
    message = warnings.WarningMessage(UserWarning(text), UserWarning, str(item.path), (item.location[1] or 0) + 1)
    facts = {"warning_message": message, "when": "runtest", "nodeid": item.nodeid, "location": None}
    item.ihook.pytest_warning_recorded.call_historic(kwargs=facts)


def _concluded(item: pytest.Item, phase: str, report: ulprit.Report, folder: str | None) -> str:
    """The summary, if there is anything to accuse."""
    from ulprit.report.publish import publish

    counts = item.stash.setdefault(_COUNTS, [0, 0])
    counts[:] = counts[0] + report.coverage.checked, counts[1] + report.coverage.unchecked
    if phase == "teardown":
        item.user_properties.append((COUNTS, counts))
    if report.verdict not in ("bug", "imprecise"):
        return ""
    if folder:
        name = re.sub(r"\W+", "_", item.name, flags=re.ASCII)[:80] + f"_{phase}" * (phase != "call")
        report.folder = item.config.invocation_params.dir / folder / f"{name}_{zlib.crc32(item.nodeid.encode()):08x}"
        publish(report, report.folder)
    return str(report).replace("--diagnose is 0", "add --ulprit-out DIR for triggers and a repro")


def pytest_terminal_summary(terminalreporter: Any) -> None:
    totals: Counter[str] = Counter()
    for report in (each for reports in terminalreporter.stats.values() for each in reports):
        counts = dict(getattr(report, "user_properties", ())).get(COUNTS)
        if counts and report.when == "teardown":
            totals.update(tests=1, checked=counts[0], unchecked=counts[1])
    if totals:
        line = "ulprit: {checked:,} calls checked and {unchecked:,} unchecked, in {tests:,} tests"
        line += ". What runs at import is not checked"
        terminalreporter.write_line(line.format_map(totals))
