"""Takes the names of the user and the machine, and their folders, out of everything that the kit writes."""

import getpass
import os
import platform
import re
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

CLONE = Path(__file__).resolve().parents[2]
# Machines and their users are often named after the hardware, which is the file's main fact.
HARDWARE = "nvidia amd intel apple cuda rocm mps cpu gpu xpu v100 a100 h100 h200 b200 gh200 l4 l40s t4 mi300 mi300x"
IMPERSONAL = {"", "root", "localhost", *HARDWARE.split()}


def _replacements():
    folders = {"<cwd>": Path.cwd(), "<clone>": CLONE, "<base python>": sys.base_prefix, "<python>": sys.prefix}
    folders |= {"<tmp>": tempfile.gettempdir(), "~": os.path.expanduser("~")}  # noqa: PTH111 (Path.home may raise)
    paths = {spelled: name for name, each in folders.items() for spelled in (str(each), os.path.realpath(each))}
    names = {platform.node(): "<host>", platform.node().partition(".")[0]: "<host>"}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    return [
        *(
            (rf"{re.escape(each)}(?![\w.-])", paths[each])
            for each in sorted(paths, key=len, reverse=True)
            if each != "/"
        ),
        (r"/(home|Users)/[^/\s'\"]+", "~"),  # as in a message that was cut short
        *(
            (rf"(?i)(?<![a-z\d]){re.escape(each)}(?![a-z\d])", names[each])
            for each in names
            if each.lower() not in IMPERSONAL
        ),
    ]


def scrubbed(value):
    """Every text in a tree of lists and dictionaries. Keys are left, since they only name fields and ops."""
    replacements = [(re.compile(pattern), name) for pattern, name in _replacements()]

    def visit(item):
        if isinstance(item, dict):
            return {key: visit(each) for key, each in item.items()}
        if isinstance(item, list):
            return list(map(visit, item))
        for pattern, name in replacements if isinstance(item, str) else ():
            item = pattern.sub(name, item)
        return item

    return visit(value)
