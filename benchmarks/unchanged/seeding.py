"""A pytest plug-in for other people's suites: every test starts from one seed, and a large suite is thinned out."""

import random
import zlib

import numpy as np
import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--one-in", type=int, default=1)


def pytest_collection_modifyitems(config, items):
    items[:] = [each for each in items if not zlib.crc32(each.nodeid.encode()) % config.getoption("one_in")]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
