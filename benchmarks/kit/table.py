"""The results as the terminal shows them."""

from collections import Counter

from kit import states

MOST_NOTES = 25  # chosen: lines under the table
HEADER = ["part", "cases done", "s", "calls", "judged", "bug", "imprecise", "same bits", "problems"]
BROKEN = (states.FAILED, states.CRASHED)


def _problems(record):
    """Of a case, or of a part itself."""
    return [f"{record['state']}: {record['reason']}"] if record["state"] in BROKEN else record.get("problems", [])


def _records(part):
    return [part, *part["cases"]]


def _row(name, part):
    cases = part["cases"]
    done = sum(each["state"] == states.DONE for each in cases)
    reports, bits = ([each[field] for each in cases if field in each] for field in ("report", "bits"))
    checked, unchecked = (sum(each["coverage"][field] for each in reports) for field in ("checked", "unchecked"))
    found = {(each["verdict"], each["op"]) for report in reports for each in report["findings"]}
    ops = Counter(verdict for verdict, _ in found)
    judged = [f"{checked + unchecked:,}", f"{1000 * checked // max(checked + unchecked, 1) / 10}%", ops["bug"]]
    repeating = sum(each["repeating"] for each in bits)
    return [
        name,
        f"{done} of {len(cases)}" if cases else part["state"],
        f"{part['seconds']:.0f}",
        *([*judged, ops["imprecise"]] if reports else [""] * 4),
        f"{repeating - sum(len(each['changed']) for each in bits)} of {repeating}" if bits else "",
        sum(len(_problems(each)) for each in _records(part)) or "",
    ]


def _notes(parts):
    """Problems first, then figures, then what did not run. Cases with the same note share its line."""
    groups = [{}, {}, {}]
    for name, part in parts.items():
        for record in _records(part):
            is_left_out = record["state"] not in (states.DONE, *BROKEN) and (record is not part or "reason" in record)
            left_out = [": ".join(filter(None, [record["state"], record.get("reason")]))] * is_left_out
            for group, notes in zip(groups, (_problems(record), record.get("notes", []), left_out), strict=True):
                for note in notes:
                    group.setdefault((name, note), []).append(record.get("name"))
    for mark, group in zip("!  ", groups, strict=True):
        for (name, note), cases in group.items():
            which = f" ({len(cases)} cases)" if len(cases) > 1 else f" ({cases[0]})" if cases[0] else ""
            yield f"{mark} {name}{which}: {note}"[:200]


def summary(results):
    rows = [HEADER, *(list(map(str, _row(name, part))) for name, part in results["parts"].items())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows]
    notes = list(_notes(results["parts"]))
    more = [f"  and {len(notes) - MOST_NOTES} more lines, in the file"] * (len(notes) > MOST_NOTES)
    title = (
        f"ulprit's GPU kit on {results['device'] or 'no device'}, after {results['seconds']:.0f} s: {results['ending']}"
    )
    return "\n".join(["", title, "", *([*lines, ""] if results["device"] else []), *notes[:MOST_NOTES], *more])


def exit_code(results):
    records = [each for part in results["parts"].values() for each in _records(part)]
    if results["device"] is None:
        return 2
    if any(map(_problems, records)):
        return 1
    return 3 if any(each["state"] in (states.NOT_RUN, states.STOPPED, states.REFUSED) for each in records) else 0
