import atexit
import gc
import os

import fsspec  # noqa: F401  # or every forked rank would import it for its first save
import pytest
import torch
import torch._dynamo  # optimizers import it on first use, which would cost every forked rank a second
from hypothesis import HealthCheck, settings

from tests.slow import is_slow
from tests.support import ROOT, SELECTED_PARAMETERS

settings.register_profile("quick", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck])
settings.load_profile("quick")

os.environ["HF_HUB_OFFLINE"] = "1"  # bitsandbytes would ask the hub for a kernel as it is imported
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "tests/site"), os.environ.get("PYTHONPATH")]))

#: A forked script drops pytest's exit handlers. Freeing what they hold can crash there, for lack of its threads.
_exit_handlers = []
_register = atexit.register


def _register_and_keep(function, *args, **kwargs):
    _exit_handlers.append((function, args, kwargs))
    return _register(function, *args, **kwargs)


atexit.register = _register_and_keep


@pytest.fixture(autouse=True)
def own_environment():
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


def pytest_collection_modifyitems(items):
    for item in items:
        if is_slow(item.nodeid):
            item.add_marker(pytest.mark.slow)
    if not torch.cuda.device_count():
        for item in items:
            if "gpu" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish(session):
    for item in session.items:
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else []
        SELECTED_PARAMETERS.update(value for value in parameters if isinstance(value, str))
    gc.freeze()  # the imports and the collected tests stay to the end, so no collection need walk them
