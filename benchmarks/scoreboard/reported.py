"""Small programs with known answers, written from public bug reports."""

import contextlib
import io
import json
import re
import runpy
from dataclasses import dataclass
from pathlib import Path

import torch

FOLDER = Path(__file__).parent / "cases"
CONFIRMED_ON = ("2.6.", "2.13.", "2.14.")  # other releases have other bugs


@dataclass(frozen=True)
class ReportedCase:
    file: str
    accept: list[str]
    blame: str

    def __str__(self):
        return self.file.removesuffix(".py")

    @property
    def is_harmless(self):
        return self.file.startswith("noise")

    def run(self):
        if "compile" in self.file:
            torch.compiler.reset()
        threads = torch.get_num_threads()
        with contextlib.redirect_stdout(io.StringIO()):
            runpy.run_path(str(FOLDER / self.file))
        torch.set_num_threads(threads)
        torch.set_printoptions(profile="default")

    def is_culprit(self, op):
        return bool(re.search(self.blame, op, re.IGNORECASE))

    def is_answered_by(self, report):
        blamed = self.is_harmless or any(
            self.is_culprit(each.op) for each in report.findings if each.verdict in self.accept
        )
        return report.verdict in self.accept and blamed


CASES = [
    ReportedCase(each["file"], each["accept"], each.get("blame", ""))
    for each in json.loads((FOLDER / "truth.json").read_text())["cases"]
]
