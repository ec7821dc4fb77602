"""report.json on disk."""

from __future__ import annotations

import json
import os
import tempfile
from pathlib import Path

from ulprit.errors import UsageError
from ulprit.report.findings import Finding
from ulprit.report.ignore import KnownFindings
from ulprit.report.ledger import NO_CHECK_NEEDED, Ledger, Tally
from ulprit.report.model import FORMAT, Ending, Report
from ulprit.verdicts import Verdict

REPORT_FILE = "report.json"


def prepare_folder(folder: Path) -> Path:
    """Make sure before any work is done that a report can be written. The program may change directory later."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(f"cannot write the report into {folder}: {cause}. Choose another folder with --out.") from None
    if (folder / REPORT_FILE).is_dir():
        raise UsageError(f"cannot write the report: {folder / REPORT_FILE} is a folder.")
    return folder.resolve()


def save(report: Report, folder: Path) -> None:
    """Replace the file in one step, so that a reader never sees half of it."""
    folder.mkdir(parents=True, exist_ok=True)  # programs clear their output folders
    draft = folder / f".{REPORT_FILE}.{os.getpid()}"
    draft.write_text(json.dumps(report.to_json(), indent=1) + "\n", encoding="utf-8")
    draft.replace(folder / REPORT_FILE)


def load(path: Path) -> Report:
    data = json.loads(path.read_text(encoding="utf-8"))
    if data["format"] > FORMAT:
        raise UsageError(f"{path} has format {data['format']}, which needs a newer ulprit.")
    ledger = Ledger()
    counted: list[tuple[Tally | Finding, int]] = [
        (Tally(row["op"], row["device"], "", 0, Verdict(row["verdict"]), row["reference"]), row["calls"])
        for row in data["ops"]
    ]
    counted.append((NO_CHECK_NEEDED, data["coverage"]["calls"] - sum(count for _, count in counted)))
    counted += [(Finding.from_json(each), each["count"]) for each in data["findings"]]
    for key, (entry, count) in enumerate(counted):
        ledger.entries[key], ledger.counts[key] = entry, count
    ledger.note_environment(data["environment"])
    return Report([ledger], KnownFindings(), data["program"] and Ending(**data["program"]))
