"""Checks of collectives in a group of one rank."""

import ulprit


def check(**options):
    return ulprit.check(quiet=True, diagnose=0, **{"depth": "full", **options})


def outcome(report):
    """The collectives that passed, and the findings."""
    passed = [each for each in report.to_json()["ops"] if each["reference"] == "ranks" and each["verdict"] != "bug"]
    return sum(each["calls"] for each in passed), [each.summary for each in report.findings]
