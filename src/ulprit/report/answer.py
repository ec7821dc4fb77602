"""What a command other than `run` has established, as further fields of report.json."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

from ulprit.verdicts import Verdict


@dataclass
class Answer:
    """Each command sets its own fields. Those that are dictionaries are stored as the command has made them."""

    headline: str | None = None  # the summary's first line, which report.json calls "answer"
    subjects: dict[str, Verdict] | None = None  # of compare, as is the next
    witness: str | None = None
    probe: dict[str, Any] | None = None
    search: dict[str, Any] | None = None
    equivalence: dict[str, Any] | None = None
    divergences: list[dict[str, Any]] | None = None  # of a diff, as are the rest
    first_decision: dict[str, Any] | None = None
    doubts: list[str] | None = None
    is_answered: bool | None = None

    @property
    def first_divergence(self) -> dict[str, Any] | None:
        return self.divergences[0] if self.divergences else None

    def to_json(self) -> dict[str, Any]:
        own = {each.name: value for each in fields(self) if (value := getattr(self, each.name)) is not None}
        if self.headline is not None:
            own = {"answer": own.pop("headline"), **own}
        if self.divergences is not None:
            own |= {"first_divergence": self.first_divergence, "first_decision": self.first_decision}
        return own
