"""The errors that ulprit raises on purpose."""

from ulprit.verdicts import Kind


class UsageError(ValueError):
    """Its message names the cause. The command line prints it and exits with code 2."""


class NoJudgement(Exception):
    """Raised by a rule that cannot judge this call. The message is the reason shown to the user."""

    def __init__(self, reason: str, kind: Kind = Kind.NO_REFERENCE) -> None:
        super().__init__(reason)
        self.kind = kind
