"""What can become of a case, or of a part that never got to list its cases."""

NOT_RUN = "not run"
DONE = "done"  # its `problems` say whether all was well
SKIPPED = "skipped"  # this machine lacks something
REFUSED = "refused"  # it raises an error even without ulprit
FAILED = "failed"  # any other exception
CRASHED = "crashed"
STOPPED = "stopped"  # at a deadline, which does not tell slow from hung


class Skip(Exception):
    """Its message is the reason."""


class Refusal(Exception):
    """Its cause is the error of an unchecked run."""
