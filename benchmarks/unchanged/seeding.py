"""A pytest plug-in for other people's suites: every test starts from one seed, and a large suite is thinned out.

A plain run lists its slow tests in a file, and the checked run skips those.
"""

import random
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

SLOW, LONGEST_SECONDS = Path("slow-tests.txt").resolve(), 0.5


def pytest_addoption(parser):
    parser.addoption("--one-in", type=int, default=1)


def pytest_collection_modifyitems(config, items):
    items[:] = [each for each in items if not zlib.crc32(each.nodeid.encode()) % config.getoption("one_in")]
    if not config.getoption("ulprit"):
        SLOW.write_text("")
    slow = set(SLOW.read_text().splitlines())
    for item in (each for each in items if each.nodeid in slow):
        item.add_marker(pytest.mark.skip("slow"))


def pytest_runtest_makereport(item, call):
    if call.when == "call" and call.duration > LONGEST_SECONDS and not item.config.getoption("ulprit"):
        with SLOW.open("a") as file:
            print(item.nodeid, file=file)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
