import os
from contextlib import suppress

import pytest
import torch
from releases import reason_to_skip

from ulprit import simulator

# Tests run side by side, in several workers and their children. Idle threads would spin for most of the time.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
with suppress(ImportError):  # the GPU kit runs its tests wherever there is pytest
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
    settings.load_profile("seeded")

# Triton reads this as it loads.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def _is_for_a_gpu(config):
    """Autograd follows the streams of one accelerator, and the simulated device would take a GPU's place as that."""
    return config.getoption("markexpr") == "gpu"


def pytest_configure(config):
    if not _is_for_a_gpu(config):
        simulator.install()  # autograd counts devices once, at the first backward pass


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if reason := reason_to_skip(item.name):
        pytest.skip(reason)
    if item.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("no CUDA or ROCm device")
        if not _is_for_a_gpu(item.config):
            pytest.skip("it runs apart from the simulated device, with -m gpu")
