import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """Thousands of tiny ops, beside another worker's: idle threads would spin for most of the time."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
