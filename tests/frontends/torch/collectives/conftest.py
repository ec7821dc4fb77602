import pytest
import torch.distributed as dist

from ulprit.processes.meeting import FOLDER_VARIABLE


@pytest.fixture
def group(tmp_path, monkeypatch):
    """Of one rank."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "notes"))
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()
