"""junit.xml for CI: a test for each op on each kind of device, and one for each unit's own end."""

from __future__ import annotations

from collections import defaultdict
from xml.etree.ElementTree import Element, SubElement, tostring

from ulprit.commands.qualify.units import Search, Status
from ulprit.report import details
from ulprit.report.findings import Finding
from ulprit.report.model import Report
from ulprit.report.summary import culprit, headline
from ulprit.report.text import printable
from ulprit.verdicts import Verdict


def junit(report: Report, search: Search, is_strict: bool) -> bytes:
    suite, failing = Element("testsuite", name="ulprit qualify"), (Verdict.BUG, Verdict.IMPRECISE)[: 1 + is_strict]
    faults: dict[tuple[str, str], list[Finding]] = defaultdict(list)
    for finding in (each for each in report.findings if each.verdict in failing and not each.ignored):
        faults[finding.device.partition(":")[0], finding.op].append(finding)
    is_judged: dict[tuple[str, str], bool] = dict.fromkeys(faults, True)
    for row in report.to_json()["ops"]:
        key = row["device"].partition(":")[0], row["op"]
        is_judged[key] = is_judged.get(key, False) or row["verdict"] is not Verdict.UNCHECKED

    def test(group: str, name: str, outcome: str = "", message: str = "", text: str = "") -> None:
        case = SubElement(suite, "testcase", classname=printable(group), name=printable(name))
        if outcome:
            SubElement(case, outcome, message=printable(message)).text = text

    for key in sorted(is_judged):
        found = faults.get(key, [])
        lines = [f"{culprit(each)}: {each.summary}" for each in found[:20]]
        lines += [
            f"{label}: {text}"
            for each in found[:1]
            for label, text in details.in_the_program(each) + details.of_the_call(each)
        ]
        outcome = "failure" if found else "" if is_judged[key] else "skipped"
        test(*key, outcome, lines[0] if found else "unchecked", "\n".join(map(printable, lines)))
    for series in sorted({each for unit in search.units for each in unit.lacking}):
        test("lacking", series, "skipped", "the device lacks it")
    for case, error in sorted({each for unit in search.units for each in unit.refused.items()}):
        test("raised", case, "skipped", error)
    if not report.coverage.checked or report.own_failures:
        test("search", "its calls were checked", "error", headline(report))
    for unit in search.units:
        test(
            "units",
            f"{unit}: {unit.task}",
            "error" * (unit.status is not Status.FINISHED),
            f"{unit.status} {unit.reason}",
        )
    for name, tag in (
        ("tests", "testcase"),
        ("failures", "*/failure"),
        ("errors", "*/error"),
        ("skipped", "*/skipped"),
    ):
        suite.set(name, str(len(suite.findall(tag))))
    document: bytes = tostring(suite, "utf-8", xml_declaration=True)
    return document
