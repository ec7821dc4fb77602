"""What calls for a maintainer's look in the report on a program that is meant to be sound."""


def of_a_report(report):
    """A `bug` may be the device's or a false alarm. The kit cannot tell which."""
    findings = report["findings"]
    found = [f"bug in {each['op']}" for each in findings if each["verdict"] == "bug"]
    found += [f"ulprit failed on {each['op']}" for each in findings if each.get("cause") == "internal-error"]
    return list(dict.fromkeys(found)) or ["no verdict"] * (report["verdict"] == "unchecked")
