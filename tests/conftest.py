import os

import fsspec  # noqa: F401  # or every forked rank would import it for its first save
import pytest
import torch
import torch._dynamo  # optimizers import it on first use, which would cost every forked rank a second
from hypothesis import HealthCheck, settings

settings.register_profile("quick", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck])
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def own_environment():
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


def pytest_collection_modifyitems(items):
    # Workers steal from the end of the list, and each theft would run this file's slow fixture again.
    items.sort(key=lambda item: item.path.name != "test_fabric.py")
    if not torch.cuda.device_count():
        for item in items:
            if "gpu" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
