"""The child that runs one part. It tells the supervisor of each case before and after, through a file."""

import faulthandler
import importlib
import json
import os
import resource
import sys
import time
import traceback
from pathlib import Path

from kit import states
from kit.bench import Bench


def _line_of(error):
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"[:300]


def _result_of(error):
    if isinstance(error, states.Skip):
        return {"state": states.SKIPPED, "reason": str(error)}
    state, error = (states.REFUSED, error.__cause__) if isinstance(error, states.Refusal) else (states.FAILED, error)
    return {"state": state, "reason": _line_of(error), "traceback": "".join(traceback.format_exception(error))}


def _run(folder, orders, tell):
    os.environ["ULPRIT_KIT_TRACEBACKS"] = str(folder / "tracebacks")
    from kit import tracebacks

    bench = Bench(orders["device"], orders["plugins"], orders["small"], time.monotonic() + orders["seconds"], folder)
    module, _, function = orders["function"].partition(":")
    try:
        cases = getattr(importlib.import_module(module), function)(bench)
    except Exception as error:
        tell("result", _result_of(error))
        return
    tell("cases", list(cases))
    durations = []
    for name in orders["cases"] or cases:
        if durations and bench.seconds_left < min(durations):
            return
        tell("begin", name)
        start = time.monotonic()
        try:
            result = {"state": states.DONE, **cases[name]()}
        except Exception as error:
            result = _result_of(error)
        durations.append(time.monotonic() - start)
        result |= {"internal_errors": errors} if (errors := tracebacks.taken()) else {}
        tell("result", {**result, "seconds": round(durations[-1], 1)})
        if result["state"] != states.SKIPPED and not bench.is_usable():
            return  # a new process takes the other cases


def main():
    folder = Path(sys.argv[1])
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def tell(*event):
        with (folder / "events").open("a") as events:
            events.write(json.dumps(event, default=str) + "\n")

    _run(folder, json.loads((folder / "orders").read_text()), tell)
    tell("end")
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # a framework's shutdown takes seconds, and on a device that has failed it may not end


if __name__ == "__main__":
    main()
