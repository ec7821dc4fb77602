"""report.json on disk."""

from __future__ import annotations

import json
import os
import tempfile
from pathlib import Path

from ulprit.errors import UsageError
from ulprit.report.model import Report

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
