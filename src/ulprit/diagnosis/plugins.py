"""Where a fresh process finds the plug-ins that a repro imports."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ulprit.report.source_lines import Owner, owner_of


def search_path(imports: Sequence[str], root: Path) -> list[str]:
    """The folders of those that are the user's own files, and not installed."""
    folders = []
    for name in imports:
        file = getattr(sys.modules.get(name.partition(".")[0]), "__file__", None)
        if file is not None and owner_of(file) is Owner.USER:
            folders.append(os.path.relpath(Path(file).resolve().parents[Path(file).stem == "__init__"], root))
    return list(dict.fromkeys(folders))
