"""The error for wrong usage and unreadable input."""


class UsageError(ValueError):
    """Its message names the cause. The command line prints it and exits with code 2."""
