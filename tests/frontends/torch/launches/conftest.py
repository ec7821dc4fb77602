import pytest

from ulprit.frontends.torch.graphs import registered

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def without_references(monkeypatch):
    monkeypatch.setattr(registered, "_OF_KERNELS", {})
