"""What all readers of files share: their limits, and how they say what is wrong with one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from ulprit.errors import UsageError
from ulprit.numerics.formats import Array

Contents: TypeAlias = dict[str, Callable[[], Array]]  # by name; each array is read only when it is asked for
LARGEST_ARRAY = 2**35  # chosen: bytes
DEEPEST = 32  # chosen: levels of structs, groups or dicts
TEXT = (
    "decimal text usually loses the very bits in question. Save it in binary: "
    "save('-v7', 'run.mat', 'A', 'B', 'C') in MATLAB or Octave, or numpy.save"
)


class UnreadableError(Exception):
    """With the cause, which the file's name is put before."""


class DamagedError(UsageError):
    """The file is at fault, and not just one of its arrays."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """The libraries raise all kinds of errors for a damaged file."""
    try:
        yield
    except UsageError:
        raise
    except UnreadableError as error:
        raise UsageError(f"cannot use {path}: {error}.") from None
    except Exception as error:
        cause = (
            getattr(error, "strerror", None) or f"it is truncated or damaged ({str(error).partition(chr(10))[0]:.150})"
        )
        raise (UsageError if isinstance(error, MemoryError) else DamagedError)(
            f"cannot read {path}: {'memory ran out' if isinstance(error, MemoryError) else cause}."
        ) from None


def require_size(shape: Sequence[int], itemsize: int) -> None:
    if (size := math.prod(shape) * itemsize) > LARGEST_ARRAY:
        raise UnreadableError(
            f"it claims an array of {size / 2**30:,.0f} GiB, and the limit is {LARGEST_ARRAY // 2**30} GiB"
        )
