import os

import pytest
import torch
from hypothesis import settings
from releases import reason_to_skip

from ulprit import simulator

# Tests run side by side, in several workers and their children. Idle threads would spin for most of the time.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

# Triton reads this as it loads.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Autograd counts devices once, at the first backward pass.
simulator.install()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if reason := reason_to_skip(item.name):
        pytest.skip(reason)
