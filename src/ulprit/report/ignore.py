"""Known findings, which are still reported but do not fail a run."""

from __future__ import annotations

import json
import shlex
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePath

from ulprit.errors import UsageError
from ulprit.report.findings import Finding
from ulprit.report.records import from_json
from ulprit.settings import op_matches
from ulprit.verdicts import Kind

LARGEST_FILE = 64 * 2**20  # chosen: bytes, far above any list of findings


@dataclass(frozen=True)
class Pattern:
    """A line of an ignore list: OP [KIND [FILE[:LINE]]], each of which may hold wildcards."""

    op: str
    kind: str = "*"
    place: str = "*"

    def covers(self, finding: Finding) -> bool:
        files = finding.where.file, PurePath(finding.where.file).name
        places = [*files, *(f"{file}:{finding.where.line}" for file in files)]
        return (
            op_matches(finding.op, [self.op])
            and fnmatchcase(finding.kind, self.kind)
            and any(fnmatchcase(place, self.place) for place in places)
        )


def _identity(finding: Finding) -> tuple[str, ...]:
    """What stays the same when the file moves or lines are added above the call."""
    code = finding.where.code if finding.where.line else ""  # a search may meet a fault in another case
    return finding.verdict, finding.op, finding.kind, PurePath(finding.where.file).name, code


@dataclass(frozen=True)
class KnownFindings:
    patterns: tuple[Pattern, ...] = ()
    seen: frozenset[tuple[str, ...]] = frozenset()

    def covers(self, finding: Finding) -> bool:
        return _identity(finding) in self.seen or any(pattern.covers(finding) for pattern in self.patterns)

    @staticmethod
    def read(path: Path | None) -> KnownFindings:
        """An earlier report.json or its folder, or a text file of patterns."""
        if path is None:
            return KnownFindings()
        path = path / "report.json" if path.is_dir() else path
        try:
            with path.open(encoding="utf-8-sig") as file:
                text = file.read(LARGEST_FILE + 1)
        except OSError as error:
            raise UsageError(f"cannot read the ignore file {path}: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise UsageError(f"the ignore file {path} is not UTF-8 text.") from None
        if "\0" in text:
            raise UsageError(f"the ignore file {path} is not UTF-8 text.")
        if len(text) > LARGEST_FILE:
            raise UsageError(f"the ignore file {path} is larger than the limit of {LARGEST_FILE // 2**20} MiB.")
        if text.lstrip().startswith(("{", "[")):
            return KnownFindings(seen=_from_report(text, path))
        patterns = (_pattern(line, f"{path}:{number}") for number, line in enumerate(text.splitlines(), 1))
        return KnownFindings(tuple(pattern for pattern in patterns if pattern is not None))


def _from_report(text: str, path: Path) -> frozenset[tuple[str, ...]]:
    try:
        return frozenset(_identity(from_json(Finding, each)) for each in json.loads(text)["findings"])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"the ignore file {path} is not a report.json of ulprit ({error!r}).") from None


def _pattern(line: str, place: str) -> Pattern | None:
    try:
        words = shlex.split(line, comments=True)
    except ValueError as error:
        raise UsageError(f"{place}: {error}.") from None
    if not words:
        return None
    if len(words) > 3 or "," in words[0] or ";" in words[0]:
        raise UsageError(f"{place}: expected OP [KIND [FILE[:LINE]]] with spaces between, but found {line.strip()!r}.")
    pattern = Pattern(*words)
    if not any(fnmatchcase(kind, pattern.kind) for kind in Kind):
        raise UsageError(f"{place}: {pattern.kind!r} is no kind of finding. The kinds are {', '.join(Kind)}.")
    return pattern
