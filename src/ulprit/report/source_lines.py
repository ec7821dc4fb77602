"""Whose code a line is, and how it is shown."""

from __future__ import annotations

import linecache
import re
import sysconfig
import traceback
from enum import Enum, auto
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from ulprit.report.findings import Where

LONGEST_CODE = 120  # chosen: characters of a line that are shown

_STANDARD_LIBRARY = f"{sysconfig.get_path('stdlib')}/"
_FRAMEWORKS = re.compile(r"/torchinductor_|-packages/(torch|torch_xla|torchax|jax|jaxlib|triton)/")


class Owner(Enum):
    USER = auto()
    LIBRARY = auto()
    PLUMBING = auto()  # Python, the frameworks and ulprit


@cache
def owner_of(file: str) -> Owner:
    if file.startswith((*_own_folders(), "<frozen")) or _FRAMEWORKS.search(file):
        return Owner.PLUMBING
    if "/site-packages/" in file or "/dist-packages/" in file or file.startswith("<eval_with_key>"):
        return Owner.LIBRARY
    return Owner.PLUMBING if file.startswith(_STANDARD_LIBRARY) else Owner.USER


@cache
def _own_folders() -> list[str]:
    """PyTorch may be a build in a folder of any name."""
    specs = filter(None, map(find_spec, ("ulprit", "torch")))
    return [f"{Path(each.origin).parent}/" for each in specs if each.origin]


@cache
def shown_path(file: str, root: Path) -> str:
    installed = file.rpartition("-packages/")
    if installed[1]:
        return installed[2]
    return str(Path(file).relative_to(root)) if Path(file).is_relative_to(root) else file


def where(line: tuple[str, int], root: Path) -> Where:
    return Where(shown_path(line[0], root), line[1], linecache.getline(*line).strip()[:LONGEST_CODE])


def calling_line(root: Path) -> Where:
    """The innermost line of the user's own code, or else of a library."""
    lines = [(frame.f_code.co_filename, number or 0) for frame, number in traceback.walk_stack(None)]
    return where(min(lines, key=lambda line: owner_of(line[0]).value), root)
