"""From FILE or FILE:NAME to arrays."""

from __future__ import annotations

import difflib
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np

from ulprit.commands.compare.files import contents_of, raw_array
from ulprit.commands.compare.reading import Contents, reading
from ulprit.errors import UsageError
from ulprit.numerics.formats import Array

MOST_NAMES = 20  # chosen: in a message, to fit a few lines


@dataclass(frozen=True)
class Spelled:
    text: str
    path: Path
    name: str | None

    @property
    def is_from_matlab(self) -> bool:
        return self.path.suffix.lower() == ".mat"


def parse(text: str) -> Spelled:
    """Both a path and a name may have colons in them, so the longest beginning that is a file is the file."""
    for end in (len(text), *(at for at in reversed(range(len(text))) if text[at] == ":")):
        if os.path.isfile(path := Path(text[:end]).expanduser()):  # noqa: PTH113  it is False for too long a name
            return Spelled(text, path, text[end + 1 :] or None)
    cause = "it is a folder" if os.path.isdir(text) else "no such file"  # noqa: PTH112
    raise UsageError(f"cannot read {text.rpartition(':')[0] or text}: {cause}.")


class Library:
    """Opens each file once."""

    def __init__(self) -> None:
        self.contents = cache(contents_of)

    def arrays(self, spelled: Spelled) -> list[Array]:
        """Several for NAME+NAME, as the factors of a matrix are given."""
        if spelled.name is not None and (raw := raw_array(spelled.path, spelled.name)) is not None:
            return [_numeric(spelled.text, raw)]
        contents = self.contents(spelled.path)
        if spelled.name is None and len(contents) == 1:
            return [self.array(spelled.path, next(iter(contents)))]
        if spelled.name is None:
            raise UsageError(f"name an array, as in {spelled.text}:NAME. It holds {_listed(contents, '')}.")
        names = [spelled.name] if spelled.name in contents else spelled.name.split("+")
        return [self.array(spelled.path, name) for name in names]

    def array(self, path: Path, name: str) -> Array:
        contents = self.contents(path)
        if (load := contents.get(name) or contents.get(name.lstrip("/"))) is None:
            raise UsageError(f"{path} has no array named {name}. It holds {_listed(contents, name)}.")
        with reading(path):
            return _numeric(name or "its array", load())


def _numeric(name: str, array: Array) -> Array:
    """NumPy saves bfloat16 as two bytes of no type."""
    array = np.asarray(array)
    if array.dtype == np.dtype("V2"):
        return np.asarray(array.view(ml_dtypes.bfloat16))
    is_wide = array.dtype.itemsize > (16 if array.dtype.kind == "c" else 8)
    if (array.dtype.kind not in "biufc" and not array.dtype.name.startswith(("bfloat", "float8"))) or is_wide:
        raise UsageError(f"{name} holds {array.dtype.name}, and only numbers of up to 64 bits can be compared.")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _listed(contents: Contents, wanted: str) -> str:
    names = (
        list(contents) if len(contents) <= MOST_NAMES else difflib.get_close_matches(wanted, contents, MOST_NAMES, 0)
    )
    more = f" and {len(contents) - len(names):,} more" * (len(contents) > len(names))
    return (", ".join(names) + more) or ("one array without a name" if contents else "no array")
