"""Small pieces of wording."""

from __future__ import annotations

import sys
from contextlib import suppress


def printable(text: str) -> str:
    """Users' text with control characters spelled out, so that a file name cannot drive the terminal."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def plural(count: int, noun: str, many: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else many or f'{noun}s'}"


def say(text: str) -> None:
    """To standard error, which may be closed or gone. Without one, `print` would take the program's output."""
    if sys.stderr is not None:
        with suppress(OSError, ValueError):
            print(text, file=sys.stderr, flush=True)
