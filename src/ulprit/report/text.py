"""Small pieces of wording."""

from __future__ import annotations


def printable(text: str) -> str:
    """Users' text with control characters spelled out, so that a file name cannot drive the terminal."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
