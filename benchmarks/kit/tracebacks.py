"""A plug-in that keeps the whole traceback of each error inside ulprit, of which a report has only the last line."""

import json
import os
import sys
import traceback
from pathlib import Path

from ulprit.containment import failures

MOST_KEPT = 10  # chosen: different ones, for each case

_FILE = os.environ.get("ULPRIT_KIT_TRACEBACKS")  # qualify's workers write there too
_describe, _seen = failures.describe_failure, set()


def _keeping(error):
    line = _describe(error)
    if line not in _seen:
        _seen.add(line)
        with Path(_FILE).open("a") as file:
            file.write(json.dumps("".join(traceback.format_exception(error))) + "\n")
    return line


def taken():
    """Those since the last call."""
    file = Path(_FILE)
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    file.unlink(missing_ok=True)
    _seen.clear()
    return list(map(json.loads, dict.fromkeys(lines)))[:MOST_KEPT]


for _name, _module in list(sys.modules.items()) if _FILE else ():
    if _name.startswith("ulprit.") and getattr(_module, "describe_failure", None) is _describe:
        _module.describe_failure = _keeping
